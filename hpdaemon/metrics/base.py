"""The base class of metrics. It passes the values that their getters return to `hpdaemon.report`."""

import contextlib
import copy
import functools
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from ..runtime import Ratio, report
from .groups import is_group

_PROBES = (-1e9, -1.0, 0.0, 0.5, 1.0, 1e9)


class Metric(ABC):
    """The base for a metric of your own.

    The two getters are collectives: every rank calls them, in the same order. They change nothing, so a
    second read gives the same float. Since `hpdaemon.report` may not call them, it publishes what they return
    when the script does. Derive from `Mean` to have a sum over a count published with no read at all.
    """

    #: Publish only what `get_accumulated_value` returns.
    epoch_only: bool = False

    def __init__(self, epoch_only: bool = False) -> None:
        self.epoch_only = epoch_only or self.epoch_only

    def __init_subclass__(cls, **options: Any) -> None:
        # Wrap each getter that the subclass defines, so that its result can be reported.
        super().__init_subclass__(**options)
        for name in ("get_last_step_value", "get_accumulated_value"):
            getter = getattr(cls, name)
            if not any(
                getter is vars(base).get(name) for base in cls.__mro__[1:] if issubclass(base, Metric)
            ):
                setattr(cls, name, _observed(getter, accumulated=name == "get_accumulated_value"))

    @abstractmethod
    def reset(self) -> None:
        """Forget every update."""

    @abstractmethod
    def update(self, *args: Any, **kwargs: Any) -> None:
        """Take in one batch."""

    @abstractmethod
    def get_last_step_value(self) -> float:
        """The figure over every rank's latest update. A collective."""

    @abstractmethod
    def get_accumulated_value(self) -> float:
        """The figure over every rank's updates since `reset`. A collective."""

    @staticmethod
    def is_better(a: float, b: float) -> bool:
        """Whether `a` is strictly better than `b`. Unless this is overridden, no value is."""
        return False

    def state_dict(self) -> dict[str, Any]:
        """This rank's part, with no communication: by default a copy of every attribute but the groups."""
        return {
            name: value.state_dict() if isinstance(value, Metric) else copy.deepcopy(value)
            for name, value in vars(self).items()
            if name != "_reads" and not is_group(value)
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, value in state.items():
            if isinstance(inner := getattr(self, name, None), Metric):
                inner.load_state_dict(value)
            else:
                setattr(self, name, copy.deepcopy(value))

    def __hpdaemon_report__(self, name: str) -> Ratio | None:
        reads = self._reads
        if reads.unpublished is not None:
            value, reads.unpublished = reads.unpublished, None
            return value
        if reads.name == name and not reads.seen and not self.epoch_only:
            warnings.warn(
                f"report({name}=...) publishes nothing until this {type(self).__name__} is read, because a "
                "read is a collective. Call one of its getters on every rank, or derive it from Mean.",
                stacklevel=5,
            )
            reads.seen = True
        reads.name = name
        return None

    @functools.cached_property
    def _reads(self) -> "_Reads":
        return _Reads()  # on first use: a subclass need not call __init__

    def _was_read(self, value: float) -> None:
        # Every rank sends the job-wide figure, so it arrives right whichever ranks report, at whichever step.
        ratio = Ratio(value, 1, self._direction(), whole=True)
        self._reads.seen = True
        if self._reads.name is None:
            self._reads.unpublished = ratio
        else:
            report({self._reads.name: ratio})

    def _direction(self) -> str | None:
        """Whether "lower" or "higher" is better, for the aggregator, which cannot call `is_better`."""
        with contextlib.suppress(Exception):  # the script did not ask for these calls, so none may stop it
            if all(self.is_better(low, high) for low, high in pairwise(_PROBES)):
                return "lower"
            if all(self.is_better(high, low) for low, high in pairwise(_PROBES)):
                return "higher"
        return None


@dataclass
class _Reads:
    name: str | None = None  # under which the next read is published
    unpublished: Ratio | None = None  # the latest read, while there is no name
    seen: bool = False
    under_way: bool = False


def _observed(getter: Callable[..., Any], *, accumulated: bool) -> Callable[..., float]:
    @functools.wraps(getter)
    def read(metric: Metric, *args: Any, **kwargs: Any) -> Any:
        if metric._reads.under_way:  # one getter calls another, or its base's: only the outer result counts
            return getter(metric, *args, **kwargs)
        metric._reads.under_way = True
        try:
            value = float(getter(metric, *args, **kwargs))
        finally:
            metric._reads.under_way = False
        if accumulated or not metric.epoch_only:
            metric._was_read(value)
        return value

    return read
