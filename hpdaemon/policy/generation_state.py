"""What the lead knows of the newest generation: its members, and how each of them ended."""

from dataclasses import dataclass, field, replace

from ..protocol.cluster import Activity, Assignment, Certainty, Fault, Order, Phase, Report
from . import incident
from .transitions import Trigger

# A rank that fails in `finally: destroy_process_group()` lets its peers fail first. Signalling it at once
# would lose its traceback, so a fault that only follows from another waits this long for the original.
SETTLE_S = 2.0


@dataclass
class GenerationState:
    assignments: dict[str, Assignment] = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)
    awaited: set[str] = field(default_factory=set)  # members that have yet to reap their ranks
    lost: dict[str, float] = field(default_factory=dict)  # members, since when
    last_reports: dict[str, Report] = field(default_factory=dict)  # kept when a member leaves
    failed: dict[str, None] = field(default_factory=dict)  # members, in the order in which they said so
    declared: Fault | None = None
    stop_at: float | None = None  # when the wait for an original fault ends

    def heard(self, report: Report, order: Order, now: float) -> Trigger | None:
        """Take in a member's report. Returns why the generation must stop, if it must."""
        node = report.node
        if report.incarnation != self.assignments[node].incarnation:  # its ranks ended with its keeper
            return Trigger.NODE_LOST if self.lose(node, now) else None
        if node in self.awaited:
            self.lost.pop(node, None)
        if report.ran != order.record.generation:  # it has not started its ranks
            if report.leave_request:
                self.last_reports[node] = replace(report, fault=None, succeeded=False, stepped=False)
                self.awaited.discard(node)
                return Trigger.REQUEST
            if report.record.age >= order.record.age and order.phase is Phase.STOP:
                self.awaited.discard(node)
            return None
        self.last_reports[node] = report
        reaped = report.activity in (Activity.READY, Activity.PREPARING)
        if reaped:
            self.awaited.discard(node)
        if report.fault:
            self.failed.setdefault(node)
            secondary = report.fault.certainty >= Certainty.CIRCUMSTANTIAL
            if not secondary or self.lost or reaped or report.leave_request:
                return Trigger.FAULT
            self.stop_at = self.stop_at or now + SETTLE_S
        elif report.leave_request or report.restart_asked:
            return Trigger.REQUEST
        elif reaped and not report.succeeded:
            return Trigger.FAULT
        return None

    def lose(self, node: str, since: float) -> bool:
        """Returns whether the node may still have ranks of this generation."""
        if node in self.awaited:
            self.lost.setdefault(node, since)
        return node in self.awaited

    def has_result(self, node: str) -> bool:
        report = self.last_reports.get(node)
        return report is not None and bool(report.succeeded or report.fault or report.leave_request)

    def succeeded(self) -> list[str]:
        return [node for node, report in self.last_reports.items() if report.succeeded]

    def root_cause(self, suspected: Fault | None) -> Fault | None:
        failed = [self.last_reports[node] for node in self.failed]
        return self.declared or incident.root_cause(
            failed, self.succeeded(), self.assignments, self.lost, self.names, suspected
        )

    def blamed_nodes(self, fault: Fault) -> list[str]:
        nodes = incident.nodes_of(fault.culprits, self.assignments)
        if not nodes and len(self.assignments) == 1 and fault.cause in ("sdc", "device"):
            return list(self.assignments)
        return nodes
