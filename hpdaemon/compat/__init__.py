"""Every private API of torch that hpdaemon uses, and every patch of torch.

Each module's docstring says what is lost where a release lacks one of its parts. A function that needs a
missing part raises `Unavailable`, and its caller goes on without it and calls `runtime.feature_off`.

All parts were checked on torch 2.9, 2.13 and 2.16. The tests run each feature on the installed release,
and again with its part removed. Nothing here imports the rest of hpdaemon.
"""

import contextlib
import sys
from collections.abc import Iterator


class Unavailable(Exception):
    """This release of torch lacks a private part, or has changed it. The message follows a "because"."""

    def __init__(self, part: str) -> None:
        release = getattr(sys.modules.get("torch"), "__version__", "")
        super().__init__(f"torch {release} lacks {part}, or has changed it")


@contextlib.contextmanager
def private(part: str) -> Iterator[None]:
    """Turn the errors of a name that is gone, or that takes other arguments, into `Unavailable`."""
    try:
        yield
    except (AttributeError, ImportError, LookupError, TypeError) as error:
        raise Unavailable(part) from error
