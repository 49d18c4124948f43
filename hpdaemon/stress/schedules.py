"""Keep ranks from waiting for each other while a reload has given them different schedules.

A schedule is a text that is equal on ranks which come to the same rounds at the same time. The store counts
the ranks that follow each schedule. From the first change on, it also holds a step up to which all meetings
are cancelled. A rank that stays away from a meeting raises that step, so no other takes it to be late.
"""

from typing import Any

_CANCELLED = "schedule/cancelled-up-to"


def register(store: Any, rank: int, schedule: str) -> None:
    """Count this rank for this schedule, in place of its earlier one."""
    own = f"schedule/rank-{rank}"
    if store.check([own]):
        store.add(f"schedule/followers/{store.get(own).decode()}", -1)
    store.set(own, schedule)
    store.add(f"schedule/followers/{schedule}", 1)


def cancel_up_to(store: Any, step: int) -> None:
    found = ""
    while not found or int(found) < step:
        found = store.compare_set(_CANCELLED, found, str(step)).decode()


def is_cancelled(store: Any, step: int) -> bool:
    return bool(store.check([_CANCELLED])) and int(store.get(_CANCELLED)) >= step


def cancel_unless_shared(store: Any, step: int, schedule: str, world_size: int) -> bool:
    """Cancel this step's meeting if some rank follows another schedule. Returns whether it is cancelled."""
    if not store.check([_CANCELLED]):
        return False
    if store.add(f"schedule/followers/{schedule}", 0) < world_size:
        cancel_up_to(store, step)
    return is_cancelled(store, step)
