"""The lead's state machine: every transition of a job, on one node or a thousand.

    WAIT --enough nodes are ready--> RUN --a fault, a departure, or all done--> STOP --all reaped--> WAIT
      \\--too few for too long--> FINISH <--success, or no way on-------------------------------------/

Inputs are method calls that carry the time; outputs pile up in `actions`. An input costs O(1) unless it
changes the phase, so a restart costs O(nodes).
"""

from collections import Counter
from dataclasses import dataclass, replace
from math import inf
from typing import Any

from ..protocol.cluster import (
    EXIT_FAILED,
    EXIT_QUARANTINED,
    Activity,
    Assignment,
    Certainty,
    Departure,
    Fault,
    JobRecord,
    Order,
    Phase,
    Report,
)
from . import incident
from .membership import MembershipRules, assign_ranks, line_up, spans
from .restart import RestartRules, after_fault

# A rank that fails in `finally: destroy_process_group()` lets its peers fail first. Signalling it at once
# would lose its traceback, so a mere echo waits this long for the original.
SETTLE_S = 2.0
SAY_WAITING_AFTER_S = 2.0


@dataclass(frozen=True)
class Tell:
    node: str
    order: Order


@dataclass(frozen=True)
class Announce:
    event: str
    level: str
    fields: dict[str, Any]


@dataclass(frozen=True)
class WriteRoster:
    """Write these members to etcd, then call `recorded`."""

    members: tuple[str, ...]


Action = Tell | Announce | WriteRoster


