"""The rank's end of its socket to the daemon. A daemon that is slow, frozen or gone never stops training."""

import os
import select
import socket
import threading
import time
from collections import deque

from ..protocol.events import encode

MAX_BACKLOG_BYTES = 16 * 2**20
URGENT_RESERVE_BYTES = 2**20
TIMEOUT_S = 1.0


class Channel:
    """Sends lines at once, so that a SIGKILL loses none. What the socket cannot take waits in a backlog."""

    def __init__(self, path: str, page_path: str) -> None:
        self._path = path
        self._hello = encode({"hello": os.path.basename(page_path)}).encode() + b"\n"
        self._socket: socket.socket | None = None
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        # A forked child, such as a DataLoader worker, dials again: lines on a shared socket would interleave.
        if self._socket is not None:
            self._socket.close()
        self._socket = None
        self._lock = threading.RLock()
        self._routine: deque[bytes] = deque()
        self._urgent: deque[bytes] = deque()
        self._unsent = b""
        self._backlog_bytes = 0
        self._dropped = 0
        self._writing = self._draining = self._stalled = self._broken = False

    def send(self, line: bytes, *, urgent: bool = False) -> bool:
        """Queue a line; False if there is no daemon to take it. Urgent lines overtake a backlog."""
        with self._lock:
            if self._backlog_bytes > MAX_BACKLOG_BYTES + urgent * URGENT_RESERVE_BYTES:
                self._dropped += 1
                return not urgent
            (self._urgent if urgent else self._routine).append(line)
            self._backlog_bytes += len(line)
            # While a thread drains, the socket is full, and trying it for each line would only cost time.
            if (urgent or not self._draining) and not self._write() and not self._draining:
                self._draining = self._start_draining()
        if urgent:
            self._await_daemon(urgent_only=True)  # the process may be about to die
        return not self._broken

    def flush(self) -> None:
        """The process ends: the backlog's last chance, even with a daemon that had stopped reading."""
        self._stalled = False
        self._await_daemon(urgent_only=False)

    def _await_daemon(self, *, urgent_only: bool) -> None:
        """Wait for the backlog while the daemon keeps reading, and not again once it has stopped."""
        while not self._stalled:
            with self._lock:
                if self._writing or self._write() or (urgent_only and not self._urgent and not self._unsent):
                    return
            self._stalled = not self._wait(TIMEOUT_S)

    def _start_draining(self) -> bool:
        try:
            threading.Thread(target=self._drain, name="hpdaemon-backlog", daemon=True).start()
        except RuntimeError:  # the interpreter is ending, and `flush` follows
            return False
        return True

    def _drain(self) -> None:
        while True:
            self._wait(TIMEOUT_S)
            with self._lock:
                if self._write():
                    self._draining = False
                    return

    def _wait(self, timeout: float) -> bool:
        if self._socket is None:
            time.sleep(timeout)
            return False
        poller = select.poll()
        poller.register(self._socket, select.POLLOUT)
        return bool(poller.poll(timeout * 1000))

    def _write(self) -> bool:
        """Write what the socket takes now. True if nothing is left."""
        if self._writing:  # a signal handler logged in the middle of a write
            return False
        self._writing = True
        try:
            while not self._broken and (self._unsent or self._next_chunk()):
                sent = (self._socket or self._connect()).send(self._unsent, socket.MSG_NOSIGNAL)
                self._unsent = self._unsent[sent:]
                self._stalled = False
        except BlockingIOError:
            return False
        except OSError:
            self._broken = True
        finally:
            self._writing = False
        return True

    def _next_chunk(self) -> bool:
        queue = self._urgent or self._routine
        if not queue and not self._dropped:
            return False
        chunk = bytearray()
        while queue and len(chunk) < 32 * 1024:
            chunk += queue.popleft()
        self._backlog_bytes -= len(chunk)
        if self._dropped and not self._routine:
            chunk += encode({"dropped": self._dropped}).encode() + b"\n"
            self._dropped = 0
        self._unsent = bytes(chunk)
        return bool(chunk)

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
