"""Describe where each rank is. Ranks with the same stack are described once."""

import re
from collections.abc import Collection, Iterator, Sequence
from posixpath import basename

from ..protocol.rank_status import Condition, Frame, RankStatus
from . import waiting
from .membership import spans

MAX_SETS = 8
MAX_FRAMES = 5

_RUNTIME = re.compile(r"^<|/torch/|/lib(64)?/python3\.\d+t?/(?!(site|dist)-packages/)")
_INSTALLED = re.compile(r".*/(?:(?:site|dist)-packages|python3\.\d+t?)/")
_PLURALS = {"is": "are", "has": "have", "holds": "hold", "waits": "wait"}
_STATES = {
    Condition.ASLEEP: "is idle",
    Condition.RUNNING: "is busy",
    Condition.IN_KERNEL: "is blocked in the kernel",
    Condition.STOPPED: "is stopped, by SIGSTOP or a debugger",
    Condition.HOLDS_GIL: "holds the GIL",
}


def names(ranks: Collection[int]) -> str:
    return f"rank{'s' * (len(ranks) != 1)} {spans(ranks)}"


def verb(plural: str, count: int) -> str:
    return plural if count != 1 else next(one for one, many in _PLURALS.items() if many == plural)


def own_frame(stack: Sequence[Frame]) -> Frame | None:
    """The innermost frame of the user's code; failing that, of a package other than torch; or any."""
    outside = [frame for frame in stack if not _RUNTIME.search(frame.file)]
    return next(
        iter([frame for frame in outside if not _INSTALLED.match(frame.file)] or outside or stack), None
    )


def location(stack: Sequence[Frame]) -> str:
    frame = own_frame(stack)
    return f" at {basename(frame.file)}:{frame.line}" if frame else ""


def describe(rank: RankStatus, count: int = 1) -> str:
    """What follows "rank 7", or with a `count` "ranks 0-6"."""
    first, _, rest = _describe(rank).partition(" ")
    return f"{first if count == 1 else _PLURALS[first]} {rest}"


def _describe(rank: RankStatus) -> str:
    if rank.exit_code is not None:
        return f"has exited with code {rank.exit_code}"
    if rank.error is not None:
        return f"has failed but not exited ({rank.error})"
    if rank.returned:
        return "has come to the end of the script"
    if op := next((call.op for _, call in waiting.blocking_calls(rank)), rank.blocked_in):
        return f"waits in {'Work.wait' if op == 'wait' else op}{location(rank.stack)}"
    if (worker := rank.worker) is not None:
        state = _STATES.get(worker.condition, "does not answer") + location(worker.stack)
        return f"waits{location(rank.stack)} for DataLoader worker {worker.number}, which {state}"
    state = _STATES.get(rank.condition, "is") if rank.stack else _STATES.get(rank.condition, "is silent")
    return state + location(rank.stack) + ", having left its process group" * rank.left


def group_by_stack(ranks: waiting.RankStatuses, culprits: Collection[int]) -> list[list[RankStatus]]:
    """The ranks with equal stacks: culprits first, then the smallest sets, which are the most unusual."""
    groups: dict[object, list[RankStatus]] = {}
    blamed = set(culprits)
    for rank in ranks.values():
        groups.setdefault((rank.rank in blamed, describe(rank), rank.stack), []).append(rank)
    return sorted(groups.values(), key=lambda members: (members[0].rank not in blamed, len(members)))


def report(ranks: waiting.RankStatuses, culprits: Collection[int], missing: Collection[int]) -> str:
    return "\n".join(_lines(group_by_stack(ranks, culprits), missing))


def _lines(groups: list[list[RankStatus]], missing: Collection[int]) -> Iterator[str]:
    for members in groups[:MAX_SETS]:
        first, steps = members[0], spans({rank.step for rank in members}, most=2)
        yield f"{names([rank.rank for rank in members])} {describe(first, len(members))} (step {steps})"
        if first.worker is not None and first.worker.stack:
            yield from (f"  worker: {line}" for line in _stack(first.worker.stack[:2]))
        yield from (f"  {line}" for line in _stack(first.stack))
        if first.error is not None or first.returned:  # what keeps it from exiting
            yield from (
                f"  thread {name} is{location(stack)}" for name, stack in list(first.threads.items())[:4]
            )
    if rest := [rank.rank for members in groups[MAX_SETS:] for rank in members]:
        yield f"{names(rest)}: at {len(groups) - MAX_SETS} other places"
    if missing:
        yield f"{names(missing)}: no answer from the daemon"


def _stack(stack: Sequence[Frame]) -> Iterator[str]:
    """The innermost frame, and those that led to it from outside Python's and torch's own code."""
    shown = [*stack[:1], *(frame for frame in stack[1:] if not _RUNTIME.search(frame.file))]
    own = own_frame(stack)
    if own is not None and own not in shown[:MAX_FRAMES]:
        shown[MAX_FRAMES - 1 :] = [own]
    for frame in shown[:MAX_FRAMES]:
        yield f"{_INSTALLED.sub('', frame.file)}:{frame.line} in {frame.function}"
