"""Raise one alert when a reported loss turns NaN or infinite, and ask for a stress round."""

import asyncio
import time
from dataclasses import replace
from math import inf

from ...policy.losses import NonFiniteLoss, alert, non_finite_loss
from ...protocol.events import Event
from ..spec import Outcome
from .base import JobView, Topic, Watcher
from .verdicts import RUN_ROUND

# The first rank's report may arrive after those of the ranks to which it has spread.
GATHER_S = 1.0
# Within a generation, a loss must have been finite for this long to raise another alert.
QUIET_S = 600.0

NON_FINITE = Topic("non_finite", NonFiniteLoss)


class Losses(Watcher):
    def __init__(self, job: JobView) -> None:
        super().__init__(job)
        self._broken: dict[int, tuple[int, float]] = {}  # by rank: the generation and time of the last
        self._alerted = -1, -inf
        self._losses: list[NonFiniteLoss] = []
        self._ended_non_finite: int | None = None  # the generation
        self.from_nodes(NON_FINITE, self._collect)

    def on_rank_event(self, event: Event) -> None:
        if event["event"] == "metrics" and (broken := non_finite_loss(event["values"])):
            rank, now = event["rank"], (event["generation"], time.monotonic())
            if _is_new(now, self._broken.get(rank, (-1, -inf))):
                self.job.tell_lead(NON_FINITE, NonFiniteLoss(event["step"], rank, *broken))
            self._broken[rank] = now
        elif event["event"] == "final_state_not_finite":
            self._ended_non_finite = event["generation"]

    async def finish(self, outcome: Outcome) -> Outcome:
        if outcome.exit_code or self._ended_non_finite != self.job.report.ran:
            return outcome
        return replace(outcome, reason=f"{outcome.reason} But the final state is not finite.")

    def _collect(self, loss: NonFiniteLoss, sender: str) -> None:
        if _is_new(now := (self.job.report.ran, time.monotonic()), self._alerted):
            self._alerted, self._losses = now, []
            self.job.tell_nodes(RUN_ROUND, None)
            self.spawn(self._alert(now[0], self._losses))
        if now[1] - self._alerted[1] < 10 * GATHER_S:
            self._losses.append(loss)

    async def _alert(self, generation: int, losses: list[NonFiniteLoss]) -> None:
        world_size = self.job.lead.order.world_size if self.job.lead else 0
        await asyncio.wait([self.job.outcome], timeout=GATHER_S)
        fields = alert(losses, world_size)
        self.job.emit("non_finite", generation=generation, action="Asked for a stress round.", **fields)


def _is_new(now: tuple[int, float], last: tuple[int, float]) -> bool:
    return now[0] != last[0] or now[1] - last[1] >= QUIET_S
