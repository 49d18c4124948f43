"""Raise one alert when a reported loss turns NaN or infinite, and ask for a stress round."""

from __future__ import annotations

import asyncio
import time
from math import inf
from typing import TYPE_CHECKING

from ...policy.losses import Sighting, alert, broken_loss
from ...protocol.cluster import Note
from ...protocol.events import Event
from .base import Watcher

if TYPE_CHECKING:
    from ..job import Job

# The first rank's report may arrive after those of the ranks that it has infected.
GATHER_S = 1.0
# Within a generation, a loss must have been finite for this long to raise another alert.
QUIET_S = 600.0


class Losses(Watcher):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._broken: dict[int, tuple[int, float]] = {}  # by rank: the generation and time of the last
        self._alerted = -1, -inf
        self._sightings: list[Sighting] = []

    def on_rank_event(self, event: Event) -> None:
        if event["event"] == "metrics" and (broken := broken_loss(event["values"])):
            rank, now = event["rank"], (event["generation"], time.monotonic())
            if _is_news(now, self._broken.get(rank, (-1, -inf))):
                self.job.tell_lead("non_finite", [event["step"], rank, *broken])
            self._broken[rank] = now

    def on_note(self, note: Note, sender: str | None) -> None:
        if note.topic != "non_finite" or sender is None:
            return
        if _is_news(now := (note.generation, time.monotonic()), self._alerted):
            self._alerted, self._sightings = now, []
            self.job.tell_nodes("stress")
            self.job.watch(self, self._alert(note.generation, self._sightings))
        if now[1] - self._alerted[1] < 10 * GATHER_S:
            self._sightings.append(Sighting(*note.body))

    async def _alert(self, generation: int, sightings: list[Sighting]) -> None:
        world_size = self.job.order.world_size if self.job.order else 0
        await asyncio.wait([self.job.outcome], timeout=GATHER_S)
        fields = alert(sightings, world_size)
        self.job.emit(
            "non_finite", "error", generation=generation, action="Asked for a stress round.", **fields
        )


def _is_news(now: tuple[int, float], last: tuple[int, float]) -> bool:
    return now[0] != last[0] or now[1] - last[1] >= QUIET_S
