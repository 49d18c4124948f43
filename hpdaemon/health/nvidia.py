"""The child process that talks to NVML. It prints one JSON line for each reading and each fault.

A thread would not do: one that is stuck in a hung driver keeps its whole process from ending.
"""

import contextlib
import ctypes
import dataclasses
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import pynvml as nvml

from ..protocol.events import encode
from .fault import (
    ALWAYS_FATAL,
    QUARANTINE_FIRST,
    RECOVERIES,
    RECOVERY_CHANGED,
    UNKNOWN_RECOVERY,
    UNKNOWN_XID,
    XIDS,
    DeviceFault,
    Recovery,
)

# Hardware slowdown, software and hardware thermal slowdown, power brake. The power cap is normal under load.
THROTTLED = 0x8 | 0x20 | 0x40 | 0x80
#: The same Xid of the same device is reported at most this often. Metrics count them all.
REPEAT_S = 60.0
QUERY_TIMEOUT_S = 2.0
# From nvml.h. Older releases of nvidia-ml-py lack the names, but pass the numbers on.
RECOVERY_ACTION_FIELD = 230
UNAVAILABLE_EVENT, RECOVERY_ACTION_EVENT = 0x4000, 0x8000


class _Gpu:
    def __init__(self, index: int, node: Sequence["_Gpu"] = ()) -> None:
        self.index = index
        self._node = node
        self.handle: Any = None
        self.uuid = ""
        self._pids: set[int] = set()
        self._counts: dict[str, float] = {"xids": 0}
        self._conditions: set[str] = set()
        self._reported_at: dict[int, float] = {}
        self._action = 0  # the last recovery action that was seen
        self._old_action: int | None = None  # the action at the first reading, until it changes

    def open(self) -> "_Gpu":
        with contextlib.suppress(nvml.NVMLError):  # one dead device must not hide the others
            self.handle = nvml.nvmlDeviceGetHandleByIndex(self.index)
            self.uuid = nvml.nvmlDeviceGetUUID(self.handle)
        return self

    def read(self) -> dict[str, float]:
        values: dict[str, float] = {**self._counts, "lost": self.handle is None}
        readings = (_temperature, _power, _memory, _use, _throttling, _ecc, _remaps, _recovery)
        for reading in readings if self.handle else ():
            try:
                values |= reading(self.handle)
            except nvml.NVMLError as error:  # most often: this model has no such counter
                if error.value == nvml.NVML_ERROR_GPU_IS_LOST:
                    values["lost"] = True
        before, self._pids = self._pids, self.processes()
        values["processes"] = len(self._pids)
        for name, fatal, what in (
            ("lost", self.handle is not None, "cannot be reached; reboot the node"),
            # The flag may be months old. A new failure comes with Xid 64, which is fatal.
            ("remap_failed", False, "has failed to remap a bad memory row; replace it"),
            ("remap_pending", False, f"has a bad memory row that a reset will remap; {QUARANTINE_FIRST}"),
        ):
            if values.get(name) and name not in self._conditions:
                self._conditions.add(name)
                self._report(what, {name: True}, fatal=fatal)
        action = int(values.get("recovery_action", self._action))
        if self._old_action is None:
            self._old_action = action
        if action == self._old_action and _meaning(action).ends_job and self._pids - before:
            self._action = 0  # report it again, since a new process may be a rank
        self._note_action(action)
        return self._named(values)

    def _named(self, values: dict[str, float]) -> dict[str, float]:
        return {f"gpu{self.index}_{name}": float(value) for name, value in values.items()}

    def xid(self, code: int) -> None:
        self._counts = {"xids": self._counts["xids"] + 1, "last_xid": code}
        now = time.monotonic()
        if now - self._reported_at.get(code, -REPEAT_S) >= REPEAT_S:
            self._reported_at[code] = now
            meaning, advice, fatal = XIDS.get(code, UNKNOWN_XID)
            what, action = f"reported Xid {code} ({meaning})", self._query_action()
            if action is None or (code in ALWAYS_FATAL and not _meaning(action).ends_job):
                self._report(f"{what}; {advice}", {"xid": code}, fatal=fatal)
            else:  # if the driver sets an action only after the Xid, another event follows
                self._report_action(what, {"xid": code}, action)
        elif code == RECOVERY_CHANGED:
            self.action_changed()

    def action_changed(self) -> None:
        if (action := self._query_action()) is not None:
            self._note_action(action)

    def unavailable(self) -> None:
        what, evidence = "has become unavailable", {"unavailable": True}
        if (action := self._query_action()) is None:
            self._report(f"{what}; reset it, or reboot the node", evidence, fatal=self.handle is not None)
        elif action != self._action or "unavailable" not in self._conditions:
            self._conditions.add("unavailable")
            self._report_action(what, evidence, action)

    def _query_action(self) -> int | None:
        """The recovery action, if the driver gives one. Also brings the list of processes up to date."""
        answer: dict[str, float] = {}

        def query() -> None:
            self._pids.update(self.processes())  # those that the fault has ended stay listed
            with contextlib.suppress(nvml.NVMLError):
                answer.update(_recovery(self.handle) if self.handle else {})

        # Asking a device that has just failed can take for ever.
        thread = threading.Thread(target=query, daemon=True)
        thread.start()
        thread.join(QUERY_TIMEOUT_S)
        return int(answer["recovery_action"]) if answer else None

    def _note_action(self, action: int) -> None:
        if action and action != self._action:
            self._report_action("has a fault", {}, action, old=action == self._old_action)
        self._action = action
        if action != self._old_action:
            self._old_action = 0

    def _report_action(self, what: str, evidence: dict[str, Any], action: int, *, old: bool = False) -> None:
        self._action = action
        advice, fatal, can_wait = _meaning(action)
        evidence = evidence | {"recovery_action": action}
        self._report(f"{what}; {advice}", evidence, fatal=fatal, can_wait=can_wait, old=old)

    def processes(self) -> set[int]:
        with contextlib.suppress(nvml.NVMLError):
            if self.handle:
                return {process.pid for process in nvml.nvmlDeviceGetComputeRunningProcesses(self.handle)}
        return self._pids

    def _report(
        self, what: str, evidence: dict[str, Any], *, fatal: bool, can_wait: bool = False, old: bool = False
    ) -> None:
        name = f"GPU {self.index}" if self.index >= 0 else "A GPU"
        elsewhere = sorted({pid for gpu in self._node if gpu is not self for pid in gpu._pids})
        summary = f"{name} {what}."
        pids = sorted(self._pids)
        fault = DeviceFault(self.index, self.uuid, pids, fatal, summary, evidence, elsewhere, can_wait, old)
        if fatal and self.handle:  # the quarantine ends the readings
            _send(metrics=self._named(self._counts))
        _send(fault=dataclasses.asdict(fault))


