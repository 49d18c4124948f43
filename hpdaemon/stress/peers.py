"""This rank's dealings with the others: when they meet, and the group on which they then exchange tensors.

Nothing here uses a group of the script's, where a check could pair with an all-reduce of gradients.
"""

import contextlib
import os
import socket
import time
import weakref
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import PrefixStore  # type: ignore[attr-defined]

from ..compat import Unavailable, groups
from ..protocol.all_gather import Incomplete, all_gather, all_have_left, wait_until
from . import communicator, devices
from .features import needed_for
from .verdict import CannotJudge, explain

#: Meetings at no set step take a few tries: a rank that is a step early holds up the others until it leaves.
TRIES = 3
#: In units of patience: the wait inside a round, where all are known to be; the pause after TRIES misses.
INSIDE, PAUSE = 12, 60
#: In `spread`, a rank receives from one other and sends to two.
SPREAD_PARTNERS = 3
#: Of torch's default timeouts for a process group.
SHORTEST_DEFAULT_S = 600.0


class Missed(CannotJudge):
    """Not all ranks came in time."""


class TooLate(Missed):
    """The others had given up before this rank came."""


class Peers:
    """Valid for one default process group. It holds groups weakly, so that the script can end them."""

    def __init__(self, patience_s: float) -> None:
        self.rank, self.world = dist.get_rank(), dist.get_world_size()
        #: Add it to this rank's step to get the step that all ranks count.
        self.offset = 0
        #: Whether ranks have ever met at different steps, after which their weights may rightly differ.
        self.skewed = False
        #: The ranks on this node, after `find_local`.
        self.local: list[int] = []
        #: How many interconnect detections have begun, which is the same on all ranks.
        self.turns = 0
        #: Where tensors must be for the job's backend to carry them, once connected.
        self.wire = devices.CPU
        self._world_group = weakref.ref(dist.group.WORLD)
        self._group: weakref.ref[dist.ProcessGroup] | None = None
        self._no_group = "the ranks have not connected"
        self._patience_s = patience_s
        # Ranks that do not come are waiting in a collective of the job's, which must not time out.
        self._longest_s = SHORTEST_DEFAULT_S / 3
        with contextlib.suppress(Unavailable):
            self._longest_s = groups.timeout_s(dist.group.WORLD) / 3
        self._missed: str | None = None
        self._no_store = ""
        self._tries, self._pause_until = 0, 0.0
        self._open: Counter[str] = Counter()
        self._round = ""
        self._polls: Counter[str] = Counter()

    @property
    def current(self) -> bool:
        return dist.is_initialized() and dist.group.WORLD is self._world_group()

    @property
    def holds_device_memory(self) -> bool:
        return self._group is not None and self.wire.type != "cpu"

    def meet(self, step: int, extra_s: float) -> None:
        """Meet for the round that is due. After a miss, no time is spent waiting until `regroup` succeeds."""
        if self._missed is not None:
            raise CannotJudge("the ranks have not met since they missed a round; one is behind or has ended")
        name = f"step{step + self.offset}"
        try:
            self._meet(name, step, self._patience_s + extra_s)
        except Missed:
            self._missed = name
            raise

    def meet_soon(self, purpose: str, step: int, tries: int, extra_s: float = 0.0) -> list[int]:
        """Meet whoever comes for the same purpose, at whatever step. Gives the steps that they count."""
        patience_s = (self._patience_s if tries else self._patience_s / 10) + extra_s
        while True:
            self._open[purpose] += 1
            with contextlib.suppress(TooLate):
                return self._meet(f"{purpose}{self._open[purpose]}", step, patience_s)

    def regroup(self, step: int) -> None:
        """After each step: once all have come by a missed round, agree again on which step this is."""
        if self._missed is None or time.monotonic() < self._pause_until:
            return
        try:
            with self._store() as store:
                if not all_have_left(store, self._missed):
                    return
            self.offset = max(self.meet_soon("regroup", step, self._tries)) - step
            self._missed, self._tries = None, 0
        except CannotJudge:
            self._tries += 1
            if self._tries % TRIES == 0:
                self._pause_until = time.monotonic() + PAUSE * self._patience_s

    def poll(self, topic: str, ballot: Any, among: Sequence[int] | None = None) -> dict[int, Any]:
        """Inside a round: the ballots of all ranks, or of those named."""
        if among is not None:
            topic += f"/{zlib.crc32(repr(list(among)).encode())}"
        self._polls[topic] += 1
        name = f"{self._round}/{topic}/{self._polls[topic]}"
        return self._attend(name, ballot, among or range(self.world), INSIDE * self._patience_s)

    def agree(self, topic: str, trouble: str, among: Sequence[int] | None = None) -> None:
        """Before a transfer: raise on all ranks if any has trouble, so that none is left waiting for it."""
        _raise_first(self.poll(topic, trouble, among))

    def connect(self, topic: str, device: torch.device, *, partners: int, afresh: bool = False) -> None:
        """Have a sound group of our own on all ranks, with room for so many partners, or raise on all."""
        try:
            self._connect(topic, device, partners, afresh)
        except Exception as error:
            self._no_group = explain(error)
            raise

    def release(self) -> None:
        """After a check: destroy a group that has buffers on a device, where the job may need the room."""
        if self.holds_device_memory:
            self._no_group = "the ranks have not connected"
            self._disconnect()

    def find_local(self) -> None:
        """Not from LOCAL_RANK: both ends of a pair must agree, however the script numbers its ranks."""
        if all(self.poll("local/known", bool(self.local)).values()):
            return
        key = f"{self._round}/{socket.gethostname()}/{os.environ.get('GROUP_RANK')}"
        with self._store() as store:
            store.append(key, f"{self.rank} ")
            self.poll("local", None)
            self.local = sorted(set(map(int, store.get(key).split())))
            self.poll("local", None)
            if self.rank == self.local[0]:
                store.delete_key(key)

    def all_reduce(self, values: Tensor) -> None:
        with self._using_group() as group:
            dist.all_reduce(values, group=group)

    def exchange(self, send: Mapping[int, Tensor], receive: Mapping[int, Tensor]) -> None:
        with self._using_group() as group:
            moves: list[tuple[Any, Tensor, int]] = [
                (dist.irecv, into, peer) for peer, into in receive.items()
            ]
            moves += [(dist.isend, values, peer) for peer, values in send.items()]
            if all(values.is_cpu for _, values, _ in moves):
                works = [move(values, peer, group) for move, values, peer in moves]
            else:  # NCCL deadlocks on sends and receives that cross, unless they are one batch
                works = dist.batch_isend_irecv([dist.P2POp(*move, group) for move in moves])
            for work in works:
                work.wait()

    def stage(self, data: bytes, size: int, among: Sequence[int]) -> Tensor:
        """A tensor for `spread` that holds the first rank's `data`, of `size` bytes. Or raise on all."""
        trouble = ""
        try:
            self._sound_group()
            host = bytearray(data if self.rank == among[0] else size)
            values = torch.frombuffer(host, dtype=torch.uint8).to(self.wire)
        except Exception as error:
            trouble = explain(error)
        self.agree("stage", trouble, among)
        return values

    def spread(self, values: Tensor, among: Sequence[int]) -> bytes:
        """The first rank's bytes, passed down a binary tree."""
        place = among.index(self.rank)
        with devices.selected(self.wire):
            if place:
                self.exchange({}, {among[(place - 1) // 2]: values})
            self.exchange(dict.fromkeys(among[2 * place + 1 : 2 * place + 3], values), {})
            torch.frombuffer(host := bytearray(len(values)), dtype=torch.uint8).copy_(values)
        return bytes(host)

    def _connect(self, topic: str, device: torch.device, partners: int, afresh: bool) -> None:
        self.find_local()
        if afresh:
            self._disconnect()  # before free memory is measured
        trouble = cramped = backend = ""
        earlier_wire = self.wire
        try:
            self.wire, backend = _link(device)
            arguments = communicator.group_arguments(backend)
            with devices.selected(self.wire):
                first = torch.zeros(1, device=self.wire)
                cramped = self._lack_of_room(backend, partners)
        except Exception as error:
            trouble = explain(error)
        sound = self._group is not None and self._group() is not None and self.wire == earlier_wire
        ballot = {
            "trouble": trouble,
            "cramped": cramped,
            "sound": sound,
            "backend": backend,
            "groups": dist.get_pg_count(),
        }
        ballots = self.poll(f"{topic}/ready", ballot)
        _raise_first({rank: ballot["trouble"] for rank, ballot in ballots.items()})
        if len({ballot["backend"] for ballot in ballots.values()}) > 1:
            raise CannotJudge("the ranks compute on devices that no one backend connects")
        if all(ballot["sound"] for ballot in ballots.values()):
            return
        _raise_first({rank: ballot["cramped"] for rank, ballot in ballots.items()})
        # torch names groups by counting them, so ours would take a name that another rank gave the script's.
        if len({ballot["groups"] for ballot in ballots.values()}) > 1:
            raise CannotJudge("the ranks have made different numbers of process groups")
        self._disconnect()
        # Gloo raises when its time is up. Other backends end the process, so they keep their own long limit.
        if dist.get_backend() == "gloo":
            arguments["timeout"] = timedelta(seconds=INSIDE * self._patience_s)
        with devices.selected(self.wire):
            self._group = weakref.ref(dist.new_group(group_desc="hpdaemon_stress", **arguments))
            # NCCL needs every rank in a group's first call, and `exchange` has only some.
            self.all_reduce(first)

    def _lack_of_room(self, backend: str, partners: int) -> str:
        """If NCCL finds no room on one rank, the others wait until it ends them."""
        if self.wire.type == "cpu":
            return ""
        needed = communicator.most_bytes(backend, partners=partners, local=len(self.local), world=self.world)
        free = devices.unreserved_bytes(self.wire)
        if free >= needed:
            return ""
        return (
            f"too little memory: a process group needs {needed} bytes outside torch's cache, and has {free}"
        )

    def _meet(self, name: str, step: int, patience_s: float) -> list[int]:
        ballots = self._attend(name, [step, step + self.offset], range(self.world), patience_s).values()
        self.skewed |= any(own != step for own, _ in ballots)
        self._round = name
        self._polls.clear()
        return [counted for _, counted in ballots]

    def _attend(self, name: str, ballot: Any, ranks: Sequence[int], patience_s: float) -> dict[int, Any]:
        patience_s = min(patience_s, self._longest_s)
        with self._store() as store:
            try:
                first, others = all_gather(
                    store, name, ballot, _compressed, rank=self.rank, size=len(ranks), timeout_s=patience_s
                )
            except Incomplete as error:
                if error.late:
                    raise TooLate("the other ranks had given up waiting for this one") from None
                why = "one is late, at another step, or has ended"
                raise Missed(f"not every rank came within {patience_s:.3g} s; {why}") from None
            if self.rank == ranks[0]:  # it may host the store and end after this step, so it leaves last
                wait_until(lambda: all_have_left(store, name), patience_s, len(ranks))
        return dict.fromkeys(ranks, first) | dict(others)

    @contextlib.contextmanager
    def _store(self) -> Iterator[Any]:
        if not self._no_store:
            # torchrun keeps one store through restarts.
            prefix = f"hpdaemon/stress/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
            with needed_for("stress_peers"):
                store = groups.default_store()
            try:
                yield PrefixStore(prefix, store)
                return
            except dist.DistError as error:  # it never reconnects, and logs a stack trace at each try
                self._no_store = f"the job's store is gone, as when rank 0 has ended ({explain(error)})"
        raise CannotJudge(self._no_store)

    def _sound_group(self) -> dist.ProcessGroup:
        if self._group is None or (group := self._group()) is None:
            raise CannotJudge(self._no_group)
        return group

    @contextlib.contextmanager
    def _using_group(self) -> Iterator[dist.ProcessGroup]:
        group = self._sound_group()
        try:
            yield group
        except Exception:
            self._no_group = "an earlier transfer of this round failed"
            self._disconnect()  # a message may be half way, and closing frees those who wait for it
            raise

    def _disconnect(self) -> None:
        group = None if self._group is None else self._group()
        self._group = None
        if group is not None:
            with contextlib.suppress(RuntimeError, ValueError), devices.made_current(self.wire):
                dist.destroy_process_group(group)


def _compressed(ballots: dict[int, Any]) -> list[Any]:
    """The first ballot, and those that differ. Where ranks agree, each reads as little at any world size."""
    first = next(iter(ballots.values()))
    return [first, [(rank, ballot) for rank, ballot in ballots.items() if ballot != first]]


def _raise_first(warnings: Mapping[int, str]) -> None:
    for rank, trouble in warnings.items():
        if trouble:
            raise CannotJudge(f"rank {rank}: {trouble}")


def _link(device: torch.device) -> tuple[torch.device, str]:
    """Where tensors must be to travel, and the backend that carries them."""
    backends = dict(pair.split(":") for pair in dist.get_backend_config().split(","))
    if backends.get(device.type, "gloo") != "gloo":
        return device, backends[device.type]
    if "cpu" not in backends:
        raise CannotJudge(f"the job's backend cannot carry tensors on {device}")
    return devices.CPU, backends["cpu"]
