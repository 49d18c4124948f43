"""What `hpdaemon ctl` can ask of any daemon."""

import asyncio
import signal

from ..errors import CommandError
from ..protocol.cluster import Departure, LeaveRequest
from .control import Request
from .job import Job
from .node import Node


class Commands:
    def __init__(self, node: Node) -> None:
        self._node = node
        for name in ("status", "nudge", "stop", "restart", "stress", "diagnose", "quarantine", "release"):
            node.commands[name] = getattr(self, name)

    def _job(self) -> Job:
        if self._node.job is None:
            raise CommandError("No job is running.")
        return self._node.job

    async def status(self, request: Request) -> Request:
        return self._node.status.full()

    async def nudge(self, request: Request) -> Request:
        self._node.reread_quarantine()
        self._node.status.nudged()
        return self._node.status.full()

    async def stop(self, request: Request) -> Request:
        job = self._job()
        reason = f"Stopped by `hpdaemon ctl stop` on {self._node.settings.node}."
        job.leave(LeaveRequest(Departure.END, 128 + signal.SIGTERM, reason))
        await asyncio.wait([job.outcome])
        await job.closed.wait()
        return {"message": f"Stopped {job.spec.name}."}

    async def restart(self, request: Request) -> Request:
        if self._node.job is None and "start" in self._node.commands:
            return await self._node.commands["start"](request)
        job = self._job()
        job.restart()
        job.emit(
            "restart_asked", summary="Restarting on `hpdaemon ctl restart`. It does not count as a failure."
        )
        return {"message": f"Restarting {job.spec.name}."}

    async def stress(self, request: Request) -> Request:
        if (job := self._node.job) is None:
            if (results := await self._node.hardware.round()) is None:
                raise CommandError("The round gave way to a job or a quarantine.")
            return {"rounds": results}
        if job.ranks is None or job.ranks.step is None:
            raise CommandError(f"{job.spec.name} has no Python ranks running here to do a round.")
        job.tell_lead("stress")
        return {
            "message": f"The ranks of {job.spec.name} will run a round within a few steps; see its events."
        }

    async def diagnose(self, request: Request) -> Request:
        """A job's hang watcher answers in our place."""
        raise CommandError(f"{self._job().spec.name} has no ranks on this node to diagnose.")

    async def quarantine(self, request: Request) -> Request:
        self._node.quarantine(str(request.get("reason")))
        await self._node.hardware.gpus_closed()
        return {"message": self._node.refusal()}

    async def release(self, request: Request) -> Request:
        node = self._node
        if node.quarantined is None:
            return {"message": f"{node.settings.node} is not quarantined."}
        try:
            node.release(str(request.get("reason")))
        except OSError as error:
            raise CommandError(f"The quarantine cannot be lifted: {error}.") from None
        return {"message": f"Released {node.settings.node}."}
