"""`--exit-barrier-timeout`: a node whose ranks have all succeeded waits only so long for the other nodes."""

import asyncio

from ...launch.spec import Placement
from ...protocol.cluster import Phase
from ..spec import Outcome
from .base import JobView, Topic, Watcher

MAY_LEAVE = Topic("exit_barrier", type(None))
ASK_EVERY_S = 1.0


class ExitBarrier(Watcher):
    """The node asks first: a lead that had missed its success would take it for lost, and stop the job.

    The lead itself stays, since the other nodes' ranks are stopped without it. So does `serve`.
    """

    def __init__(self, job: JobView) -> None:
        super().__init__(job)
        self.from_nodes(MAY_LEAVE, self._allow)
        self.from_lead(MAY_LEAVE, self._leave)

    async def after(self, place: Placement) -> None:
        job = self.job
        wait_s = job.spec.launch.exit_barrier_timeout_s
        if wait_s is None or not job.report.succeeded or job.lead is not None or job.node.mode != "run":
            return
        while True:
            await asyncio.wait([job.outcome], timeout=wait_s)
            if job.outcome.done() or job.report.ran != place.generation:
                return
            job.tell_lead(MAY_LEAVE, None)
            wait_s = ASK_EVERY_S

    def _allow(self, _: None, sender: str) -> None:
        if self.job.lead is not None and self.job.lead.order.phase is Phase.RUN:
            self.job.tell_nodes(MAY_LEAVE, None, only=sender)

    def _leave(self, _: None) -> None:
        reason = "This node's ranks exited with code 0, and the others outlasted --exit-barrier-timeout."
        self.job.end(Outcome(0, reason, finished=False))
