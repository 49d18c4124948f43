"""What a daemon asks of its keeper. Under `run` the daemon is its own."""

import os

from .. import processes


class Keeper:
    def __init__(self) -> None:
        #: By name. A daemon that attaches finds here all that the daemons before it have left.
        self.held: dict[str, int] = {}

    def hold(self, name: str, descriptor: int) -> None:
        """Take over the descriptor, and keep it open until `release`. One of the same name is closed."""
        if (replaced := self.held.get(name)) is not None:
            os.close(replaced)
        self.held[name] = descriptor

    def release(self, name: str) -> None:
        if name in self.held:
            os.close(self.held.pop(name))

    def path(self, name: str) -> str:
        """Where other processes of this user can open it, also while no daemon runs."""
        return f"/proc/{os.getpid()}/fd/{self.held[name]}"

    def memory_file(self, name: str) -> int:
        """The file in memory of this name, which is made empty if there is none."""
        if name not in self.held:
            self.hold(name, processes.memory_file(f"hpdaemon-{name}"))
        return self.held[name]
