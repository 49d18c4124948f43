"""`hpdaemon.allow`: blocks of code in which a script expects to make no progress."""

import contextlib
import itertools
import os
import time
from collections.abc import Iterator
from numbers import Real

from ..protocol import progress
from ..protocol import rank as shared

MAX_SECONDS = 10 * 366 * 86400.0

_numbers = itertools.count()
_open: dict[str, float] = {}  # seconds, by path


@contextlib.contextmanager
def allowance(page: memoryview, name: str, seconds: float) -> Iterator[None]:
    if not isinstance(name, str) or isinstance(seconds, bool) or not isinstance(seconds, Real):
        raise TypeError(
            f'allow() takes a name and seconds, as in allow("save", 1800), not {name!r}, {seconds!r}'
        )
    if not seconds >= 0:
        raise ValueError(f"allow({name!r}, {seconds!r}) needs a number of seconds that is not negative")
    if (page_path := os.environ.get(shared.PAGE_VARIABLE)) is None:
        yield
        return
    # A file each, so that allowances nest and overlap among threads and DataLoader workers without a lock.
    pid = os.getpid()
    path = f"{page_path}{progress.ALLOWANCE_SUFFIX}-{pid}-{next(_numbers)}"
    with contextlib.suppress(OSError), open(path, "wb") as file:
        file.write(f"{float(min(seconds, MAX_SECONDS))} {name[:100]}".encode(errors="replace"))
    _open[path] = float(min(seconds, MAX_SECONDS))
    _show(page)
    try:
        yield
    finally:
        del _open[path]
        _show(page)
        if os.getpid() == pid:
            with contextlib.suppress(OSError):
                os.unlink(path)


def _show(page: memoryview) -> None:
    """The page has one process's longest, which counts also if the folder is full or has been cleaned."""
    pid = os.getpid()
    own = [seconds for path, seconds in list(_open.items()) if path.rsplit("-", 2)[1] == str(pid)]
    if own or page[progress.ALLOWED_BY] == pid:
        page[progress.ALLOWED_BY], page[progress.ALLOWED_MS] = pid, int(max(own, default=0.0) * 1000)
    page[progress.ALLOWANCE_AT] = time.monotonic_ns()
