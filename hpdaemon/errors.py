"""Errors that end a command with one line, split by whose fault they are."""

from collections.abc import Iterable


class CommandError(Exception):
    """The world is at fault: a port is taken, a daemon does not answer."""

    exit_code = 1


class UsageError(CommandError):
    """The input is at fault. The message names the thing, the value and the way out."""

    exit_code = 2


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to append to an error, or nothing if no known word is close."""
    import difflib  # not in the keeper, whose memory counts

    close = difflib.get_close_matches(word, list(known), n=1, cutoff=0.7)
    return f" Did you mean {close[0]}?" if close else ""


def exit_status(code: int) -> int:
    """As a shell reports it: 128 plus the number of a signal."""
    return 128 - code if code < 0 else code
