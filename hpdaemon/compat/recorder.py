"""torch's flight recorders, and what their entries mean for each backend.

| Backend | Up to 2.14 | From 2.15 |
|---|---|---|
| gloo | `_dump_fr_trace_json`; no sends or recvs before 2.16 | The same |
| nccl | `_dump_nccl_trace_json` | That only for the old implementation, which 2.16 lacks |
| nccl2 and any other | Not recorded | `_dump_fr_trace_json`, given the backend's name |

Without a recorder, a diagnosis has only stacks to go by, and collectives that end are not seen as progress.
"""

import contextlib
import json
import math
import os
import re
import sys
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

from . import Unavailable, private

_SHARED = "_dump_fr_trace_json"
# Backends that record by themselves, with device events.
_OWN = {"nccl": "_dump_nccl_trace_json", "xccl": "_dump_xccl_trace_json"}
_SIZE_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_SAME_SHAPE = ("all_reduce", "broadcast", "reduce")
_TRANSFER = re.compile(r"(send|recv) \d+(?:->|<-)(\d+|\?)")
# NCCL's watchdog takes a minute to end the process. A call that is overdue by more is not being watched.
_OVERDUE_S = 90.0

Json = dict[str, Any]


@dataclass(frozen=True)
class Entry:
    group: str
    description: str  # the group's
    backend: str
    op: str
    number: int | None  # among the backend's collectives in this group; None for a send or recv
    shape: str  # only where all ranks must agree on it
    peer: int | None  # by its rank in the group
    transfers: int  # it rises with the group's sends and recvs, recorded or not
    pending: bool
    started: bool  # the device is known to have reached it
    age_s: float
    timeout_s: float | None  # None if nothing will enforce it
    overdue: bool  # so far past its timeout that nothing can be watching it
    batched: bool = False  # a send or recv that ends only together with those of other peers
    unconfirmed: bool = False  # a send or recv that may have been retired as it was queued


@dataclass(frozen=True)
class Counters:
    completed: int  # it rises when a call ends
    unfinished: frozenset[str]  # the backends whose newest call in some group has not ended


def counters(backends: Collection[str]) -> Counters:
    """Makes no call to a device. A backend may be missing from `unfinished`; see `_never_ran`."""
    completed, unfinished = 0, set()
    with private("the flight recorder's pg_status"):
        for backend, dump in _dumps(backends, entries=False):
            for status in dump.get("pg_status", {}).values():
                completed += max(int(status["last_completed_collective"]), 0)
                if not _is_idle(status):
                    unfinished.add(backend)
    return Counters(completed, frozenset(unfinished))


def entries(backends: Collection[str]) -> list[Entry]:
    """In the order of the calls, within each backend."""
    with private("the flight recorder's entries"):
        return [entry for _, dump in _dumps(backends, entries=True) for entry in parse(dump, time.time())]


def require(backend: str) -> None:
    """Raises Unavailable unless this backend's calls are recorded."""
    if _dump(backend, entries=False) is None:
        raise Unavailable(f"a flight recorder for {backend}")


def switched_off_by() -> str | None:
    """The variable that sets the recorders' size to 0."""
    name = next((name for name in _SIZE_VARIABLES if name in os.environ), None)
    return name if name and os.environ[name].strip() == "0" else None


def parse(dump: Json, now: float) -> list[Entry]:
    parsed: list[Entry | None] = []
    # The unretired entries of each group that may be part of a batch, by their place in `parsed`.
    open_batches: defaultdict[object, list[int]] = defaultdict(list)
    for raw in dump.get("entries", []):
        entry = _entry(raw, dump.get("pg_status", {}).get(str(raw.get("pg_id"))), now)
        if entry.backend == "gloo" and entry.number is None:
            continue  # one that nobody waits for stays pending, and has no timeout until somebody does
        batch = entry.group, raw["collective_seq_id"], raw.get("p2p_seq_id")
        if entry.backend in _OWN and entry.op.endswith("coalesced"):
            if _close_batch(parsed, open_batches.pop(batch, []), entry):
                continue
        elif entry.pending:
            open_batches[batch].append(len(parsed))
        parsed.append(entry)
    return _correct_by_later_entries([entry for entry in parsed if entry is not None])


