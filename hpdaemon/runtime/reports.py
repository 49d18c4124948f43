"""Turn reported values into `metrics` events without ever waiting for a device."""

import sys
import time
from collections import deque
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, NamedTuple, Protocol

from .devices import capturing, mark

MAX_PENDING = 4096
MAX_NAMES = 1000


class Ratio(NamedTuple):
    """One rank's part of a job-wide `total / count`. The numbers may be scalar tensors."""

    total: Any
    count: Any
    better: str | None = None  # "lower" or "higher"
    whole: bool = False  # it is the job-wide figure already, and waits for no other rank's part

    def __hpdaemon_report__(self, name: str) -> "Ratio":
        return self


class Reportable(Protocol):
    """What `hpdaemon.report` takes besides numbers, such as the metrics of `hpdaemon.metrics`."""

    def __hpdaemon_report__(self, name: str) -> Ratio | None:
        """The part to publish now, if any. It must not communicate or wait for a device."""


class _Pending(NamedTuple):
    at_ns: int
    step: int
    values: dict[str, Any]
    copies: list[Any]


class Reports:
    def __init__(
        self,
        publish: Callable[[int, int, dict[str, Any]], None],
        feature_off: Callable[[str, str, str], None],
    ) -> None:
        self._publish = publish
        self._feature_off = feature_off
        self.pending: deque[_Pending] = deque()

    def add(self, step: int, given: Mapping[str, object]) -> None:
        if len(given) > MAX_NAMES:
            raise ValueError(f"report() takes at most {MAX_NAMES} values a call, not {len(given)}")
        values: dict[str, Any] = {}
        devices: set[Any] = set()
        for name, value in given.items():
            if _is_on_host(value):
                values[name] = _capture(name, value, devices)
            elif capturing():
                loss = "Tensors that are reported during the capture of a CUDA graph are left out"
                self._feature_off("reports_in_graphs", loss, "they have no value until it is replayed")
            elif not hasattr(value, "__hpdaemon_report__"):
                values[name] = _capture(name, value, devices)
            elif (ratio := value.__hpdaemon_report__(name)) is not None:
                values[name] = (
                    _capture(name, ratio[0], devices),
                    _capture(name, ratio[1], devices),
                    *ratio[2:],
                )
        if values and not self.pending and all(map(_is_on_host, given.values())):
            self._publish(time.time_ns(), step, _fields(values))
        elif values:
            self.pending.append(_Pending(time.time_ns(), step, values, [mark(device) for device in devices]))
            self.publish_ready(wait=len(self.pending) > MAX_PENDING)

    def publish_ready(self, *, wait: bool = False) -> None:
        """Publish, in order, the reports whose copies from the device have arrived."""
        if capturing():
            return
        while self.pending:
            try:
                report = self.pending.popleft()
            except IndexError:  # another thread was faster
                return
            for copy in report.copies:
                if wait:
                    copy.synchronize()
                elif not copy.query():
                    self.pending.appendleft(report)
                    return
            self._publish(report.at_ns, report.step, _fields(report.values))


def is_scalar(value: Any) -> bool:
    """Whether `report` takes this as a number."""
    if _is_tensor(value):
        return value.numel() == 1 and not value.is_complex()
    return isinstance(_unboxed(value), Real)


def _is_on_host(value: Any) -> bool:
    kind = type(value)
    return kind in (float, int) or (
        kind is getattr(sys.modules.get("torch"), "Tensor", None) and value.is_cpu
    )


def _is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _unboxed(value: Any) -> Any:
    """The Python value in a NumPy scalar, or in an array of one."""
    return value.item() if getattr(value, "size", None) == 1 and hasattr(value, "item") else value


def _capture(name: str, value: Any, devices: set[Any]) -> Any:
    """A number, or a host tensor that will hold it once the copy from the device is done."""
    if _is_tensor(value):
        if hasattr(value, "to_local"):  # a DTensor; reducing it would be a collective
            value = value.to_local()
        if not is_scalar(value):
            raise ValueError(
                f"report({name}=...) needs one real number, not {value.dtype} {list(value.shape)}"
            )
        if value.is_cpu:
            return value.item()
        devices.add(value.device)
        return value.detach().to("cpu", non_blocking=True)
    value = _unboxed(value)
    if not isinstance(value, Real):
        raise TypeError(f"report({name}=...) needs a number or a scalar tensor, not {type(value).__name__}")
    return value if isinstance(value, int) else float(value)


def _number(value: Any) -> Any:
    if not isinstance(value, int | float):
        value = value.item()
    return int(value) if isinstance(value, bool) else value


def _fields(captured: dict[str, Any]) -> dict[str, Any]:
    values = {}
    ratios = {}
    for name, value in captured.items():
        if type(value) is not tuple:
            values[name] = _number(value)
            continue
        total, count = _number(value[0]), _number(value[1])
        ratios[name] = {"sum": total, "count": count, "better": value[2]}
        if any(value[3:]):
            ratios[name]["whole"] = True
        if count:
            values[name] = total / count
    return {"values": values, "ratios": ratios} if ratios else {"values": values}
