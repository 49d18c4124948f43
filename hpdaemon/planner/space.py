"""The strategies that are valid for a problem: first the layouts, then the ways to run each."""

from collections import Counter
from collections.abc import Iterator

from .memory import GIB, peak_memory
from .problem import Problem
from .strategy import Strategy

_LARGEST_MICRO_BATCH = 1024


def layouts(problem: Problem, pruned: Counter[str]) -> Iterator[Strategy]:
    """Each valid dp, tp, pp, cp and ep. `pruned` counts the others by reason."""
    model, devices, batch = problem.work.model, problem.devices, problem.work.global_batch_size
    base = Strategy(**problem.stated)
    tps, cps, pps = ([n for n in problem.degrees[axis] if devices % n == 0] for axis in ("tp", "cp", "pp"))
    for tp, cp, pp in (
        (tp, cp, pp) for tp in tps for cp in cps for pp in pps if devices % (tp * cp * pp) == 0
    ):
        dp = devices // (tp * cp * pp)
        experts = [ep for ep in problem.degrees["ep"] if dp % ep == 0]
        if batch % dp:
            pruned["dp does not divide global_batch_size"] += 1
        elif problem.degrees["dp"] and dp not in problem.degrees["dp"]:
            pruned["the dp that is left is not among the candidates"] += 1
        elif not experts:
            pruned["ep does not divide dp"] += 1
        elif base.cp_algo == "a2a" and model.n_heads % (tp * cp):
            pruned["tp x cp does not divide n_heads, as all-to-all context parallelism needs"] += 1
        else:
            split = base.sequence_parallel and tp > 1 and model.seq_len % (tp * cp) == 0
            layout = base._replace(dp=dp, tp=tp, pp=pp, cp=cp, sequence_parallel=split)
            if not micro_batch_sizes(problem, layout):
                pruned["the batch of a dp rank does not divide into the micro-batches asked for"] += 1
            elif not any(batchings(problem, layout)):
                pruned["interleaving needs a multiple of pp micro-batches, and a layer for each chunk"] += 1
            else:
                yield from (layout._replace(ep=ep) for ep in experts)


def micro_batch_sizes(problem: Problem, layout: Strategy) -> list[int]:
    share, sizes = problem.work.global_batch_size // layout.dp, problem.micro_batch_sizes
    if count := problem.micro_batch_num:
        size = share // count
        return [size] if share % count == 0 and (not sizes or size in sizes) else []
    return [size for size in sizes or range(1, min(share, _LARGEST_MICRO_BATCH) + 1) if share % size == 0]


def batchings(problem: Problem, layout: Strategy) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Each micro-batch size, smallest first, with the numbers of virtual stages that can go with it."""
    layers, pp = problem.work.model.n_layers, layout.pp
    chunks = problem.virtual_stages if pp > 1 else (1,)
    # The embedding and the head may each stand in for a layer. Unless told to, the search does not
    # interleave chunks that are more uneven than that: they would stall one another.
    chunks = tuple(
        n
        for n in chunks
        if n == 1 or (n * pp <= layers + 2 and (len(chunks) == 1 or -layers % (n * pp) <= 2))
    )
    for size in micro_batch_sizes(problem, layout):
        whole_rounds = problem.work.global_batch_size // (layout.dp * size) % pp == 0
        if usable := chunks if whole_rounds else tuple(n for n in chunks if n == 1):
            yield size, usable


def shardings(problem: Problem, layout: Strategy) -> tuple[str, ...]:
    """Those that differ from one another in this layout."""
    if layout.dp * layout.cp == 1:
        return problem.sharding[:1]
    if layout.pp > 1:
        return problem.sharding[: 2 if problem.sharding[0] == "none" else 1]
    return problem.sharding


def least_memory(problem: Problem, layout: Strategy) -> tuple[float, Strategy]:
    """The way to run a layout in the least memory, and its GiB. A layout fits if this does."""
    size, chunks = next(batchings(problem, layout))
    lean = layout._replace(
        micro_batch_size=size, virtual_stages=chunks[0], sharding=shardings(problem, layout)[-1]
    )
    ways = [
        lean._replace(recompute=name)
        for name in (["full"] if "full" in problem.recompute else problem.recompute)
    ]
    return min(((memory_gib(problem, way), way) for way in ways), key=lambda found: found[0])


def memory_gib(problem: Problem, strategy: Strategy) -> float:
    return sum(peak_memory(problem.work, strategy)[0]) / GIB


def has_plan(problem: Problem) -> bool:
    # Weights, gradients and Adam take at least 14 bytes a parameter, however they are spread.
    if 14 * problem.work.model.parameters / problem.devices > problem.budget_gib * GIB:
        return False
    return any(
        least_memory(problem, layout)[0] <= problem.budget_gib for layout in layouts(problem, Counter())
    )