def _meaning(action: int) -> Recovery:
    return RECOVERIES.get(action, UNKNOWN_RECOVERY)


def _temperature(handle: Any) -> dict[str, float]:
    return {"temperature_c": nvml.nvmlDeviceGetTemperature(handle, nvml.NVML_TEMPERATURE_GPU)}


def _power(handle: Any) -> dict[str, float]:
    return {"power_w": nvml.nvmlDeviceGetPowerUsage(handle) / 1000}


def _memory(handle: Any) -> dict[str, float]:
    memory = nvml.nvmlDeviceGetMemoryInfo(handle)
    return {"memory_used_bytes": memory.used, "memory_total_bytes": memory.total}


def _use(handle: Any) -> dict[str, float]:
    return {"utilization": nvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100}


def _throttling(handle: Any) -> dict[str, float]:
    try:
        reasons = nvml.nvmlDeviceGetCurrentClocksEventReasons(handle)
    except nvml.NVMLError_FunctionNotFound:  # an older driver has only the older name
        reasons = nvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle)
    return {"clock_reasons": reasons, "throttled": bool(reasons & THROTTLED)}


def _ecc(handle: Any) -> dict[str, float]:
    count: Callable[[Any, int, int], int] = nvml.nvmlDeviceGetTotalEccErrors
    return {
        "ecc_corrected": count(handle, nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, nvml.NVML_VOLATILE_ECC),
        "ecc_uncorrected": count(handle, nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC),
    }


