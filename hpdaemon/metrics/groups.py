"""Process groups and device meshes, as the metrics take them."""

from collections.abc import Sequence
from typing import TypeAlias

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

#: A group, a mesh for its dimensions in order, or several of either. None is no group.
Groups: TypeAlias = "dist.ProcessGroup | DeviceMesh | Sequence[Groups] | None"


def is_group(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(is_group(item) for item in value)
    return isinstance(value, dist.ProcessGroup | DeviceMesh)


def process_groups(given: Groups) -> list[dist.ProcessGroup]:
    """The groups with more than one rank, outermost first."""
    if given is None:
        return []
    if isinstance(given, dist.ProcessGroup):
        return [given] if given.size() > 1 else []
    if isinstance(given, DeviceMesh):
        return process_groups(given.get_all_groups())
    if isinstance(given, list | tuple):
        return [group for item in given for group in process_groups(item)]
    if isinstance(given, int) and given == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"rank {dist.get_rank()} was given a process group of which it is no member")
    raise TypeError(f"expected a ProcessGroup or a DeviceMesh, not {given!r}")


def check_grid(groups: Sequence[dist.ProcessGroup]) -> None:
    """Refuse groups that share any rank but this one, since they would count rows twice."""
    seen: dict[int, list[int]] = {}
    for group in groups:
        ranks = dist.get_process_group_ranks(group)
        for rank in set(ranks) - {dist.get_rank()}:
            if rank in seen:
                raise ValueError(f"the groups {seen[rank]} and {ranks} are not two axes of one grid")
            seen[rank] = ranks


def all_reduce_sum(
    numbers: Sequence[float], groups: Sequence[dist.ProcessGroup], hint: torch.device
) -> list[float]:
    """Each number's sum over the grid. A collective, which a rank that has seen no tensor can join too."""
    sums = torch.tensor(numbers, dtype=torch.float64, device="cpu")
    for group in groups:
        kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
        if "cpu" in kinds:
            sums = sums.cpu()
        else:
            sums = sums.to(hint if hint.type == kinds[0] else group.bound_device_id or kinds[0])
        dist.all_reduce(sums, group=group)
    return sums.tolist()
