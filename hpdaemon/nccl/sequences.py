"""Where the ranks of one communicator first differ, and whether that shows which of them is wrong."""

from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import chain, islice, pairwise, repeat, zip_longest

from .calls import LOST, ONE_SIDED, PAIRED, TYPE_SIZES, Call
from .diagnosis import Disagreement, Kind, Side, Trace, listing

Step = tuple[Call | None, int]  # a call, or None after the last; its opCount

_NOT_COLLECTIVE = PAIRED | ONE_SIDED
_UNEVEN = Call("AllToAllv", 0, "int8")  # its ranks may all pass different sizes
_CONTEXT = 2
_MID_RUN = "the log starts mid-run, or has no init lines to show that it does not"


def collectives(traces: list[Trace]) -> Disagreement | None:
    """Compare position by position. A rank leaves the comparison where it has lost a record."""
    whole = _from_start(traces)
    start = 0 if whole else _common_start(traces)
    streams = {trace: _steps(trace, start or 0) for trace in traces}
    before: deque[Call] = deque(maxlen=_CONTEXT)
    previous: dict[Trace, Step] = {}
    position = 0
    while True:
        position += 1
        row = {trace: next(stream, (None, 0)) for trace, stream in streams.items()}
        calls = {call for call, _ in row.values()}
        if LOST in calls:
            row = {trace: step for trace, step in row.items() if step[0] != LOST}
            streams = {trace: streams[trace] for trace in row}
            calls.remove(LOST)
        if len(calls) > 1:
            break
        agreed = next(iter(calls), None)
        if agreed is None:
            return None
        before.append(agreed)
        previous = row

    sides: defaultdict[Call | None, list[Trace]] = defaultdict(list)
    for trace, (call, _) in row.items():
        sides[call].append(trace)
    silent = sides.pop(None, [])
    ordered = sorted(sides.items(), key=lambda side: -len(side[1]))
    most, odd = ordered[0][1], [trace for _, side in ordered[1:] for trace in side]
    kind: Kind = "mismatch" if odd else "laggard"
    nranks = traces[0].nranks
    unseen = nranks - len(row)

    if start is None or (not whole and not odd):
        doubt: str | None = _MID_RUN
    elif _op_count_shows_lost_lines(odd or silent, most, row if odd else previous):
        doubt = "opCount shows that the log lacks some lines"
    elif odd:
        doubt = _doubt_of_mismatch(len(most), len(ordered[1][1]), len(odd), unseen)
    else:
        doubt = _doubt_of_laggards(most, len(silent), unseen)
    shown = tuple(_side(call, side) for call, side in [*ordered, (None, silent)] if side)
    return Disagreement(traces[0].communicator, nranks, kind, position, shown, tuple(map(str, before)), doubt)


def _doubt_of_mismatch(most: int, runner_up: int, odd: int, unseen: int) -> str | None:
    # Either the ranks missing from the log cannot change the majority, or one rank differs from 3 or more.
    if most > runner_up + unseen or (odd == 1 and most >= 3):
        return None
    if most == runner_up:
        split = "one against one" if most == 1 else f"{most} against {most}"
        return f"the ranks made different calls, {split}, so there is no majority"
    return f"the ranks made different calls, and {unseen} missing from the log could change the majority"


def _doubt_of_laggards(ahead: list[Trace], behind: int, unseen: int) -> str | None:
    if len(ahead) < behind:
        names = listing([trace.who for trace in ahead])
        return f"only {names} made the next call: it may be one too many, or the other {behind} may be late"
    if len(ahead) == behind and unseen:
        return f"half of the ranks in the log made the next call, and the log lacks that of {unseen} more"
    return None


def _op_count_shows_lost_lines(odd: list[Trace], most: list[Trace], row: dict[Trace, Step]) -> bool:
    """opCount is no sequence number. But if only the odd ranks differ in it, lines are missing."""
    if not row:
        return False
    counts = {row[trace][1] for trace in most}
    strays = any(not min(counts) <= row[trace][1] <= max(counts) for trace in odd)
    return strays and not any(map(_has_transfers, row))


