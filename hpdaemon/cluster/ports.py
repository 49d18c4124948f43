"""Listening sockets: the lead's link, and the port that is kept free for the store."""

import errno
import ipaddress
import socket
from collections.abc import Iterable


def _bound(family: socket.AddressFamily, host: str, port: int) -> socket.socket:
    bound = socket.socket(family)
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if family == socket.AF_INET6:
            bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        bound.bind((host, port))
    except OSError:
        bound.close()
        raise
    return bound


def _bound_everywhere(port: int) -> socket.socket:
    try:
        return _bound(socket.AF_INET6, "::", port)
    except OSError as error:
        if error.errno not in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL):
            raise
    return _bound(socket.AF_INET, "", port)


def reserve(ports: Iterable[int]) -> socket.socket | None:
    """Hold the first of these ports (0 is any) on which nobody listens.

    The socket does not listen, so the store can still bind the port, and the kernel gives it to nobody else.
    """
    for port in ports:
        try:
            return _bound_everywhere(port)
        except OSError:
            continue
    return None


def is_local(host: str) -> bool:
    """Whether the name or address is one of this machine's. It may block on DNS."""
    if host == socket.gethostname():
        return True
    try:
        candidates = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return False
    for family, _, _, _, address in candidates:
        try:
            _bound(family, str(address[0]), 0).close()
        except OSError:
            continue
        return True
    return False


def is_loopback(host: str) -> bool:
    """Whether it is a numeric loopback address. A name never is."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def listen(host: str, port: int) -> socket.socket:
    """On every address, unless given a numeric loopback one. The other nodes may know this one by another
    address than a name has here: `localhost`, or a host name that Debian maps to 127.0.1.1."""
    if is_loopback(host):
        listener = _bound(socket.AF_INET6 if ":" in host else socket.AF_INET, host, port)
    else:
        listener = _bound_everywhere(port)
    try:
        listener.listen(4096)
    except OSError:
        listener.close()
        raise
    return listener
