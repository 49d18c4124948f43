"""The rows of the readings that the jobs' daemons took of the host and its devices."""

import re

from ...protocol.events import amount, number
from ..plan import RECOVERY, Machine
from ..rows import Result
from .runs import Runs, all_events, require_run

_NO_DRIVER = "Check that `nvidia-smi` works. A container needs the driver capability `utility`."


def host_readings(machine: Machine, runs: Runs) -> Result:
    values = _readings(runs)
    if missing := [part for part in ("memory", "disk") if not values.get(f"host_{part}_total_bytes")]:
        _require_full_run(runs)
        fix = "Check that /proc is mounted, and that psutil loads in the daemon's Python."
        return Result("fail", f"There was no reading of the host's {' or '.join(missing)}.", fix)
    free, total = (values.get(f"host_memory_{name}_bytes", 0) / 2**30 for name in ("available", "total"))
    return Result("pass", f"{free:.1f} of {total:.1f} GiB of memory are available.")


def device_readings(machine: Machine, runs: Runs) -> Result:
    for fault in all_events(runs, "device_fault"):
        # An Xid that is not fatal may be an application's, or follow our own kill.
        if fault["level"] == "error" or "xid" not in fault["evidence"]:
            fix = (
                "Do as it says, while no job runs. Until then, `hpdaemon ctl quarantine` keeps jobs away."
                if fault["device"] >= 0
                else _NO_DRIVER
            )
            return Result("fail", fault["summary"], fix)
    values = _readings(runs)
    read = {
        name.partition("_")[0]
        for name in values
        if re.fullmatch(r"gpu\d+_(memory_total_bytes|power_w)", name)
    }
    if not read:
        _require_full_run(runs)
    if len(read) < len(machine.devices):
        return Result(
            "fail", f"{len(read)} GPUs gave readings, and torch sees {len(machine.devices)}.", _NO_DRIVER
        )
    if not read:
        return Result("skipped", "No NVIDIA GPU was found.")
    detail = f"{amount(len(read), 'GPU')} gave readings"
    if heat := [value for name, value in values.items() if name.endswith("_temperature_c")]:
        detail += f", at up to {max(heat):.0f} C"
    if slowed := [gpu for gpu in sorted(read) if values.get(f"{gpu}_throttled")]:
        detail += f". Throttled: {', '.join(slowed)}"
    if xids := {str(fault["evidence"]["xid"]) for fault in all_events(runs, "device_fault")}:
        detail += f". Xids that are not fatal: {', '.join(sorted(xids))}"
    if not machine.devices:
        detail += ". torch uses none: check its build and CUDA_VISIBLE_DEVICES"
    return Result("pass", f"{detail}.")


def _require_full_run(runs: Runs) -> None:
    """A first job that fails at once may end before any reading."""
    require_run(runs, RECOVERY)


def _readings(runs: Runs) -> dict[str, float]:
    """The latest value of each host and device metric."""
    readings = (event["values"] for event in all_events(runs, "metrics") if "rank" not in event)
    return {name: number(value) or 0.0 for values in readings for name, value in values.items()}
