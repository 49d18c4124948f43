"""How long a node that leaves a job stays, so that the lead hears why."""

import asyncio
import time
from typing import Protocol

from ..protocol.cluster import EXIT_QUARANTINED, Departure, LeaveRequest, Order, Phase, Report
from .node import Node
from .spec import JobSpec

#: A quarantined node tries for this long. The others would wait for it, and may not know of its verdict.
TELL_OF_QUARANTINE_S = 60.0
POLL_S = 0.02


class Leaving(Protocol):
    node: Node
    spec: JobSpec
    order: Order | None
    leadless_since: float
    asked_to_leave_again: bool

    @property
    def report(self) -> Report: ...

    @property
    def leads(self) -> bool: ...


async def until_heard(job: Leaving, request: LeaveRequest) -> None:
    """Call it once the node has no ranks. The lead may end the whole job meanwhile."""
    if request.exit_code == EXIT_QUARANTINED and job.spec.rendezvous.backend != "alone":
        await _until_quarantine_is_heard(job)
        return
    rules = job.spec.membership
    # The other nodes' ranks get their time too.
    deadline = time.monotonic() + job.spec.launch.shutdown_timeout_s + rules.node_timeout_s
    # A lead that is between two daemons must hear of it too, unless this node is expected back anyway.
    relinks = job.node.mode == "serve" and job.report.ran >= 0 and request.kind is not Departure.PAUSE
    relink_s = rules.node_timeout_s if relinks else 0.0
    while time.monotonic() < min(deadline, job.leadless_since + relink_s):
        await asyncio.sleep(POLL_S)
        # Only the lead's FINISH shows that the whole job has ended.
        if request.kind is not Departure.END and _lets_go(job.order):
            return


async def _until_quarantine_is_heard(job: Leaving) -> None:
    rules = job.spec.membership
    deadline = time.monotonic() + min(TELL_OF_QUARANTINE_S, rules.join_timeout_s)
    while not job.asked_to_leave_again and (job.leads or time.monotonic() < deadline):
        await asyncio.sleep(POLL_S)
        linked = job.leadless_since > time.monotonic()
        # A lead that the job cannot do without stays until it has ended the job.
        if linked and _lets_go(job.order) and (rules.outlives_lead or not job.leads):
            return


def _lets_go(order: Order | None) -> bool:
    return order is not None and (order.phase is Phase.WAIT or order.assignment is None)
