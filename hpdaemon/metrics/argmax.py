"""`torch.argmax` over classes that are split across ranks, without moving the logits."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist

_MIN_KEY = torch.iinfo(torch.int64).min  # smaller than any real key
_POSITIONS = 2**32
_NUMPY_MIN_CLASSES = 512


def argmax(logits: torch.Tensor, groups: Sequence[dist.ProcessGroup]) -> torch.Tensor:
    """The global index of each row's greatest logit, on every rank of `groups`.

    Each rank makes one int64 key per row: its maximum's order in the upper half, and that maximum's inverted
    position in the lower. The greatest key is thus the greatest value and, among equals, the first.
    A position is (shard, index in the shard), which sorts as the global index does and needs no knowledge of
    the other shards. Their widths, which turn it into that index, travel in the same reduction.
    """
    if not groups:
        return _local_max(logits)[1]
    shards, shard = math.prod(group.size() for group in groups), 0
    for group in groups:
        shard = shard * group.size() + group.rank()
    width, stride = logits.shape[-1], _POSITIONS // shards
    if width > stride:
        raise ValueError(f"each of {shards} shards may hold at most {stride} classes, not {width}")

    values, index = _local_max(logits)
    order = _order(values).flatten()
    inverted = (_POSITIONS - 1 - shard * stride) - index.flatten()
    if values.dtype == torch.float64:  # its order fills an int64, so the ranks agree on the value first
        keys = torch.where(order == _all_reduce_max(order.clone(), groups), inverted, _MIN_KEY)
    else:
        keys = order * _POSITIONS + inverted
    if width == 0:
        keys.fill_(_MIN_KEY)
    widths = keys.new_zeros(shards)
    widths[shard].fill_(width)  # an assignment would copy from the host, and wait for that

    keys, widths = _all_reduce_max(torch.cat([keys, widths]), groups).split([len(keys), shards])
    position: torch.Tensor = ~keys & (_POSITIONS - 1)
    first_class: torch.Tensor = widths.cumsum(0) - widths
    winner = (position // stride).clamp(max=shards - 1)
    return (first_class[winner] + position % stride).view(index.shape)


def _local_max(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's maximum, as float32 or float64, and its first index."""
    if logits.shape[-1] == 0:
        logits = logits.new_full((*logits.shape[:-1], 1), -math.inf, dtype=_exact_type(logits))
    in_memory = type(logits) is torch.Tensor and logits.is_cpu
    if (
        in_memory
        and logits.dtype in (torch.float32, torch.float64)
        and logits.shape[-1] >= _NUMPY_MIN_CLASSES
    ):
        # NumPy's argmax follows the same rules, and is vectorised where torch's is not.
        index = torch.from_numpy(logits.numpy().argmax(-1))
        return logits.gather(-1, index.unsqueeze(-1)).squeeze(-1), index
    values, index = logits.max(-1)
    return values.to(_exact_type(logits)), index


def _exact_type(logits: torch.Tensor) -> torch.dtype:
    return torch.float32 if logits.is_floating_point() and logits.itemsize <= 4 else torch.float64


def _order(values: torch.Tensor) -> torch.Tensor:
    """Integers that compare as argmax compares the floats: both zeros are equal, and NaN is greatest."""
    bits = values.view(torch.int64 if values.dtype == torch.float64 else torch.int32)
    greatest = torch.iinfo(bits.dtype).max
    magnitude = bits & greatest
    return torch.where(bits < 0, -magnitude, magnitude).masked_fill(values.isnan(), greatest).long()


def _all_reduce_max(keys: torch.Tensor, groups: Sequence[dist.ProcessGroup]) -> torch.Tensor:
    for group in groups:
        dist.all_reduce(keys, dist.ReduceOp.MAX, group=group)
    return keys
