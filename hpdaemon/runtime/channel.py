"""How a rank hands lines to its daemon. A daemon that is slow, frozen or gone never stops training."""

import contextlib
import os
import select
import socket
import threading
import time

from ..protocol import rank as shared
from ..protocol.events import encode

#: How much a process writes between two looks at the size of the backlog.
CHECK_EVERY_BYTES = 64 * 1024
#: `flush` leaves this much to the daemon, which reads it at once when the rank exits.
FLUSHED_BYTES = 256 * 1024
TIMEOUT_S = 1.0


class FileChannel:
    """Appends to the rank's event file, which is in memory and outlives both the rank and the daemon.

    The kernel keeps each O_APPEND write whole, so threads, signal handlers and children need no lock.
    """

    def __init__(self, page_path: str, page: memoryview) -> None:
        self._file = os.open(page_path + shared.EVENTS_SUFFIX, os.O_WRONLY | os.O_APPEND)
        self._page = page
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._until_check = 0

    def send(self, line: bytes, reserve: int = 0, *, prompt: bool = True) -> bool:
        """False if the caller should print it instead. It may exceed the backlog's limit by `reserve` bytes.

        The daemon reads a `prompt` line at its next poll, and others within a second.
        """
        try:
            self._until_check -= len(line)
            if self._until_check < 0:
                prompt, backlog = True, self._backlog()
                if backlog > shared.MAX_BACKLOG_BYTES + reserve:
                    self._count_drop()
                    return not reserve
                if backlog <= shared.MAX_BACKLOG_BYTES:
                    self._until_check = CHECK_EVERY_BYTES
            os.write(self._file, line)
        except OSError:
            self._count_drop()
            return False
        if prompt:
            self._page[shared.EVENTS_WAITING] = 1
        return True

    def flush(self) -> None:
        """Wait for a large backlog to shrink, for as long as the daemon keeps reading."""
        self._page[shared.EVENTS_WAITING] = 1
        read, deadline = -1, 0.0
        with contextlib.suppress(OSError):
            end = os.fstat(self._file).st_size  # a child that goes on writing must not hold us
            while end - (now_read := self._page[shared.EVENTS_READ]) > FLUSHED_BYTES:
                if now_read != read:
                    read, deadline = now_read, time.monotonic() + TIMEOUT_S
                elif time.monotonic() > deadline:
                    return
                time.sleep(0.01)

    def _backlog(self) -> int:
        return os.fstat(self._file).st_size - self._page[shared.EVENTS_READ]

    def _count_drop(self) -> None:
        self._page[shared.EVENTS_DROPPED + os.getpid() % shared.DROP_COUNTERS] += 1


class SocketChannel:
    """For a process that cannot open the event file: its daemon is older, or it has its own PID namespace.

    What the socket cannot take waits in this process until the next `send` or `flush`.
    """

    def __init__(self, path: str, page_path: str) -> None:
        self._path = path
        self._hello = encode({"hello": os.path.basename(page_path)}).encode() + b"\n"
        self._socket: socket.socket | None = None
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        # A forked child, such as a DataLoader worker, connects again, or the lines would interleave.
        self._disconnect()
        self._lock = threading.RLock()
        self._unsent = bytearray()
        self._dropped = 0
        self._writing = self._stalled = False

    def send(self, line: bytes, reserve: int = 0, *, prompt: bool = True) -> bool:
        with self._lock:
            if len(self._unsent) > shared.MAX_BACKLOG_BYTES + reserve:
                self._dropped += 1
                self._write()
                return not reserve
            self._unsent += line
            connected = self._write()
        if reserve and not self._stalled:
            self.flush()  # after an error the process may be about to die
        return connected

    def flush(self) -> None:
        while True:
            with self._lock:
                if self._writing or not self._write() or not self._unsent or self._socket is None:
                    return
                poller = select.poll()
                poller.register(self._socket, select.POLLOUT)
            self._stalled = not poller.poll(TIMEOUT_S * 1000)
            if self._stalled:
                return

    def _write(self) -> bool:
        """Write what the socket takes now. False if no daemon listens."""
        if self._writing:  # a signal handler logged in the middle of a write
            return True
        self._writing = True
        try:
            while self._unsent:
                connection = self._socket or self._connect()
                del self._unsent[: connection.send(self._unsent[:CHECK_EVERY_BYTES], socket.MSG_NOSIGNAL)]
                self._stalled = False
                if self._dropped and not self._unsent:
                    self._unsent += encode({"dropped": self._dropped}).encode() + b"\n"
                    self._dropped = 0
        except BlockingIOError:
            pass
        except OSError:
            self._disconnect()
            self._unsent.clear()
            return False
        finally:
            self._writing = False
        return True

    def _connect(self) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.setblocking(False)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**20)
            connection.connect(self._path)
            connection.send(self._hello, socket.MSG_NOSIGNAL)
        except OSError:
            connection.close()
            raise
        self._socket = connection
        return connection

    def _disconnect(self) -> None:
        if self._socket is not None:
            self._socket.close()
        self._socket = None


def open_channel(socket_path: str, page_path: str, page: memoryview) -> FileChannel | SocketChannel:
    try:
        return FileChannel(page_path, page)
    except OSError:
        return SocketChannel(socket_path, page_path)
