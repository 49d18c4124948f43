"""The daemon's end of one rank's event file: read it by offset, errors first, and free what is stored."""

import contextlib
import fcntl
import os
import re
import time
from typing import Protocol

from ..keeper.interface import Keeper
from ..processes import free_memory
from ..protocol import rank as shared
from ..protocol.events import MAX_EVENT_BYTES
from ..protocol.rank import ReadPosition

#: Of the names under which the keeper holds these files.
PREFIX = "rank-events-"
READ_BYTES = 64 * 1024
DROPS_EVERY_S = 10.0

_ERROR = re.compile(rb'"level":"(?:error|critical)"')


class Receiver(Protocol):
    def stored_position(self) -> ReadPosition:
        """The last position that was passed to `receive`, by this daemon or an earlier one."""

    def receive(self, lines: bytes, dropped: int, position: ReadPosition) -> None:
        """Store whole lines and a count of dropped events, together with the position after them."""


class EventFile:
    def __init__(self, keeper: Keeper, page_path: str, page: memoryview, receiver: Receiver) -> None:
        name = PREFIX + os.path.basename(page_path)
        self.link = page_path + shared.EVENTS_SUFFIX
        self._receiver = receiver
        self._page = page
        in_use = name in keeper.held
        self._file = keeper.memory_file(name)
        fcntl.fcntl(self._file, fcntl.F_SETFL, os.O_APPEND)
        with contextlib.suppress(OSError if in_use else FileExistsError):  # a running rank has it open
            os.symlink(keeper.path(name), self.link)
        self.position = receiver.stored_position()
        self._page[shared.EVENTS_READ] = self.position.lines
        self._page[shared.EVENTS_WAITING] = 1
        self._freed = 0
        self._drops_due = 0.0

    @property
    def waiting(self) -> bool:
        """Whether it holds something that should not wait for the next batch of metrics."""
        return bool(self._page[shared.EVENTS_WAITING])

    @property
    def size(self) -> int:
        return os.fstat(self._file).st_size

    def append(self, lines: bytes) -> None:
        os.write(self._file, lines)
        self._page[shared.EVENTS_WAITING] = 1

    def read(self, end: int | None = None) -> bool:
        """Pass on some lines. True if more may follow before `end`, or before the end of the file."""
        self._page[shared.EVENTS_WAITING] = 0
        start, errors, dropped = self.position
        data, more = self._lines_at(start)
        lines = data
        if errors > start:  # those errors were passed on ahead of their turn
            early = data[: errors - start].split(b"\n")[:-1]
            lines = b"".join(line + b"\n" for line in early if not _ERROR.search(line))
            lines += data[errors - start :]
        start += len(data)
        if more:
            self._page[shared.EVENTS_WAITING] = 1
        if not more or time.monotonic() >= self._drops_due:
            self._drops_due = time.monotonic() + DROPS_EVERY_S
            dropped = self._dropped()
        self._pass_on(lines, ReadPosition(start, max(errors, start), dropped))
        self._page[shared.EVENTS_READ] = self.position.lines
        self._freed = free_memory(self._file, self._freed, start)
        return more and (end is None or start < end)

    def read_errors(self, end: int) -> bool:
        """Pass on some errors from the backlog, such as a verdict. True if more may follow before `end`."""
        at, more, found = self.position.errors, True, bytearray()
        while more and at < end and len(found) < READ_BYTES:
            data, more = self._lines_at(at)
            at += len(data)
            if _ERROR.search(data):
                found += b"".join(line + b"\n" for line in data.split(b"\n") if _ERROR.search(line))
        self._pass_on(bytes(found), self.position._replace(errors=at))
        return more and at < end

    def report_drops(self) -> None:
        self._pass_on(b"", self.position._replace(dropped=self._dropped()))

    def _dropped(self) -> int:
        return sum(self._page[shared.EVENTS_DROPPED : shared.EVENTS_DROPPED + shared.DROP_COUNTERS])

    def _pass_on(self, lines: bytes, position: ReadPosition) -> None:
        dropped, self.position = position.dropped - self.position.dropped, position
        if lines or dropped > 0:
            self._receiver.receive(lines, max(dropped, 0), position)

    def _lines_at(self, offset: int) -> tuple[bytes, bool]:
        """Whole lines, and whether the file may have more. A line that is being written is left."""
        for size in (READ_BYTES, MAX_EVENT_BYTES + 1):
            data = os.pread(self._file, size, offset)
            if (end := data.rfind(b"\n") + 1) or len(data) < size:
                return data[:end], len(data) == size
        return b"?" * (len(data) - 1) + b"\n", True  # too long for an event, so it is skipped as garbled
