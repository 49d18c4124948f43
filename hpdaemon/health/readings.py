"""Collect host and GPU readings in the daemon, without blocking its event loop on a disk or a driver."""

import asyncio
import contextlib
import json
import sys
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import children
from ..threads import DetachedExecutor
from .fault import DeviceFault

if TYPE_CHECKING:
    from ..settings import Settings

#: A driver that is this much later than a reading was due is reported as not answering.
SILENCE_S = 60.0
RETRY_S = 60.0

OnMetrics = Callable[[dict[str, float]], None]
OnFault = Callable[[DeviceFault], None]


async def watch(settings: "Settings", on_metrics: OnMetrics, on_fault: OnFault, *, gpus: bool = True) -> None:
    """Run until cancelled. Both callbacks are called on the loop, with faults as soon as they are known.

    Without `gpus`, only the host is read, and NVML is not opened. An error in a reading or in a callback
    ends all readings, and is raised in an ExceptionGroup.
    """
    interval = settings.health_interval
    if not interval:
        await asyncio.Event().wait()
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(_watch_host(settings.state_dir, interval, on_metrics))
        if gpus:
            tasks.create_task(_watch_nvidia(interval, on_metrics, on_fault))


async def device_processes() -> list[int]:
    """The processes that compute on an NVIDIA device now. Empty if no driver answers."""
    with contextlib.suppress(OSError, TimeoutError):
        async with _child("processes") as (_, lines), asyncio.timeout(SILENCE_S):
            async for line in lines:
                match _parsed(line):
                    case {"processes": pids}:
                        return list(pids)
    return []


async def _watch_host(state_dir: Path, interval: float, on_metrics: OnMetrics) -> None:
    while True:
        if values := await asyncio.wrap_future(DetachedExecutor().submit(_read_host, state_dir)):
            on_metrics(values)
        await asyncio.sleep(interval)


def _read_host(state_dir: Path) -> dict[str, float]:
    """What the system refuses to tell is left out."""
    import psutil  # here, so that loading it does not delay the job's start

    values: dict[str, float] = {}
    with contextlib.suppress(OSError):
        memory = psutil.virtual_memory()
        values |= {"host_memory_available_bytes": memory.available, "host_memory_total_bytes": memory.total}
    for name, folder in (("disk", state_dir), ("shm", Path("/dev/shm"))):
        with contextlib.suppress(OSError):
            usage = psutil.disk_usage(str(next(path for path in (folder, *folder.parents) if path.exists())))
            values |= {f"host_{name}_free_bytes": usage.free, f"host_{name}_total_bytes": usage.total}
    return values


async def _watch_nvidia(interval: float, on_metrics: OnMetrics, on_fault: OnFault) -> None:
    reported = False

    def report_error(what: str) -> None:
        nonlocal reported
        if not reported:
            reported = True
            on_fault(DeviceFault(-1, "", [], False, f"The NVIDIA driver {what}.", {}))

    while True:
        try:
            code = await _follow_child(interval, on_metrics, on_fault, report_error)
            if code == 0:
                return  # there is no driver
            report_error(f"cannot be read: the process that reads it ended with {code}")
        except OSError as error:
            report_error(f"cannot be read: {error}")
        await asyncio.sleep(RETRY_S)


async def _follow_child(
    interval: float, on_metrics: OnMetrics, on_fault: OnFault, report_error: Callable[[str], None]
) -> int:
    async with _child(str(interval)) as (child, lines):
        while True:
            try:
                async with asyncio.timeout(interval + SILENCE_S):  # `wait_for` can lose a cancellation
                    line = await lines.readline()
            except TimeoutError:  # another child would only get stuck beside this one
                report_error(f"has not answered for {SILENCE_S:g} s")
                continue
            if not line:
                return await child.wait()
            match _parsed(line):
                case {"metrics": values}:
                    on_metrics(values)
                case {"fault": fields}:
                    on_fault(DeviceFault(**fields))
                case {"error": error}:
                    report_error(f"cannot be read: {error}")


def _parsed(line: bytes) -> Any:
    try:
        return json.loads(line)
    except ValueError:  # a line that NVML itself printed
        return None


@contextlib.asynccontextmanager
async def _child(argument: str) -> AsyncIterator[tuple[asyncio.subprocess.Process, asyncio.StreamReader]]:
    async with children.started(sys.executable, "health.nvidia", argument) as child:
        assert child.stdout is not None
        yield child, child.stdout
