"""Whether a job can go on without a node that leaves."""

from ..protocol.cluster import EXIT_QUARANTINED, Departure, LeaveRequest, Report
from .membership import MembershipRules


def ends_job(report: Report) -> bool:
    return report.leave_request is not None and report.leave_request.kind is Departure.END


def why_needed(rules: MembershipRules, who: str, staying: int, *, leads: bool) -> str | None:
    """Why the job cannot go on without the nodes named in `who`, if it cannot."""
    if not staying:
        return "The job has no other node to go on with."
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
    return f"{request.reason} {needed_because}" if needed_because and not replaceable else None
