"""Who waits for whom, from the ranks' flight recorders and stacks."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from math import inf

from ..protocol.rank_status import Call, Condition, Group, RankStatus, signature, unpack_ranks

RankStatuses = Mapping[int, RankStatus]

# A rank's idle time may begin this much later than its wait did.
_IDLE_LAG_S = 1.0


@dataclass(eq=False)
class Wait:
    """One collective, send or recv in which ranks are blocked."""

    group: Group
    call: Call
    waiters: list[int] = field(default_factory=list)
    #: The ranks that it is known to need. Empty if that cannot be told, or if all have entered it.
    needs: frozenset[int] = frozenset()
    #: The members that have entered it, by the signature of what they called.
    sides: dict[str, dict[int, Call]] = field(default_factory=dict)

    @property
    def signature(self) -> str:
        return signature(self.group.name, self.call.op, self.call.shape)


def blocking_calls(rank: RankStatus) -> Iterator[tuple[Group, Call]]:
    """In each group, the first collective that has not ended, and each such send and recv."""
    for group in rank.groups:
        # A call on a device may block its rank anywhere. A pending gloo call may just be asynchronous.
        if group.backend != "gloo" or rank.may_wait or rank.blocked_in:
            pending = [call for call in group.calls if call.pending]
            first = [call for call in pending if call.number is not None][:1]
            for call in first + [call for call in pending if call.number is None]:
                yield group, call


def is_blocked(rank: RankStatus) -> bool:
    return rank.blocked_in is not None or any(blocking_calls(rank))


def may_wait_for_others(rank: RankStatus, ranks: RankStatuses) -> bool:
    """Whether it may be in a batch that is not recorded, with a peer that may be the one at fault."""
    peers = {call.peer for group in rank.groups for call in group.calls if call.unconfirmed}
    if rank.worker or is_done(rank):
        return False
    return any(peer is None or peer not in ranks or not is_blocked(ranks[peer]) for peer in peers)


def is_done(rank: RankStatus) -> bool:
    return rank.error is None and (
        rank.exit_code == 0 or rank.returned or (rank.left and not rank.blocked_in)
    )


def find_waits(ranks: RankStatuses) -> list[Wait]:
    waits: dict[tuple[object, ...], Wait] = {}
    for rank in ranks.values():
        for group, call in blocking_calls(rank):
            which = call.number if call.number is not None else (rank.rank, call.op, call.peer)
            waits.setdefault((*_identity(group), which), Wait(group, call)).waiters.append(rank.rank)
    unblocked = [rank.rank for rank in ranks.values() if not is_blocked(rank)]
    for wait in waits.values():
        if wait.call.number is None:
            if not wait.call.batched or _only_peer_is_unblocked(wait, unblocked, ranks):
                wait.needs = _peer_needed(wait, ranks)
        else:
            _find_who_has_entered(wait, wait.call.number, ranks)
    return list(waits.values())


def deadlocked(waits: Collection[Wait]) -> dict[int, int]:
    """The ranks whose waiting leads into a cycle, each with the next rank on the way."""
    stuck = {rank for wait in waits for rank in wait.waiters}
    while True:
        firsts = {wait: min(needed) for wait in waits if (needed := wait.needs & stuck)}
        following = {rank: first for wait, first in firsts.items() for rank in wait.waiters}
        if len(following) == len(stuck):
            return following
        stuck = set(following)


def cycles(following: Mapping[int, int]) -> list[tuple[int, ...]]:
    """Each cycle starts at its lowest rank."""
    found = []
    visited: set[int] = set()
    for rank in sorted(following):
        path = []
        while rank not in visited:
            visited.add(rank)
            path.append(rank)
            rank = following[rank]
        if rank in path:
            cycle = path[path.index(rank) :]
            lowest = cycle.index(min(cycle))
            found.append((*cycle[lowest:], *cycle[:lowest]))
    return found


def timeouts(ranks: RankStatuses) -> tuple[float, float]:
    """The seconds until a call in which a rank is blocked may time out, and until one must."""
    left: defaultdict[object, list[float]] = defaultdict(list)
    for rank in ranks.values():
        for group, call in blocking_calls(rank):
            if call.timeout_s:
                # The idle time leaves out a suspension, and does not move with the wall clock.
                age_s = rank.idle_s if call.age_s is None else min(call.age_s, rank.idle_s + _IDLE_LAG_S)
                # In gloo, each rank that arrives may restart the others' timeout.
                shared = group.backend == "gloo" and call.number is not None
                key = *_identity(group), call.number, None if shared else rank.rank
                left[key].append(call.timeout_s - age_s)
    return min(map(min, left.values()), default=inf), min(map(max, left.values()), default=inf)


def devices_behind(wait: Wait, ranks: RankStatuses) -> list[int]:
    """The members whose device has not got to a collective that all have queued and others' devices are in.

    One that has an older call pending is held up there, and is left out.
    """
    if wait.needs or len(wait.sides) != 1:
        return []
    (calls,) = wait.sides.values()
    if len(calls) < len(unpack_ranks(wait.group.members)) or not any(c.started for c in calls.values()):
        return []
    return [
        rank
        for rank, call in calls.items()
        if call.pending
        and not call.started
        and all((other.age_s or 0) <= (call.age_s or 0) for _, other in blocking_calls(ranks[rank]))
    ]


def is_only_queued(group: Group, call: Call) -> bool:
    """Whether the rank may be held up by a kernel that comes before this call."""
    return group.backend != "gloo" and call.age_s is not None and not call.started


def _identity(group: Group) -> tuple[str, str, str]:
    return group.name, group.members, group.backend


def _only_peer_is_unblocked(wait: Wait, unblocked: list[int], ranks: RankStatuses) -> bool:
    """Any peer of a batch may be the missing one. That is known only where every other rank waits."""
    return unblocked == [wait.call.peer] and all(
        member in ranks for member in unpack_ranks(wait.group.members)
    )


def _same_group(rank: RankStatus | None, wanted: Group) -> Group | None:
    groups = rank.groups if rank else ()
    return next((g for g in groups if _identity(g) == _identity(wanted)), None)


def _peer_needed(wait: Wait, ranks: RankStatuses) -> frozenset[int]:
    peer = wait.call.peer
    if peer is None or peer not in ranks:
        return frozenset()
    if (group := _same_group(ranks[peer], wait.group)) is None:
        return _by_elimination([peer], wait.group, ranks)
    answered = any(
        call.pending
        and call.number is None
        and call.op != wait.call.op
        and call.peer in (None, *wait.waiters)
        for call in group.calls
    )
    return frozenset(() if answered else (peer,))


def _find_who_has_entered(wait: Wait, number: int, ranks: RankStatuses) -> None:
    behind, silent = [], []
    for member in unpack_ranks(wait.group.members):
        if (group := _same_group(ranks.get(member), wait.group)) is None:
            silent.append(member)
        elif group.entered < number:
            behind.append(member)
        elif call := next((call for call in group.calls if call.number == number), None):
            wait.sides.setdefault(signature(group.name, call.op, call.shape), {})[member] = call
    if behind or len(wait.sides) > 1:
        wait.needs = frozenset(behind)
    else:
        wait.needs = _by_elimination(silent, wait.group, ranks)


def _by_elimination(silent: list[int], group: Group, ranks: RankStatuses) -> frozenset[int]:
    """All but the `silent` ranks have entered the call. If several are silent, some may be victims."""
    if any(member not in ranks for member in silent):
        return frozenset()
    known = [ranks[member] for member in silent if not ranks[member].echo]
    if stopped := [rank.rank for rank in known if rank.condition is Condition.STOPPED]:
        return frozenset(stopped)
    # Gloo releases the GIL while it waits; a device's driver may not.
    busy = group.backend == "gloo" and all(rank.condition is Condition.HOLDS_GIL for rank in known)
    sure = len(silent) == 1 or busy or all(map(is_done, known))
    return frozenset(rank.rank for rank in known if sure)
