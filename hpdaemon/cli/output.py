"""Text for the terminal."""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence

from ..errors import CommandError
from ..protocol.events import printable


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def print_line(line: str) -> None:
    """With control characters, and those that the locale lacks, escaped."""
    print(printable(line).encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))


@contextlib.contextmanager
def writing_stdout() -> Iterator[None]:
    """For code that only prints. A failed write, as to a full disk, becomes a CommandError."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        raise  # `| head` is no error, and `cli.main` exits quietly
    except OSError as error:
        # Python flushes stdout once more as it exits, and would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise CommandError(f"Standard output cannot be written: {error.strerror}.") from None
