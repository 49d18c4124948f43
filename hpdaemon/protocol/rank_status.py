"""A rank's status: what its monitor thread answers, and what its daemon sees from outside."""

from dataclasses import dataclass, field
from enum import Enum

TRANSFERS = ("send", "recv")


class Condition(str, Enum):
    ASLEEP = "asleep"
    RUNNING = "running"
    IN_KERNEL = "in_kernel"  # uninterruptible, as on a dead mount or in a driver
    STOPPED = "stopped"
    HOLDS_GIL = "holds_gil"
    EXITED = "exited"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str


@dataclass(frozen=True)
class Call:
    """A collective from the flight recorder, or a send or recv."""

    op: str
    number: int | None = None  # among the collectives of its group; None for a send or recv
    shape: str = ""  # only where all ranks must agree on it
    peer: int | None = None  # None for a recv from any rank
    pending: bool = True
    skipped: str | None = None  # the `signature` of the call that the rank usually made at this point
    age_s: float | None = None  # None if it is not recorded
    timeout_s: float | None = None
    started: bool = False  # its device is known to have reached it; otherwise it may only be queued
    batched: bool = False  # it is pending until a batch with other peers has ended, and may itself be done
    unconfirmed: bool = False  # a send or recv that is not pending, but in which the rank may still wait


@dataclass(frozen=True)
class Group:
    """One backend of a process group. A group with two backends has two sequences of collectives."""

    name: str
    members: str  # see `pack_ranks`
    backend: str
    entered: int  # the number of the last collective that this rank has begun
    calls: tuple[Call, ...] = ()  # the last few that ended, and the first few that have not


@dataclass(frozen=True)
class Worker:
    """The DataLoader worker whose batch a rank waits for."""

    number: int
    pid: int
    condition: Condition = Condition.UNKNOWN
    stack: tuple[Frame, ...] = ()


@dataclass(frozen=True)
class RankStatus:
    rank: int
    # From the daemon
    pid: int | None = None
    condition: Condition = Condition.UNKNOWN
    step: int = 0
    idle_s: float = 0.0
    exit_code: int | None = None
    returned: bool = False  # its script has ended without an error
    error: str | None = None  # the error with which its script has ended
    echo: bool = False  # that error only says that a peer was lost
    # From the rank
    answered: bool = False
    stack: tuple[Frame, ...] = ()  # of the main thread, innermost first
    threads: dict[str, tuple[Frame, ...]] = field(default_factory=dict)
    groups: tuple[Group, ...] = ()
    blocked_in: str | None = None  # the function of torch.distributed, or "wait", that the main thread is in
    may_wait: bool = False  # whether any thread is at a place where it could be waiting for a collective
    left: bool = False  # it has destroyed its process group, or is doing so
    worker: Worker | None = None


def signature(group: str, op: str, shape: str = "") -> str:
    """Equal for calls that match. Sends and recvs are all alike, since gloo only counts them."""
    return f"{group} transfer" if op in TRANSFERS else f"{group} {op} {shape}"


def pack_ranks(ranks: list[int]) -> str:
    """`0:1024:8` or `0,3,4`. As full lists, the groups of a job would grow with the square of its size."""
    if len(ranks) > 2 and (stride := ranks[1] - ranks[0]) > 0:
        even = range(ranks[0], ranks[-1] + 1, stride)
        if ranks == list(even):
            return f"{even.start}:{even.stop}:{stride}"
    return ",".join(map(str, ranks))


def unpack_ranks(text: str) -> range | list[int]:
    if ":" in text:
        return range(*map(int, text.split(":")))
    return [int(rank) for rank in text.split(",") if rank]