def _remaps(handle: Any) -> dict[str, float]:
    names = ("remapped_rows_corrected", "remapped_rows_uncorrected", "remap_pending", "remap_failed")
    return dict(zip(names, nvml.nvmlDeviceGetRemappedRows(handle), strict=True))


def _recovery(handle: Any) -> dict[str, float]:
    (field,) = nvml.nvmlDeviceGetFieldValues(handle, [RECOVERY_ACTION_FIELD])
    return {"recovery_action": field.value.uiVal} if field.nvmlReturn == nvml.NVML_SUCCESS else {}


def main() -> None:
    """The argument is the time between readings, or `processes` to list those once."""
    try:
        nvml.nvmlInit()
        gpus: list[_Gpu] = []
        gpus += [_Gpu(index, gpus).open() for index in range(nvml.nvmlDeviceGetCount())]
        if sys.argv[1] == "processes":
            _send(processes=sorted({pid for gpu in gpus for pid in gpu.processes()}))
        else:
            _watch(gpus, float(sys.argv[1]))
    except nvml.NVMLError as error:
        if error.value not in (nvml.NVML_ERROR_LIBRARY_NOT_FOUND, nvml.NVML_ERROR_DRIVER_NOT_LOADED):
            _send(error=str(error))
            sys.exit(1)


def _watch(gpus: list[_Gpu], interval: float) -> None:
    events = _listen(gpus)
    by_address = {_address(gpu.handle): gpu for gpu in gpus if gpu.handle}
    unnamed = _Gpu(-1)
    while True:
        for gpu in gpus:  # a line each, so that one that hangs does not hold back those before it
            _send(metrics=gpu.read())
        due = time.monotonic() + interval
        while (left := due - time.monotonic()) > 0:
            if events is None:
                time.sleep(left)
                continue
            try:
                event = nvml.nvmlEventSetWait(events, min(int(left * 1000) + 1, 2**31))
            except nvml.NVMLError as error:
                if error.value != nvml.NVML_ERROR_TIMEOUT:
                    time.sleep(min(left, 1.0))  # with a device lost, the call fails at once each time
                continue
            gpu = by_address.get(_address(event.device), unnamed)
            if event.eventType == nvml.nvmlEventTypeXidCriticalError:
                gpu.xid(event.eventData)
            elif event.eventType == RECOVERY_ACTION_EVENT:
                gpu.action_changed()
            elif event.eventType == UNAVAILABLE_EVENT:
                gpu.unavailable()


def _listen(gpus: list[_Gpu]) -> Any:
    try:
        events = nvml.nvmlEventSetCreate()
    except nvml.NVMLError:
        return None
    for gpu in gpus:
        # One at a time: a call that names a kind which the driver lacks registers none.
        for kind in (nvml.nvmlEventTypeXidCriticalError, RECOVERY_ACTION_EVENT, UNAVAILABLE_EVENT):
            with contextlib.suppress(nvml.NVMLError):
                if gpu.handle:
                    nvml.nvmlDeviceRegisterEvents(gpu.handle, kind, events)
    return events


def _address(handle: Any) -> int | None:
    """Two ctypes pointers to one device do not compare equal."""
    return ctypes.cast(handle, ctypes.c_void_p).value


def _send(**message: object) -> None:
    print(encode(message), flush=True)
