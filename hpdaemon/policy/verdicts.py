"""The lead hears of every verdict of corruption once, even if another fault or a restart came first."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ..protocol.cluster import EXIT_QUARANTINED, Fault, JobRecord, Report
from . import incident

REMEMBERED = 64


def first_among(reports: Iterable[Report]) -> Fault | None:
    """One that names a rank, if there is one."""
    faults = [report.fault for report in reports if report.fault and report.fault.cause == "sdc"]
    return min(faults, key=lambda fault: not fault.culprits, default=None)


def noted(record: JobRecord, generation: int) -> JobRecord:
    return replace(record, corrupt=(*record.corrupt, generation)[-REMEMBERED:])


def is_late(report: Report, record: JobRecord) -> bool:
    """Whether it holds a verdict on a generation that was concluded without one."""
    if report.fault is None or report.fault.cause != "sdc" or report.record.run != record.run:
        return False
    return (report.ran, True) <= record.age and report.ran not in record.corrupt


def late_incident(report: Report) -> dict[str, Any]:
    assert report.fault is not None
    is_culprit = report.leave_request is not None and report.leave_request.exit_code == EXIT_QUARANTINED
    action = f"{report.name} was out of reach at the time. "
    if "restore_id" in report.fault.evidence:
        action += "Whatever was trained from suspect state is undone."
    else:
        action += "Nothing is undone: if the job resumed from a checkpoint of those steps, it is suspect too."
    fields = incident.fields(report.fault, [report.name] * is_culprit, action, many_nodes=True)
    return fields | {"step": report.step, "generation": report.ran}
