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
from ...launch.progress import ProgressReader
from ...launch.status_query import TIMEOUT_S, query_status
from ...policy import hang_report
from ...policy.diagnosis import Diagnosis, Finding, diagnose
from ...policy.membership import spans
from ...policy.stalls import combine
from ...protocol.cluster import EXIT_HANG, Certainty, Fault, Note, Stored
from ...protocol.progress import Progress
from ...protocol.rank_status import Condition, RankStatus
from ..control import Request

if TYPE_CHECKING:
    from .hangs import Hangs

NODE_TIMEOUT_S = TIMEOUT_S + 2.0
LOGS_TIMEOUT_S = 10.0


@dataclass(frozen=True)
class Answer(Stored):
    ranks: list[RankStatus]
    progress: Progress | None  # None if its ranks are gone


_ANSWER = TypeAdapter(Answer)
_RANKS = TypeAdapter(list[RankStatus])


@dataclass(frozen=True)
class Findings:
    diagnosis: Diagnosis
    progress: Progress | None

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
            "idle_s": self.progress and round(self.progress.idle_s, 1),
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
class _Question:
    nodes: int
    answers: dict[str, Any] = field(default_factory=dict)
    complete: asyncio.Event = field(default_factory=asyncio.Event)


class HangQuery:
    def __init__(self, hangs: Hangs) -> None:
        self._hangs = hangs
        self._job = hangs.job
        self._questions: dict[str, _Question] = {}
        self._demands: dict[str, asyncio.Future[Request]] = {}
        self._querying = asyncio.Lock()

    async def hold(self, *, last: bool) -> Findings:
        """On the lead. `last`: the ranks are about to be ended."""
        job = self._job
        world_size = job.order.world_size if job.order else 0
        answers = await self._ask("ranks", NODE_TIMEOUT_S, last=last)
        findings = self._findings([*map(_ANSWER.validate_python, answers), self._gone()], world_size)
        diagnosis = findings.diagnosis
        in_time = diagnosis.gist.complete and diagnosis.gist.first_timeout_s > 3 * LOGS_TIMEOUT_S
        if job.node.settings.nccl_capture and diagnosis.undetermined and in_time:
            packs = await self._ask("logs", LOGS_TIMEOUT_S + 1.0)
            if found := await _in_child("compare", packs=list(filter(None, packs))):
                finding = Finding("nccl_logs", tuple(found["culprits"]), found["sentence"])
                diagnosis = diagnosis.seconded(finding)
            # That took time, in which the job may have moved on.
            again = await self._ask("pulse", NODE_TIMEOUT_S)
            progresses = [Progress(*progress) for progress in again if progress]
            return Findings(
                diagnosis, combine(progresses) if progresses and len(again) == len(answers) else None
            )
        return findings

    async def on_demand(self, reader: ProgressReader) -> Request:
        """On any node. Without the lead, it tells of this node's ranks."""
        name = os.urandom(8).hex()
        reply: asyncio.Future[Request] = asyncio.get_running_loop().create_future()
        self._demands[name] = reply
        logs_s = 2 * LOGS_TIMEOUT_S * self._job.node.settings.nccl_capture
        self._job.tell_lead("inquiry.demand", name)
        try:
            return await asyncio.wait_for(reply, NODE_TIMEOUT_S + logs_s + 2.0)
        except TimeoutError:
            answer = await self._query_ranks(reader, last=False)
            return _reply(self._findings([answer], reader.ranks.place.world_size))
        finally:
            del self._demands[name]

    def on_note(self, note: Note, sender: str | None) -> None:
        topic, body = note.topic.removeprefix("inquiry."), note.body
        if topic == "question" and sender is None:
            self._job.watch(self._hangs, self._answer(**body))
        elif topic == "answer" and sender is not None and (question := self._questions.get(body["name"])):
            question.answers[sender] = body["answer"]
            if len(question.answers) >= question.nodes:
                question.complete.set()
        elif topic == "demand" and sender is not None:
            self._job.watch(self._hangs, self._meet_demand(body))
        elif topic == "reply" and (reply := self._demands.get(body["name"])) and not reply.done():
            reply.set_result(body["reply"])

    async def _meet_demand(self, name: str) -> None:
        self._job.tell_nodes("inquiry.reply", {"name": name, "reply": _reply(await self.hold(last=False))})

    async def _ask(self, about: str, timeout_s: float, *, last: bool = False) -> list[Any]:
        """The answers of the nodes that give one in time."""
        job, name = self._job, os.urandom(8).hex()
        nodes = len(job.leading.lead.assignments) - len(job.leading.done_and_gone()) if job.leading else 0
        question = self._questions[name] = _Question(nodes)
        job.tell_nodes("inquiry.question", {"name": name, "about": about, "last": last})
        answered = asyncio.create_task(question.complete.wait())
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(job.until_end(answered), timeout_s)
        finally:
            answered.cancel()
            del self._questions[name]
        return list(question.answers.values())

    def _gone(self) -> Answer:
        """For the nodes that have left at their `--exit-barrier-timeout`."""
        assignments = self._job.leading.done_and_gone().values() if self._job.leading else ()
        ranks = [
            rank
            for assignment in assignments
            for rank in range(assignment.first_rank, assignment.first_rank + assignment.ranks)
        ]
        return Answer([RankStatus(rank, condition=Condition.EXITED, exit_code=0) for rank in ranks], None)

    async def _answer(self, name: str, about: str, last: bool) -> None:
        reader = self._hangs.reader
        if reader is None or reader.ranks.place.generation != self._job.report.ran:
            return  # its ranks have yet to be forked
        answer: object
        if about == "ranks":
            answer = _ANSWER.dump_python(
                await self._query_ranks(reader, last=last), mode="json", by_alias=True
            )
        elif about == "logs":
            attempt = self._job.launcher.output.folder(self._job.report.ran) or os.devnull
            ranks = {rank.pid: rank.rank for rank in reader.ranks.all}
            answer = await _in_child("pack", folder=os.path.join(attempt, "nccl"), ranks=ranks)
        else:
            answer = _progress(reader)
        self._job.tell_lead("inquiry.answer", {"name": name, "answer": answer})

    async def _query_ranks(self, reader: ProgressReader, *, last: bool) -> Answer:
        ranks = reader.ranks.all
        async with self._querying:  # a rank has one file for its stacks
            heard = await asyncio.gather(*(query_status(rank, last=last) for rank in ranks))
        progress = _progress(reader)
        timed = [replace(each, idle_s=reader.idle_s[rank]) for rank, each in zip(ranks, heard, strict=True)]
        return Answer(timed, progress)

    def _findings(self, answers: list[Answer], world_size: int) -> Findings:
        progresses = [answer.progress for answer in answers if answer.progress is not None]
        progress = combine(progresses) if progresses else None
        ranks = [rank for answer in answers for rank in answer.ranks]
        return Findings(diagnose(ranks, world_size, self._hangs.usual_s(progress or Progress(0.0))), progress)


def _reply(findings: Findings) -> Request:
    fields = findings.fields("")
    return fields | {"report": f"{fields['summary']}\n{fields['evidence']['report']}"}


def _progress(reader: ProgressReader) -> Progress | None:
    return reader.read() if any(rank.alive for rank in reader.ranks.all) else None


async def _in_child(task: str, **arguments: object) -> Any:
    """A function of `nccl_traces`. None if it fails or takes too long."""
    command = bootstrap.command(sys.executable, "daemon.watchers.nccl_traces")
    pipe = asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_exec(
        *command, task, str(os.getpid()), stdin=pipe, stdout=pipe, stderr=pipe
    )
    try:
        output, _ = await asyncio.wait_for(child.communicate(json.dumps(arguments).encode()), LOGS_TIMEOUT_S)
        return json.loads(output)
    except (TimeoutError, ValueError):
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            child.kill()
        await child.wait()
