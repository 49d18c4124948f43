"""The daemon's side of a keeper in another process.

The daemon has a copy of each descriptor. A message that has been sent reaches the keeper even if the daemon
is killed in the next instant, so nothing here waits for an answer, except `path`.
"""

import contextlib
import errno
import os
import socket
from collections.abc import Sequence

from .. import processes
from ..errors import CommandError
from ..protocol import keeper as messages
from ..protocol import packets
from ..protocol.keeper import Attached, Located, Relay
from .interface import Keeper

#: The keeper does nothing that blocks, so only one that is frozen takes this long.
TIMEOUT_S = 5.0


class KeeperClient(Keeper):
    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self.pid = os.getppid()
        processes.die_with(self.pid)
        self._link = socket.socket(fileno=descriptor)
        self._link.set_inheritable(False)
        self._link.settimeout(TIMEOUT_S)
        self.attached: Attached = packets.receive(self._link, [Attached])[0]
        if self.attached.version != messages.VERSION:
            raise CommandError(
                f"The keeper, {self.attached.build}, cannot run this release. Restart the service."
            )
        self.build, self.file_limit = self.attached.build, self.attached.file_limit
        self.held, self._numbers = dict(self.attached.held), dict(self.attached.held)
        self._silent = False
        for held in self.held.values():
            os.set_inheritable(held, False)

    def hold(self, name: str, descriptor: int) -> None:
        super().hold(name, descriptor)
        self._numbers.pop(name, None)
        self.tell(messages.Hold(name), [descriptor])

    def release(self, name: str) -> None:
        super().release(name)  # first, so that it is the keeper that frees the memory
        self.tell(messages.Release(name))

    def path(self, name: str) -> str:
        if name not in self._numbers:
            self.tell(messages.Locate(name))
            try:
                while (answer := packets.receive(self._link, [Located])[0]) is None or answer.name != name:
                    pass  # one that came too late
            except (TimeoutError, EOFError):
                raise OSError(errno.ETIMEDOUT, "the keeper does not answer") from None
            if answer.number is None:
                raise OSError(errno.EMFILE, "the keeper can open no more files")
            self._numbers[name] = answer.number
        return f"/proc/{self.pid}/fd/{self._numbers[name]}"

    def relay(self, relay: Relay, pipe: int | None = None) -> None:
        self.tell(relay, [] if pipe is None else [pipe])
        if pipe is not None:
            os.close(pipe)

    def end_relays(self) -> None:
        self.tell(messages.EndRelays())

    def tell(self, message: object, descriptors: Sequence[int] = ()) -> None:
        """A frozen keeper holds the daemon up once. It then misses messages until it reads again."""
        self._link.settimeout(0.0 if self._silent else TIMEOUT_S)
        self._silent = True
        with contextlib.suppress(OSError):
            packets.send(self._link, message, descriptors)
            self._silent = False
