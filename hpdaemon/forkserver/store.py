"""The process that runs one generation's TCPStore. Its stdin is a socket to the daemon."""

import asyncio
import contextlib
import os
import select
import socket
from pathlib import Path
from typing import Any

from .. import processes
from ..protocol import packets
from ..protocol.store import Connection, Failed, Listen

_HOST = "127.0.0.1"


def main() -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/comm").write_text("hpdaemon-store")
    processes.raise_file_limit()
    link = socket.socket(fileno=0)
    listener = socket.socket(fileno=packets.receive(link, [Listen])[1][0])
    try:
        store = _start(listener)
    except Exception as error:
        select.select([link, listener], [], [])  # a job that never uses the store is none the worse
        packets.send(link, Failed(f"{type(error).__name__}: {error}"[:1000]))
        return
    asyncio.run(_relay_connections(link, store.port))
    os._exit(0)  # the store's destructor would wait for its thread


def _start(listener: socket.socket) -> Any:
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    return TCPStore(
        _HOST,
        listener.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=os.dup(listener.fileno()),
        use_libuv=os.environ.get("USE_LIBUV", "1") == "1",
    )


async def _relay_connections(link: socket.socket, port: int) -> None:
    """Until the link closes. A TCPStore cannot take over a connection, so its bytes are copied."""
    readable = asyncio.Event()
    asyncio.get_running_loop().add_reader(link, readable.set)
    link.setblocking(False)
    relays: set[asyncio.Task[None]] = set()
    while True:
        try:
            descriptors = packets.receive(link, [Connection])[1]
        except BlockingIOError:
            readable.clear()
            await readable.wait()
            continue
        except EOFError:
            return
        for descriptor in descriptors:
            relays.add(relay := asyncio.create_task(_relay(socket.socket(fileno=descriptor), port)))
            relay.add_done_callback(relays.discard)


async def _relay(client: socket.socket, port: int) -> None:
    with client, contextlib.suppress(OSError):
        from_store, to_store = await asyncio.open_connection(_HOST, port)
        with contextlib.closing(to_store):
            from_client, to_client = await asyncio.open_connection(sock=client)
            await asyncio.gather(_copy(from_client, to_store), _copy(from_store, to_client))


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError):
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()
    writer.close()
    with contextlib.suppress(OSError):
        await writer.wait_closed()