def _has_transfers(trace: Trace) -> bool:
    return any(call.op in _NOT_COLLECTIVE for call in trace.calls)


def _from_start(traces: list[Trace]) -> bool:
    """Whether the first calls of these traces are all at the same position."""
    openings = {tuple(islice(trace.op_counts, 2)) for trace in traces} - {()}
    firsts = {opening[0] for opening in openings}
    if all(trace.from_start for trace in traces):
        return firsts <= {0} or (len(firsts) == 1 and traces[0].communicator is not None)
    # Without init lines, only an opCount that counts up from 0 shows that nothing came before.
    return firsts == {0} and any(opening[-1] for opening in openings)


def _common_start(traces: list[Trace]) -> int | None:
    """The first opCount that every rank has, if it happens to number their collectives one by one."""
    firsts = [next(iter(trace.op_counts), None) for trace in traces]
    if None in firsts or any(map(_has_transfers, traces)):
        return None
    if any(later != earlier + 1 for trace in traces for earlier, later in pairwise(trace.op_counts)):
        return None
    return max(first for first in firsts if first is not None) or None


def _steps(trace: Trace, start: int) -> Iterator[Step]:
    steps = zip(trace.calls, chain(trace.op_counts, repeat(start)), strict=False)
    for call, op_count in steps:
        op = call.op
        if op not in _NOT_COLLECTIVE and op_count >= start:
            yield _UNEVEN if op == "AllToAllv" else call, op_count


def _side(call: Call | None, traces: list[Trace]) -> Side:
    ranks = sorted((trace.who for trace in traces), key=lambda who: who.rank or 0)
    return Side(call and str(call), tuple(ranks))


def transfers(traces: list[Trace]) -> tuple[list[Disagreement], bool]:
    """Match each pair of ranks' Sends with its Recvs. Also says whether some had no rank to pair them by."""
    made: defaultdict[tuple[Trace, str, int], list[Call]] = defaultdict(list)
    damaged = {trace for trace in traces if LOST in trace.calls}
    for trace in traces:
        for call in trace.calls:
            if call.op in PAIRED and call.elements:
                made[trace, call.op, call.root].append(call)
    by_rank = _by_rank(traces, {(trace, peer) for trace, _, peer in made})
    ranks = {trace: rank for rank, trace in by_rank.items()}
    pairs = {
        (ranks[trace], peer) if op == "Send" else (peer, ranks[trace])
        for trace, op, peer in made
        if trace in ranks and peer in by_rank
    }
    whole = bool(made) and _from_start(traces)
    found = []
    for source, target in sorted(pairs):
        sender, receiver = by_rank[source], by_rank[target]
        both = zip_longest(made.get((sender, "Send", target), ()), made.get((receiver, "Recv", source), ()))
        for position, (send, receive) in enumerate(both, 1):
            if send and receive and _size(send) == _size(receive):
                continue
            if (send and receive) or (receiver if send else sender) not in damaged:
                found.append(_unmatched(sender, send, receiver, receive, position, whole))
            break
    return found, any(trace not in ranks for trace, _, _ in made)


def _unmatched(
    sender: Trace, send: Call | None, receiver: Trace, receive: Call | None, position: int, whole: bool
) -> Disagreement:
    sides = (_side(send, [sender]), _side(receive, [receiver]))
    both = send is not None and receive is not None
    doubt = "a Send and its Recv differ in size, one against one" if both else None
    return Disagreement(
        sender.communicator,
        sender.nranks,
        "mismatch" if both else "laggard",
        position,
        sides if send else sides[::-1],
        doubt=doubt if whole else _MID_RUN,
    )


def _by_rank(traces: list[Trace], peers: set[tuple[Trace, int]]) -> dict[int, Trace]:
    """The traces by rank. With two ranks and no init lines, each one's rank is the other's peer."""
    by_rank = {trace.rank: trace for trace in traces if trace.rank is not None}
    inferred = {1 - peer: trace for trace, peer in peers}
    if not by_rank and traces[0].nranks == len(peers) == len(set(inferred.values())) == 2:
        return inferred
    return by_rank


def _size(call: Call) -> int:
    return call.elements * TYPE_SIZES[call.datatype]
