"""The output files. Each appears whole or not at all."""

import os
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import IO

from ..errors import CommandError
from .commands import Replay

_RECORDS = 16 * 1024


def in_order(replay: Replay, order: IO[bytes]) -> Iterator[str]:
    """A command for each record in `order`, the file that `Log` filled."""
    lines = [f"{text}\n" for text in replay.texts] + [""]
    slots = {member.index: each.slots for each in replay.communicators for member in each.members}
    order.seek(0)
    while pairs := array("I", order.read(8 * _RECORDS)):
        records = zip(pairs[::2], pairs[1::2], strict=True)
        yield "".join([lines[slots[member].get(number, -1)] for member, number in records])


def unique(replay: Replay) -> Iterator[str]:
    return (f"{text}\n" for text in replay.texts)


def counts(replay: Replay) -> Iterator[str]:
    yield "sep=|\n"
    yield from (f"{text}|{count}\n" for text, count in zip(replay.texts, replay.counts, strict=True))


def write(files: dict[str, Iterable[str]]) -> None:
    """Replace the files once all of them are written. One that was executable stays so."""
    temporaries: dict[str, str] = {}
    try:
        for name, parts in files.items():
            target = os.path.realpath(name)
            temporaries[target] = temporary = os.path.join(
                os.path.dirname(target), f".nccl.{os.getpid()}.{len(temporaries)}"
            )
            with open(temporary, "x", encoding="utf-8", errors="surrogateescape") as file:
                file.writelines(parts)
            with suppress(FileNotFoundError):
                os.chmod(temporary, os.stat(target).st_mode)
        for name, temporary in temporaries.items():
            os.replace(temporary, name)
    except OSError as error:
        raise CommandError(f"cannot write {name}: {error.strerror}.") from None
    finally:
        for temporary in temporaries.values():
            with suppress(OSError):
                os.unlink(temporary)
