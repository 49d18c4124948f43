"""sd_notify: tell systemd that a service is ready, what it does, and that it still runs."""

import contextlib
import os
import socket

#: For a unit's main process alone. A child that inherited them could feed the watchdog.
VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")


def notify(assignment: str) -> None:
    """Send a line such as `READY=1`. Outside systemd it does nothing."""
    path = os.environ.get("NOTIFY_SOCKET")
    if not path:
        return
    message = assignment.replace("\n", " ").encode(errors="replace")
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.sendto(message, socket.MSG_DONTWAIT, "\0" + path[1:] if path[0] == "@" else path)


def watchdog_s() -> float | None:
    """The unit's WatchdogSec, if systemd watches this process."""
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    if not microseconds.isdigit() or os.environ.get("WATCHDOG_PID", str(os.getpid())) != str(os.getpid()):
        return None
    return int(microseconds) / 1e6
