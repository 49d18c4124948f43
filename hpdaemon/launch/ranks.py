"""One generation's ranks on this node, from fork to the last descendant."""

import asyncio
import contextlib
import glob
import math
import os
import signal
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ..policy import blame
from ..policy.restart import PRESUMED_PROGRESS_S
from ..protocol import progress
from ..protocol import rank as shared
from ..protocol.cluster import EXIT_FAILED, Certainty, Fault
from .crash_report import CrashReport, OomCounter, read_crash_report
from .environment import rank_argv, rank_environment
from .event_file import Receiver
from .forkserver_client import Parent, ParentLost
from .launcher import Launcher
from .spec import Placement

# A rank that has failed by itself gets this long to print its traceback and flush before it is signalled.
CRASH_OUTPUT_S = 2.0
# What outlives SIGKILL for this long is stuck in the kernel, most likely in a driver.
UNKILLABLE_S = 120.0


class Unkillable(Exception):
    pass


@dataclass(eq=False)
class Rank:
    rank: int
    local_rank: int
    page_path: str
    page: memoryview
    pid: int | None = None
    error_file: str | None = None
    code: int | None = None
    exited_at: float = math.inf
    signalled_at: float | None = None
    our_signals: set[int] = field(default_factory=set)

    @property
    def alive(self) -> bool:
        return self.pid is not None and self.code is None

    def ending(self) -> blame.Ending:
        failed_at = self.page[shared.FAILED_AT] / 1e9
        at = failed_at or (not self.code and self.page[shared.RETURNED_AT] / 1e9) or self.exited_at
        recorded = self.error_file if self.code and self.code > 0 else None
        crash = read_crash_report(self.page_path, recorded) if failed_at or self.code else CrashReport()
        since = self.page[progress.BLOCKED_SINCE]
        blocked_s = self.exited_at - since / 1e9 if since > self.page[shared.STEP_AT] else 0.0
        timeout_s = self.page[progress.GROUP_TIMEOUT_MS] / 1000 or math.inf
        signals = frozenset(self.our_signals)
        return blame.Ending(
            self.rank, self.code, at, *crash, self.signalled_at, signals, blocked_s, timeout_s
        )


