"""Process groups: which exist, their timeouts, and the store behind them.

Without the list of groups, a diagnosis has only stacks to go by. Without their timeouts, a hang is left to
torch's own timeout, and a stress round uses its default. Without the store, callers connect to it anew.
"""

import sys
from typing import Any

from . import private


def default_store() -> Any:
    with private("distributed_c10d._get_default_store"):
        return sys.modules["torch.distributed"].distributed_c10d._get_default_store()


def members() -> dict[Any, list[int]]:
    """Each group that this rank belongs to, with its global ranks in order."""
    dist: Any = sys.modules.get("torch.distributed")
    if dist is None:  # a warm start hides it until the script imports torch
        return {}
    with private("distributed_c10d._world.pg_group_ranks"):
        known = dict(dist.distributed_c10d._world.pg_group_ranks)
        return {group: list(ranks) for group, ranks in known.items() if isinstance(group, dist.ProcessGroup)}


def backends(group: Any) -> dict[str, Any]:
    """The group's backends, by their names in the flight recorder. "cpu:gloo,cuda:nccl" has two."""
    with private("ProcessGroup._get_backend"):
        found = map(group._get_backend, group._device_types)
        # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps them.
        return {each.name(): getattr(each, "wrapped_pg", each) for each in found}


def calls_begun(backend: Any) -> int:
    """The number of collectives begun. Some backends count sends and recvs too."""
    with private("Backend._get_sequence_number_for_group"):
        return int(backend._get_sequence_number_for_group())


def backend_timeout_s(backend: Any) -> float:
    with private("Backend.options._timeout"):
        return float(backend.options._timeout.total_seconds())


def timeout_s(group: Any) -> float:
    """The shortest timeout among a process group's backends."""
    with private("Backend.options._timeout"):
        return sorted(map(backend_timeout_s, backends(group).values()))[0]
