"""The socket for processes that cannot append to their rank's event file, such as an older hpdaemon's.

Their lines are copied into that file. What is still in a socket when the daemon dies is lost.
"""

import asyncio
import contextlib
import json
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..protocol.events import MAX_EVENT_BYTES

READ_BYTES = 64 * 1024
READS_A_TURN = 64  # more than a socket holds; a rank's child may never stop writing
MAX_CONNECTIONS = 4096


@dataclass(eq=False)
class _Connection:
    socket: socket.socket
    #: The name of the rank's page, which is in the first line.
    name: str | None = None
    partial: bytes = b""


class EventSocket:
    def __init__(self, path: str, room: Callable[[str], bool], append: Callable[[str, bytes], None]) -> None:
        """`room` and `append` take the name of a rank's page, and raise KeyError for an unknown one."""
        self._room = room
        self._append = append
        self._connections: list[_Connection] = []
        self._loop = asyncio.get_running_loop()
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.setblocking(False)
        with contextlib.suppress(OSError):  # the folder is gone or read-only; those processes log to stderr
            Path(path).unlink(missing_ok=True)  # an earlier daemon's
            self._listener.bind(path)
            self._listener.listen(1024)
            self._loop.add_reader(self._listener, self.accept)

    def accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                accepted = self._listener.accept()[0]
                accepted.setblocking(False)
                if len(self._connections) < MAX_CONNECTIONS:
                    self._connections.append(_Connection(accepted))
                else:
                    accepted.close()  # the process then logs to its stderr

    def read(self) -> None:
        for connection in tuple(self._connections):
            try:
                self._read(connection)
            except BlockingIOError:
                pass
            except (OSError, EOFError, KeyError, TypeError, ValueError, RecursionError):
                self._connections.remove(connection)
                connection.socket.close()

    def disconnect_all(self) -> None:
        while self._connections:
            self._connections.pop().socket.close()

    def close(self) -> None:
        self.disconnect_all()
        if self._listener.fileno() >= 0:
            self._loop.remove_reader(self._listener)
            self._listener.close()

    def _read(self, connection: _Connection) -> None:
        for _ in range(READS_A_TURN):
            if connection.name is not None and not self._room(connection.name):
                return
            if not (data := connection.socket.recv(READ_BYTES)):
                raise EOFError
            lines, newline, rest = (connection.partial + data).rpartition(b"\n")
            lines += newline
            connection.partial = rest[: MAX_EVENT_BYTES + 1]  # still too long, so it will be skipped
            if lines and connection.name is None:
                hello, _newline, lines = lines.partition(b"\n")
                connection.name = str(json.loads(hello)["hello"])
            if lines and connection.name is not None:
                self._append(connection.name, lines)
