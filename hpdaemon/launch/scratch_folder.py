"""The folder that a job's ranks share with their daemon. It is in /dev/shm, unless that has no room."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator

from ..protocol.rank import PAGE_BYTES

# For each rank: its page, and what it writes beside that as it fails.
_BYTES_A_RANK = 16 * PAGE_BYTES
_FILES_A_RANK = 8
# A socket's path has at most 107 bytes.
_MAX_ROOT_BYTES = 60


def usable(folder: str | None, ranks: int) -> tuple[str, OSError | None]:
    """This folder, made again if it was removed. If it takes no more files, a copy of it elsewhere, and why.

    It may block. Raises the first OSError if there is no room anywhere.
    """
    first_error = None
    for candidate in _candidates(folder):
        try:
            make(candidate, ranks)
        except OSError as error:
            first_error = first_error or OSError(error.errno, error.strerror, os.path.dirname(candidate))
            if candidate != folder:
                shutil.rmtree(candidate, ignore_errors=True)
            continue
        if folder not in (None, candidate):
            with contextlib.suppress(OSError):  # sockets are not copied
                shutil.copytree(folder, candidate, symlinks=True, dirs_exist_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
        return candidate, first_error
    assert first_error is not None
    raise first_error


def _candidates(folder: str | None) -> Iterator[str]:
    if folder is not None:
        yield folder
    roots = ("/dev/shm", os.environ.get("XDG_RUNTIME_DIR"), os.environ.get("TMPDIR"), "/tmp", "/var/tmp")
    for root in dict.fromkeys(roots):
        if root and len(os.fsencode(root := os.path.abspath(root))) <= _MAX_ROOT_BYTES:
            yield os.path.join(root, f"hpdaemon-{os.urandom(6).hex()}")


def make(folder: str, ranks: int) -> None:
    with contextlib.suppress(FileExistsError):
        os.mkdir(folder, 0o700)
    if os.lstat(folder).st_uid != os.geteuid():  # it was removed, and another user has taken its name
        raise PermissionError(0, "the job's folder there belongs to another user")
    with tempfile.NamedTemporaryFile(dir=folder) as probe:
        os.posix_fallocate(probe.fileno(), 0, ranks * _BYTES_A_RANK)
    space = os.statvfs(folder)
    if space.f_files and space.f_favail < ranks * _FILES_A_RANK:
        raise OSError(0, "too few inodes are free")
