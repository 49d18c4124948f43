"""Each node tells the lead its pulse. The lead feeds `policy.stalls`, and carries out what it decides."""

from __future__ import annotations

import asyncio
import time
from functools import cached_property
from math import inf
from typing import TYPE_CHECKING, Any

from ...errors import CommandError
from ...launch.progress import Progress
from ...launch.ranks import Ranks
from ...policy.stalls import Decision, Move, StallRules, Stalls, combine
from ...protocol.cluster import Activity, Certainty, Fault, Note, Verb
from ...protocol.events import Event
from ...protocol.progress import Pulse
from ..control import Request
from .base import Watcher
from .incident_files import keep

if TYPE_CHECKING:
    from ..job import Job
    from .hang_query import Findings, Inquiry

TICK_S = 0.25
# While its ranks make progress, a node only says so this often.
CALM_PULSE_S = 2.0
# What the lead is to cope with, from all nodes together.
PULSES_A_SECOND = 500
# A node whose last pulse is older may be making progress that we do not hear of.
STALE_S = CALM_PULSE_S + 2.0
# The incident waits for the ranks to be gone. If that takes longer than this, the report goes ahead.
REPORT_AHEAD_S = 0.5


class _Case:
    """What the lead knows of one generation."""

    def __init__(self, generation: int, rules: StallRules) -> None:
        self.generation = generation
        self.stalls = Stalls(rules)
        self.pulses: dict[str, tuple[Pulse, float]] = {}
        self.judged_at = -inf
        self.examining = False
        self.blocked: Findings | None = None


