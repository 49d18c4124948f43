"""`--exit-barrier-timeout`: a node whose ranks have all succeeded waits only so long for the other nodes."""

from __future__ import annotations

import asyncio

from ...launch.ranks import Ranks
from ...protocol.cluster import Note, Phase
from ..job import Outcome
from .base import Watcher

TOPIC = "exit_barrier"
ASK_EVERY_S = 1.0


class ExitBarrier(Watcher):
    """The node asks first: a lead that had missed its success would take it for lost, and stop the job.

    The lead itself stays, since the other nodes' ranks are stopped without it. So does `serve`.
    """

    async def after(self, ranks: Ranks) -> None:
        job = self.job
        wait_s = job.spec.launch.exit_barrier_timeout_s
        if wait_s is None or not ranks.succeeded or job.leading is not None or job.node.mode != "run":
            return
        while True:
            await asyncio.wait([job.outcome], timeout=wait_s)
            if job.outcome.done() or job.report.ran != ranks.place.generation:
                return
            job.tell_lead(TOPIC)
            wait_s = ASK_EVERY_S

    def on_note(self, note: Note, sender: str | None) -> None:
        job = self.job
        if note.topic != TOPIC:
            return
        if sender is None:
            reason = "This node's ranks exited with code 0, and the others outlasted --exit-barrier-timeout."
            job.end(Outcome(0, reason, finished=False))
        elif job.leading is not None and job.leading.lead.order.phase is Phase.RUN:
            job.leading.send(sender, note)
