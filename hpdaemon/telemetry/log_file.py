"""The file at HPD_EVENT_LOG. A thread writes it, and records in the journal how far it has come."""

import contextlib
import os
import stat
import threading
from collections.abc import Callable
from pathlib import Path

from ..keeper.outlet import atomic_end
from .journal import LOG, Journal

MAX_QUEUED_BYTES = 8 * 2**20
RESERVE_BYTES = 2 * 2**20


class LogFile:
    def __init__(self, path: Path, gap_notice: Callable[[int], bytes], journal: Journal | None) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        self._regular = stat.S_ISREG(os.fstat(self._file).st_mode)
        self._gap_notice = gap_notice
        self._journal = journal
        self._changed = threading.Condition()
        self._queue: list[bytes] = []
        self._inherited, self._inherited_end = journal.unstored(LOG) if journal else (b"", 0)
        self._queued = len(self._inherited)
        self._position = 0
        self._dropped = 0
        #: Why the last write failed, if it did.
        self.error: OSError | None = None
        threading.Thread(target=self._run, name="event-log", daemon=True).start()

    @property
    def congested(self) -> bool:
        return self._queued > MAX_QUEUED_BYTES // 8

    def write(self, chunks: list[tuple[bytes, bool]], position: int) -> None:
        """Queue (whole lines, whether they are important). Past the limit they are counted and dropped."""
        with self._changed:
            for lines, important in chunks:
                if self._queued > MAX_QUEUED_BYTES + important * RESERVE_BYTES:
                    self._dropped += lines.count(b"\n")
                else:
                    self._queue.append(lines)
                    self._queued += len(lines)
            self._position = position
            self._changed.notify_all()

    def flush(self, timeout_s: float = 2.0) -> None:
        """Wait until all is written, or until nothing has been for `timeout_s`."""
        with self._changed:
            while self._queued and self._changed.wait(timeout_s):
                pass

    def _run(self) -> None:
        self._write_inherited()
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
                data, position, dropped = b"".join(self._queue), self._position, self._dropped
                self._queue, self._dropped = [], 0
            if self._journal is not None and self._regular:
                with contextlib.suppress(OSError):
                    self._journal.log_offset = os.fstat(self._file).st_size
            lost = self._write(data)
            if dropped and (lost or self._write(self._gap_notice(dropped))):
                lost += dropped
            self._done(len(data), position, lost)

    def _write_inherited(self) -> None:
        """Write what the last daemon left, less what it had written but not yet recorded."""
        data, self._inherited = self._inherited, b""
        if not data or self._journal is None:
            return
        written = b""
        if self._regular:
            with contextlib.suppress(OSError), open(f"/proc/self/fd/{self._file}", "rb") as file:
                file.seek(self._journal.log_offset)
                written = file.read(len(data) + 2**20)  # other daemons may share the file
        *whole, torn = written.split(b"\n")
        present = set(whole)
        missing = b"".join(line + b"\n" for line in data.split(b"\n")[:-1] if line not in present)
        self._done(len(data), self._inherited_end, self._write(missing.removeprefix(torn)))

    def _done(self, size: int, position: int, lost: int) -> None:
        if self._journal is not None:
            self._journal.stored(LOG, position)
        with self._changed:
            self._queued -= size
            self._dropped += lost
            self._changed.notify_all()

    def _write(self, data: bytes) -> int:
        """Returns how many lines could not be written."""
        at = 0
        while at < len(data):
            end = len(data) if self._regular else atomic_end(data, at)
            try:
                at += os.write(self._file, data[at:end])
            except OSError as error:
                self.error = error
                return data.count(b"\n", at)
            if not self._regular:
                with self._changed:
                    self._changed.notify_all()  # a slow reader is still reading, so `flush` waits on
        self.error = None
        return 0
