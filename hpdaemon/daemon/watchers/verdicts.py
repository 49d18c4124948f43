"""What follows a stress round in a running job."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from ...protocol import rank as shared
from ...protocol.cluster import EXIT_QUARANTINED, Certainty, Fault
from ...protocol.events import Event
from .base import JobView, Topic, Watcher

INCONCLUSIVE_IN_A_ROW = 3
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


def corruption(result: Mapping[str, Any]) -> Fault:
    named = result.get("culprits")
    culprits = tuple(rank for rank in named if type(rank) is int) if isinstance(named, list) else ()
    where = (
        f"on rank {', '.join(map(str, culprits))}" if culprits else "that cannot be attributed to one rank"
    )
    summary = f"The {result.get('check')} check found silent data corruption {where}: {result.get('reason')}"
    summary = summary.rstrip(".") + "."
    suspect = result.get("suspect_steps")
    if isinstance(suspect, list) and len(suspect) == 2:
        summary += f" Steps {suspect[0]} to {suspect[1]} are suspect."
    evidence = {name: result.get(name) for name in ("check", "device", "suspect_steps", "evidence")}
    return Fault("sdc", culprits, summary, EXIT_QUARANTINED, Certainty.PROVEN, evidence)


class Verdicts(Watcher):
    def __init__(self, job: JobView) -> None:
        super().__init__(job)
        self._inconclusives = Inconclusives(job.emit)
        self.from_nodes(RUN_ROUND, lambda *_: job.tell_nodes(RUN_ROUND, None))
        self.from_lead(RUN_ROUND, self._ask_ranks)

    def on_rank_event(self, event: Event) -> None:
        if event["event"] == "stress_round":
            self._inconclusives.count(event)
            if event.get("verdict") == "sdc" and event.get("fatal"):
                self.job.fail(corruption(event))

    def _ask_ranks(self, _: None) -> None:
        for rank in self.job.ranks.all if self.job.ranks else ():
            rank.page[shared.ROUNDS_ASKED] += 1
