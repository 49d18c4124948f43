"""`hpdaemon run`: one job, and the daemon ends with it."""

import signal

from ..protocol.cluster import EXIT_QUARANTINED, Departure, JobRecord, LeaveRequest
from ..settings import Settings
from . import signals
from .commands import Commands
from .node import Node
from .spec import JobSpec


async def run(spec: JobSpec, settings: Settings) -> int:
    node = Node(settings, "run")
    Commands(node)
    stopped_by: list[signal.Signals] = []
    # A job with a fixed list of nodes cannot go on without this one.
    kind = Departure.END if spec.rendezvous.backend in ("alone", "static") else Departure.LEAVE

    def stop(number: signal.Signals) -> None:
        stopped_by.append(number)
        if node.job is not None:
            node.job.leave(
                LeaveRequest(kind, 128 + number, f"Stopped by {number.name} on {settings.node}."), number
            )

    signals.handle(node, spec.launch.stop_signals, stop)
    async with node.running():
        if node.quarantined is not None:
            node.emit("job_refused", "error", reason=node.quarantined, summary=node.refusal())
            return EXIT_QUARANTINED
        if stopped_by:
            return 128 + stopped_by[0]
        return (await node.begin(spec, JobRecord())).exit_code
