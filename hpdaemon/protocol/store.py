"""What a daemon and the store's process tell each other. The store ends when their socket closes."""

from typing import NamedTuple


class Listen(NamedTuple):
    """The first message. The store's listening socket comes with it."""


class Connection(NamedTuple):
    """A client's socket comes with it, which was accepted on the link's port and has not been read."""


class Failed(NamedTuple):
    """From the store, before it exits."""

    error: str
