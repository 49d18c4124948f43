"""The messages that carry a node's events to the aggregator once and in order.

A node numbers its events within a stream. Each batch names the event before it in the spool,
and the aggregator stores a batch only if it has that one. So a batch lost on the way stops the stream until
it is sent again, while events that were shed, or that an earlier database took, do not.
"""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from itertools import pairwise
from typing import Any, NamedTuple, TypeGuard

from .catalog import is_alert
from .events import VERSION, encode

MAX_MESSAGE_BYTES = 2 * 2**20
MAX_STREAM_NAME = 128
MAX_COUNT = 2**53

#: The state in a daemon's last will, and in the status that it leaves as it exits.
OFFLINE = "offline"


class Priority(IntEnum):
    """A full spool sheds the lowest first."""

    METRICS = 0
    LOG = 1
    NOTICE = 2
    ALERT = 3


def priority(event: Mapping[str, Any]) -> Priority:
    if event["event"] == "metrics":
        return Priority.METRICS
    if "logger" in event:
        return Priority.NOTICE if event["level"] in ("error", "critical") else Priority.LOG
    if is_alert(event):
        return Priority.ALERT
    return Priority.LOG if event["event"] == "stress_round" else Priority.NOTICE


class BadMessageError(ValueError):
    """Its one argument is `malformed`, `oversized` or `unknown_version`."""


class Position(NamedTuple):
    stream: str
    seq: int


class Batch(NamedTuple):
    stream: str
    seqs: Sequence[int]
    events: list[Any]
    #: What must be stored first. None if nothing older is left on the node.
    after: Position | None
    #: Names one pass of a node through its spool, so that many reports of one loss cause one resend.
    attempt: str | None
    #: False for a publisher that sends only the three plain fields.
    chained: bool = True


class Ack(NamedTuple):
    stream: str
    #: Nothing up to here is needed any more.
    seq: int
    #: The attempt in which something went missing, if any did.
    resend: str | None = None

    def encode(self) -> str:
        return encode({"v": VERSION, **self._asdict()})


def is_count(value: object) -> TypeGuard[int]:
    return type(value) is int and 0 <= value <= MAX_COUNT


def is_label(value: object) -> TypeGuard[str]:
    return type(value) is str and 0 < len(value) <= MAX_STREAM_NAME


def encode_batch(batch: Batch) -> bytes:
    """The payload for a batch whose events are encoded already."""
    head: dict[str, Any] = {"v": VERSION, "stream": batch.stream, "first_seq": batch.seqs[0]}
    head |= {"after": batch.after, "attempt": batch.attempt}
    if batch.seqs[-1] - batch.seqs[0] >= len(batch.seqs):
        head["seqs"] = batch.seqs
    return b'%s,"events":[%s]}' % (encode(head)[:-1].encode(), b",".join(batch.events))


def check_version(message: object) -> dict[str, Any]:
    if not isinstance(message, dict):
        raise BadMessageError("malformed")
    if message.get("v", VERSION) != VERSION:
        raise BadMessageError("unknown_version")
    return message


def read_position(value: object) -> Position | None:
    if value is None:
        return None
    if not (isinstance(value, list) and len(value) == 2 and is_label(value[0]) and is_count(value[1])):
        raise BadMessageError("malformed")
    return Position(*value)


def read_batch(message: object) -> Batch:
    fields = check_version(message)
    stream, first, events = fields.get("stream"), fields.get("first_seq"), fields.get("events")
    if not (is_label(stream) and is_count(first) and isinstance(events, list) and events):
        raise BadMessageError("malformed")
    seqs = fields.get("seqs")
    if seqs is None:
        seqs = range(first, first + len(events))
    elif not (
        isinstance(seqs, list)
        and len(seqs) == len(events)
        and all(map(is_count, seqs))
        and all(earlier < later for earlier, later in pairwise(seqs))
    ):
        raise BadMessageError("malformed")
    attempt = fields.get("attempt")
    after = read_position(fields.get("after"))
    return Batch(stream, seqs, events, after, attempt if is_label(attempt) else None, "after" in fields)


def read_ack(message: object) -> Ack:
    fields = check_version(message)
    stream, seq, resend = fields.get("stream"), fields.get("seq"), fields.get("resend")
    if not (is_label(stream) and is_count(seq)):
        raise BadMessageError("malformed")
    return Ack(stream, seq, resend if is_label(resend) else None)
