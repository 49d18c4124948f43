"""One daemon process: its events, its control socket, its quarantine, and the job that it runs, if any."""

import asyncio
import contextlib
import os
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable
from socket import gethostname
from typing import Any

from ..errors import CommandError
from ..keeper.interface import Keeper
from ..protocol.cluster import EXIT_QUARANTINED, Departure, JobRecord, LeaveRequest
from ..protocol.events import shorten
from ..settings import Settings
from . import control, state_folder
from .console import Console
from .events import Events
from .hardware import Hardware
from .job import Job, Outcome
from .spec import JobSpec
from .status import Status
from .wiring import find_lead, watchers_for

Command = Callable[[control.Request], Awaitable[control.Request]]


class Node:
    def __init__(self, settings: Settings, mode: str) -> None:
        self.settings = settings
        self.mode = mode
        self.keeper = Keeper()
        self.events = Events(settings, self.keeper)
        self.console = Console(self.events.log, settings.node, tagged=mode == "serve")
        self.job: Job | None = None
        self.hardware = Hardware(self)
        self.status = Status(self)
        #: Why this node takes no job, if it does not.
        self.quarantined = state_folder.known_quarantine(settings)
        #: What the control socket answers, by name.
        self.commands: dict[str, Command] = {}
        self.on_change: list[Callable[[], None]] = []
        #: Locks that must stay held until the last rank is gone, even if this daemon is killed.
        self.held: list[int] = []
        self._change_pending = False

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        state_folder.prepare(self.settings.state_dir)
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(self.events.log.close)
            stack.callback(self.console.close)
            await stack.enter_async_context(self.status.publishing())
            self.status.socket = await stack.enter_async_context(
                control.listening(self.settings.state_dir, self._answer)
            )
            stack.callback(asyncio.create_task(self.hardware.watch()).cancel)
            yield

    def emit(self, event: str, level: str | None = None, /, **fields: Any) -> None:
        """An event of the node, which belongs to its job if it has one."""
        if self.job is not None:
            self.job.emit(event, level, **fields)
        else:
            self.events.emit(event, level, fields)

    def changed(self) -> None:
        """Something in the status may have changed. Listeners hear of it once, after the urgent work."""
        if not self._change_pending:
            self._change_pending = True
            asyncio.get_running_loop().call_later(0.05, self._tell_listeners)

    def begin(self, spec: JobSpec, record: JobRecord) -> Awaitable[Outcome]:
        """Make it this node's job at once. The result runs it, and must be awaited."""
        identity, held = self._identity(spec)
        self.console.job = spec.name
        self.job = job = Job(self, spec, identity, record, held + self.held)
        job.watchers += watchers_for(job)

        async def run() -> Outcome:
            try:
                return await job.run(find_lead, self.hardware.before_job())
            finally:
                for descriptor in held:
                    os.close(descriptor)
                self.job = None
                job.closed.set()
                self.changed()

        self.changed()
        return run()

    def refusal(self) -> str:
        return f"{self.settings.node} is quarantined: {self.quarantined} `hpdaemon ctl release` lifts that."

    def quarantine(self, reason: str, *, ours: bool = True) -> None:
        """Take no job from now on, and leave the present one. Not `ours`: another daemon has recorded it."""
        if self.quarantined is not None:
            return
        self.quarantined = reason = shorten(reason, 2000)
        if ours:
            self.emit("node_quarantined", "error", reason=reason)
            try:
                state_folder.quarantine(self.settings.state_dir, reason)
            except OSError as error:
                summary = f"The quarantine cannot be saved ({error.strerror}), and ends with this daemon."
                self.emit("state_not_saved", "error", summary=summary)
            self.status.nudge_neighbours()
        if self.job is not None:
            self.job.leave(LeaveRequest(Departure.LEAVE, EXIT_QUARANTINED, self.refusal()))
        self.changed()

    def release(self, reason: str) -> None:
        state_folder.release(self.settings.state_dir)
        self.emit("node_released", reason=reason)
        self.quarantined = None
        self.reread_quarantine()
        self.status.nudge_neighbours()

    def reread_quarantine(self) -> None:
        reason = state_folder.known_quarantine(self.settings)
        if reason is not None:
            self.quarantine(reason, ours=False)
        self.quarantined = reason
        self.changed()

    async def _answer(self, request: control.Request) -> control.Request:
        command = self.commands.get(str(request.get("command")))
        if command is None:
            raise CommandError(
                f"This daemon, started by `hpdaemon {self.mode}`, cannot {request.get('command')}."
            )
        return await command(request)

    def _tell_listeners(self) -> None:
        self._change_pending = False
        for listener in self.on_change:
            listener()

    def _identity(self, spec: JobSpec) -> tuple[str, list[int]]:
        """A name that no other daemon of the job has, and that this one has again after a restart."""
        rendezvous = spec.rendezvous
        if rendezvous.backend in ("alone", "static"):
            return f"node-rank-{rendezvous.node_rank or 0}", []
        home = zlib.crc32(f"{gethostname()} {self.settings.state_dir}".encode(errors="replace"))
        name = zlib.crc32(self.settings.node.encode())
        folder, slot = self.settings.state_dir / "daemons", 0
        while (held := state_folder.lock(folder / f"slot-{name:08x}-{slot}.lock")) is None:
            slot += 1  # daemons may share a machine, a name and a state folder
        return f"{self.settings.node}/{home:08x}.{slot}", [held]
