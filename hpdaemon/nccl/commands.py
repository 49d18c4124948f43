"""From each member's records to benchmark commands, and how often each communicator ran them."""

import shlex
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from .calls import PAIRED, RCCL_TYPES, ROOTED, SHARDED, TESTS, TYPE_SIZES, Call, why_no_command
from .log import Log
from .members import Member, communicator_names


@dataclass(frozen=True)
class Options:
    tests_dir: str = "./build"
    roots: bool = False
    mpirun: bool = False
    gpus_per_node: int = 8


class Command(NamedTuple):
    op: str
    datatype: str
    size: int
    reduction: str
    nranks: int
    root: int | None
    mpirun: bool

    def text(self, quoted_dir: str) -> str:
        launcher, gpus = (f"mpirun -np {self.nranks} ", 1) if self.mpirun else ("", self.nranks)
        root = "" if self.root is None else f" -r {self.root}"
        arguments = f"-d {self.datatype} -b {self.size} -e {self.size} -o {self.reduction}{root} -g {gpus}"
        return f"{launcher}{quoted_dir}/{TESTS[self.op]} {arguments}"

    @property
    def rounded(self) -> bool:
        """Whether the test will run a smaller size: it rounds each rank's share down to 16 bytes."""
        return self.op in SHARDED and self.size % (16 * self.nranks) != 0


@dataclass
class Communicator:
    """One communicator or, with no name, all the members of one size that no init line ties to one."""

    name: str | None
    nranks: int
    members: list[Member]
    spans_nodes: bool = False
    slots: dict[int, int] = field(default_factory=dict)  # call number to command number
    counts: dict[int, int] = field(default_factory=dict)  # by command number

    @property
    def hosts(self) -> set[str]:
        return {member.header.host for member in self.members if member.header}


class Replay:
    """A log's distinct commands, in order of first appearance, with their counts."""

    def __init__(self, log: Log, options: Options) -> None:
        self.communicators = _communicators(log.members, options)
        # One call makes different commands for the two vendors, and with or without mpirun.
        styles: defaultdict[tuple[bool, bool], list[Communicator]] = defaultdict(list)
        for communicator in self.communicators:
            rccl = any(member.rccl for member in communicator.members)
            styles[rccl, options.mpirun and communicator.spans_nodes].append(communicator)
        wanted: list[tuple[int, bool, bool]] = []
        slots: dict[tuple[bool, bool], dict[int, int]] = {style: {} for style in styles}
        for style, communicators in styles.items():
            used = set[int]().union(*(member.counts for each in communicators for member in each.members))
            wanted += [(number, *style) for number in used]

        numbers: dict[Command, int] = {}
        for number, rccl, mpirun in sorted(wanted):
            call, nranks = log.calls[number]
            if why_no_command(call) is None:
                command = _command(call, nranks, rccl, mpirun, options.roots)
                slots[rccl, mpirun][number] = numbers.setdefault(command, len(numbers))
        self.commands = list(numbers)
        quoted_dir = shlex.quote(options.tests_dir)
        self.texts = [command.text(quoted_dir) for command in self.commands]

        self.counts = [0] * len(self.commands)
        receives = {number for number, (call, _) in enumerate(log.calls) if call.op == "Recv"}
        for style, communicators in styles.items():
            for communicator in communicators:
                communicator.slots = slots[style]
                communicator.counts = _count(communicator, receives)
                for slot, count in communicator.counts.items():
                    self.counts[slot] += count


def _command(call: Call, nranks: int, rccl: bool, mpirun: bool, roots: bool) -> Command:
    op, elements, datatype, reduction, root = call
    return Command(
        "SendRecv" if op in PAIRED else op,
        RCCL_TYPES.get(datatype, datatype) if rccl else datatype,
        elements * TYPE_SIZES[datatype] * (nranks if op in SHARDED else 1),
        reduction,
        nranks,
        root if roots and op in ROOTED else None,
        mpirun,
    )


def _communicators(members: list[Member], options: Options) -> list[Communicator]:
    groups: defaultdict[tuple[str | None, int], list[Member]] = defaultdict(list)
    for member, name in zip(members, communicator_names(members), strict=True):
        groups[name, member.nranks].append(member)
    return [
        Communicator(name, nranks, group, _spans_nodes(group, nranks, options.gpus_per_node))
        for (name, nranks), group in groups.items()
        if any(member.counts for member in group)
    ]


def _spans_nodes(members: list[Member], nranks: int, gpus_per_node: int) -> bool:
    if stated := [member.nodes for member in members if member.nodes]:
        return max(stated) > 1
    # A member of unknown rank counts as a rank of its own.
    host_ranks = {(m.header.host, m if m.rank is None else m.rank) for m in members if m.header}
    per_host = Counter(host for host, _ in host_ranks)
    if max(per_host.values(), default=0) >= nranks:
        return False
    return len(per_host) > 1 or nranks > gpus_per_node


def _count(communicator: Communicator, receives: set[int]) -> dict[int, int]:
    """Calls per command: the largest count of any rank, since some may be missing or have lost records."""
    largest: dict[int, int] = {}
    total: dict[int, int] = {}
    for counts, times in _distinct_counts(communicator.members):
        for slot, count in _per_command(counts, communicator.slots, receives).items():
            total[slot] = total.get(slot, 0) + count * times
            if count > largest.get(slot, 0):
                largest[slot] = count
    if communicator.name is not None:
        return largest
    # These may be the members of several communicators.
    return {slot: max(count, -(-total[slot] // communicator.nranks)) for slot, count in largest.items()}


def _distinct_counts(members: list[Member]) -> list[tuple[dict[int, int], int]]:
    """Runs of members with the same counts, as those of a healthy job are, and the length of each run."""
    runs: list[tuple[dict[int, int], int]] = []
    for member in members:
        times = runs.pop()[1] if runs and runs[-1][0] == member.counts else 0
        runs.append((member.counts, times + 1))
    return runs


def _per_command(counts: dict[int, int], slots: dict[int, int], receives: set[int]) -> dict[int, int]:
    """One run of sendrecv_perf both sends and receives, so the larger of the two counts."""
    made: dict[int, int] = {}
    received: dict[int, int] = {}
    for number, count in counts.items():
        slot = slots.get(number)
        if slot is not None:
            side = received if number in receives else made
            side[slot] = side.get(slot, 0) + count
    for slot, count in received.items():
        made[slot] = max(count, made.get(slot, 0))
    return made
