"""Each node sums up its ranks' work and waits, a window of steps at a time. The lead compares them."""

from ...launch.progress import queued_s, timed_steps
from ...launch.rank import Rank
from ...launch.ranks import Ranks
from ...launch.spec import Placement
from ...policy.stragglers import Sample, StragglerDetector, sample
from ...protocol import progress
from ...protocol.progress import TIMED_STEPS, WINDOW_STEPS
from ...ticks import tick
from .base import JobView, Topic, Watcher

#: A rank, and then the fields of its `Sample`.
Row = tuple[int, float, float, float, float, float]
#: The windows that have ended, each with its number.
WORK = Topic("work", list[tuple[int, list[Row]]])


class Stragglers(Watcher):
    def __init__(self, job: JobView) -> None:
        super().__init__(job)
        self._detector = StragglerDetector(0)
        self.from_nodes(WORK, self._compare)

    def environment(self, place: Placement) -> dict[str, str]:
        return {progress.WAITS_VARIABLE: "1"} if place.world_size > 1 else {}

    async def during(self, ranks: Ranks) -> None:
        self._detector = StragglerDetector(ranks.place.world_size)
        told, queued = 0, dict.fromkeys(ranks.all, 0.0)
        while ranks.place.world_size > 1 and not ranks.stopping:
            await tick()
            timed = min(rank.page[progress.TIMED_STEP] for rank in ranks.all)
            ended = (timed - TIMED_STEPS) // WINDOW_STEPS + 1
            if ended > told:
                before, queued = queued, {rank: queued_s(rank) for rank in ranks.all}
                steps = (ended - told) * WINDOW_STEPS
                a_step = {rank: max(queued[rank] - before[rank], 0.0) / steps for rank in ranks.all}
                windows = range(max(told, ended - progress.RING_STEPS // WINDOW_STEPS), ended)
                self.job.tell_lead(WORK, [(window, _read(window, a_step)) for window in windows])
            told = ended

    def _compare(self, windows: list[tuple[int, list[Row]]], sender: str) -> None:
        for window, rows in windows:
            if fields := self._detector.add(window, {row[0]: Sample(*row[1:]) for row in rows}):
                self.job.emit("straggler", **fields)


def _read(window: int, queued: dict[Rank, float]) -> list[Row]:
    steps = progress.timed_steps_of(window)
    samples = ((rank.rank, sample(timed_steps(rank, steps), seconds)) for rank, seconds in queued.items())
    return [(rank, *figures) for rank, figures in samples if figures is not None]
