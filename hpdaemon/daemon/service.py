"""`hpdaemon serve`: it runs HPD_COMMAND once, stays up, and checks the devices while it is idle."""

import asyncio
import contextlib
import hashlib
import signal
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from ..errors import CommandError
from ..protocol.cluster import EXIT_QUARANTINED, Departure, JobRecord, LeaveRequest
from ..settings import Settings
from ..telemetry import notify
from . import control, signals, state_folder
from .commands import Commands
from .job import Outcome
from .node import Node
from .spec import JobSpec

# The ranks' parent holds the lock until the ranks of a daemon that was killed are gone.
LOCK_TIMEOUT_S = 5.0


class Service:
    def __init__(
        self, settings: Settings, spec: JobSpec | None, recheck: Callable[[], JobSpec | None]
    ) -> None:
        """`recheck` reads the command again: its script may have come or gone since `spec` was made."""
        self._settings = settings
        self._spec = spec
        self._recheck = recheck
        self._node = Node(settings, "serve")
        digest = hashlib.sha256(f"{settings.job}\0{settings.command}".encode(errors="replace")).hexdigest()
        self._saved = state_folder.SavedJob(digest)
        self._writer = ThreadPoolExecutor(1)  # in order, and a slow disk holds up no restart
        self._running: asyncio.Task[None] | None = None
        self._held_back = False  # by a quarantine, until it is lifted
        self._closing = asyncio.Event()

    async def run(self) -> None:
        node, folder = self._node, self._settings.state_dir
        state_folder.prepare(folder)
        await self._lock()
        if (saved := state_folder.load_job(folder)) is not None and saved.command == self._saved.command:
            self._saved = saved
        state_folder.advertise(folder)
        Commands(node)
        node.commands["start"] = self._on_start
        node.on_change.append(self._on_change)
        signals.handle(node, self._spec.launch.stop_signals if self._spec else (), self._on_signal)
        async with node.running():
            chores = [asyncio.create_task(notify.feed_watchdog()), asyncio.create_task(self._idle_rounds())]
            node.emit("daemon_started", summary=self._begin())
            self._on_change()
            notify.send("READY=1")
            await self._closing.wait()
            if self._running is not None:
                await self._running
            for chore in chores:
                chore.cancel()
            await asyncio.gather(*chores, return_exceptions=True)
            await asyncio.to_thread(self._writer.shutdown)

    async def _lock(self) -> None:
        folder = self._settings.state_dir
        deadline = time.monotonic() + LOCK_TIMEOUT_S
        while (held := state_folder.lock(folder / "daemons" / "serve.lock")) is None:
            if time.monotonic() > deadline:
                raise CommandError(f"Another `hpdaemon serve` uses {folder}. Stop it, or set HPD_STATE_DIR.")
            await asyncio.sleep(0.05)
        self._node.held.append(held)

    def _begin(self) -> str:
        if self._spec is None:
            return "HPD_COMMAND is not set, so there is no job to run."
        if self._saved.exit_code is not None:
            self._remember(self._spec, self._saved.exit_code, self._saved.reason)
            ended = f"{self._spec.name} has finished with exit code {self._saved.exit_code}."
            return f"{ended} `hpdaemon ctl start` runs it again."
        if self._node.quarantined is not None:
            self._held_back = True
            self._node.emit(
                "job_refused", "error", reason=self._node.quarantined, summary=self._node.refusal()
            )
            return f"{self._spec.name} starts once the node is released."
        self._start(self._spec)
        return f"Starting {self._spec.name}."

    def _start(self, spec: JobSpec) -> None:
        self._held_back = False
        if not self._closing.is_set():
            self._running = asyncio.create_task(
                self._supervise(spec, self._node.begin(spec, self._saved.record))
            )
            self._running.add_done_callback(lambda task: self._closing.set() if task.exception() else None)

    async def _supervise(self, spec: JobSpec, running: Awaitable[Outcome]) -> None:
        job = self._node.job
        assert job is not None
        job.outcome.add_done_callback(lambda _: self._on_change())
        outcome = await running
        self._save(replace(self._saved, record=job.report.record), outcome)
        self._remember(spec, outcome.exit_code, outcome.reason)
        self._held_back = not outcome.finished and outcome.exit_code == EXIT_QUARANTINED

    def _remember(self, spec: JobSpec, exit_code: int, reason: str) -> None:
        self._node.status.last = {"job": spec.name, "exit_code": exit_code, "reason": reason}

    def _save(self, saved: state_folder.SavedJob, outcome: Outcome | None = None) -> None:
        if outcome is not None and outcome.finished:
            saved = replace(saved, exit_code=outcome.exit_code, reason=outcome.reason)
        if saved == self._saved:
            return
        self._saved = saved

        def written(write: asyncio.Future[None]) -> None:
            if not write.cancelled() and (error := write.exception()) is not None:
                summary = f"The job's state cannot be saved ({error}). A restarted daemon may run it again."
                self._node.emit("state_not_saved", "error", summary=summary)

        loop = asyncio.get_running_loop()
        loop.run_in_executor(
            self._writer, state_folder.save_job, self._settings.state_dir, saved
        ).add_done_callback(written)

    def _on_change(self) -> None:
        node = self._node
        if (job := node.job) is not None:
            ended = job.outcome.done() and not job.outcome.cancelled() and job.outcome.exception() is None
            self._save(
                replace(self._saved, record=job.report.record), job.outcome.result() if ended else None
            )
        elif self._held_back and node.quarantined is None and self._spec is not None:
            self._start(self._spec)
        notify.send(f"STATUS={node.status.sentence()}")

    def _on_signal(self, number: signal.Signals) -> None:
        notify.send("STOPPING=1")
        self._closing.set()
        if self._node.job is not None:
            reason = f"The daemon on {self._settings.node} was stopped by {number.name}."
            self._node.job.leave(LeaveRequest(Departure.PAUSE, 128 + number, reason), number)

    async def _on_start(self, request: control.Request) -> control.Request:
        node = self._node
        self._spec = await asyncio.to_thread(self._recheck) if node.job is None else self._spec
        if node.job is not None:
            raise CommandError(f"{node.job.spec.name} is already {node.job.state}.")
        if self._spec is None:
            raise CommandError("HPD_COMMAND is not set, so there is no job to start.")
        if node.quarantined is not None:
            raise CommandError(node.refusal())
        if self._saved.exit_code is not None:
            self._save(state_folder.SavedJob(self._saved.command, JobRecord()))
        self._start(self._spec)
        return {"message": f"Starting {self._spec.name}."}

    async def _idle_rounds(self) -> None:
        node, every = self._node, self._settings.stress_idle_every
        while every:
            await asyncio.sleep(every)
            with contextlib.suppress(OSError):
                idle = node.job is None and not await node.status.neighbours_busy() and node.job is None
                if idle and node.quarantined is None:  # a round would block the reset of a GPU
                    await node.hardware.round()
