"""Whether a job can go on without a node that leaves."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import inf

from ..protocol.cluster import EXIT_QUARANTINED, Departure, LeaveRequest, Report
from .membership import MembershipRules

#: How long a quarantined lead waits for the other nodes, to tell them that the job cannot start.
AWAIT_OTHERS_S = 60.0

_NO_OTHER = "The job has no other node to go on with."


@dataclass(frozen=True)
class Refusal:
    """A node came to say that it is quarantined."""

    name: str
    reason: str
    since: float


def ends_job(report: Report) -> bool:
    return report.leave_request is not None and report.leave_request.kind is Departure.END


def why_needed(rules: MembershipRules, who: str, staying: int, *, leads: bool) -> str | None:
    """Why the job cannot go on without the nodes named in `who`, if it cannot."""
    if not staying:
        return _NO_OTHER
    if not rules.size_for(staying):
        return f"Without {who} the job has {staying} of the {rules.sizes[0]} nodes that it needs."
    if leads and not rules.outlives_lead:
        return f"{who} leads the job, and only a job on etcd can go on without its lead."
    return None


def why_job_ends(rules: MembershipRules, request: LeaveRequest, needed_because: str | None) -> str | None:
    """None if the job goes on."""
    if request.kind is Departure.END:
        return request.reason
    replaceable = rules.outlives_lead and request.exit_code != EXIT_QUARANTINED  # on etcd another may come
    if not needed_because or replaceable:
        return None
    all_were_stopped = needed_because == _NO_OTHER and request.exit_code > 128  # as by a scheduler
    return request.reason if all_were_stopped else f"{request.reason} {needed_because}"


def why_never_enough(
    rules: MembershipRules, refusals: Mapping[str, Refusal], staying: int, lead: str, now: float
) -> str | None:
    """Why the job ends before it has its nodes, because some that came for it are quarantined."""
    if not refusals or rules.join_timeout_s == inf:
        return None
    waited_s = now - max(refusal.since for refusal in refusals.values())
    came = staying + len(refusals)
    lacks_lead = lead in refusals and not rules.outlives_lead
    if lacks_lead:  # the others can only be told once they have come
        over = came >= rules.sizes[-1] or waited_s >= min(AWAIT_OTHERS_S, rules.join_timeout_s)
    else:  # a spare may be about to come
        last_call_s = min(rules.last_call_s, rules.join_timeout_s / 2)
        over = staying < rules.sizes[0] <= came and waited_s >= last_call_s
    if not over:
        return None
    named = list(refusals.values())[:8]
    needed = why_needed(rules, ", ".join(each.name for each in named), staying, leads=lacks_lead)
    return f"{named[0].reason} {needed}"
