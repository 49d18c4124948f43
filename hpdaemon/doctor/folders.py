"""Find out whether a job could write to the user's folders, without changing what is in them."""

import asyncio
import errno
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from ..settings import Settings
from .rows import Result

#: A network mount may never answer.
TIMEOUT_S = 15.0
SHARED_MEMORY = Path("/dev/shm")


async def check(settings: Settings) -> dict[str, Result]:
    checks = {
        "state_folder": _check("HPD_STATE_DIR", settings.state_dir, _try_state),
        "snapshot_folder": _check("HPD_SNAPSHOT_DIR", settings.snapshot_dir, _try_folder),
        "event_log": _check("HPD_EVENT_LOG", settings.event_log, _try_log),
        "shared_memory": _check(None, SHARED_MEMORY, _try_existing),
    }
    return dict(zip(checks, await asyncio.gather(*checks.values()), strict=True))


async def _check(variable: str | None, path: Path | None, attempt: Callable[[Path], Path]) -> Result:
    if path is None:
        return Result("skipped", f"{variable} is not set.")
    fix = f"Make it writable for this user, free space on it, or set {variable} to another path."
    if variable is None:
        fix = "Mount a writable tmpfs there, with free space. With Docker, pass --shm-size or --ipc=host."
    began = time.monotonic()
    try:
        async with asyncio.timeout(TIMEOUT_S) as deadline:
            free = await asyncio.to_thread(lambda: shutil.disk_usage(attempt(path)).free)
    except OSError as error:
        if deadline.expired():
            return Result("fail", f"{path} did not answer in {TIMEOUT_S:g} s.", "Check its mount and server.")
        return Result("fail", f"{path} cannot be written: {error.strerror}.", fix)
    return Result(
        "pass", f"{path} can be written; {free / 2**30:.1f} GiB free.", None, time.monotonic() - began
    )


def _try_existing(folder: Path) -> Path:
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:  # it has no name
        file.write(os.urandom(4096))
        os.fsync(file.fileno())
    return folder


def _try_folder(folder: Path) -> Path:
    """A job creates the folder if it is missing, so test the nearest one that exists."""
    return _try_existing(next(path for path in (folder, *folder.parents) if os.path.lexists(path)))


def _try_state(folder: Path) -> Path:
    _try_folder(folder / "daemons")
    existing = _try_folder(folder)
    with tempfile.TemporaryDirectory(prefix=".doctor-", dir=existing) as own:
        descriptor = os.open(own, os.O_PATH)  # a socket's path may have only 107 bytes
        try:
            with socket.socket(socket.AF_UNIX) as listener:
                listener.bind(f"/proc/self/fd/{descriptor}/socket")
        except OSError as error:
            raise OSError(error.errno, f"it cannot hold a socket ({error.strerror})") from None
        finally:
            os.close(descriptor)
    return existing


def _try_log(path: Path) -> Path:
    if not path.exists():
        return _try_folder(path.parent)
    if not path.is_fifo():  # closing a pipe would end its reader
        with path.open("ab", buffering=0) as file:
            file.write(b"")
    elif not os.access(path, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    if path.is_file() and not shutil.disk_usage(path).free:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return path
