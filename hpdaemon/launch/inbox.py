"""When the ranks' events are read. No rank can crowd out another, whatever it sends."""

import asyncio
import contextlib
import os
from collections.abc import Callable

from ..keeper.interface import Keeper
from ..protocol.rank import MAX_BACKLOG_BYTES
from ..ticks import TICK_S, next_tick
from .event_file import PREFIX, EventFile, Receiver
from .event_socket import EventSocket

# Polling, because a write that wakes nobody costs a rank less. Where ranks use every core, all that the
# daemon does holds up a step, so plain metrics are read in larger batches.
POLL_S = TICK_S
POLLS_FOR_METRICS = 4
#: The most that `drain` reads, apart from errors, since it blocks the event loop.
DRAIN_BYTES = 2**20
CONGESTION_TIMEOUT_S = 2.0


class Inbox:
    def __init__(self, keeper: Keeper, scratch: str, congested: Callable[[], bool]) -> None:
        """While `congested`, only errors are read."""
        #: The socket, for `SOCKET_VARIABLE`.
        self.path = os.path.join(scratch, "events.sock")
        self._keeper = keeper
        self._congested = congested
        self._loop = asyncio.get_running_loop()
        self._files: dict[str, EventFile] = {}  # by the name of the rank's page
        self._socket = EventSocket(self.path, self._has_room, self._append)
        self._timer: asyncio.TimerHandle | None = None
        self._polls = 0

    def open(self, page_path: str, page: memoryview, receiver: Receiver) -> None:
        """Read a rank's events from where the last daemon stopped. May raise OSError."""
        self._files[os.path.basename(page_path)] = EventFile(self._keeper, page_path, page, receiver)
        if self._timer is None:
            self._schedule_poll()

    def drain(self, page_path: str) -> None:
        """Read what a rank has sent, so that its last events precede the news of its end."""
        self._read_socket()
        if (file := self._files.get(os.path.basename(page_path))) is not None:
            end = file.size
            limit = min(end, file.position.lines + DRAIN_BYTES)
            while file.read(limit):
                pass
            while file.read_errors(end):
                pass

    async def catch_up(self) -> None:
        """Read a large backlog at the sinks' pace. Without this, `end_generation` reads it all at once."""
        self._read_socket()
        for file in list(self._files.values()):
            end, deadline = file.size, self._loop.time() + CONGESTION_TIMEOUT_S
            while file.position.lines < end:
                if not self._congested():
                    deadline = self._loop.time() + CONGESTION_TIMEOUT_S
                elif self._loop.time() < deadline:
                    await asyncio.sleep(0.01)
                    continue
                if not file.read(end):
                    break
                await asyncio.sleep(0)

    def end_generation(self) -> None:
        """Read all that is left, and free the files."""
        self._read_socket()
        for file in self._files.values():
            with contextlib.suppress(OSError):
                os.unlink(file.link)
            end = file.size
            while file.read(end):
                pass
            file.report_drops()
        self._stop_reading()
        for name in self._keeper.names(PREFIX):
            self._keeper.release(name)

    def close(self) -> None:
        self.end_generation()
        self._socket.close()

    def _schedule_poll(self) -> None:
        self._timer = self._loop.call_at(next_tick(POLL_S), self._poll)

    def _poll(self, *, behind: bool = False) -> None:
        self._schedule_poll()
        self._polls += not behind
        everything = not behind and self._polls % POLLS_FOR_METRICS == 0
        self._socket.read()
        behind = False
        for file in self._files.values():
            if not (everything or file.waiting):
                continue
            if self._congested():
                file.read_errors(file.size)
            elif file.read():
                file.read_errors(file.size)
                behind = True
        if behind and self._timer is not None:
            self._timer.cancel()
            self._timer = self._loop.call_later(0, lambda: self._poll(behind=True))

    def _read_socket(self) -> None:
        self._socket.accept()
        self._socket.read()

    def _stop_reading(self) -> None:
        self._socket.disconnect_all()
        self._files = {}
        if self._timer is not None:
            self._timer.cancel()
        self._timer = None

    def _has_room(self, name: str) -> bool:
        file = self._files[name]
        return file.size - file.position.lines < MAX_BACKLOG_BYTES

    def _append(self, name: str, lines: bytes) -> None:
        self._files[name].append(lines)
