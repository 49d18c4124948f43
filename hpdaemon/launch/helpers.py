"""Run one of our modules as a helper process in the job's Python, and follow its output."""

import asyncio
import contextlib
import os
import signal
import socket
from collections.abc import Callable, Sequence

from .. import children
from ..protocol.forkserver import KillHelper, StartHelper
from .forkserver_client import ForkServer, ServerLost

MAX_ERROR_BYTES = 64 * 1024


async def start(server: ForkServer, module: str, arguments: Sequence[str], streams: Sequence[int]) -> None:
    """Fork it, with these as stdout, stderr and perhaps stdin. Raises OSError, ServerLost or ServerSilent."""
    if number := (await server.ask(StartHelper(module, list(arguments)), streams)).fork_errno:
        raise OSError(number, os.strerror(number), "fork")


async def exit_code(server: ForkServer, module: str) -> int:
    try:
        while module not in server.state.helper_exits:
            await server.changed()
    except ServerLost:
        return -int(signal.SIGKILL)
    return server.state.helper_exits[module]


async def run_forked(
    server: ForkServer, module: str, arguments: Sequence[str], on_line: Callable[[str], None]
) -> children.Finished:
    """Raises ServerLost or ServerSilent only if the helper has not begun."""
    with contextlib.ExitStack() as ours:
        ours.callback(server.send, KillHelper(module))
        with contextlib.ExitStack() as theirs:
            readers, streams = [], []
            for _ in ("stdout", "stderr"):
                near, far = socket.socketpair()
                streams.append(theirs.enter_context(far).fileno())
                reader, writer = await asyncio.open_connection(sock=near, limit=children.MAX_OUTPUT_BYTES)
                ours.callback(writer.close)
                readers.append(reader)
            await start(server, module, arguments, streams)
        errors = await _follow(readers[0], readers[1], on_line)
        return children.Finished(await exit_code(server, module), "", errors)


async def run_fresh(
    python: str, module: str, arguments: Sequence[str], on_line: Callable[[str], None]
) -> children.Finished:
    async with children.started(python, module, *arguments, stderr=asyncio.subprocess.PIPE) as child:
        assert child.stdout is not None
        assert child.stderr is not None
        errors = await _follow(child.stdout, child.stderr, on_line)
        return children.Finished(await child.wait(), "", errors)


async def _follow(
    stdout: asyncio.StreamReader, stderr: asyncio.StreamReader, on_line: Callable[[str], None]
) -> str:
    """Until both have closed. Returns the end of stderr."""
    errors = bytearray()

    async def lines() -> None:
        async for line in stdout:
            on_line(line.decode(errors="replace").removesuffix("\n"))

    async def tail() -> None:
        while chunk := await stderr.read(MAX_ERROR_BYTES):
            errors.extend(chunk)
            del errors[:-MAX_ERROR_BYTES]

    await asyncio.gather(lines(), tail())
    return errors.decode(errors="replace")
