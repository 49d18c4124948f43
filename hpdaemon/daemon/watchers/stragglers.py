"""Each node sums up its ranks' work and waits, a window of steps at a time. The lead compares them."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING, Any

from ...launch.progress import queued_s, timed_steps
from ...launch.ranks import Rank, Ranks
from ...launch.spec import Placement
from ...policy.stragglers import Race, Sample, sample
from ...protocol import progress
from ...protocol.cluster import Note, Order
from ...protocol.progress import TIMED_STEPS, WINDOW_STEPS
from .base import Watcher

if TYPE_CHECKING:
    from ..job import Job

TICK_S = 0.25


class Stragglers(Watcher):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._race = Race(0)

    def environment(self, order: Order, place: Placement) -> dict[str, str]:
        self._race = Race(place.world_size)
        return {progress.WAITS_VARIABLE: "1"} if place.world_size > 1 else {}

    async def during(self, ranks: Ranks) -> None:
        told, queued = 0, dict.fromkeys(ranks.all, 0.0)
        while ranks.place.world_size > 1 and not ranks.stopping:
            await asyncio.sleep(TICK_S)
            timed = min(rank.page[progress.TIMED_STEP] for rank in ranks.all)
            ended = (timed - TIMED_STEPS) // WINDOW_STEPS + 1
            if ended > told:
                before, queued = queued, {rank: queued_s(rank) for rank in ranks.all}
                steps = (ended - told) * WINDOW_STEPS
                a_step = {rank: max(queued[rank] - before[rank], 0.0) / steps for rank in ranks.all}
                windows = range(max(told, ended - progress.RING_STEPS // WINDOW_STEPS), ended)
                self.job.tell_lead("work", [[window, _read(window, a_step)] for window in windows])
            told = ended

    def on_note(self, note: Note, sender: str | None) -> None:
        if note.topic == "work" and sender is not None:
            for window, rows in note.body:
                if fields := self._race.add(window, {rank: Sample(*figures) for rank, *figures in rows}):
                    self.job.emit("straggler", "warning", **fields)


def _read(window: int, queued: dict[Rank, float]) -> list[list[Any]]:
    steps = progress.timed_steps_of(window)
    samples = ((rank.rank, sample(timed_steps(rank, steps), seconds)) for rank, seconds in queued.items())
    return [[rank, *figures] for rank, figures in samples if figures is not None]
