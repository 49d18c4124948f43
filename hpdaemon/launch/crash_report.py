"""What a failed rank and the kernel leave behind. Any of it may be missing, cut off or not what it seems."""

import contextlib
import json
import os
import re
import time
from collections import deque
from concurrent.futures import Future
from typing import Any, NamedTuple

from ..protocol import rank as shared
from ..protocol.events import shorten
from ..protocol.frames import is_ours
from ..threads import DetachedExecutor

MAX_FILE_BYTES = 2**20
READ_TIMEOUT_S = 2.0

_reads: list[Future[str]] = []


class CrashReport(NamedTuple):
    exit_code: int | None = None
    errors: tuple[str, ...] = ()
    traceback: str = ""


def _text(path: str) -> str:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), errors="replace") as file:
            return file.read(MAX_FILE_BYTES)
    except OSError:
        return ""


def _text_on_any_disk(path: str | None) -> str:
    """The log folder may be a dead mount. Once a read has hung, none is tried until it has returned."""
    _reads[:] = [read for read in _reads if not read.done()]
    if path is not None and not _reads:
        _reads.append(read := DetachedExecutor().submit(_text, path))
        with contextlib.suppress(TimeoutError):
            return read.result(READ_TIMEOUT_S)
    return ""


def read_crash_report(page_path: str, page: memoryview, error_file: str | None) -> CrashReport:
    """From our own note, else from the `error.json` of torch's `@record`, else from faulthandler."""
    with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
        text = shared.read_text(page, shared.FAILURE_BYTES) or _text(page_path + shared.FAILURE_SUFFIX)
        note = json.loads(text)
        errors = tuple(shorten(str(error), 2000) or "?" for error in note["errors"][:8])
        return CrashReport(int(note["exit_code"]), errors, shorten(str(note["traceback"])))
    with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
        recorded: Any = json.loads(_text_on_any_disk(error_file))["message"]
        error = shorten(str(recorded["message"]), 2000) or "?"
        return CrashReport(1, (error,), shorten(str(recorded["extraInfo"]["py_callstack"])))
    stacks = re.split(
        r"\n(?:Extension modules|Current thread's C stack)", _text(page_path + shared.FATAL_SUFFIX)
    )[0]
    stacks = re.sub(
        r'  File ".*\n', lambda line: "" if is_ours(line[0], whole_package=True) else line[0], stacks
    )
    return CrashReport(traceback=shorten(stacks.strip()))


class OomCounter:
    """Whether the kernel has just killed a process of our control group for memory."""

    RECENT_S = 10.0

    def __init__(self) -> None:
        self._path = next((path for path in _counter_files() if "oom_kill " in _text(path)), os.devnull)
        self._samples: deque[tuple[float, int]] = deque()
        self.sample()

    def sample(self) -> None:
        now = time.monotonic()
        match = re.search(r"^oom_kill (\d+)", _text(self._path), re.MULTILINE)
        self._samples.append((now, int(match[1]) if match else 0))
        while len(self._samples) > 2 and self._samples[1][0] < now - self.RECENT_S:
            self._samples.popleft()

    def rose(self) -> bool:
        self.sample()
        return self._samples[-1][1] > self._samples[0][1]


def _counter_files() -> list[str]:
    files = []
    for line in _text("/proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if "memory" in controllers.split(","):
            files.append(f"/sys/fs/cgroup/memory{group}/memory.oom_control")
        elif not controllers:
            files.append(f"/sys/fs/cgroup{group}/memory.events")
    return [*files, "/proc/vmstat"]
