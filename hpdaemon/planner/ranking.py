"""The fastest layouts that fit, by branch and bound."""

import itertools
import math
from collections import Counter
from dataclasses import dataclass, field

from .config import InvalidPlan, ValidationError
from .estimates import Estimate
from .layers import Costs, layer_costs
from .problem import Problem
from .space import batchings, layouts, least_memory, memory_gib, shardings
from .stages import stages
from .step import bubble, stage_seconds, step_time
from .strategy import Strategy

MAX_LAYOUTS = 20_000
_CAUSES = {
    "compute": "in matmuls and attention",
    "memory_traffic": "in memory traffic",
    "recompute": "recomputing",
    "launch": "waiting for kernel launches",
    "tp": "in tp communication",
    "cp": "in cp communication",
    "ep": "in ep communication",
    "pp": "in pipeline sends",
    "dp": "in dp communication",
    "bubble": "in the pipeline bubble",
    "optimizer": "in the optimizer",
}


@dataclass
class Ranking:
    """The best way to run each of the best layouts, fastest first. `pruned` counts the other layouts."""

    strategies: list[Strategy] = field(default_factory=list)
    pruned: Counter[str] = field(default_factory=Counter)


def all_layouts(problem: Problem, pruned: Counter[str]) -> list[Strategy]:
    found = list(itertools.islice(layouts(problem, pruned), MAX_LAYOUTS + 1))
    if len(found) > MAX_LAYOUTS:
        message = f"allows more than {MAX_LAYOUTS:,} layouts. List fewer candidates for tp, pp, cp or ep."
        raise InvalidPlan([ValidationError("search_space", message)])
    return found


def rank(problem: Problem, top: int) -> Ranking:
    """Only exactly rounded arithmetic and a fixed order go into this, so every machine finds the same."""
    ranking, timer = Ranking(), _Timer(problem)
    floors = []
    for layout in all_layouts(problem, ranking.pruned):
        if least_memory(problem, layout)[0] > problem.budget_gib:
            ranking.pruned["too much memory, however it is run"] += 1
        else:
            ways = batchings(problem, layout)
            floors.append(
                (min(timer.floor(layout, size, chunks[-1], "none") for size, chunks in ways), layout)
            )

    best: list[tuple[float, Strategy]] = []
    for floor, layout in sorted(floors, key=lambda entry: entry[0]):
        to_beat = best[-1][0] if len(best) == top else math.inf
        if floor >= to_beat:
            break
        if found := _fastest(problem, layout, timer, to_beat):
            best = sorted([*best, found], key=lambda entry: entry[0])[:top]
    ranking.strategies = [strategy for _, strategy in best]
    if slower := len(floors) - len(best):
        ranking.pruned["slower"] = slower
    return ranking


def _fastest(
    problem: Problem, layout: Strategy, timer: "_Timer", to_beat: float
) -> tuple[float, Strategy] | None:
    """Of ways that tie, the first is kept: the one with the least recompute and sharding."""
    best = None
    for size, chunks in batchings(problem, layout):
        for recompute, virtual_stages in itertools.product(problem.recompute, chunks):
            if timer.floor(layout, size, virtual_stages, recompute) >= to_beat:
                continue
            for sharding in shardings(problem, layout):
                strategy = layout._replace(
                    micro_batch_size=size,
                    virtual_stages=virtual_stages,
                    recompute=recompute,
                    sharding=sharding,
                )
                if memory_gib(problem, strategy) > problem.budget_gib:
                    continue
                if (seconds := timer.seconds(strategy)) < to_beat:
                    to_beat, best = seconds, (seconds, strategy)
    return best


class _Timer:
    """Times strategies, and shares the cost of a layer among those that have it in common."""

    def __init__(self, problem: Problem) -> None:
        self._work = problem.work
        self._costs: dict[tuple[int, int, int, int, str], Costs] = {}

    def _layers(self, layout: Strategy, size: int, recompute: str) -> Costs:
        key = (layout.tp, layout.cp, layout.ep, size, recompute)
        if key not in self._costs:
            self._costs[key] = layer_costs(
                self._work, layout._replace(micro_batch_size=size, recompute=recompute)
            )
        return self._costs[key]

    def seconds(self, strategy: Strategy) -> float:
        costs = self._layers(strategy, strategy.micro_batch_size, strategy.recompute)
        return sum(step_time(self._work, strategy, costs))

    def floor(self, layout: Strategy, size: int, chunks: int, recompute: str) -> float:
        """The pipeline alone, with free sends: no sharding can be faster than this."""
        costs, kinds = self._layers(layout, size, recompute), stages(self._work.model, layout)
        count = self._work.global_batch_size // (layout.dp * size)
        seconds = [stage_seconds(stage, costs) for stage in kinds]
        return count * max(seconds) + bubble(kinds, seconds, count, chunks, layout.schedule)


def why_slower(estimate: Estimate, best: Estimate) -> str:
    extra = {part: seconds - best.time_parts_s[part] for part, seconds in estimate.time_parts_s.items()}
    cause = max(extra, key=extra.__getitem__)
    if extra[cause] <= 0:
        return "as fast"
    slower = estimate.step_time_s / best.step_time_s - 1
    return f"{slower:.1%} slower: {extra[cause]:.2g} s more {_CAUSES[cause]}"
