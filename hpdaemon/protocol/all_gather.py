"""The one barrier between ranks: an all-gather of small JSON values through torch's store.

It never mixes with the script's collectives. One compare-and-set decides whether it has succeeded or timed
out, so no rank goes on while another has given up. Ranks of different releases may meet here: keep the keys.
"""

import json
import time
from collections.abc import Callable
from typing import Any

MAX_PAUSE_S = 0.05
# Each rank's share of the store's time, so that ten thousand of them do not flood it.
PAUSE_PER_RANK_S = 50e-6

_TIMED_OUT = "timed out"  # not JSON, so no result equals it

Sleep = Callable[[float], None]


class Incomplete(TimeoutError):
    """Not every rank came in time. It is raised on all that come."""

    def __init__(self, *, late: bool) -> None:
        super().__init__("not every rank came in time")
        #: Whether the others had given up before this rank came.
        self.late = late


def all_gather(
    store: Any,
    name: str,
    value: Any,
    reduce: Callable[[dict[int, Any]], Any],
    *,
    rank: int,
    size: int,
    timeout_s: float,
    give_up: Callable[[], bool] = lambda: False,
    sleep: Sleep = time.sleep,
) -> Any:
    """What `reduce` makes of the values of `size` ranks, by rank. Only the last rank to come calls it.

    The wait ends early, as if it had timed out, once `give_up` returns True.
    """
    values, arrived, left, result = keys = [f"{name}/{key}" for key in ("votes", "cast", "read", "result")]
    store.append(values, json.dumps([rank, value]) + "\n")
    proposal, late = _TIMED_OUT, True
    if store.add(arrived, 1) == size:
        proposal = json.dumps(reduce(dict(sorted(map(json.loads, store.get(values).splitlines())))))
    else:

        def is_over() -> bool:
            nonlocal late
            decided = store.check([result])
            late &= decided
            return decided or give_up()

        wait_until(is_over, timeout_s, size, sleep)
    outcome = store.compare_set(result, "", proposal).decode()
    if store.add(left, 1) == size:
        for key in keys:  # the result last: see `all_have_left`
            store.delete_key(key)
    if outcome == _TIMED_OUT:
        raise Incomplete(late=late)
    return json.loads(outcome)


def all_have_left(store: Any, name: str) -> bool:
    """After this rank's `all_gather`: whether every rank has been there, in time or not."""
    return not store.check([f"{name}/result"])


def wait_until(condition: Callable[[], bool], timeout_s: float, size: int, sleep: Sleep = time.sleep) -> bool:
    """False if time runs out. `Store.wait` would log a stack trace for that."""
    began = time.monotonic()
    while not condition():
        if (waited_s := time.monotonic() - began) > timeout_s:
            return False
        sleep(max(min(waited_s / 8, MAX_PAUSE_S), PAUSE_PER_RANK_S * max(size, 10)))
    return True
