"""What a daemon leaves with its keeper for the next daemon, which may be of another release.

A daemon may be killed at any instant, so it saves before it acts. Fields that are added need defaults.
"""

import contextlib
import functools
import json
import os
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from pydantic import TypeAdapter

from .. import processes
from ..keeper.interface import Keeper

T = TypeVar("T")


#: Each is built when it is first needed, since that takes time and memory.
adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)


class Handover(Generic[T]):
    def __init__(self, keeper: Keeper, name: str, kind: type[T]) -> None:
        self._keeper = keeper
        self._name = f"handover-{name}"
        self._kind: Any = kind

    def load(self) -> T | None:
        if (descriptor := self._keeper.held.get(self._name)) is None:
            return None
        text = os.pread(descriptor, os.fstat(descriptor).st_size, 0)
        value: T = adapter(self._kind).validate_python(json.loads(text))
        return value

    def save(self, value: T) -> None:
        if self._keeper.build is None:
            return
        # Not pydantic's JSON, which holds neither infinity nor a command line that is not UTF-8.
        text = json.dumps(adapter(self._kind).dump_python(value, by_alias=True), default=_plain)
        if (last := self._keeper.held.pop(self._name, None)) is not None:
            os.close(last)  # our copy alone, so that saving needs no free descriptor
        # With no memory left, the keeper keeps the state before. Server and lead make up for that.
        with contextlib.suppress(OSError):
            descriptor = processes.memory_file("hpdaemon-handover")
            with open(descriptor, "w", closefd=False) as file:
                file.write(text)
            self._keeper.hold(self._name, descriptor)

    def clear(self) -> None:
        self._keeper.release(self._name)


def _plain(value: object) -> object:
    return sorted(value) if isinstance(value, set | frozenset) else str(value)
