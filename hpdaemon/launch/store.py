"""The daemon's handle on the store's process, which an earlier daemon may have started."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable

from ..keeper.interface import Keeper
from ..protocol import packets
from ..protocol.forkserver import KillHelper
from ..protocol.store import Connection, Failed, Listen
from . import helpers
from .forkserver_client import ForkServer

_MODULE = "forkserver.store"
# Names in the keeper. The listener's ends with its generation.
_LINK, _LISTENER = "store-link", "store-listener-"
_RETRY_S = 0.01


class Store:
    """Its port listens from `open` on, so a rank that comes before the process waits, and is not refused."""

    def __init__(self, keeper: Keeper, server: Callable[[], ForkServer | None]) -> None:
        self._keeper = keeper
        self._server = server
        self._link: socket.socket | None = None
        self._on_death: Callable[[str | None], None] | None = None

    @property
    def generation(self) -> int | None:
        """None while this node has no store."""
        return next((int(name.removeprefix(_LISTENER)) for name in self._keeper.names(_LISTENER)), None)

    def open(self, generation: int, listener: socket.socket) -> None:
        self._keeper.hold(f"{_LISTENER}{generation}", listener.detach())

    async def start(self, server: ForkServer) -> None:
        """Fork the process, if a store is open and has none. Raises as `helpers.start` does."""
        if (generation := self.generation) is None or _LINK in self._keeper.held:
            return
        ours, theirs = packets.pair()
        with ours, theirs:
            packets.send(ours, Listen(), [self._keeper.held[f"{_LISTENER}{generation}"]])
            null = os.open(os.devnull, os.O_WRONLY)
            try:
                await helpers.start(server, _MODULE, [], [null, null, theirs.fileno()])
            finally:
                os.close(null)
            if generation == self.generation:
                self._keeper.hold(_LINK, ours.detach())
                self._attach()

    def watch(self, on_death: Callable[[str | None], None] | None) -> None:
        """`on_death` gets the store's error, if it had one. It is called at once if the store is dead."""
        self._on_death = on_death
        if on_death is not None and _LINK in self._keeper.held:
            self._attach()

    async def hand_over(self, client: socket.socket) -> None:
        """Give the store a copy of a client's socket, once it can take one. Nothing if the store ends."""
        generation = self.generation
        while generation is not None and generation == self.generation:
            if self._link is not None:
                with contextlib.suppress(OSError):
                    packets.send(self._link, Connection(), [client.fileno()])
                    return
            await asyncio.sleep(_RETRY_S)

    def close(self) -> None:
        """The port is free at once, even if the process is frozen."""
        self._detach()
        if _LINK in self._keeper.held:
            self._keeper.release(_LINK)
            if (server := self._server()) is not None:
                server.send(KillHelper(_MODULE))
        for name in self._keeper.names(_LISTENER):
            listener = socket.socket(fileno=self._keeper.held[name])
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RD)  # for every process that has it
            listener.detach()
            self._keeper.release(name)

    def _attach(self) -> None:
        self._detach()
        self._link = socket.socket(fileno=self._keeper.held[_LINK])
        self._link.setblocking(False)
        asyncio.get_running_loop().add_reader(self._link, self._read)
        self._read()

    def _detach(self) -> None:
        if self._link is not None:
            asyncio.get_running_loop().remove_reader(self._link)
            self._link.detach()  # the descriptor is the keeper's
            self._link = None

    def _read(self) -> None:
        assert self._link is not None
        failed = None
        try:
            while failed is None:
                failed = packets.receive(self._link, [Failed])[0]
        except BlockingIOError:
            return
        except EOFError:
            pass
        self._detach()
        if self._on_death is not None:
            self._on_death(failed and failed.error)
