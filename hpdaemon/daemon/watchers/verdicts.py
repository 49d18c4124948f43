"""What follows a stress round in a running job."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ...launch.ranks import Ranks
from ...launch.spec import Placement
from ...protocol import rank as shared
from ...protocol import verdict
from ...protocol.cluster import EXIT_QUARANTINED, Certainty, Fault
from ...protocol.events import Event
from ...ticks import tick
from ..spec import Outcome
from .base import JobView, Topic, Watcher
from .taints import Corruption, Taints

INCONCLUSIVE_IN_A_ROW = 3
LOOK_EVERY_S = 1.0
EVENT_FIRST_S = 1.0
#: From any node, and through the lead to all of them, since some checks need every rank.
RUN_ROUND = Topic("stress", type(None))


class Inconclusives:
    """Raises one alert when a check keeps giving no verdict, since then nothing is being checked."""

    def __init__(self, alert: Callable[..., object]) -> None:
        self._alert = alert
        self._streaks: Counter[tuple[str, str]] = Counter()

    def count(self, result: Mapping[str, Any]) -> None:
        check, device = str(result.get("check")), result.get("device")
        if "rank" in result:
            who, where = f"rank {result['rank']}", {"rank": result["rank"]}
        elif device == "unknown":  # the round did not get as far as finding the devices
            who, where = "this node", {}
        else:
            who, where = f"device {device}", {"device": device}
            self._streaks["this node", check] = 0
        key = who, check
        self._streaks[key] = self._streaks[key] + 1 if result.get("verdict") == "inconclusive" else 0
        if self._streaks[key] == INCONCLUSIVE_IN_A_ROW:
            summary = f"{INCONCLUSIVE_IN_A_ROW} {check} rounds in a row on {who} gave no verdict: "
            summary += str(result.get("reason"))
            self._alert("stress_inconclusive", summary=summary, check=check, **where)


class Verdicts(Watcher):
    """A verdict's event is the quick way, and has all the evidence. The rank's page is the sure way."""

    def __init__(self, job: JobView, taints: Taints) -> None:
        super().__init__(job)
        self._taints = taints
        self._passed_over: str | None = None  # the first verdict that did not stop the job
        self._inconclusives = Inconclusives(job.emit)
        self.from_nodes(RUN_ROUND, lambda *_: job.tell_nodes(RUN_ROUND, None))
        self.from_lead(RUN_ROUND, self._ask_ranks)

    def environment(self, place: Placement) -> dict[str, str]:
        return {verdict.STATE_DIR_VARIABLE: str(self.settings.state_dir.absolute())}

    async def during(self, ranks: Ranks) -> None:
        while not any(rank.page[shared.VERDICT_BYTES] for rank in ranks.all):
            await tick(LOOK_EVERY_S)
        await asyncio.sleep(EVENT_FIRST_S)
        self.on_ranks_gone(ranks)

    def on_ranks_gone(self, ranks: Ranks) -> None:
        found = [result for rank in ranks.all if (result := verdict.left_in(rank.page))]
        for result in sorted(found, key=lambda result: result["verdict"] != "sdc"):  # a culprit's own first
            self._condemn(result)

    def on_rank_event(self, event: Event) -> None:
        if event["event"] == "stress_round":
            self._inconclusives.count(event)
            if event.get("verdict") == "sdc" and event.get("fatal"):
                self._condemn(event)
            elif event.get("verdict") == "sdc":
                self._passed_over = self._passed_over or verdict.summary_of(event)

    async def finish(self, outcome: Outcome) -> Outcome:
        if outcome.exit_code or self._passed_over is None:
            return outcome
        why = "Training went on, as HPD_STRESS_EXIT_ON_SDC is off."
        return replace(outcome, reason=f"{outcome.reason} {self._passed_over} {why}")

    def _condemn(self, result: Mapping[str, Any]) -> None:
        """In this order, since a daemon may be killed at any point, and with no need of the lead."""
        job, culprits, summary = self.job, verdict.culprits_of(result), verdict.summary_of(result)
        evidence = {name: result.get(name) for name in ("check", "device", "suspect_steps", "evidence")}
        if restore_id := self._taints.record(Corruption.of(result.get("check"), result.get("step"))):
            evidence["restore_id"] = restore_id
        known = job.report.fault is not None and job.report.fault.cause == "sdc"
        job.fail(Fault("sdc", tuple(culprits), summary, EXIT_QUARANTINED, Certainty.PROVEN, evidence))
        if job.ranks is not None and any(rank.rank in culprits for rank in job.ranks.all):
            (job.node.quarantine if known else job.node.quarantine_for_verdict)(summary)

    def _ask_ranks(self, _: None) -> None:
        for rank in self.job.ranks.all if self.job.ranks else ():
            rank.page[shared.ROUNDS_ASKED] += 1
