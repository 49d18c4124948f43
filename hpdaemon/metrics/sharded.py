"""Accuracy for logits that are split over a grid of ranks, by class and by row."""

import math
from typing import Any

import torch
import torch.distributed as dist

from .accuracy import Accuracy, shape_error, unpack
from .dtensors import LocalShard, is_dtensor, local_shard
from .graphs import update_is_captured
from .groups import Groups, check_grid, process_groups


class ShardedAccuracy(Accuracy):
    """Accuracy over a grid. `update` is a collective of the grid, and never moves logits.

    `class_group` splits the classes, in the order of its ranks. `batch_groups` split the rows, the first
    group into the largest blocks. Shards may have any size. Labels arrive whole on every rank of the grid.
    `data_group` joins replicas of the grid, each with batches of its own.
    """

    def __init__(
        self,
        class_group: Groups,
        batch_groups: Groups = None,
        data_group: Groups = None,
        *,
        epoch_only: bool = False,
        ignore_index: int | None = -100,
    ) -> None:
        self._class_groups, self._batch_groups = process_groups(class_group), process_groups(batch_groups)
        check_grid(process_groups([class_group, batch_groups, data_group]))
        # The ranks of a class group end up with the same counts, so a read leaves that group out.
        super().__init__(epoch_only, ignore_index=ignore_index, group=[batch_groups, data_group])
        self._mirror = any(group.rank() > 0 for group in self._class_groups)
        self._unchecked: torch.Tensor | None = None

    def reset(self) -> None:
        super().reset()
        self._unchecked = None

    def update(self, logits: Any, labels: Any) -> None:
        if update_is_captured():
            return
        logits, labels = unpack(logits, labels)
        if is_dtensor(logits):
            self._check_placements(logits, labels)
            logits = logits.to_local()
        if labels.shape[1:] == (*logits.shape[1:-1], 1):
            labels = labels.squeeze(-1)
        if labels.ndim != logits.ndim - 1 or labels.shape[1:] != logits.shape[1:-1]:
            raise shape_error(
                logits, labels, "logits [b, c] need labels [B], and logits [b, S, c] need labels [B, S]"
            )
        if not self._batch_groups:
            if len(labels) != len(logits):
                raise shape_error(logits, labels, "with no batch group, every rank holds every row")
            self._add(*self._score(LocalShard(logits, labels, self._class_groups, self._mirror)))
            return

        first, rows = self._locate(logits)
        expected = torch.full_like(rows, len(labels))
        if len(logits) > len(labels) or (logits.is_cpu and not torch.equal(rows, expected)):
            raise shape_error(
                logits, labels, f"the grid's logits have {int(rows)} rows in all, and labels arrive whole"
            )
        own = (first + torch.arange(len(logits), device=logits.device)).clamp(max=len(labels) - 1)
        hit, counted = self._score(LocalShard(logits, labels[own], self._class_groups, self._mirror))
        if not logits.is_cpu:  # checking now would wait for the device: report NaN, and raise at the read
            fits, sizes = rows == expected, torch.stack([rows, expected])
            hit = torch.where(fits, hit, math.nan)
            self._unchecked = sizes if self._unchecked is None else torch.where(fits, self._unchecked, sizes)
        self._add(hit, counted)

    def _locate(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """This rank's first row in the whole batch, and the rows of all ranks. Shapes alone cannot tell."""
        rows = torch.full((), len(logits), dtype=torch.int64, device=logits.device)
        first = torch.zeros_like(rows)
        for group in reversed(self._batch_groups):
            blocks = rows.new_zeros(group.size())
            blocks[group.rank()] = rows
            dist.all_reduce(blocks, group=group)
            first, rows = first + blocks[: group.rank()].sum(), blocks.sum()
        return first, rows

    def _check_placements(self, logits: Any, labels: torch.Tensor) -> None:
        placed, given = (
            [dist.get_process_group_ranks(group) for group in groups]
            for groups in (local_shard(logits, labels).class_groups, self._class_groups)
        )
        if placed != given:
            raise ValueError(
                f"this DTensor splits its classes over ranks {placed}, but the class group is {given}"
            )

    def _read(self, tally: Any) -> float:
        value = super()._read(tally)  # first, or the ranks that have nothing to raise would wait for ever
        if self._unchecked is not None:
            rows, labels = self._unchecked.tolist()
            if rows != labels:
                raise ValueError(
                    f"in an update, the grid's logits of shape [{rows}, ...] did not fit labels of shape "
                    f"[{labels}, ...]: labels arrive whole"
                )
        return value


class Accuracy2D(ShardedAccuracy):
    """Logits `[B/q, C/q]`. The column group splits the rows, and the row group the classes."""

    def __init__(
        self, row_group: Groups, col_group: Groups, data_group: Groups = None, **options: Any
    ) -> None:
        super().__init__(row_group, [col_group], data_group, **options)


class Accuracy2p5D(ShardedAccuracy):
    """Logits `[B/(dq), C/q]`. The depth group, then the column group, split the rows."""

    def __init__(
        self,
        row_group: Groups,
        col_group: Groups,
        depth_group: Groups,
        data_group: Groups = None,
        **options: Any,
    ) -> None:
        super().__init__(row_group, [depth_group, col_group], data_group, **options)


class Accuracy3D(ShardedAccuracy):
    """Logits `[B/q², C/q]`. The weight group, then the input group, split the rows."""

    def __init__(
        self,
        input_group: Groups,
        weight_group: Groups,
        output_group: Groups,
        data_group: Groups = None,
        **options: Any,
    ) -> None:
        super().__init__(output_group, [weight_group, input_group], data_group, **options)
