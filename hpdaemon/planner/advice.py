"""When nothing fits: what comes closest, and which single change would make it fit."""

import dataclasses
from collections import Counter

from .config import SECTIONS, InvalidPlan, NormalizedConfig, ValidationError
from .estimates import describe, evaluate
from .fields import MAX_DEVICES, Report
from .problem import Problem, read_problem
from .ranking import all_layouts
from .space import has_plan, least_memory
from .strategy import DEGREES

# The keys that narrow the search, and that a user can give up without changing the model.
_NARROWING = {
    "constraint": ("memory_limit_gb", *(f"fixed_{axis}_degree" for axis in DEGREES)),
    "search_space": (*DEGREES, "micro_batch_size", "recompute", "sharding"),
    "estimator": ("recompute_strategy",),
    "pp_config": ("micro_batch_num", "pp_interleave_num", "stage_partition", "pipeline_parallel_schedule"),
    "model_spec": (
        "local_batch_size",
        "enable_parallel_optimizer",
        "gradient_accumulation_shard",
        "optimizer_weight_shard_size",
        "use_flash_attention",
    ),
}
_NEARBY = 32


def explain_no_plan(config: NormalizedConfig, problem: Problem) -> ValidationError:
    pruned: Counter[str] = Counter()
    lean = [least_memory(problem, layout) for layout in all_layouts(problem, pruned)]
    changes = _keys_to_drop(config) + _other_sizes(problem)
    if lean:
        gib, closest = min(lean, key=lambda found: found[0])
        parts = evaluate(problem, closest).memory_parts_gib
        largest = max(parts, key=parts.__getitem__)
        path = "constraint.memory_limit_gb"
        message = (
            f"nothing fits in {problem.budget_gib:.4g} GiB ({problem.memory_limit_gib:g} less "
            f"{problem.headroom:.0%} headroom). The closest is {describe(closest)}: it needs {gib:.4g} GiB, "
            f"of which {parts[largest]:.4g} for {largest}."
        )
        changes.append(f"use devices with {gib / (1 - problem.headroom):.4g} GiB")
    else:
        reason = (
            pruned.most_common(1)[0][0] if pruned else "no tp x pp x cp among the candidates divides that"
        )
        path = "constraint.global_batch_size" if "global_batch_size" in reason else "search_space"
        message = f"no layout is valid on {problem.devices} devices: {reason}."
        changes += _other_batch(problem)
    advice = f"To get a plan, {', or '.join(changes)}." if changes else "Allow more candidates."
    return ValidationError(path, f"{message} {advice}")


def _keys_to_drop(config: NormalizedConfig) -> list[str]:
    changes, sections = [], {name: getattr(config, name) for name in SECTIONS}
    for name, keys in _NARROWING.items():
        section = sections[name] or {}
        for key in keys:
            if section.get(key) is None:
                continue
            relaxed = NormalizedConfig.from_dict({**sections, name: {**section, key: None}})
            try:
                if has_plan(read_problem(relaxed, Report())):
                    changes.append(f"remove {name}.{key}")
            except InvalidPlan:
                continue  # another key depends on this one
    return changes


def _other_sizes(problem: Problem) -> list[str]:
    nodes, cards = problem.num_nodes, problem.work.cards_per_node
    fewer = range(nodes - 1, max(nodes - _NEARBY, 0), -1)
    powers = [2**n for n in range(MAX_DEVICES.bit_length()) if 2**n * cards <= MAX_DEVICES]
    more = [*range(nodes + 1, nodes + _NEARBY), *(n for n in powers if n >= nodes + _NEARBY)]
    nearest = [
        next((n for n in counts if has_plan(problem.resized(n, cards))), None)
        for counts in ([*fewer, *(n for n in reversed(powers) if n <= nodes - _NEARBY)], more)
    ]
    return [f"use {n} node{'s' * (n > 1)}" for n in nearest if n]


def _other_batch(problem: Problem) -> list[str]:
    """The nearest larger batch that some dp divides, if that is all that is wrong."""
    work = problem.work
    dps = [dp for dp in range(1, problem.devices + 1) if problem.devices % dp == 0]
    for batch in sorted({-(-work.global_batch_size // dp) * dp for dp in dps}):
        if has_plan(dataclasses.replace(problem, work=dataclasses.replace(work, global_batch_size=batch))):
            return [f"set global_batch_size to {batch}"]
    return []
