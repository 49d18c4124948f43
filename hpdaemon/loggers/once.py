"""Remember, in bounded memory, which `*_once` messages this process has emitted."""

import threading
from collections import OrderedDict
from collections.abc import Callable

REMEMBERED = 10_000


class Once:
    def __init__(self) -> None:
        self._seen: OrderedDict[int, None] = OrderedDict()
        self._lock = threading.RLock()

    def run(self, key: tuple[object, ...], emit: Callable[[], bool]) -> None:
        """Call `emit` unless it has returned True for this key. The least recently used key is forgotten."""
        digest = hash(tuple(map(str, key)))  # the key may be huge, or not hashable
        with self._lock:
            if digest in self._seen:
                self._seen.move_to_end(digest)
            elif emit():
                self._seen[digest] = None
                if len(self._seen) > REMEMBERED:
                    self._seen.popitem(last=False)


once = Once()
