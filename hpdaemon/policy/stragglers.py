"""Find the rank that holds the others back. All ranks' steps take as long, so compare their own work.

A rank is reported soon if all its timed steps are slower than its peers'. If work varies too much for
that, or the rank is short of a CPU, it takes a long run of steps.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from math import sqrt
from statistics import median_low
from typing import Any, NamedTuple

from ..protocol.progress import TIMED_STEPS, WINDOW_STEPS, timed_steps_of
from .membership import spans

SLOWER = 1.15
# Smaller differences are scheduling noise, or cost too little to report.
LEAST_EXCESS_S = 0.001
LEAST_COST = 0.05
WINDOWS_IN_A_ROW = 3
LONG_RUN_WINDOWS = 30
LONG_RUN_S = 60.0
STANDARD_ERRORS = 6
# A rank that has been reported must keep up for this long before it is reported again.
REPORT_AGAIN_AFTER_S = 600.0
_OPEN_WINDOWS = 64


class Sample(NamedTuple):
    """One rank's window, in seconds a step."""

    least_work_s: float
    work_s: float  # the median
    high_work_s: float  # the second highest
    wait_s: float
    queued_s: float = 0.0  # ready to run, with no CPU free


def sample(steps: Sequence[tuple[float, float]], queued_s: float = 0.0) -> Sample | None:
    """From each step's duration and wait. None unless all were timed."""
    if len(steps) < TIMED_STEPS:
        return None
    work = sorted(max(duration - wait, 0.0) for duration, wait in steps)
    return Sample(work[0], median_low(work), work[-2], median_low(wait for _, wait in steps), queued_s)


class _Peers(NamedTuple):
    """The typical rank among those that are not slow."""

    work_s: float
    wait_s: float

    @classmethod
    def of(cls, ranks: Sequence[tuple[float, float]]) -> "_Peers":
        work_s = median_low(work_s for work_s, _ in ranks)
        return cls(work_s, median_low(wait_s for own_s, wait_s in ranks if own_s <= work_s))

    @property
    def step_s(self) -> float:
        return self.work_s + self.wait_s

    @property
    def tolerance_s(self) -> float:
        return max(self.work_s * (SLOWER - 1), LEAST_EXCESS_S, LEAST_COST * self.step_s)

    def are_slowed_by(self, work_s: float) -> bool:
        """If its peers do not wait, a slow rank costs them nothing."""
        return min(work_s - self.work_s, self.wait_s) >= self.tolerance_s


class _LongRun:
    def __init__(self) -> None:
        self.windows = 0
        self.seconds = 0.0
        self._sums: dict[int, tuple[float, float, float]] = {}

    def add(self, ranks: Mapping[int, Sample], step_s: float) -> None:
        self.windows += 1
        self.seconds += step_s * WINDOW_STEPS
        for rank, each in ranks.items():
            work, squares, wait = self._sums.get(rank, (0.0, 0.0, 0.0))
            self._sums[rank] = work + each.work_s, squares + each.work_s**2, wait + each.wait_s

    def slow(self) -> tuple[dict[int, float], _Peers]:
        """The slow ranks' mean work, and that of their peers."""
        count, found = self.windows, {}
        peers = _Peers.of([(work / count, wait / count) for work, _, wait in self._sums.values()])
        for rank, (work, squares, _) in self._sums.items():
            mean = work / count
            error = sqrt(2 * max(squares / count - mean**2, 0.0) / count)
            if peers.are_slowed_by(mean) and mean - peers.work_s >= STANDARD_ERRORS * error:
                found[rank] = mean
        return found, peers


class StragglerDetector:
    """One for each generation."""

    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._open: dict[int, dict[int, Sample]] = {}
        self._streaks: Counter[int] = Counter()
        self._long_run = _LongRun()
        self._reported: dict[int, float] = {}  # for how long each has kept up since

    def add(self, window: int, samples: Mapping[int, Sample]) -> dict[str, Any] | None:
        """One node's ranks. Returns the `straggler` event's fields, if a new rank is slow."""
        ranks = self._open.setdefault(window, {})
        ranks.update(samples)
        if len(self._open) > _OPEN_WINDOWS:
            del self._open[min(self._open)]
        if len(ranks) < self._world_size:
            return None
        self._open = {later: known for later, known in self._open.items() if later > window}
        peers = _Peers.of([(each.work_s, each.wait_s) for each in ranks.values()])
        self._reported = {
            r: s + peers.step_s * WINDOW_STEPS for r, s in self._reported.items() if s < REPORT_AGAIN_AFTER_S
        }
        fields = self._report_new(self._slow_in_a_row(ranks, peers), peers, window, WINDOWS_IN_A_ROW)
        run = self._long_run
        run.add(ranks, peers.step_s)
        if fields is None and run.windows >= LONG_RUN_WINDOWS and run.seconds >= LONG_RUN_S:
            self._long_run = _LongRun()
            return self._report_new(*run.slow(), window, run.windows)
        return fields

    def _slow_in_a_row(self, ranks: Mapping[int, Sample], peers: _Peers) -> dict[int, float]:
        high_s = median_low(each.high_work_s for each in ranks.values())
        queued_s = median_low(each.queued_s for each in ranks.values())
        slow = [
            rank
            for rank, each in ranks.items()
            if peers.are_slowed_by(each.work_s)
            and each.least_work_s - max(each.queued_s - queued_s, 0.0) >= high_s + peers.tolerance_s / 2
        ]
        self._streaks = Counter({rank: self._streaks[rank] + 1 for rank in slow})
        return {rank: ranks[rank].work_s for rank in slow if self._streaks[rank] >= WINDOWS_IN_A_ROW}

    def _report_new(
        self, slow: dict[int, float], peers: _Peers, window: int, windows: int
    ) -> dict[str, Any] | None:
        new = sorted(slow.keys() - self._reported.keys())
        self._reported |= dict.fromkeys(slow, 0.0)
        if not new:
            return None
        work_s = max(slow[rank] for rank in new)
        cost = min(work_s - peers.work_s, peers.wait_s) / peers.step_s
        who = f"Rank {new[0]} works" if len(new) == 1 else f"Ranks {spans(new)} work up to"
        return {
            "step": timed_steps_of(window)[-1],
            "culprits": new,
            "summary": f"{who} {work_s * 1000:.1f} ms a step, and the others {peers.work_s * 1000:.1f} ms. "
            f"Waiting for that costs the job {cost:.0%} of its throughput.",
            "evidence": {
                "work_s": round(work_s, 6),
                "peer_work_s": round(peers.work_s, 6),
                "peer_wait_s": round(peers.wait_s, 6),
                "throughput_lost": round(cost, 3),
                "steps": windows * WINDOW_STEPS,
            },
        }