class Ranks:
    def __init__(
        self,
        launcher: Launcher,
        place: Placement,
        receiver_for: Callable[[Rank], Receiver],
        on_exit: Callable[[Rank], None],
    ) -> None:
        self.place = place
        self.all: list[Rank] = []
        self.stopping = False
        self.started_at = time.monotonic()
        self.oom = OomCounter()
        self._launcher = launcher
        self._on_exit = on_exit
        self._parent: Parent | None = None
        self._parent_died = self._killed = False
        self._all_exited = asyncio.Event()
        self._timers: list[asyncio.TimerHandle] = []
        for local_rank in range(launcher.spec.ranks):
            path = os.path.join(launcher.scratch, f"rank-{place.generation}-{local_rank}")
            rank = Rank(place.first_rank + local_rank, local_rank, path, shared.open_page(path, create=True))
            self.all.append(rank)
            launcher.inbox.open(path, receiver_for(rank))

    @property
    def step(self) -> int | None:
        """The last step that any of them completed. None where steps cannot be counted."""
        counting = [rank for rank in self.all if rank.page[shared.COUNTING] or rank.page[shared.STEP_AT]]
        return max((rank.page[shared.STEP] for rank in counting), default=None)

    @property
    def healthy_s(self) -> float:
        """The time from the first step to the last."""
        if self.step is None:
            return time.monotonic() - self.started_at
        return max(rank.page[shared.STEP_AT] - rank.page[shared.FIRST_STEP_AT] for rank in self.all) / 1e9

    @property
    def stepped(self) -> bool:
        if self.step is None:
            return self.healthy_s >= PRESUMED_PROGRESS_S
        return any(rank.page[shared.STEP_AT] for rank in self.all)

    @property
    def step_time_s(self) -> float:
        """The mean so far, or 0."""
        page = self.all[0].page
        steps = page[shared.STEP] - page[shared.FIRST_STEP]
        return (page[shared.STEP_AT] - page[shared.FIRST_STEP_AT]) / 1e9 / steps if steps > 0 else 0.0

    @property
    def idle_s(self) -> float:
        """The time since the last step, or since the start."""
        return time.monotonic() - max(
            self.started_at, *(rank.page[shared.STEP_AT] / 1e9 for rank in self.all)
        )

    @property
    def succeeded(self) -> bool:
        return all(rank.code == 0 and rank.signalled_at is None for rank in self.all)

    def fault(self) -> Fault | None:
        if self._parent_died:
            summary = "The ranks' parent process was killed, and they ended with it."
            return Fault("crash", (), summary, EXIT_FAILED, Certainty.ORIGINAL)
        return blame.first_fault((rank.ending() for rank in self.all), oom_killed=self.oom.rose())

    async def start(self, extra: Mapping[str, str], announce: Callable[[bool], None]) -> None:
        """Fork them, with `extra` in their environment. `announce` is first told whether they start warm."""
        launcher = self._launcher
        environments = [
            rank_environment(launcher.spec, self.place, rank.local_rank, launcher.environment) | dict(extra)
            for rank in self.all
        ]
        parent, warm = await launcher.parent_for(environments[0])
        parent.on_fork, parent.on_exit, parent.on_lost = self._forked, self._exited, self._lost
        self._parent = parent
        announce(warm)
        with contextlib.suppress(ParentLost):
            for rank, environment in zip(self.all, environments, strict=True):
                if self.stopping:
                    break
                route = launcher.output.route(self.place, rank.local_rank)
                rank.error_file = route.folder and os.path.join(route.folder, "error.json")
                environment["TORCHELASTIC_ERROR_FILE"] = rank.error_file or ""
                environment[shared.PAGE_VARIABLE] = rank.page_path
                argv = rank_argv(launcher.spec, rank.local_rank)
                order = {"argv": argv, "environment": environment, "folder": route.folder}
                cpus = sorted(launcher.spec.cpus[rank.local_rank]) if launcher.spec.cpus else None
                parent.send(route.pipes, do="fork", cold=not warm, outputs=route.targets, cpus=cpus, **order)
                for descriptor in route.pipes:
                    os.close(descriptor)
                await parent.reply()

    async def ended(self) -> None:
        """Wait until the ranks have exited and nothing that they started is left."""
        assert self._parent is not None
        try:
            while any(rank.alive for rank in self.all):
                self._all_exited.clear()
                await self._all_exited.wait()
            self._set_deadline()
            self._parent.send(do="sweep", signal=signal.SIGKILL if self._killed else signal.SIGTERM)
            await self._parent.reply()
            await self._launcher.inbox.catch_up()
        except ParentLost:
            await self._parent.close(orphans=True)
            if not self._parent_died:
                raise Unkillable from None
        finally:
            self._parent.on_lost = lambda: None
            for timer in self._timers:
                timer.cancel()
            self._launcher.inbox.end_generation()
            self._launcher.output.end_generation()

    def release(self) -> None:
        """Remove the files in shared memory, once the fault has been read from them."""
        if any(rank.page[shared.WANTS_COLD] for rank in self.all):
            self._launcher.give_up_warm_starts("the script sets a variable before it imports torch")
        for rank in self.all:  # a mapping holds a descriptor, which must not wait for the garbage collector
            rank.page = memoryview(bytearray(rank.page)).cast("q")
        for path in glob.glob(
            os.path.join(glob.escape(self._launcher.scratch), f"rank-{self.place.generation}-*")
        ):
            with contextlib.suppress(OSError):
                os.unlink(path)

    def forward(self, number: int) -> None:
        """Pass a signal to the ranks alone: their children, such as DataLoader workers, would die of it."""
        if self._parent is not None:
            self._parent.send(do="signal", signal=number, alone=True, pids=[rank.pid for rank in self.all])

    def stop(self, number: int = signal.SIGTERM) -> None:
        """Signal each rank's process group now, and SIGKILL everything after the shutdown timeout."""
        if self.stopping:
            return
        self.stopping = True
        if self._parent is None:
            return
        self._set_deadline()
        failing = [rank for rank in self.all if blame.certainty(rank.ending()) not in (None, Certainty.ECHO)]
        self._signal([rank for rank in self.all if rank not in failing], number)
        self._later(
            min(CRASH_OUTPUT_S, self._launcher.spec.shutdown_timeout_s / 2), self._signal, failing, number
        )

    def excuse(self, number: int) -> None:
        """The daemon got this signal. Whoever sent it, as Slurm does, may have sent it to the ranks too."""
        for rank in self.all:
            rank.our_signals.add(number)

    def kill(self) -> None:
        self.stopping = self._killed = True
        self._signal(self.all, signal.SIGKILL)
        if self._parent is not None and not any(rank.alive for rank in self.all):
            self._parent.send(do="hurry")

    def _signal(self, ranks: list[Rank], number: int) -> None:
        living = [rank for rank in ranks if rank.alive]
        for rank in living:
            rank.signalled_at = rank.signalled_at or time.monotonic()
            rank.our_signals.add(number)
        if living and self._parent is not None:
            self._parent.send(do="signal", signal=number, alone=False, pids=[rank.pid for rank in living])

    def _set_deadline(self) -> None:
        if not self._timers:
            self._later(self._launcher.spec.shutdown_timeout_s, self.kill)
            self._later(self._launcher.spec.shutdown_timeout_s + UNKILLABLE_S, self._give_up)

    def _later(self, delay: float, action: Callable[..., None], *arguments: object) -> None:
        self._timers.append(asyncio.get_running_loop().call_later(delay, action, *arguments))

    def _forked(self, pid: int) -> None:
        rank = next(rank for rank in self.all if rank.pid is None)
        rank.pid = pid
        if self.stopping:
            self._signal([rank], signal.SIGTERM)

    def _exited(self, pid: int, code: int, at: float) -> None:
        rank = next(rank for rank in self.all if rank.pid == pid and rank.alive)
        self._launcher.inbox.drain(rank.page_path)
        rank.code, rank.exited_at = code, at
        self._on_exit(rank)
        self._all_exited.set()

    def _give_up(self) -> None:
        assert self._parent is not None
        self._parent.on_lost = self._all_gone
        self._parent.abandon()

    def _lost(self) -> None:
        self._parent_died = True
        self._all_gone()

    def _all_gone(self) -> None:
        for rank in self.all:
            if rank.pid is not None and rank.alive:
                self._exited(rank.pid, -signal.SIGKILL, time.monotonic())
