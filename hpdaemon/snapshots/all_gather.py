"""Decisions of all ranks, made through torch's store so that they never mix with the script's collectives."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed

from ..compat import Unavailable, groups
from .errors import Cancelled

dist: Any = torch.distributed  # its stubs lack half of the store

MAX_PAUSE_S = 0.05
# Each rank's share of the store's time, so that ten thousand of them do not flood it.
PAUSE_PER_RANK_S = 50e-6


class StoreGone(RuntimeError):
    """The store is gone, and so is rank 0."""


class StoreAllGather:
    """Every rank casts a vote. The last to do so counts them, and leaves the result for the others."""

    def __init__(self) -> None:
        #: Set it to end every wait.
        self.cancelled = threading.Event()
        self._number = 0
        # Rank 0's is the server, which the others may need after the process group is gone.
        self._shared: Any = None
        self.rank, self.world_size = 0, 1
        if dist.is_available() and dist.is_initialized():
            self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
            try:
                self._shared = groups.default_store()
            except Unavailable:
                if self.world_size > 1:  # a second connection, or server, at MASTER_ADDR does as well
                    self._shared = next(dist.rendezvous("env://", self.rank, self.world_size))[0]
        elif int(os.environ.get("WORLD_SIZE") or 1) > 1:
            self._shared, self.rank, self.world_size = next(dist.rendezvous("env://"))
        if self.world_size > 1:
            self._patience_s = self._shared.timeout.total_seconds()
            # A connection of our own never waits behind the script's.
            self._store = dist.PrefixStore(f"hpdaemon/state/{self.world_size}", self._shared.clone())
            with _deserted():
                self._store = dist.PrefixStore(self._meet(), self._store)

    def agree(self, call: str, vote: Any, count: Callable[[list[Any]], Any] = list) -> Any:
        """What `count` makes of the votes, in the order of the ranks. Both go through JSON."""
        if self.world_size == 1:
            return json.loads(json.dumps(count(json.loads(json.dumps([vote])))))
        self._number += 1
        store, number = self._store, self._number
        with _deserted():
            store.append(f"{number}/votes", json.dumps([self.rank, vote]) + "\n")
            if store.add(f"{number}/cast", 1) == self.world_size:
                votes = sorted(map(json.loads, store.get(f"{number}/votes").splitlines()))
                for part in ("votes", "cast", "result", "read"):  # all have voted again, and so have read it
                    store.delete_key(f"{number - 1}/{part}")
                store.set(f"{number}/result", json.dumps(count([vote for _, vote in votes])))
            self._await(call, lambda: store.check([f"{number}/result"]))
            result = json.loads(store.get(f"{number}/result"))
            store.add(f"{number}/read", 1)
        return result

    def leave(self) -> None:
        """The store goes with rank 0, which therefore waits until all have read the last result."""
        if self.rank == 0 and self.world_size > 1:
            with _deserted():
                self._await(
                    "State.save()", lambda: self._store.add(f"{self._number}/read", 0) == self.world_size
                )

    def _meet(self) -> str:
        """A name that is new to the store, which torchrun keeps through restarts."""
        store, name, new = self._store, os.urandom(8).hex(), False
        if self.rank == 0:
            store.set("name", name)
            self._await("State.restore()", lambda: store.add(f"{name}/here", 0) == self.world_size - 1)
            store.set(f"{name}/open", "")
            return name

        def is_open() -> bool:
            nonlocal name, new
            if store.check(["name"]) and (current := store.get("name").decode()) != name:
                name, new = current, store.add(f"{current}/rank-{self.rank}", 1) == 1
                store.add(f"{name}/here", int(new))
            return new and store.check([f"{name}/open"])

        self._await("State.restore()", is_open)
        return name

    def _await(self, call: str, condition: Callable[[], bool]) -> None:
        """For as long as a collective would."""
        began = time.monotonic()
        while not condition():
            if (waited_s := time.monotonic() - began) > self._patience_s:
                raise TimeoutError(
                    f"Waited {waited_s:.0f} s for the other ranks. Every rank must call {call}."
                )
            pause_s = max(min(waited_s / 8, MAX_PAUSE_S), PAUSE_PER_RANK_S * max(self.world_size, 10))
            if self.cancelled.wait(pause_s):
                raise Cancelled


@contextlib.contextmanager
def _deserted() -> Iterator[None]:
    try:
        yield
    except dist.DistError as error:
        raise StoreGone("Rank 0 and its store are gone.") from error
