"""The lead asks every node where its ranks stand, and makes a diagnosis of the answers."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import sys
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter

from ... import bootstrap
from ...launch.progress import Progress
from ...launch.status_query import PATIENCE_S, interview
from ...policy import hang_report
from ...policy.diagnosis import Diagnosis, Finding, diagnose
from ...policy.membership import spans
from ...policy.stalls import combine
from ...protocol.cluster import EXIT_HANG, Certainty, Fault, Note
from ...protocol.progress import Pulse
from ...protocol.rank_status import Condition, Testimony
from ..control import Request

if TYPE_CHECKING:
    from .hangs import Hangs

NODE_PATIENCE_S = PATIENCE_S + 2.0
LOGS_PATIENCE_S = 10.0


@dataclass(frozen=True)
class Answer:
    ranks: list[Testimony]
    pulse: Pulse | None  # None if its ranks are gone


_ANSWER = TypeAdapter(Answer)
_RANKS = TypeAdapter(list[Testimony])


@dataclass(frozen=True)
class Findings:
    diagnosis: Diagnosis
    pulse: Pulse | None

    def fields(self, preamble: str) -> dict[str, Any]:
        """Of an event."""
        diagnosis = self.diagnosis
        return {
            "step": max((rank.step for rank in diagnosis.ranks.values()), default=None),
            "culprits": list(diagnosis.culprits),
            "summary": f"{preamble} {diagnosis.summary}".strip(),
            "evidence": self.evidence(),
        }

    def fault(self, preamble: str, certainty: Certainty) -> Fault:
        fields = self.fields(preamble)
        return Fault(
            "hang", self.diagnosis.culprits, fields["summary"], EXIT_HANG, certainty, fields["evidence"]
        )

    def evidence(self) -> dict[str, Any]:
        diagnosis = self.diagnosis
        first = diagnosis.findings[0]
        evidence: dict[str, Any] = {
            "report": hang_report.report(diagnosis.ranks, diagnosis.culprits, diagnosis.missing),
            "kind": first.kind,
            "idle_s": self.pulse and round(self.pulse.idle_s, 1),
        }
        if first.cycle:
            evidence["cycle"] = list(first.cycle)
        if first.culprits:
            culprit = diagnosis.ranks[first.culprits[0]]
            frame = hang_report.own_frame((culprit.worker and culprit.worker.stack) or culprit.stack)
            evidence |= {"pid": culprit.pid, "line": frame and f"{frame.file}:{frame.line}"}
        if diagnosis.missing:
            evidence["unanswered"] = spans(diagnosis.missing)
        return evidence

    def files(self) -> dict[str, bytes]:
        return {"ranks.json": _RANKS.dump_json(list(self.diagnosis.ranks.values()), indent=1)}


@dataclass
class _Hearing:
    nodes: int
    answers: dict[str, Any] = field(default_factory=dict)
    complete: asyncio.Event = field(default_factory=asyncio.Event)


class Inquiry:
    def __init__(self, hangs: Hangs) -> None:
        self._hangs = hangs
        self._job = hangs.job
        self._hearings: dict[str, _Hearing] = {}
        self._demands: dict[str, asyncio.Future[Request]] = {}
        self._interviewing = asyncio.Lock()

    async def hold(self, *, last: bool) -> Findings:
        """On the lead. `last`: the ranks are about to be ended."""
        job = self._job
        world_size = job.order.world_size if job.order else 0
        answers = await self._ask("ranks", NODE_PATIENCE_S, last=last)
        findings = self._findings([*map(_ANSWER.validate_python, answers), self._gone()], world_size)
        diagnosis = findings.diagnosis
        in_time = diagnosis.gist.complete and diagnosis.gist.first_timeout_s > 3 * LOGS_PATIENCE_S
        if job.node.settings.nccl_capture and diagnosis.undetermined and in_time:
            packs = await self._ask("logs", LOGS_PATIENCE_S + 1.0)
            if found := await _in_child("compare", packs=list(filter(None, packs))):
                finding = Finding("nccl_logs", tuple(found["culprits"]), found["sentence"])
                diagnosis = diagnosis.seconded(finding)
            # That took time, in which the job may have moved on.
            again = await self._ask("pulse", NODE_PATIENCE_S)
            pulses = [Pulse(*pulse) for pulse in again if pulse]
            return Findings(diagnosis, combine(pulses) if pulses and len(again) == len(answers) else None)
        return findings

    async def on_demand(self, progress: Progress) -> Request:
        """On any node. Without the lead, it tells of this node's ranks."""
        name = os.urandom(8).hex()
        reply: asyncio.Future[Request] = asyncio.get_running_loop().create_future()
        self._demands[name] = reply
        logs_s = 2 * LOGS_PATIENCE_S * self._job.node.settings.nccl_capture
        self._job.tell_lead("inquiry.demand", name)
        try:
            return await asyncio.wait_for(reply, NODE_PATIENCE_S + logs_s + 2.0)
        except TimeoutError:
            answer = await self._interview(progress, last=False)
            return _reply(self._findings([answer], progress.ranks.place.world_size))
        finally:
            del self._demands[name]

    def on_note(self, note: Note, sender: str | None) -> None:
        topic, body = note.topic.removeprefix("inquiry."), note.body
        if topic == "question" and sender is None:
            self._job.watch(self._hangs, self._answer(**body))
        elif topic == "answer" and sender is not None and (hearing := self._hearings.get(body["name"])):
            hearing.answers[sender] = body["answer"]
            if len(hearing.answers) >= hearing.nodes:
                hearing.complete.set()
        elif topic == "demand" and sender is not None:
            self._job.watch(self._hangs, self._meet_demand(body))
        elif topic == "reply" and (reply := self._demands.get(body["name"])) and not reply.done():
            reply.set_result(body["reply"])

    async def _meet_demand(self, name: str) -> None:
        self._job.tell_nodes("inquiry.reply", {"name": name, "reply": _reply(await self.hold(last=False))})

    async def _ask(self, about: str, patience_s: float, *, last: bool = False) -> list[Any]:
        """The answers of the nodes that give one in time."""
        job, name = self._job, os.urandom(8).hex()
        nodes = len(job.leading.lead.seats) - len(job.leading.done_and_gone()) if job.leading else 0
        hearing = self._hearings[name] = _Hearing(nodes)
        job.tell_nodes("inquiry.question", {"name": name, "about": about, "last": last})
        answered = asyncio.create_task(hearing.complete.wait())
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(job.until_end(answered), patience_s)
        finally:
            answered.cancel()
            del self._hearings[name]
        return list(hearing.answers.values())

    def _gone(self) -> Answer:
        """For the nodes that have left at their `--exit-barrier-timeout`."""
        seats = self._job.leading.done_and_gone().values() if self._job.leading else ()
        ranks = [rank for seat in seats for rank in range(seat.first_rank, seat.first_rank + seat.ranks)]
        return Answer([Testimony(rank, condition=Condition.EXITED, exit_code=0) for rank in ranks], None)

    async def _answer(self, name: str, about: str, last: bool) -> None:
        progress = self._hangs.progress
        if progress is None or progress.ranks.place.generation != self._job.report.ran:
            return  # its ranks have yet to be forked
        answer: object
        if about == "ranks":
            answer = _ANSWER.dump_python(await self._interview(progress, last=last), mode="json")
        elif about == "logs":
            attempt = self._job.launcher.output.folder(self._job.report.ran) or os.devnull
            ranks = {rank.pid: rank.rank for rank in progress.ranks.all}
            answer = await _in_child("pack", folder=os.path.join(attempt, "nccl"), ranks=ranks)
        else:
            answer = _pulse(progress)
        self._job.tell_lead("inquiry.answer", {"name": name, "answer": answer})

    async def _interview(self, progress: Progress, *, last: bool) -> Answer:
        ranks = progress.ranks.all
        async with self._interviewing:  # a rank has one file for its stacks
            heard = await asyncio.gather(*(interview(rank, last=last) for rank in ranks))
        pulse = _pulse(progress)
        timed = [replace(each, idle_s=progress.idle_s[rank]) for rank, each in zip(ranks, heard, strict=True)]
        return Answer(timed, pulse)

    def _findings(self, answers: list[Answer], world_size: int) -> Findings:
        pulses = [answer.pulse for answer in answers if answer.pulse is not None]
        pulse = combine(pulses) if pulses else None
        ranks = [rank for answer in answers for rank in answer.ranks]
        return Findings(diagnose(ranks, world_size, self._hangs.usual_s(pulse or Pulse(0.0))), pulse)


def _reply(findings: Findings) -> Request:
    fields = findings.fields("")
    return fields | {"report": f"{fields['summary']}\n{fields['evidence']['report']}"}


def _pulse(progress: Progress) -> Pulse | None:
    return progress.pulse() if any(rank.alive for rank in progress.ranks.all) else None


async def _in_child(task: str, **arguments: object) -> Any:
    """A function of `nccl_traces`. None if it fails or takes too long."""
    command = bootstrap.command(sys.executable, "daemon.watchers.nccl_traces")
    pipe = asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_exec(
        *command, task, str(os.getpid()), stdin=pipe, stdout=pipe, stderr=pipe
    )
    try:
        output, _ = await asyncio.wait_for(child.communicate(json.dumps(arguments).encode()), LOGS_PATIENCE_S)
        return json.loads(output)
    except (TimeoutError, ValueError):
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            child.kill()
        await child.wait()
