"""The daemon's handle on the process that forks the ranks: `forkserver.server`."""

import asyncio
import contextlib
import json
import signal
import socket
import subprocess
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .. import bootstrap, processes
from ..protocol.rank import SOCKET_VARIABLE

Message = dict[str, Any]


class ParentLost(Exception):
    """The parent has ended, and with it every rank."""


class Parent:
    def __init__(
        self, python: str, setup: Message, argv: Sequence[str], environment: Mapping[str, str]
    ) -> None:
        #: Called with a rank's pid, its exit code and the monotonic time.
        self.on_exit: Callable[[int, int, float], None] = lambda pid, code, at: None
        self.on_fork: Callable[[int], None] = lambda pid: None
        self.on_lost: Callable[[], None] = lambda: None
        self.lost = False
        self._marker = environment[SOCKET_VARIABLE]
        self._replies: asyncio.Queue[Message | None] = asyncio.Queue()
        self._link, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [
                    *bootstrap.command(python, "forkserver.server"),
                    str(theirs.fileno()),
                    json.dumps(setup),
                    *argv,
                ],
                env=environment,
                pass_fds=[theirs.fileno(), *setup["held"]],
                start_new_session=True,  # a SIGKILL for the daemon's group must leave it to clean up
            )
        self.pid = self._process.pid
        asyncio.get_running_loop().add_reader(self._link, self._read)

    def send(self, pipes: Sequence[int] = (), **order: object) -> None:
        with contextlib.suppress(OSError):  # `_read` sees the end
            socket.send_fds(self._link, [json.dumps(order).encode()], pipes, socket.MSG_DONTWAIT)

    async def reply(self) -> Message:
        """The next message that is not a rank's exit."""
        if self.lost and self._replies.empty():
            raise ParentLost
        if (message := await self._replies.get()) is None:
            raise ParentLost
        return message

    def abandon(self) -> None:
        """Kill it and all that descends from it, without its help."""
        if not self.lost:
            self.lost = True
            processes.send([self.pid], signal.SIGSTOP)  # so that orphans still come to it while we look
            processes.send([*processes.descendants(self.pid), self.pid], signal.SIGKILL)
            asyncio.get_running_loop().remove_reader(self._link)
            self._replies.put_nowait(None)
            self.on_lost()

    async def close(self, *, orphans: bool = False) -> None:
        """End it. With `orphans`, also find by their environment the processes that it has lost hold of."""
        self.abandon()
        for _ in range(1000):
            strays = processes.started_with(SOCKET_VARIABLE, self._marker) if orphans else []
            processes.send(strays, signal.SIGKILL)
            if self._process.poll() is not None and not strays:
                break
            await asyncio.sleep(0.005)
        self._link.close()

    def _read(self) -> None:
        try:
            data = self._link.recv(65536, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self.abandon()
        elif "exited" in (message := json.loads(data)):
            self.on_exit(message["exited"], message["code"], message["at"])
        else:
            if "forked" in message:  # its exit may be the very next message
                self.on_fork(message["forked"])
            self._replies.put_nowait(message)