class Lead:
    def __init__(
        self,
        me: str,
        run: str,
        restart: RestartRules,
        membership: MembershipRules,
        now: float,
        listed: tuple[str, ...] | None = None,
    ) -> None:
        """`run` names the job if no node knows of one. `listed` is the roster's members, if there is one."""
        self.actions: list[Action] = []
        self.order = Order(Phase.WAIT, JobRecord(run))
        #: For the next generation's store. The daemon keeps it fresh; 0 holds the start back.
        self.store_port = 0
        self.reports: dict[str, Report] = {}
        self.assignments: dict[str, Assignment] = {}
        self._me = me
        self._names: dict[str, str] = {}
        self._restart = restart
        self._rules = membership
        self._listed = None if listed is None else frozenset(listed)  # everyone whom etcd may list
        self._recording: tuple[str, ...] | None = None
        self._ready: dict[str, float] = {}  # since when
        self._lost: dict[str, float] = {}  # assigned nodes, since when
        self._final: dict[str, Report] = {}  # each assigned node's last word on this generation
        self._awaited: set[str] = set()
        self._first_faults: dict[str, None] = {}  # nodes, in the order in which we heard
        self._declared: Fault | None = None
        #: The diagnosis of the running generation's present stall, if it names a culprit.
        self.suspected: Fault | None = None
        self._barred: dict[str, tuple[str, str]] = {}  # incarnation and reason
        self._blamed: Counter[str] = Counter()
        self._flaps: Counter[str] = Counter()
        self._expected: float = inf  # with this many nodes ready, there is nobody else to wait for
        self._began = self._not_before = now
        self._short_since = self._said_at = now
        self._settle_at = self._enough_since = inf

    @property
    def _record(self) -> JobRecord:
        return self.order.record

    # Inputs

    def heard(self, report: Report, now: float) -> None:
        node, known = report.node, self.reports.get(report.node)
        if known and known.incarnation == report.incarnation and report.serial < known.serial:
            return
        self.reports[node] = report
        before = self.order
        if self._barred.get(node, (report.incarnation,))[0] != report.incarnation:
            del self._barred[node]  # a quarantined daemon does not join, so it has been released
        if report.activity is Activity.READY and not report.leave_request and node not in self._barred:
            self._ready.setdefault(node, now)
        else:
            self._ready.pop(node, None)
        if self.order.phase is Phase.WAIT and report.record.age > self._record.age:
            self._inherit(report.record, now)
        if (
            report.leave_request
            and report.leave_request.kind is Departure.END
            and self.order.phase is Phase.RUN
        ):
            self._stop()
        if node in self.assignments and self.order.phase in (Phase.RUN, Phase.STOP):
            self._heard_member(report, now)
        if report.leave_request and self.order.phase is Phase.WAIT:
            self._part([report], now)
        self._advance(now)
        if self.order is before and (known is None or known.incarnation != report.incarnation):
            self._tell(node)

    def relinked(self, node: str) -> None:
        """A node has dialled again before we missed its old link, on which our order may be stuck."""
        if node in self.reports:
            self._tell(node)

    def lost(self, node: str, silent_since: float, now: float) -> None:
        """The link to a node has closed or gone silent. Its ranks may well be running."""
        self.reports.pop(node, None)
        self._ready.pop(node, None)
        if node in self.assignments and self.order.phase in (Phase.RUN, Phase.STOP) and node in self._awaited:
            self._lost.setdefault(node, silent_since)
            if self.order.phase is Phase.STOP or self._first_faults:
                self._stop()
        self._advance(now)

    def declare(self, fault: Fault, generation: int, now: float) -> None:
        """A fault that no rank's exit shows, such as a hang."""
        if self.order.phase is Phase.RUN and generation == self._record.generation:
            self._declared = fault
            self._stop()
            self._advance(now)

    def recorded(self, members: tuple[str, ...], now: float) -> None:
        if members == self._recording:
            self._listed, self._recording = frozenset(members), None
            self._advance(now)

    def tick(self, now: float, *, stalled: bool = False) -> None:
        """Call it at `deadline`, and about once a second. `stalled`: the lead's own ranks make no steps."""
        if self.order.phase is Phase.RUN:
            overdue = any(now - since >= self._rules.node_timeout_s for since in self._lost.values())
            if now >= self._settle_at or (overdue and stalled):
                self._stop()
            elif not self._lost and not self._first_faults and (size := self._grown_size(now)):
                summary = f"Restarting to grow from {len(self.assignments)} to {size} nodes."
                self._announce("job_growing", "info", summary=summary, nodes=size)
                self._stop()
        self._advance(now)
        if self.order.phase is Phase.WAIT and now >= max(
            self._said_at + SAY_WAITING_AFTER_S, self._not_before
        ):
            self._say_waiting(now)

    def deadline(self, now: float) -> float:
        """When time alone may next change something that should not wait for the next tick."""
        times = (self._settle_at, self._not_before, self._enough_since + self._rules.last_call_s)
        return min((time for time in times if time > now), default=inf)

    # RUN and STOP

    def _heard_member(self, report: Report, now: float) -> None:
        node = report.node
        if report.incarnation != self.assignments[node].incarnation:  # its ranks died with its daemon
            if node in self._awaited:
                self._lost.setdefault(node, now)
                self._stop()
            return
        ours = report.ran == self._record.generation
        if node in self._awaited:
            self._lost.pop(node, None)
        if not ours:  # our order has not reached it yet
            if report.leave_request:
                self._final[node] = replace(report, fault=None, succeeded=False, stepped=False)
                self._awaited.discard(node)
                self._stop()
            elif report.record.age >= self._record.age and self.order.phase is Phase.STOP:
                self._awaited.discard(node)
            return
        self._final[node] = report
        over = report.activity in (Activity.READY, Activity.PREPARING)
        if over:
            self._awaited.discard(node)
        if report.fault:
            self._first_faults.setdefault(node)
        echo = report.fault is not None and report.fault.certainty >= Certainty.CIRCUMSTANTIAL
        if echo and not self._lost and not over and not report.leave_request:
            self._settle_at = min(self._settle_at, now + SETTLE_S)
        elif report.fault or report.leave_request or report.restart_asked or (over and not report.succeeded):
            self._stop()

    def _stop(self) -> None:
        self._awaited.difference_update(self._lost)
        if self.order.phase is Phase.RUN:
            self._settle_at = inf
            self._command(replace(self.order, phase=Phase.STOP))

    def _advance(self, now: float) -> None:
        if self.order.phase in (Phase.RUN, Phase.STOP) and not self._awaited:
            self._judge(now)
        if self.order.phase is Phase.WAIT:
            self._gather(now)

    def _judge(self, now: float) -> None:
        """Every rank is reaped or out of reach: report what happened, once, and decide what follows."""
        finals = list(self._final.values())
        leavers = [report for report in (self._final | self.reports).values() if report.leave_request]
        self._flaps.update(self._lost.keys())
        self._expected = len(self.assignments)
        succeeded = [report.node for report in finals if report.succeeded]
        if self._declared is None and len(succeeded) == len(self.assignments):
            self._finish(0, "Every rank exited with code 0.")
            return
        failed = [self._final[node] for node in self._first_faults]
        fault = self._declared or incident.root_cause(
            failed, succeeded, self.assignments, self._lost, self._names, self.suspected
        )
        asked = bool(leavers) or any(report.restart_asked for report in finals)
        if fault is None or (asked and fault.certainty > Certainty.ORIGINAL and not self._declared):
            self._wait(replace(self._record, handled=True), None, now)
            self._part(leavers, now)
            return
        step = max((report.step for report in finals if report.step is not None), default=None)
        stepped = any(report.stepped for report in finals)
        healthy_s = max((report.healthy_s for report in finals), default=0.0)
        self._conclude(fault, step, leavers, now, stepped=stepped, healthy_s=healthy_s)

    def _conclude(
        self,
        fault: Fault,
        step: int | None,
        leavers: list[Report],
        now: float,
        *,
        stepped: bool,
        healthy_s: float,
    ) -> None:
        nodes = incident.nodes_of(fault.culprits, self.assignments)
        if not nodes and len(self.assignments) == 1 and fault.cause in ("sdc", "device"):
            nodes = list(self.assignments)
        barred = self._bar(nodes, fault)
        decision = after_fault(self._restart, self._record, fault, stepped=stepped, healthy_s=healthy_s)
        code, because = fault.exit_code, decision.because
        goes_on = decision.delay_s is not None
        if fault.cause == "sdc" and not barred:
            goes_on, because = False, "No one node can be blamed and left out, so the job ends."
        elif goes_on and barred and (obstacle := self._obstacle(barred)):
            goes_on, code, because = False, EXIT_QUARANTINED, obstacle
        elif any(report.leave_request and report.leave_request.kind is Departure.END for report in leavers):
            because = "The job was being stopped."
        names = [self._names[node] for node in nodes] or fault.evidence.get("nodes", [])
        fields = incident.fields(fault, names, because, many_nodes=self._record.nodes > 1)
        self._announce("incident", "error", step=step, **fields)
        if not goes_on:
            self._finish(code, f"{fault.summary} {because}")
            return
        self._expected -= len(barred)
        self._not_before = now + (decision.delay_s or 0.0)
        self._wait(replace(decision.record, handled=True), fault.cause, now)
        self._part(leavers, now)

    def _bar(self, nodes: list[str], fault: Fault) -> list[str]:
        """Which of the culprit's nodes must leave."""
        if fault.cause != "node_lost":
            self._blamed.update(nodes)
        barred = []
        for node in nodes:
            if fault.cause in ("sdc", "device"):
                reason = fault.summary
            elif 0 < self._rules.quarantine_after <= self._blamed[node]:
                reason = f"{self._blamed.pop(node)} incidents were blamed on it. The last: {fault.summary}"
            else:
                continue
            self._barred[node] = (self.assignments[node].incarnation, reason)
            self._ready.pop(node, None)
            barred.append(node)
        return barred

    def _obstacle(self, leaving: list[str]) -> str | None:
        """Why the job cannot go on without these nodes, if it cannot."""
        who = ", ".join(self._names.get(node) or self.reports[node].name for node in leaving)
        staying = [
            n for n, report in self.reports.items() if not report.leave_request and n not in self._barred
        ]
        if not staying:
            return "The job has no other node to go on with."
        if not self._rules.size_for(len(staying)):
            return (
                f"Without {who} the job has {len(staying)} of the {self._rules.sizes[0]} nodes that it needs."
            )
        if self._me in leaving and not self._rules.outlives_lead:
            return f"{who} leads the job, and only a job on etcd can go on without its lead."
        return None

    def _part(self, reports: list[Report], now: float) -> None:
        """Let nodes go, between generations."""
        for report in reports:
            leave_request = report.leave_request
            if (
                leave_request is None
                or leave_request.kind is Departure.PAUSE
                or self.order.phase is Phase.FINISH
            ):
                continue
            obstacle = self._obstacle([report.node])
            # On etcd, another node may yet come.
            patient = self._rules.outlives_lead and leave_request.exit_code != EXIT_QUARANTINED
            needed = report.node in self.assignments or report.node == self._me
            if leave_request.kind is Departure.END:
                self._finish(leave_request.exit_code, leave_request.reason)
            elif obstacle and needed and not patient:
                self._finish(leave_request.exit_code, f"{leave_request.reason} {obstacle}")
            elif self.assignments.pop(report.node, None) and report.node not in self._barred:
                self._expected -= 1
                self._announce("node_left", "warning", summary=leave_request.reason, left=report.name)

    # WAIT

    def _inherit(self, record: JobRecord, now: float) -> None:
        """The job is older than this lead."""
        self._expected = record.nodes
        self.order = replace(self.order, record=record)
        if record.handled:
            self._wait(record, None, now)
        else:
            self.assignments = {}
            self._conclude(incident.lead_lost(record), None, [], now, stepped=True, healthy_s=0.0)

    def _wait(self, record: JobRecord, cause: str | None, now: float) -> None:
        self._short_since = self._said_at = self._began = now
        self._settle_at = self._enough_since = inf
        self._command(Order(Phase.WAIT, record, last_cause=cause or self.order.last_cause))

    def _gather(self, now: float) -> None:
        size = self._rules.size_for(len(self._ready)) if self._me in self._ready else 0
        if not size:
            self._enough_since = inf
            short = len(self.reports) < self._rules.sizes[0]
            if short and now - self._short_since >= self._rules.join_timeout_s:
                self._finish(
                    EXIT_FAILED, f"Gave up after {self._rules.join_timeout_s:g} s. {self._missing()}"
                )
            return
        self._short_since = now
        self._enough_since = min(self._enough_since, now)
        complete = size == self._rules.sizes[-1] or len(self._ready) >= self._expected
        called = now >= self._enough_since + self._rules.last_call_s
        if now < self._not_before or not self.store_port or not (complete or called):
            return
        candidates = line_up(self._me, (self.reports[node] for node in self._ready), self._record.generation)
        if size > len(self.assignments) > 0:  # grow only by nodes that have stayed for a while
            size = self._grown_size(now) or self._rules.size_for(len(self.assignments)) or size
        members = candidates[:size]
        nodes = tuple(member.node for member in members)
        # Whoever etcd lists may take over, and so must be in every generation: see `takeover_delay`.
        safe = self._listed is None or self._listed <= set(nodes)
        if (
            self._listed is not None
            and nodes != self._recording
            and (self._recording or self._listed != set(nodes))
        ):
            self._listed, self._recording = self._listed | set(nodes), nodes
            self.actions.append(WriteRoster(nodes))
        if safe:
            self._start(members)

    def _grown_size(self, now: float) -> int:
        """The size that the spares allow, if it is larger. Each loss of a node doubles its probation."""
        if len(self.assignments) >= self._rules.sizes[-1]:
            return 0
        steady = sum(
            now - since >= self._rules.last_call_s * 2 ** min(max(self._flaps[node] - 1, 0), 6)
            for node, since in self._ready.items()
            if node not in self.assignments
        )
        assigned = (
            len(self.assignments)
            if self.order.phase is Phase.RUN
            else len(self.assignments.keys() & self._ready)
        )
        size = self._rules.size_for(assigned + steady)
        finishing = self.order.phase is Phase.RUN and len(self._awaited) < len(self.assignments)
        return size if size > len(self.assignments) and not finishing else 0

    def _start(self, members: list[Report]) -> None:
        self.assignments = assign_ranks(members)
        self._names = {member.node: member.name for member in members}
        self._awaited = set(self.assignments)
        self._lost, self._final, self._first_faults, self._declared = {}, {}, {}, None
        self._enough_since, self.suspected = inf, None
        record = replace(
            self._record,
            generation=self._record.generation + 1,
            handled=False,
            nodes=len(members),
            lead_name=members[0].name,
            lead_ranks=members[0].ranks,
        )
        world_size = sum(member.ranks for member in members)
        order = Order(Phase.RUN, record, None, world_size, self.store_port, last_cause=self.order.last_cause)
        self.store_port = 0
        self._command(order)

    def _missing(self) -> str:
        given = {report.given_position for report in self.reports.values()}
        needed = self._rules.sizes[0]
        if None not in given and (absent := set(range(needed)) - given):
            return f"Waiting for node rank {spans(absent)} of {needed} nodes."
        gone = sorted(name for node, name in self._names.items() if node not in self.reports)
        text = (
            f"{len(self.reports)} nodes are here; the job needs {needed} and takes {self._rules.sizes[-1]}."
        )
        return f"{text} Waiting for {', '.join(gone[:8]) or 'more'}."

    def _say_waiting(self, now: float) -> None:
        if self._recording and self._rules.size_for(len(self._ready)):
            text = "Waiting for etcd to record the job's new members."
        elif len(self.reports) < self._rules.sizes[-1]:
            text = self._missing()
        else:
            return
        self._said_at = now + min(now - self._began, 300.0)
        self._announce("waiting", "info", summary=text)
        if text != self.order.reason:
            self._command(replace(self.order, reason=text))

    # Outputs

    def _finish(self, exit_code: int, reason: str) -> None:
        self._command(
            Order(Phase.FINISH, replace(self._record, handled=True), exit_code=exit_code, reason=reason)
        )

    def _command(self, order: Order) -> None:
        self.order = order
        for node in self.reports:
            self._tell(node)

    def _tell(self, node: str) -> None:
        order = replace(
            self.order,
            assignment=self.assignments.get(node),
            quarantine=self._barred.get(node, (None, None))[1],
        )
        self.actions.append(Tell(node, order))

    def _announce(self, event: str, level: str, **fields: Any) -> None:
        self.actions.append(Announce(event, level, fields | {"generation": max(self._record.generation, 0)}))
