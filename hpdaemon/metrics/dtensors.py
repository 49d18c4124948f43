"""Find this rank's shard of a DTensor of logits, and the labels that go with it."""

import sys
from typing import TYPE_CHECKING, NamedTuple, TypeGuard

import torch
import torch.distributed as dist

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


class LocalShard(NamedTuple):
    logits: torch.Tensor
    labels: torch.Tensor  # of these rows alone
    class_groups: list[dist.ProcessGroup]  # outermost first
    mirror: bool  # a rank before this one holds the same rows


def is_dtensor(tensor: torch.Tensor) -> "TypeGuard[DTensor]":
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and loaded if there is a DTensor
    return module is not None and isinstance(tensor, module.DTensor)


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """A plain tensor. For a DTensor that is not replicated, this is a collective."""
    return tensor.full_tensor() if is_dtensor(tensor) else tensor


def local_shard(logits: "DTensor", labels: torch.Tensor) -> LocalShard:
    """This rank's logits, and its share of the whole `labels`."""
    from torch.distributed.tensor import Replicate, Shard

    mesh = logits.device_mesh
    class_groups = []
    mirror = False
    for axis, placement in enumerate(logits.placements):
        size, position = mesh.size(axis), mesh.get_local_rank(axis)
        if size == 1:
            continue
        if type(placement) is Replicate:
            mirror |= position > 0
        elif type(placement) is not Shard:
            raise ValueError(
                f"logits placed as {logits.placements} have no local maximum to compare: "
                "redistribute them to Shard or Replicate first"
            )
        elif (dim := placement.dim % logits.ndim) == logits.ndim - 1:
            class_groups.append(mesh.get_group(axis))
            mirror |= position > 0
        else:  # as torch.chunk splits: the last ranks get less, or nothing
            length = labels.shape[dim]
            chunk = -(-length // size)
            start = min(position * chunk, length)
            labels = labels.narrow(dim, start, min(chunk, length - start))
    return LocalShard(logits.to_local(), labels, class_groups, mirror)
