"""The lead's state machine, on one node or a thousand. `transitions.py` lists its changes of phase.

Inputs are method calls that carry the time; outputs collect in `actions`. An input costs O(1) unless it
changes the phase, so a restart costs O(nodes).
"""

from collections.abc import Collection
from dataclasses import replace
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
from .actions import Action, Announce, Save, Tell, WriteRoster
from .gathering import SAY_WAITING_AFTER_S, Gathering, Listing, missing
from .generation_state import SETTLE_S, GenerationState
from .lead_state import LeadState
from .membership import MembershipRules, assign_ranks, line_up
from .restart import RestartRules, after_fault
from .transitions import Trigger, next_phase

__all__ = ["SETTLE_S", "Action", "Announce", "Lead", "LeadState", "Save", "Tell", "WriteRoster"]


class Lead:
    def __init__(
        self,
        me: str,
        run: str,
        restart: RestartRules,
        membership: MembershipRules,
        now: float,
        listed: tuple[str, ...] | None = None,
        *,
        saved: LeadState | None = None,
    ) -> None:
        """`run` names the job if no node knows of one. `listed` is the roster's members, if there is one.
        `saved` is the `state()` of the previous daemon's lead, and takes the place of both."""
        listing = Listing(None if listed is None else frozenset(listed))
        state = saved.copy() if saved else LeadState(Order(Phase.WAIT, JobRecord(run)), listing=listing)
        self.restart_rules = restart
        self.membership_rules = membership
        self.actions: list[Action] = []
        self.order = state.order
        self.reports: dict[str, Report] = {}
        #: For the next generation's store. The daemon keeps it fresh; 0 holds the start back.
        self.store_port = 0
        #: The diagnosis of the running generation's present stall, if it names a culprit.
        self.suspected: Fault | None = None
        #: After a resume, the nodes that have yet to dial again. Nothing is concluded without them.
        self.absent = {*state.linked, *state.generation.awaited}
        self._me = me
        self._created_at = now
        self._generation = state.generation
        self._history = state.history
        self._gathering: Gathering = state.gathering
        self._listing = state.listing
        self._incident = state.incident
        self._unsaved = False  # a change that the next tick saves
        self._gathering.begin(now)
        for node in self._generation.awaited:  # it may have dialled while no daemon listened
            self._generation.lost.pop(node, None)
        if state.incident:
            self.actions.append(Announce("incident", state.incident, repeated=True))
        if state.listing.writing:
            self.actions.append(WriteRoster(state.listing.writing))

    @property
    def assignments(self) -> dict[str, Assignment]:
        return self._generation.assignments

    @property
    def _record(self) -> JobRecord:
        return self.order.record

    def state(self) -> LeadState:
        parts = self._generation, self._history, self._gathering, self._listing
        return LeadState(self.order, *parts, (*self.reports, *sorted(self.absent)), self._incident).copy()

    def done_and_gone(self) -> dict[str, Assignment]:
        """The nodes that have left after all their ranks of the present generation exited with code 0."""
        gone = {}
        for node in self._generation.succeeded():
            assignment, report = self.assignments.get(node), self.reports.get(node)
            here = node in self.absent or (
                report and assignment and report.incarnation == assignment.incarnation
            )
            if assignment and not here:
                gone[node] = assignment
        return gone

    def deadline(self, now: float) -> float:
        """When time alone may next change something that should not wait for the next tick."""
        times = [self._generation.stop_at or inf, self._gathering.backoff_until]
        if self._gathering.enough_since is not None:
            times.append(self._gathering.enough_since + self.membership_rules.last_call_s)
        if self.absent:
            times.append(self._created_at + self.membership_rules.node_timeout_s)
        return min((time for time in times if time > now), default=inf)

    # Inputs

    def heard(self, report: Report, now: float) -> None:
        node, known, before = report.node, self.reports.get(report.node), self.order
        is_new = known is None or known.incarnation != report.incarnation
        if known and not is_new and report.serial < known.serial:
            return
        self._forget_emitted_incident()
        self._unsaved |= is_new or report.succeeded or report.leave_request is not None
        self.reports[node] = report
        self.absent.discard(node)
        self._history.heard(report)
        if report.activity is Activity.READY and self._stays(report):
            self._gathering.ready.setdefault(node, now)
        else:
            self._gathering.ready.pop(node, None)
        if self.order.phase is Phase.WAIT and report.record.age > self._record.age:
            self._inherit(report.record, now)
        if self.order.phase is Phase.RUN and _ends_job(report):
            self._stop(Trigger.REQUEST)
        is_member = node in self.assignments and self.order.phase in (Phase.RUN, Phase.STOP)
        if is_member and (trigger := self._generation.heard(report, self.order, now)):
            self._stop(trigger)
        self._let_leave([report])
        self._advance(now)
        if is_new and self.order is before:
            self._tell(node)

    def relinked(self, node: str) -> None:
        """A node has dialled again before we missed its old link, on which our order may be stuck."""
        if node in self.reports:
            self._tell(node)

    def lost(self, node: str, silent_since: float, now: float) -> None:
        """The link to a node has closed or gone silent. Its ranks may well be running."""
        if node not in self.absent:
            self._lose(node, silent_since)
            self._advance(now)

    def declare(self, fault: Fault, generation: int, now: float) -> None:
        """A fault that no rank's exit shows, such as a hang."""
        if self.order.phase is Phase.RUN and generation == self._record.generation:
            self._generation.declared = fault
            self._stop(Trigger.FAULT)
            self._advance(now)

    def recorded(self, members: tuple[str, ...], now: float) -> None:
        if members == self._listing.writing:
            self._listing = Listing(frozenset(members))
            self._save()
            self._advance(now)

    def tick(self, now: float, *, stalled: bool = False) -> None:
        """Call it at `deadline`, and about once a second. `stalled`: the lead's own ranks make no steps."""
        self._forget_emitted_incident()
        if now >= self._created_at + self.membership_rules.node_timeout_s:
            while self.absent:
                self._lose(min(self.absent), self._created_at)
        if self.order.phase is Phase.RUN:
            self._check_running(now, stalled)
        self._advance(now)
        if self.order.phase is Phase.WAIT and not self.absent:
            self._say_waiting(now)
        if self._unsaved:
            self._save()

    def _lose(self, node: str, silent_since: float) -> None:
        self.absent.discard(node)
        self.reports.pop(node, None)
        self._gathering.ready.pop(node, None)
        self._unsaved = True
        generation = self._generation
        if generation.lose(node, silent_since) and (self.order.phase is Phase.STOP or generation.failed):
            self._stop(Trigger.NODE_LOST)
        if generation.has_result(node) and self.order.phase is not Phase.FINISH:  # it may never say so again
            self._save()

    def _advance(self, now: float) -> None:
        if self.absent:
            return
        if self.order.phase in (Phase.RUN, Phase.STOP) and not self._generation.awaited:
            self._end_generation(now)
        if self.order.phase is Phase.WAIT:
            self._gather(now)

    # RUN and STOP

    def _check_running(self, now: float, stalled: bool) -> None:
        generation, timeout_s = self._generation, self.membership_rules.node_timeout_s
        finishing = len(generation.awaited) < len(self.assignments)
        if now >= (generation.stop_at or inf):
            self._stop(Trigger.FAULT)
        elif stalled and any(now - since >= timeout_s for since in generation.lost.values()):
            self._stop(Trigger.NODE_LOST)
        elif generation.lost or generation.failed or self.absent or finishing:
            return
        elif size := self._grown_size(len(self.assignments), now):
            summary = f"Restarting to grow from {len(self.assignments)} to {size} nodes."
            self._announce("job_growing", summary=summary, nodes=size)
            self._stop(Trigger.GROWTH)

    def _stop(self, trigger: Trigger) -> None:
        """Have every node stop its ranks, if that is not under way, and wait no longer for the lost ones."""
        self._generation.awaited.difference_update(self._generation.lost)
        if self.order.phase is Phase.RUN:
            self._generation.stop_at = None
            self._transition(trigger, self.order)

    def _end_generation(self, now: float) -> None:
        """Every rank is reaped or out of reach: report what happened, once, and decide what follows."""
        generation = self._generation
        self._history.losses.update(generation.lost.keys())
        self._gathering.expected = len(self.assignments)
        if generation.declared is None and len(generation.succeeded()) == len(self.assignments):
            self._finish(Trigger.SUCCESS, 0, "Every rank exited with code 0.")
            return
        self._stop(Trigger.FAULT)
        reports = generation.last_reports.values()
        leavers = [each for each in (generation.last_reports | self.reports).values() if each.leave_request]
        asked = bool(leavers) or any(report.restart_asked for report in reports)
        fault = generation.root_cause(self.suspected)
        if fault is None or (asked and fault.certainty > Certainty.ORIGINAL and not generation.declared):
            self._wait(self._record, None, now)
        else:
            stepped = any(report.stepped for report in reports)
            self._handle_fault(fault, reports, now, stepped=stepped, ending=any(map(_ends_job, leavers)))
        self._let_leave(leavers)

    def _handle_fault(
        self, fault: Fault, reports: Collection[Report], now: float, *, stepped: bool, ending: bool = False
    ) -> None:
        """Announce the incident, then restart or finish. `ending`: the job has been told to end anyway."""
        nodes = self._generation.blamed_nodes(fault)
        incarnations = {node: self.assignments[node].incarnation for node in nodes}
        quarantined = self._history.blame(incarnations, fault, self.membership_rules.quarantine_after)
        for node in quarantined:
            self._gathering.ready.pop(node, None)
        healthy_s = max((report.healthy_s for report in reports), default=0.0)
        decision = after_fault(self.restart_rules, self._record, fault, stepped=stepped, healthy_s=healthy_s)
        delay_s, code, because = decision.delay_s, fault.exit_code, decision.because
        if fault.cause == "sdc" and not quarantined:
            delay_s, because = None, "No one node can be blamed and left out, so the job ends."
        elif delay_s is not None and quarantined and (why := self._why_needed(quarantined)):
            delay_s, code, because = None, EXIT_QUARANTINED, why
        elif ending:
            because = "The job was being stopped."
        names = [self._generation.names[node] for node in nodes] or fault.evidence.get("nodes", [])
        step = max((report.step for report in reports if report.step is not None), default=None)
        fields = incident.fields(fault, names, because, many_nodes=self._record.nodes > 1)
        self._incident = self._announce("incident", step=step, **fields)
        if delay_s is None:
            self._finish(Trigger.NO_RESTART, code, f"{fault.summary} {because}")
        else:
            self._gathering.expected -= len(quarantined)
            self._gathering.backoff_until = now + delay_s
            self._wait(decision.record, fault.cause, now)

    # WAIT

    def _inherit(self, record: JobRecord, now: float) -> None:
        """The job is older than this lead."""
        self._gathering.expected = record.nodes
        self.order = replace(self.order, record=record)
        if record.handled:
            self._wait(record, None, now)
        else:
            self.assignments.clear()
            self._handle_fault(incident.lead_lost(record), (), now, stepped=True)

    def _wait(self, record: JobRecord, cause: str | None, now: float) -> None:
        self._gathering.begin(now)
        self._generation = GenerationState(self.assignments, self._generation.names)
        order = Order(Phase.WAIT, replace(record, handled=True), last_cause=cause or self.order.last_cause)
        self._transition(Trigger.RESTART, order)

    def _let_leave(self, reports: list[Report]) -> None:
        """Between generations, let the nodes go that ask to. That may end the job."""
        for report in reports:
            request = report.leave_request
            if request is None or request.kind is Departure.PAUSE or self.order.phase is not Phase.WAIT:
                continue
            why = self._why_needed([report.node])
            replaceable = self.membership_rules.outlives_lead and request.exit_code != EXIT_QUARANTINED
            has_part = report.node in self.assignments or report.node == self._me
            if request.kind is Departure.END:
                self._finish(Trigger.DEPARTURE, request.exit_code, request.reason)
            elif why and has_part and not replaceable:
                self._finish(Trigger.DEPARTURE, request.exit_code, f"{request.reason} {why}")
            elif self.assignments.pop(report.node, None) and report.node not in self._history.quarantined:
                self._gathering.expected -= 1
                self._save()
                self._announce("node_left", summary=request.reason, left=report.name)

    def _stays(self, report: Report) -> bool:
        return not report.leave_request and report.node not in self._history.quarantined

    def _why_needed(self, leaving: list[str]) -> str | None:
        """Why the job cannot go on without these nodes, if it cannot."""
        rules = self.membership_rules
        who = ", ".join(self._generation.names.get(node) or self.reports[node].name for node in leaving)
        staying = sum(map(self._stays, self.reports.values())) + len(self.absent)
        if not staying:
            return "The job has no other node to go on with."
        if not rules.size_for(staying):
            return f"Without {who} the job has {staying} of the {rules.sizes[0]} nodes that it needs."
        if self._me in leaving and not rules.outlives_lead:
            return f"{who} leads the job, and only a job on etcd can go on without its lead."
        return None

    def _gather(self, now: float) -> None:
        rules, gathering = self.membership_rules, self._gathering
        size = gathering.size_to_start(rules, self._me, now)
        if len(self.reports) < rules.sizes[0] and now - gathering.short_since >= rules.join_timeout_s:
            whom = missing(rules, self.reports, self._generation.names)
            self._finish(
                Trigger.JOIN_TIMEOUT, EXIT_FAILED, f"Gave up after {rules.join_timeout_s:g} s. {whom}"
            )
        if not size or not self.store_port:
            return
        if size > len(self.assignments) > 0:  # grow only by nodes that have stayed for a while
            staying = len(self.assignments.keys() & gathering.ready)
            size = self._grown_size(staying, now) or rules.size_for(len(self.assignments)) or size
        candidates = (self.reports[node] for node in gathering.ready)
        members = line_up(self._me, candidates, self._record.generation)[:size]
        nodes = tuple(member.node for member in members)
        if self._listing.want(nodes):
            self._save()
            self.actions.append(WriteRoster(nodes))
        if self._listing.allows(nodes):
            self._start(members)

    def _grown_size(self, staying: int, now: float) -> int:
        return self._gathering.grown_size(
            self.membership_rules, self._history, self.assignments, staying, now
        )

    def _start(self, members: list[Report]) -> None:
        names = {member.node: member.name for member in members}
        self._generation = GenerationState(assign_ranks(members), names, awaited=set(names))
        self._gathering.enough_since = self.suspected = None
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
        self._transition(Trigger.NODES_READY, order)

    def _say_waiting(self, now: float) -> None:
        rules, gathering = self.membership_rules, self._gathering
        if now < max(gathering.said_at + SAY_WAITING_AFTER_S, gathering.backoff_until):
            return
        if self._listing.writing and rules.size_for(len(gathering.ready)):
            text = "Waiting for etcd to record the job's new members."
        elif len(self.reports) < rules.sizes[-1]:
            text = missing(rules, self.reports, self._generation.names)
        else:
            return
        gathering.said_at = now + min(now - gathering.began, 300.0)
        self._announce("waiting", summary=text)
        if text != self.order.reason:
            self.order = replace(self.order, reason=text)
            self._tell(*self.reports)

    # Outputs

    def _finish(self, trigger: Trigger, exit_code: int, reason: str) -> None:
        record = replace(self._record, handled=True)
        self._transition(trigger, Order(Phase.FINISH, record, exit_code=exit_code, reason=reason))

    def _transition(self, trigger: Trigger, order: Order) -> None:
        """The only place where the phase changes. The table decides it, whatever `order` holds."""
        self.order = replace(order, phase=next_phase(self.order.phase, trigger))
        self._save()
        self._tell(*self.reports)

    def _save(self) -> None:
        """Once, ahead of all other actions: the daemon asks for the state when the input is over."""
        self._unsaved = False
        if self.actions[:1] != [Save()]:
            self.actions.insert(0, Save())

    def _forget_emitted_incident(self) -> None:
        if self._incident and not self.actions:
            self._incident = None
            self._save()

    def _tell(self, *nodes: str) -> None:
        for node in nodes:
            quarantine = self._history.quarantined.get(node)
            reason = quarantine.reason if quarantine else None
            order = replace(self.order, assignment=self.assignments.get(node), quarantine=reason)
            self.actions.append(Tell(node, order))

    def _announce(self, event: str, **fields: Any) -> dict[str, Any]:
        fields["generation"] = max(self._record.generation, 0)
        self.actions.append(Announce(event, fields))
        return fields


def _ends_job(report: Report) -> bool:
    return report.leave_request is not None and report.leave_request.kind is Departure.END
