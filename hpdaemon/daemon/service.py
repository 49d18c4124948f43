"""The daemon of `hpdaemon serve`: it runs HPD_COMMAND once, stays up, and checks the devices while idle.

It is a child of the keeper, and may be the successor of one that was killed or reloaded.
"""

import asyncio
import contextlib
import hashlib
import os
import signal
import socket
import time
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NoReturn

from ..build import build
from ..errors import CommandError
from ..keeper.client import KeeperClient
from ..launch.launcher import LOCKS
from ..protocol import keeper as messages
from ..protocol.cluster import EXIT_QUARANTINED, EXIT_STATE_NOT_WRITTEN, Departure, JobRecord, LeaveRequest
from ..settings import Settings
from ..ticks import tick
from . import control, reload, signals, state_folder
from .commands import Commands
from .daemon import Daemon
from .handover import Handover
from .job_state import job_handover
from .node import DISK_TIMEOUT_S
from .spec import JobSpec, Outcome
from .state_folder import SavedJob

# The fork server holds the lock until the ranks of a keeper that was killed are gone.
LOCK_TIMEOUT_S = 5.0

#: The arguments after the program for a keeper's daemon. The keeper adds the number of its socket.
DAEMON_ARGUMENTS = ["serve", "--daemon"]

_SERVE_LOCK = f"{LOCKS}serve"
_RELOAD_CALLER = "reload-caller"
# What job.json says until the last copy is whole.
_KILLED_IN_LAST_COPY = "The ranks succeeded, but the service was killed before it had seen their last copy."


@dataclass
class PendingReload:
    changes: reload.Changes
    waiting: reload.Waiting
    from_file: list[str]
    build: str  # of the daemon that left


@dataclass
class ServiceState:
    """What the next daemon needs, besides the running job's own state."""

    sources: reload.Sources
    job: SavedJob | None = None  # as job.json is, or is about to be
    last_job: dict[str, Any] | None = None
    stop_signals: tuple[str, ...] = ()  # those of the last job
    waiting: reload.Waiting = field(default_factory=reload.Waiting)
    reloading: PendingReload | None = None


def service_handover(keeper: KeeperClient) -> Handover[ServiceState]:
    return Handover(keeper, "service", ServiceState)