def _correct_by_later_entries(entries: list[Entry]) -> list[Entry]:
    """Correct a device's entries by those that follow them.

    A call that never ran stays pending, while later ones end. And nccl2 retires the calls of a batch as they
    are queued, and records nothing for the batch, so a rank may still wait in its newest sends and recvs.
    """
    ended: set[str] = set()  # the groups in which a later collective has ended
    newest = True
    for place, entry in reversed(list(enumerate(entries))):
        collective = entry.number is not None
        newest = newest and not collective
        if entry.backend == "gloo":
            continue
        if not entry.pending:
            if collective:
                ended.add(entry.group)
            elif newest and entry.backend not in _OWN:
                entries[place] = replace(entry, unconfirmed=True)
        # Sends and recvs have communicators of their own, so a later call can overtake them.
        elif entry.group in ended and (collective or entry.overdue):
            entries[place] = replace(entry, pending=False)
    return entries


def _close_batch(parsed: list[Entry | None], places: list[int], closing: Entry) -> bool:
    """Copy the state of a batch's closing entry to its calls. True if that entry should be dropped.

    The calls of a batch have no events, and stay "scheduled" for ever. Only the entry that follows them ends.
    For sends and recvs it is no collective, although it repeats the number of the last one.
    """
    calls = {place: call for place in places if (call := parsed[place]) is not None}
    transfers = {place: call for place, call in calls.items() if call.number is None}
    several = len({call.peer for call in transfers.values()}) > 1
    for place in calls:
        parsed[place] = None
    for place, call in transfers.items():
        state = {"pending": closing.pending, "started": closing.started, "timeout_s": closing.timeout_s}
        parsed[place] = replace(call, batched=several, **state)  # type: ignore[arg-type]
    # The recorder may have dropped the batch's calls by now. Then the closing entry is its first.
    return bool(transfers) or (closing.op == "coalesced" and not parsed)


def _entry(raw: Json, status: Json | None, now: float) -> Entry:
    backend, _, op = raw["profiling_name"].partition(":")
    transfer = _TRANSFER.match(op)
    age_s, timeout_s = now - raw["time_created_ns"] / 1e9, raw["timeout_ms"] / 1000
    pending = not raw["retired"] and raw["state"] != "completed"
    overdue = age_s > timeout_s + _OVERDUE_S
    watched = backend == "gloo" or not (overdue or (status and _never_ran(raw, backend, status)))
    if backend.startswith("nccl") and os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") == "0":
        watched = False
    sizes = zip(raw["input_dtypes"], raw["input_sizes"], strict=True) if op in _SAME_SHAPE else ()
    return Entry(
        group=raw["process_group"][0],
        description=raw["process_group"][1],
        backend=backend,
        op=transfer[1] if transfer else op,
        number=None if raw["is_p2p"] else raw["collective_seq_id"],
        shape=", ".join(f"{math.prod(size)} {dtype}" for dtype, size in sizes),
        peer=int(transfer[2]) if transfer and transfer[2] != "?" else None,
        transfers=raw["op_id"] - raw["collective_seq_id"],
        pending=pending,
        started=raw["state"] == "started",
        age_s=age_s,
        timeout_s=timeout_s if watched else None,
        overdue=overdue,
    )


def _never_ran(raw: Json, backend: str, status: Json) -> bool:
    """Whether a device's pending call was not queued: it was captured in a graph, or raised an error.

    The old NCCL's status holds the number of a collective or of a transfer, which are counted apart. So it
    also looks idle while transfer N waits behind collective N, or the other way round.
    """
    numbers = {raw["p2p_seq_id"] if raw["is_p2p"] else raw["collective_seq_id"]}
    if raw["profiling_name"].endswith(":coalesced"):
        numbers.add(raw["p2p_seq_id"])
    return _is_idle(status) and (
        backend not in _OWN or int(status["last_enqueued_collective"]) not in numbers
    )


def _is_idle(status: Json) -> bool:
    return int(status["last_enqueued_collective"]) == int(status["last_completed_collective"])


def _dumps(backends: Collection[str], *, entries: bool) -> Iterator[tuple[str, Json]]:
    """Also of backends that are not named: a group that has been destroyed leaves its entries."""
    for backend in dict.fromkeys(("gloo", *_OWN, "nccl2", *backends)):
        if (dump := _dump(backend, entries=entries)) is not None:
            yield backend, dump


def _dump(backend: str, *, entries: bool) -> Json | None:
    # Without a name, which releases before 2.15 do not take, the shared function gives gloo's.
    name = () if backend in ("gloo", *_OWN) else (backend,)
    with contextlib.suppress(AttributeError, TypeError):
        function = getattr(sys.modules["torch"]._C._distributed_c10d, _OWN.get(backend, _SHARED))
        dump: Json = json.loads(function(entries, False, *name))
        return dump
    return None
