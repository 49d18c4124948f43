"""Typed messages, with descriptors, between two processes of one machine that may be of different releases.

A message is a NamedTuple, and travels as one packet, so a process that is killed never leaves half of one.
Fields and kinds that the reader does not know are skipped. A release may add kinds, and fields that have
defaults.
"""

import json
import os
import socket
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from .. import processes

#: A longer message travels in a memory file: a packet holds about 200 KiB, and a command line 2 MiB.
MAX_PACKET_BYTES = 32 * 1024
MAX_DESCRIPTORS = 4

_IN_FILE = b"@"


def pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(type=socket.SOCK_SEQPACKET)


def send(link: socket.socket, message: Any, descriptors: Sequence[int] = ()) -> None:
    """Raises OSError if the reader is gone, or if the socket is full and may not wait."""
    data = json.dumps([type(message).__name__, message._asdict()]).encode()
    if len(data) <= MAX_PACKET_BYTES:
        _send(link, data, descriptors)
        return
    with open(processes.memory_file("hpdaemon-message"), "wb") as file:
        file.write(data)
        file.flush()
        _send(link, _IN_FILE, [*descriptors, file.fileno()])


def _send(link: socket.socket, data: bytes, descriptors: Sequence[int]) -> None:
    """Not `socket.send_fds`, which drops its flags."""
    numbers = b"".join(number.to_bytes(4, sys.byteorder) for number in descriptors)
    link.sendmsg(
        [data], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, numbers)] if numbers else [], socket.MSG_NOSIGNAL
    )


def receive(link: socket.socket, kinds: Iterable[type[Any]]) -> tuple[Any, list[int]]:
    """The next message, or None for one that cannot be read. Raises EOFError once the writer is gone."""
    try:
        data, descriptors, _, _ = socket.recv_fds(link, MAX_PACKET_BYTES, MAX_DESCRIPTORS)
    except ConnectionResetError:  # it left messages of ours unread, and its own may still be queued
        return None, []
    if not data:
        raise EOFError
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    if data == _IN_FILE:
        if not descriptors:  # this process may open no more
            return None, []
        with open(descriptors.pop(), "rb") as file:
            file.seek(0)
            data = file.read()
    name, fields = json.loads(data)
    for kind in kinds:
        if kind.__name__ == name:
            return kind(**{key: fields[key] for key in kind._fields if key in fields}), descriptors
    for descriptor in descriptors:
        os.close(descriptor)
    return None, []