class Hangs(Watcher):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        settings = job.node.settings
        timeout_s = None if settings.hang_timeout == "auto" else settings.hang_timeout
        self._on = timeout_s != 0
        self._rules = StallRules(timeout_s, settings.hang_startup_timeout, settings.hang_warn_after)
        self._case = _Case(-1, self._rules)
        self._said_unseen = False
        self._report_ahead: asyncio.TimerHandle | None = None
        #: Of this node's newest ranks.
        self.progress: Progress | None = None
        job.node.commands["diagnose"] = self._diagnose

    @cached_property
    def _inquiry(self) -> Inquiry:
        from .hang_query import Inquiry  # a healthy job never needs it

        return Inquiry(self)

    async def during(self, ranks: Ranks) -> None:
        self.progress = progress = Progress(ranks, seen=self.progress is not None and self.progress.seen)
        told_at, was_calm = -inf, False
        least_gap_s = min(ranks.place.nodes / PULSES_A_SECOND, CALM_PULSE_S)
        while not ranks.stopping:
            await asyncio.sleep(TICK_S)
            pulse, now = progress.pulse(), time.monotonic()
            calm = self._rules.is_calm(pulse, max(progress.idle_s.values()))
            if self._on and now >= told_at + (CALM_PULSE_S if calm and was_calm else least_gap_s):
                self.job.tell_lead("pulse", list(pulse))
                told_at, was_calm = now, calm

    def on_note(self, note: Note, sender: str | None) -> None:
        if note.topic == "pulse" and sender is not None:
            self._heard(self._case_of(note.generation), sender, Pulse(*note.body))
        elif note.topic.startswith("inquiry."):
            self._inquiry.on_note(note, sender)

    def on_incident(self, event: Event) -> None:
        if self._report_ahead is not None:
            self._report_ahead.cancel()

    def usual_s(self, pulse: Pulse) -> float:
        return self._case_of(self.job.report.ran).stalls.usual_s(pulse)

    async def _diagnose(self, request: Request) -> Request:
        job = self.job
        if job.node.job is not job:
            raise CommandError("No job is running.")
        if job.state != "running" or self.progress is None:
            raise CommandError(f"{job.spec.name} has no ranks to diagnose here; it is {job.state}.")
        return await self._inquiry.on_demand(self.progress)

    # On the lead

    def _case_of(self, generation: int) -> _Case:
        if self._case.generation != generation:
            self._case = _Case(generation, self._rules)
        return self._case

    def _is_running(self, case: _Case) -> bool:
        order = self.job.leading.lead.order if self.job.leading else None
        return order is not None and (order.verb, order.ledger.generation) == (Verb.RUN, case.generation)

    def _heard(self, case: _Case, node: str, pulse: Pulse) -> None:
        now = time.monotonic()
        case.pulses[node] = pulse, now
        # Judging costs O(nodes), so in a large job not every pulse gets it.
        due = len(case.pulses) <= 8 or now >= case.judged_at + TICK_S / 2
        if due and not case.examining and self._is_running(case):
            case.judged_at = now
            if (whole := self._whole_pulse(case, now)) is not None:
                self._carry_out(case, case.stalls.beat(whole, now), whole)

    def _whole_pulse(self, case: _Case, now: float) -> Pulse | None:
        assert self.job.leading is not None
        lead, pulses = self.job.leading.lead, []
        for node in lead.seats.keys() - self.job.leading.done_and_gone():
            report = lead.reports.get(node)
            if report is not None and (report.ran, report.activity) == (case.generation, Activity.READY):
                continue  # its ranks are done
            if node not in case.pulses or now - case.pulses[node][1] > STALE_S:
                return None
            pulses.append(case.pulses[node][0])
        return combine(pulses) if pulses else None

    async def _examine(self, case: _Case, last: bool) -> None:
        try:
            findings = await self._inquiry.hold(last=last)
            ending = findings.pulse is not None and case.stalls.is_ending(findings.pulse)
            if ending and not last and any(rank.worker for rank in findings.diagnosis.ranks.values()):
                findings = await self._inquiry.hold(last=True)  # only the last look gets a worker's stack
        finally:
            case.examining = False
        if findings.pulse is not None and self._is_running(case):
            decision = case.stalls.examined(findings.pulse, findings.diagnosis.gist, time.monotonic())
            if findings.diagnosis.gist.first_timeout_s < inf and not findings.pulse.failed:
                case.blocked = findings
            self._conclude(case, decision, findings)

    def _carry_out(self, case: _Case, decision: Decision, pulse: Pulse) -> None:
        if decision.move is Move.EXAMINE:
            case.examining = True
            self.job.watch(self, self._examine(case, last=case.stalls.is_ending(pulse)))
        elif decision.move is Move.CLEAR:
            self._suspect(None)
            self.job.emit("hang_cleared", summary=decision.because)
        elif decision.move is Move.END_LATE and case.blocked is not None:
            self._end(case.generation, case.blocked, decision.because)

    def _conclude(self, case: _Case, decision: Decision, findings: Findings) -> None:
        job, (move, because) = self.job, decision
        if move is Move.END:
            self._end(case.generation, findings, because)
        elif move is Move.SUSPECT:
            self._suspect(
                findings.fault("", Certainty.CIRCUMSTANTIAL) if findings.diagnosis.culprits else None
            )
            job.emit("hang_suspected", "warning", **findings.fields(because))
        elif move is Move.LINGER:
            job.emit("job_lingering", **findings.fields(because))
        elif move is Move.UNSEEN and not self._said_unseen:
            self._said_unseen = True
            job.emit("no_progress_seen", "warning", summary=because, evidence=findings.evidence())

    def _suspect(self, fault: Fault | None) -> None:
        assert self.job.leading is not None
        self.job.leading.lead.suspected = fault

    def _end(self, generation: int, findings: Findings, because: str) -> None:
        job = self.job
        assert job.leading is not None
        fields: dict[str, Any] = findings.fields(because)
        self._report_ahead = asyncio.get_running_loop().call_later(
            REPORT_AHEAD_S,
            lambda: job.emit("hang_confirmed", "warning", **fields, action="Waiting for the ranks to stop."),
        )
        job.leading.declare(findings.fault(because, Certainty.PROVEN), generation)
        job.watch(self, keep(job, generation, findings.files, announce=False))
