"""Read a rank's output as lines, from a pipe or from a file that grows, in bounded memory."""

import asyncio
import contextlib
import fcntl
import os
import time
from collections.abc import Callable

MAX_LINE_BYTES = 16 * 1024  # journald splits longer lines too
READ_BYTES = 64 * 1024
# Output within this rate is a rank's own business. Past it, it is the first to go when the console is behind.
FAIR_BYTES_PER_S = 64 * 1024
TAIL_EVERY_S = 0.1
TAIL_TIMEOUT_S = 2.0

#: Takes whole lines, and whether they are within the rank's fair rate.
Show = Callable[[list[bytes], bool], None]


class Splitter:
    def __init__(self) -> None:
        self._partial = b""

    def feed(self, data: bytes) -> list[bytes]:
        """The lines that this data completes, long ones in pieces. With no data, the unfinished one."""
        if not data:
            last, self._partial = self._partial, b""
            return [last] if last else []
        *lines, rest = (self._partial + data).split(b"\n")
        whole = (len(rest) - 1) // MAX_LINE_BYTES * MAX_LINE_BYTES if rest else 0
        lines += [rest[:whole]] if whole else []
        self._partial = rest[whole:]
        if max(map(len, lines), default=0) <= MAX_LINE_BYTES:
            return lines
        return [
            line[at : at + MAX_LINE_BYTES]
            for line in lines
            for at in range(0, len(line) or 1, MAX_LINE_BYTES)
        ]


class PipeReader:
    """Always reads, so that a console that is stuck never blocks the rank."""

    def __init__(self, show: Show) -> None:
        self._show = show
        self._splitter = Splitter()
        self._credit, self._credited_at = float(FAIR_BYTES_PER_S), time.monotonic()
        self._read_end, self.write_end = os.pipe()
        os.set_blocking(self._read_end, False)
        with contextlib.suppress(OSError):
            fcntl.fcntl(self._read_end, fcntl.F_SETPIPE_SZ, 2**20)
        asyncio.get_running_loop().add_reader(self._read_end, self._read)

    def close(self) -> None:
        for _ in range(32):
            if not self._read():
                break
        self._show(self._splitter.feed(b""), True)
        asyncio.get_running_loop().remove_reader(self._read_end)
        os.close(self._read_end)

    def _read(self) -> bool:
        try:
            data = os.read(self._read_end, READ_BYTES)
        except BlockingIOError:
            return False
        if not data:
            asyncio.get_running_loop().remove_reader(self._read_end)
        now = time.monotonic()
        earned = min(self._credit + (now - self._credited_at) * FAIR_BYTES_PER_S, FAIR_BYTES_PER_S)
        self._credit, self._credited_at = max(earned - len(data), 0.0), now
        self._show(self._splitter.feed(data), self._credit > 0)
        return bool(data)


class Tail:
    """Follows a log file at the console's pace. The rank writes the file itself, so it is always whole."""

    def __init__(
        self, path: str, show: Show, congested: Callable[[], bool], also: Callable[[list[bytes]], None]
    ) -> None:
        """`also` gets the lines too, off the event loop."""
        self._path = path
        self._show = show
        self._congested = congested
        self._also = also
        self._splitter = Splitter()
        self._offset = 0
        self._complete = asyncio.Event()
        self._task = asyncio.create_task(self._follow())

    def finish(self) -> asyncio.Task[None]:
        self._complete.set()
        return self._task

    async def _follow(self) -> None:
        moved_at = time.monotonic()
        while True:
            complete = self._complete.is_set()
            if self._congested():
                if complete and time.monotonic() - moved_at > TAIL_TIMEOUT_S:
                    return
                await asyncio.sleep(0.01)
                continue
            more, lines = await asyncio.to_thread(self._read, complete)
            self._show(lines, True)
            moved_at = time.monotonic()
            if not more:
                if complete:
                    return
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._complete.wait(), TAIL_EVERY_S)

    def _read(self, complete: bool) -> tuple[bool, list[bytes]]:
        data = b""
        with contextlib.suppress(OSError), open(self._path, "rb", buffering=0) as file:
            data = os.pread(file.fileno(), READ_BYTES, self._offset)
        self._offset += len(data)
        lines = self._splitter.feed(data) if data or complete else []
        self._also(lines)
        return bool(data), lines
