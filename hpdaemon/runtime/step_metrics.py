"""The metrics that every rank publishes automatically: step time, step rate and memory."""

import contextlib
import mmap
import sys
from typing import Any


class StepMetrics:
    def __init__(self) -> None:
        self.interval_ns = 2 * 10**9
        self.due_ns = 0
        self._step = self._at = 0

    def begin(self, step: int, now: int) -> None:
        self._step, self._at = step, now
        self.due_ns = 0  # the second step gives the first figures

    def take(self, step: int, now: int) -> dict[str, float]:
        """The figures for the steps since the last call."""
        steps, seconds = step - self._step, (now - self._at) / 1e9
        if steps <= 0 or seconds <= 0:
            return {}
        self._step, self._at, self.due_ns = step, now, now + self.interval_ns
        return {"step_time_s": seconds / steps, "steps_per_s": steps / seconds, **_memory()}


def _memory() -> dict[str, float]:
    values: dict[str, float] = {}
    with contextlib.suppress(OSError), open("/proc/self/statm", "rb") as statm:
        values["memory_rss_bytes"] = int(statm.read().split()[1]) * mmap.PAGESIZE
    for name in ("cuda", "xpu", "npu"):
        device = getattr(sys.modules.get("torch"), name, None)
        with contextlib.suppress(AttributeError, RuntimeError):
            if device is not None and device.is_initialized():  # never initialize a device
                values["device_memory_bytes"] = device.memory_allocated()
                values["device_memory_peak_bytes"] = device.max_memory_allocated()
    return values


def steps_in(optimizer: Any) -> int | None:
    """How many steps the optimizer had made before this process, if it keeps count as Adam does."""
    with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError, RuntimeError):
        for state in optimizer.state.values():
            return int(state["step"])
        if "betas" in optimizer.defaults:
            return 0
    return None