class Service:
    def __init__(
        self,
        settings: Settings,
        keeper: KeeperClient,
        state: ServiceState,
        command: list[str],
        read_command: Callable[[], JobSpec | None],
    ) -> None:
        """`command` runs this very build. `read_command` parses HPD_COMMAND, and may block."""
        self._settings = settings
        self._keeper = keeper
        self._state = state
        self._command = command
        self._read_command = read_command
        self._daemon = Daemon(settings, "serve", keeper)
        self._node = self._daemon.node
        self._digest = hashlib.sha256(
            f"{settings.job}\0{settings.command}".encode(errors="replace")
        ).hexdigest()
        self._written: SavedJob | None = None
        self._writing: asyncio.Task[None] | None = None
        self._running: asyncio.Task[None] | None = None
        self._held_back = False  # by a quarantine, until it is lifted
        self._closing = asyncio.Event()
        self._reloading = asyncio.Lock()
        self._stop_signals = {signal.SIGTERM, signal.SIGINT}

    async def run(self, spec: JobSpec | None) -> None:
        """`spec` is the job for the first daemon to start."""
        daemon, node, attached = self._daemon, self._node, self._keeper.attached
        if attached.predecessor is None:
            await self._take_state_folder()
        Commands(daemon)
        daemon.commands |= {"start": self._on_start, "reload": self._on_reload}
        daemon.status.last = self._state.last_job
        node.on_change.append(self._on_change)
        if spec is not None:
            self._state.stop_signals = spec.launch.stop_signals
        self._stop_signals = signals.handle(daemon, self._state.stop_signals, self._on_signal)
        async with daemon.running(attaching=attached.predecessor is not None):
            node.spawn("heartbeat", self._stay_alive())
            idle_rounds = node.spawn("idle rounds", self._idle_rounds())
            if attached.predecessor is None:
                node.emit("daemon_started", cause="start", build=build(), summary=self._begin(spec))
            else:
                await self._attach()
            self._say_ready()
            self._on_change()
            self._keeper.tell(messages.Notify("READY=1"))
            self._answer_reload()
            await self._closing.wait()
            if self._running is not None:
                await self._running
            idle_rounds.cancel()
            await asyncio.wait([idle_rounds, *filter(None, [self._writing])], timeout=DISK_TIMEOUT_S)
            self._keeper.tell(messages.Quit())

    async def _take_state_folder(self) -> None:
        folder, deadline = self._settings.state_dir, time.monotonic() + LOCK_TIMEOUT_S
        try:
            state_folder.prepare(folder)
            while (held := state_folder.lock(folder / "daemons" / "serve.lock")) is None:
                if time.monotonic() > deadline:
                    raise CommandError(
                        f"Another `hpdaemon serve` uses {folder}. Stop it, or set HPD_STATE_DIR."
                    )
                await asyncio.sleep(0.05)
        except OSError as error:
            raise state_folder.unwritable(folder, error) from None
        self._keeper.hold(_SERVE_LOCK, held)
        self._state.job = self._written = state_folder.load_job(folder)
        service_handover(self._keeper).save(self._state)
        state_folder.advertise(folder)

    # The keeper

    def _say_ready(self) -> None:
        settings, command = self._settings, [*self._command, *DAEMON_ARGUMENTS]
        stop_signals = sorted(map(int, self._stop_signals))
        self._keeper.tell(
            messages.Ready(command, dict(os.environ), stop_signals, settings.watchdog, settings.lease)
        )

    async def _stay_alive(self) -> None:
        while True:
            await tick(min(messages.ALIVE_EVERY_S, self._settings.watchdog / 4))
            self._keeper.tell(messages.Alive())

    async def _attach(self) -> None:
        attached = self._keeper.attached
        if self._state.job is not None:  # the daemon before may not have got to write it
            self._save(self._state.job)
        if (running := job_handover(self._node).load()) is not None:
            self._supervise(running.spec, self._daemon.resume(running))
            assert self._daemon.job is not None
            await self._daemon.job.attached()
            doing = f"{running.spec.name} goes on."
        else:
            self._node.spawn("start", self._begin_later())
            doing = "No job was running."
        self._daemon.hardware.quarantine_if_due()
        if self._state.reloading is None or attached.reload_error is not None:
            how = attached.predecessor
            if attached.reload_error is not None:
                how = f"{attached.reload_error} after a reload, so the old code and settings are back"
            summary = f"The daemon before this one {how}. {doing}"
            self._node.emit("daemon_started", "warning", cause="crash", build=build(), summary=summary)
        else:
            summary = " ".join(["Reloaded.", doing, *self._state.reloading.changes.sentences()])
            self._node.emit("daemon_started", cause="reload", build=build(), summary=summary)

    # The job

    @property
    def _saved(self) -> SavedJob:
        """The record of the job that HPD_COMMAND names."""
        saved = self._state.job
        return saved if saved is not None and saved.command == self._digest else SavedJob(self._digest)

    def _begin(self, spec: JobSpec | None) -> str:
        """Start the job, unless it has finished or must wait."""
        node, saved = self._node, self._saved
        if spec is None:
            return "HPD_COMMAND is not set, so there is no job to run."
        if saved.exit_code is not None:
            self._remember(spec, saved.exit_code, saved.reason)
            ended = f"{spec.name} has finished with exit code {saved.exit_code}."
            return f"{ended} `hpdaemon ctl start` runs it again."
        if node.quarantined is not None:
            self._held_back = True
            node.emit("job_refused", reason=node.quarantined, summary=node.refusal())
            return f"{spec.name} starts once the node is released."
        self._start(spec)
        return f"Starting {spec.name}."

    async def _begin_later(self) -> None:
        """`_begin`, without making the caller wait while HPD_COMMAND is checked."""
        if self._saved.exit_code is None:
            try:
                spec = await asyncio.to_thread(self._read_command)
            except CommandError as error:
                self._node.emit("local_trouble", "error", summary=f"The job cannot be started. {error}")
            else:
                if self._daemon.job is None and self._saved.exit_code is None:
                    self._begin(spec)

    def _start(self, spec: JobSpec) -> None:
        self._held_back = False
        if not self._closing.is_set():
            self._save(self._saved)
            self._supervise(spec, self._daemon.begin(spec, self._saved.record))
            self._say_ready()

    def _supervise(self, spec: JobSpec, running: Awaitable[Outcome]) -> None:
        job = self._daemon.job
        assert job is not None
        job.outcome.add_done_callback(lambda _: self._on_change())
        self._state.stop_signals = spec.launch.stop_signals
        self._stop_signals = signals.handle(self._daemon, spec.launch.stop_signals, self._on_signal)

        async def supervise() -> None:
            try:
                outcome = await running
            except Exception as error:
                self._node.exit_for_bug("job loop", error)
                raise
            self._save_progress(job.report.record, outcome)
            self._remember(spec, outcome.exit_code, outcome.reason)
            job_handover(self._node).clear()
            if not outcome.finished and outcome.exit_code == EXIT_QUARANTINED:
                self._held_back = True

        self._running = asyncio.create_task(supervise())

    def _remember(self, spec: JobSpec, exit_code: int, reason: str) -> None:
        self._state.last_job = {"job": spec.name, "exit_code": exit_code, "reason": reason}
        self._daemon.status.last = self._state.last_job
        service_handover(self._keeper).save(self._state)

    def _save_progress(self, record: JobRecord, outcome: Outcome | None) -> None:
        assert self._state.job is not None, "`_start` has saved it"
        saved = replace(self._state.job, record=record)
        if outcome is not None and outcome.finished:
            saved = replace(saved, exit_code=outcome.exit_code, reason=outcome.reason)
        self._save(saved)

    def _save(self, saved: SavedJob) -> None:
        if saved != self._state.job:
            self._state.job = saved
            service_handover(self._keeper).save(self._state)
        if saved != self._written and (self._writing is None or self._writing.done()):
            self._writing = self._node.spawn("writer of job.json", self._write())

    async def _write(self) -> None:
        """A slow disk holds up no restart."""
        while (saved := self._state.job) is not None and saved != self._written:
            self._written = saved
            try:
                await asyncio.to_thread(state_folder.save_job, self._settings.state_dir, saved)
            except OSError as error:
                summary = f"The job's state cannot be saved ({error}). A restarted service may run it again."
                self._node.emit("state_not_saved", summary=summary)

    def _on_change(self) -> None:
        if (job := self._daemon.job) is not None:
            ended = job.outcome.done() and not job.outcome.cancelled() and job.outcome.exception() is None
            outcome = job.outcome.result() if ended else None
            if outcome is not None and not outcome.exit_code and self._settings.snapshot_dir is not None:
                outcome = replace(outcome, exit_code=EXIT_STATE_NOT_WRITTEN, reason=_KILLED_IN_LAST_COPY)
            self._save_progress(job.report.record, outcome)
        elif self._held_back and self._node.quarantined is None:
            self._held_back = False
            self._node.spawn("start", self._begin_later())
        self._keeper.tell(messages.Notify(f"STATUS={self._daemon.status.sentence()}"))

    def _on_signal(self, number: signal.Signals) -> None:
        self._keeper.tell(messages.Notify("STOPPING=1"))
        self._closing.set()
        if self._daemon.job is not None:
            reason = f"The daemon on {self._settings.node} was stopped by {number.name}."
            self._daemon.job.leave(LeaveRequest(Departure.PAUSE, 128 + number, reason), number)

    async def _on_start(self, request: control.Request) -> control.Reply:
        daemon = self._daemon
        spec = await asyncio.to_thread(self._read_command) if daemon.job is None else None
        if daemon.job is not None:
            raise CommandError(f"{daemon.job.spec.name} is already {daemon.job.state}.")
        if spec is None:
            raise CommandError("HPD_COMMAND is not set, so there is no job to start.")
        if self._node.quarantined is not None:
            raise CommandError(self._node.refusal())
        if self._saved.exit_code is not None:
            self._save(SavedJob(self._digest))
        self._start(spec)
        return {"message": f"Starting {spec.name}."}

    async def _idle_rounds(self) -> None:
        daemon, every = self._daemon, self._settings.stress_idle_every
        while every:
            await asyncio.sleep(every)
            with contextlib.suppress(OSError):
                idle = daemon.job is None and not await daemon.status.neighbours_busy() and daemon.job is None
                if idle and self._node.quarantined is None:  # a round would block the reset of a GPU
                    await daemon.hardware.round()

    # Reloading: this daemon exits as if it had been killed, and the next one answers the caller.

    async def _on_reload(self, request: control.Request) -> NoReturn:
        if self._reloading.locked():
            raise CommandError("Another reload is under way.")
        async with self._reloading:
            sources = self._state.sources
            try:
                wanted, from_file = await self._new_environment(request)
                new_job = reload.Changes.between(os.environ, wanted).next_job
                await reload.check(sources.program, wanted, job_too=bool(new_job))
            except CommandError as error:
                self._node.emit("reload_refused", summary=f"The old code and settings stay. {error}")
                raise type(error)(f"{error} Nothing was reloaded.") from None
            job = self._daemon.job
            if self._closing.is_set() or (job is not None and job.state == "stopping"):
                raise CommandError("The job is stopping. Reload once it has ended.")
            if job is None:
                changes, waiting = reload.Changes.between(os.environ, wanted).at_once(), reload.Waiting()
            else:
                changes = reload.Changes.between(in_force := self._state.waiting.in_force(job.report), wanted)
                waiting = reload.Waiting.of(changes, in_force, job.report)
            await self._daemon.status.hand_over(same_broker="HPD_MQTT_URL" not in changes.now)
            self._state.reloading = PendingReload(changes, waiting, from_file, build())
            service_handover(self._keeper).save(self._state)
            self._keeper.hold(_RELOAD_CALLER, os.dup(request.connection.fileno()))
            self._keeper.tell(
                messages.Replace([*sources.program, *DAEMON_ARGUMENTS], reload.without_next_start(wanted))
            )
            if self._closing.is_set():  # a stop signal has come meanwhile, and the next daemon must get it
                os.kill(self._keeper.pid, signal.SIGTERM)
            self._node.events.log.close()
            os._exit(0)

    async def _new_environment(self, request: control.Request) -> tuple[dict[str, str], list[str]]:
        """Beside a file, only systemd's own call may bring settings: a shell may have stray ones."""
        sources = self._state.sources
        counts = request.is_from_owner() and (
            sources.env_file is None or request.main_pid == str(self._keeper.pid)
        )
        try:
            async with asyncio.timeout(DISK_TIMEOUT_S):
                return await asyncio.to_thread(sources.reread, request.settings if counts else {})
        except TimeoutError:
            raise CommandError(f"{sources.env_file} cannot be read: its disk does not answer.") from None

    def _answer_reload(self) -> None:
        attached, pending, self._state.reloading = self._keeper.attached, self._state.reloading, None
        if pending is None:
            service_handover(self._keeper).save(self._state)
            return
        reply: control.Reply
        if attached.reload_error is not None or attached.predecessor:
            how = attached.reload_error or attached.predecessor
            reply = {"error": f"The new daemon {how}, so the old code and settings are back. See the log."}
        else:
            self._state.sources.from_file, self._state.waiting = pending.from_file, pending.waiting
            code = "the same code" if pending.build == build() else f"{build()}, after {pending.build}"
            lines = [f"Reloaded, with {code}.", *pending.changes.sentences()]
            ranks = self._daemon.status.versions()["ranks"]
            if ranks not in (None, build()):
                lines.append(f"The ranks keep {ranks} until the next generation.")
            reply = {"message": "\n".join(lines), "build": build(), "changed": asdict(pending.changes)}
        service_handover(self._keeper).save(self._state)
        if (caller := self._keeper.held.get(_RELOAD_CALLER)) is not None:
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(caller)) as connection:
                connection.send(control.line_of(reply), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
            self._keeper.release(_RELOAD_CALLER)
