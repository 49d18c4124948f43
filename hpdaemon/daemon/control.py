"""The control socket: one JSON line asks, one answers. Only the daemon's owner and group can open it.

The keeper holds it, so a caller that comes between two daemons waits for the second.
"""

import asyncio
import contextlib
import json
import os
import socket
import struct
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import CommandError
from ..keeper.interface import Keeper
from ..protocol.events import encode
from .handover import adapter

#: What `hpdaemon ctl --json` prints.
Reply = dict[str, Any]
MAX_LINE_BYTES = 16 * 2**20
REQUEST_TIMEOUT_S = 10.0

_LISTENER = "control"


@dataclass
class Request:
    command: str
    reason: str = ""
    #: For a reload: the caller's own HPD_* variables.
    settings: dict[str, str] = field(default_factory=dict)
    main_pid: str = ""  # its MAINPID, which systemd sets
    #: The daemon's end of the connection. It is not sent.
    connection: Any = None

    def is_from_owner(self) -> bool:
        """Whether the caller is the daemon's own user, or root, and not only in its group."""
        credentials = self.connection.getsockopt(
            socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII")
        )
        return struct.unpack("iII", credentials)[1] in (0, os.geteuid())


class Listener(NamedTuple):
    socket: socket.socket
    path: Path


@contextlib.contextmanager
def _short(path: Path) -> Iterator[str]:
    """A socket's path may have 107 bytes, and a state folder's may have more."""
    folder = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def sockets(folder: Path) -> list[Path]:
    """Those of all daemons that share this state folder. Raises PermissionError if it is closed to us."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return sorted(path for path in (folder / "daemons").iterdir() if path.suffix == ".sock")
    return []


def listen(folder: Path, keeper: Keeper) -> Listener:
    """The socket that the keeper holds, or a new one."""

    def path_of(descriptor: int) -> Path:
        return folder / "daemons" / f"{keeper.pid}-{os.fstat(descriptor).st_ino:08x}.sock"

    if _LISTENER not in keeper.held or not path_of(keeper.held[_LISTENER]).exists():
        with socket.socket(socket.AF_UNIX) as new:
            draft = (path := path_of(new.fileno())).with_suffix(".new")
            os.fchmod(new.fileno(), 0o660)  # before bind, so that there is no moment at which it is open
            with _short(draft) as address:
                new.bind(address)
            new.listen()
            draft.chmod(0o660)
            draft.rename(path)  # only now, since `ask` removes a socket that does not listen
            keeper.hold(_LISTENER, new.detach())
    held = keeper.held[_LISTENER]
    return Listener(socket.socket(fileno=os.dup(held)), path_of(held))


@contextlib.asynccontextmanager
async def answering(listener: Listener, handle: Callable[[Request], Awaitable[Reply]]) -> AsyncIterator[None]:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError):
            try:
                line = await asyncio.wait_for(reader.readline(), REQUEST_TIMEOUT_S)
                request: Request = adapter(Request).validate_python(json.loads(line))
            except (ValueError, RecursionError):
                reply: Reply = {"error": "A request is one line of JSON."}
            else:
                request.connection = writer.get_extra_info("socket")
                try:
                    reply = await handle(request)
                except CommandError as error:
                    reply = {"error": str(error), "exit_code": error.exit_code}
            writer.write(line_of(reply))
            await writer.drain()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        callers.add(task := asyncio.create_task(answer(reader, writer)))
        task.add_done_callback(callers.discard)

    callers: set[asyncio.Task[None]] = set()
    # Not `start_unix_server`: from Python 3.13 on it looks up the bound name, whose descriptor is closed.
    server = await asyncio.start_server(accept, sock=listener.socket, limit=MAX_LINE_BYTES)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # the disk has turned read-only; the next `ask` removes it
            listener.path.unlink()
        server.close()
        if callers:
            await asyncio.wait(callers, timeout=1)


def line_of(message: dict[str, Any]) -> bytes:
    return encode(message).encode() + b"\n"


async def ask(path: Path, request: Request, timeout: float | None = 5.0) -> Reply | None:
    """The daemon's reply, or None if it is gone. Raises TimeoutError and PermissionError."""
    try:
        async with asyncio.timeout(timeout):
            with _short(path) as address:
                reader, writer = await asyncio.open_unix_connection(address, limit=MAX_LINE_BYTES)
            with contextlib.closing(writer):
                writer.write(line_of(vars(request)))
                reply: Reply = json.loads(await reader.readline())
                return reply
    except ConnectionRefusedError:  # its daemon was killed
        with contextlib.suppress(OSError):
            path.unlink()
    except (FileNotFoundError, ConnectionError, ValueError):
        pass
    return None
