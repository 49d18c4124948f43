"""Metrics that are a sum over a count, which ranks and steps can add up exactly."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
import torch.distributed as dist

from ..runtime import Ratio, current
from .base import Metric
from .dtensors import whole
from .graphs import update_is_captured
from .groups import Groups, all_reduce_sum, check_grid, process_groups

MAX_NAMES = 16


@dataclass(frozen=True, slots=True)
class _Tally:
    """Numbers, or float64 scalars on the data's device. Nothing changes them in place."""

    total: Any = 0.0
    count: Any = 0.0

    def __add__(self, other: "_Tally") -> "_Tally":
        return _Tally(self.total + other.total, self.count + other.count)

    def numbers(self) -> list[float]:
        return [float(self.total), float(self.count)]


@dataclass(slots=True)
class _Series:
    """What one name has published at its latest step, and what has come in since."""

    unreported: _Tally
    step: int | None = None
    reported: _Tally = _Tally()


class Mean(Metric):
    """A sum over a count, across `group` or else the default process group. With no count it reads as NaN.

    A subclass computes the two in its `update`, and passes them to `add`.
    """

    def __init__(self, epoch_only: bool = False, *, group: Groups = None) -> None:
        super().__init__(epoch_only)
        self._groups = None if group is None else process_groups(group)
        check_grid(self._groups or [])
        self._mirror = False  # another rank holds the same rows, and reports them
        Mean.reset(self)

    def reset(self) -> None:
        self._last = self._accumulated = _Tally()
        self._series: dict[str, _Series] = {}

    def add(self, total: Any, count: Any) -> None:
        """Record one update. Either may be a number or a scalar tensor."""
        if not update_is_captured():
            self._add(_scalar("total", total), _scalar("count", count))

    def get_last_step_value(self) -> float:
        return self._read(self._last)

    def get_accumulated_value(self) -> float:
        return self._read(self._accumulated)

    def state_dict(self) -> dict[str, Any]:
        """This rank's sums and counts, as plain numbers. It waits for the device, but for no other rank."""
        return {
            "last": self._last.numbers(),
            "accumulated": self._accumulated.numbers(),
            "unreported": {name: series.unreported.numbers() for name, series in self._series.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        try:
            last, accumulated = _load(state["last"]), _load(state["accumulated"])
            series = {name: _Series(_load(pair)) for name, pair in state["unreported"].items()}
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"this is not the state_dict of a {type(self).__name__}: {error!r}") from None
        self._last, self._accumulated, self._series = last, accumulated, series

    def __hpdaemon_report__(self, name: str) -> Ratio | None:
        if not self._reports_parts():
            return super().__hpdaemon_report__(name)
        # A step's figure covers what came in since the report at an earlier step, so nothing is left out.
        step = current().step
        series = self._series.pop(name, None) or _Series(self._accumulated)
        part = series.unreported + series.reported if series.step == step else series.unreported
        self._series[name] = _Series(_Tally(), step, part)
        if len(self._series) > MAX_NAMES:  # a script that keeps making new names must not slow `update`
            del self._series[next(iter(self._series))]
        if self._mirror:
            part = _Tally()
        return Ratio(part.total, part.count, self._direction())

    def _reports_parts(self) -> bool:
        """A subclass with a getter of its own, such as a perplexity, is no longer the sum over the count."""
        kind = type(self)
        return (
            not self.epoch_only
            and kind.get_last_step_value is Mean.get_last_step_value
            and kind.get_accumulated_value is Mean.get_accumulated_value
        )

    def _add(self, total: Any, count: Any) -> None:
        self._last = _Tally(total, count)
        self._accumulated += self._last
        for series in self._series.values():
            series.unreported += self._last

    def _read(self, tally: _Tally) -> float:
        groups = self._groups
        if groups is None:
            groups = process_groups(dist.group.WORLD)
        device = getattr(self._accumulated.total, "device", torch.device("cpu"))
        total, count = all_reduce_sum(tally.numbers(), groups, device)
        return total / count if count else math.nan


class Loss(Mean):
    """The mean loss, in which each update weighs as much as its `count`."""

    def update(self, loss: Any, count: Any = 1) -> None:
        """`loss` is the mean over `count` samples or tokens. Either may be a number or a scalar tensor."""
        if update_is_captured():
            return
        loss, count = _scalar("loss", loss), _scalar("count", count)
        if isinstance(count, torch.Tensor) and count.is_cpu and not getattr(loss, "is_cpu", True):
            count = float(count)  # free, whereas a copy to the device would wait for it
        # The mean of an empty batch is NaN, and NaN times 0 would spoil the sum.
        if isinstance(count, torch.Tensor):
            self._add(torch.where(count == 0, 0.0, loss * count), count)
        elif 0 <= count < math.inf:
            self._add(loss * count if count else 0.0, count)
        else:
            raise ValueError(f"count must be finite and not negative, not {count}")

    @staticmethod
    def is_better(a: float, b: float) -> bool:
        return a < b or (math.isnan(b) and not math.isnan(a))


def _scalar(name: str, value: Any) -> Any:
    """A float, or a float64 scalar that shares neither memory nor an autograd graph with `value`."""
    if isinstance(value, torch.Tensor):
        if value.numel() != 1 or value.is_complex():
            raise ValueError(
                f"{name} must be one real number, of shape [], not {value.dtype} of shape {list(value.shape)}"
            )
        return whole(value.detach()).reshape(()).to(torch.float64, copy=True)
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number or a scalar tensor, not {type(value).__name__}")
    return float(value)


def _load(pair: Any) -> _Tally:
    total, count = pair
    return _Tally(float(total), float(count))
