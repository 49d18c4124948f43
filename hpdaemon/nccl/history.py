"""A member's calls in order. Training repeats itself, so packed they take a fraction of a byte each."""

import zlib
from array import array
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain
from operator import itemgetter, sub

from .calls import LOST, Call

_BLOCK = 2048


class _Numbers:
    def __init__(self) -> None:
        self.recent = array("q")
        self._packed: list[bytes] = []

    def pack(self) -> None:
        steps = array("q", map(sub, self.recent, chain([0], self.recent)))
        self._packed.append(zlib.compress(steps, 1))
        del self.recent[:]

    def __iter__(self) -> Iterator[int]:
        blocks = (accumulate(array("q", zlib.decompress(block))) for block in self._packed)
        return chain(chain.from_iterable(blocks), self.recent)


class History:
    """Iterates over the calls, as often as asked. It ends at the first lost record."""

    def __init__(self, calls: list[tuple[Call, int]]) -> None:
        self._calls = calls
        self._numbers = _Numbers()
        self._op_counts = _Numbers()
        self.lost = False
        self.latest = 0  # the line number of its last call

    @property
    def op_counts(self) -> Iterable[int]:
        return self._op_counts

    def add(self, number: int, op_count: int, place: int) -> None:
        self.latest = place
        if not self.lost:
            recent = self._numbers.recent
            recent.append(number)
            self._op_counts.recent.append(op_count)
            if len(recent) == _BLOCK:
                self._numbers.pack()
                self._op_counts.pack()

    def __iter__(self) -> Iterator[Call]:
        calls = map(itemgetter(0), map(self._calls.__getitem__, self._numbers))
        return chain(calls, [LOST] * self.lost)

    def __contains__(self, call: object) -> bool:
        return self.lost if call == LOST else any(call == made for made in self)
