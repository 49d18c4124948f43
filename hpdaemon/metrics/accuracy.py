"""Top-1 accuracy, for logits that a rank holds whole or as a DTensor."""

import math
from typing import Any

import torch

from .argmax import argmax
from .dtensors import LocalShard, is_dtensor, local_shard, whole
from .graphs import update_is_captured
from .groups import Groups
from .mean import Mean


class Accuracy(Mean):
    """The share of labels that are their row's `argmax`, among those that are not `ignore_index`."""

    def __init__(
        self, epoch_only: bool = False, *, ignore_index: int | None = -100, group: Groups = None
    ) -> None:
        super().__init__(epoch_only, group=group)
        self.ignore_index = ignore_index

    def update(self, logits: Any, labels: Any) -> None:
        """Logits `[B, C]` with labels `[B]`, or `[B, S, C]` with `[B, S]`. Each may be first in a tuple."""
        if update_is_captured():
            return
        logits, labels = unpack(logits, labels)
        if logits.shape[:-1] != labels.shape or (logits.shape[-1] == 0 and labels.numel()):
            raise shape_error(
                logits, labels, "labels have the shape of the logits, less the classes at its end"
            )
        shard = (
            local_shard(logits, labels)
            if is_dtensor(logits)
            else LocalShard(logits, labels, [], mirror=False)
        )
        if shard.logits.shape[:-1] != shard.labels.shape:
            raise shape_error(shard.logits, shard.labels, "the shards of a DTensor are those of torch.chunk")
        self._add(*self._score(shard))

    @staticmethod
    def is_better(a: float, b: float) -> bool:
        return a > b or (math.isnan(b) and not math.isnan(a))

    def _score(self, shard: LocalShard) -> tuple[torch.Tensor, torch.Tensor]:
        """The number of correct predictions in the shard, and of labels that are not ignored."""
        self._mirror = shard.mirror
        labels = shard.labels
        counted = torch.ones_like(labels) if self.ignore_index is None else labels != self.ignore_index
        hit = (argmax(shard.logits, shard.class_groups) == labels) * counted
        return hit.sum().double(), counted.sum().double()


def unpack(logits: Any, labels: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Logits with no graph, and int64 labels on their device, with no dimension for the classes."""
    logits, labels = _first("logits", logits).detach(), whole(_first("labels", labels).detach())
    if logits.ndim < 2:
        raise shape_error(logits, labels, "logits need a batch dimension, and one for the classes")
    if labels.ndim == logits.ndim and labels.shape[-1] == 1 and labels.shape[:-1] == logits.shape[:-1]:
        labels = labels.squeeze(-1)
    if labels.is_floating_point() and labels.numel():
        raise shape_error(logits, labels, f"labels are the indices of classes, and cannot be {labels.dtype}")
    return logits, labels.to(logits.device, torch.int64, non_blocking=not logits.is_cpu)


def shape_error(logits: torch.Tensor, labels: torch.Tensor, rule: str) -> ValueError:
    return ValueError(
        f"logits of shape {list(logits.shape)} do not fit labels of shape {list(labels.shape)}: {rule}"
    )


def _first(name: str, given: Any) -> torch.Tensor:
    tensor = given[0] if isinstance(given, tuple | list) and given else given
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(
            f"{name} must be a tensor, alone or first in a tuple or list, not {type(tensor).__name__}"
        )
    return tensor
