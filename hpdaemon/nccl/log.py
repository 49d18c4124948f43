"""One pass over the logs, which counts each member's calls."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, TypeVar

from ..errors import UsageError
from ..protocol.events import printable
from . import records
from .calls import MAX_RANKS, Call, decode, why_no_command
from .history import History
from .members import Member, MemberTable
from .sources import Source, blocks

K = TypeVar("K")
V = TypeVar("V")
_MemberKey = tuple[str, str, str, str | None]  # header, comm, nranks and RCCL's globalrank, as text

MAX_CALLS = 2_000_000
_CACHED = 100_000
_EXAMPLE = 300
_HEADER = 1000

CUT = "cut short, or not in NCCL's format"
SPLICED = "spliced from the lines of two ranks"
UNKNOWN = "unknown operation, datatype or size"
RAY_DEDUP = "stands for lines that Ray dropped (set RAY_DEDUP_LOGS=0)"


@dataclass
class Skipped:
    """The records that gave no command for one reason, and the first of them."""

    reason: str
    count: int
    file: str
    line: int
    example: str


class Log:
    """What the logs say. Memory grows with the distinct calls and the members, not with the lines.

    `order` is a binary file that gets (member index, call number) for every record. With `histories`, each
    member also keeps its calls in order.
    """

    def __init__(self, *, order: IO[bytes] | None = None, histories: bool = False) -> None:
        self.calls: list[tuple[Call, int]] = []  # with nranks, numbered by first appearance
        self.sources: list[Source] = []
        self.lines = 0
        self.ray_deduplicated = False  # Ray dropped lines, and only said so later
        self._table = MemberTable()
        self.members = self._table.members
        self._order_file = order
        self._order = array("I")
        self._histories = histories
        self._numbers: dict[tuple[Call, int], int] = {}
        self._skipped: dict[str, Skipped] = {}
        self._no_command: dict[int, str] = {}
        # Parsed parts of clean lines, by their text.
        self._number_cache: dict[str, int] = {}
        self._member_cache: dict[_MemberKey, Member] = {}
        # The state of the file being read.
        self._rccl = False
        self._from_start = False
        self._torn = False
        self._awaited_tails = 0
        self._intact: defaultdict[int | None, set[History]] = defaultdict(set)  # by pid

    def read(self, sources: list[Source], progress: Callable[[int], object] = lambda size: None) -> "Log":
        writers = []
        for source in sources:
            self.sources.append(source)
            self._rccl = self._from_start = self._torn = False
            self._awaited_tails = 0
            self._intact = defaultdict(set)
            self._member_cache.clear()
            scanner = records.Scanner()
            last = 0
            for first, lines in blocks(source, progress):
                self._read_block(scanner, first, lines)
                last = first + len(lines) - 1 - (lines == [""])
            for item in scanner.finish():
                self._take(item)
            self.lines += last
            writers.append(self._intact)
        for source, intact in zip(sources, writers, strict=True):
            # A file that has grown since is older than the files that were read after it.
            if source.problem or (len(sources) > 1 and source.has_grown()):
                for history in set[History]().union(*intact.values()):
                    history.lost = True
        return self

    def skipped(self) -> list[Skipped]:
        totals: Counter[str] = Counter()
        for member in self.members:
            for number in member.counts.keys() & self._no_command.keys():
                totals[self._no_command[number]] += member.counts[number]
        return [
            Skipped(reason, first.count + totals[reason], first.file, first.line, first.example)
            for reason, first in self._skipped.items()
        ]

    def _read_block(self, scanner: records.Scanner, first: int, lines: list[str]) -> None:
        """The hot loop. A clean line of a known member costs one match and two look-ups."""
        clean, members, numbers = records.CLEAN.match, self._member_cache, self._number_cache
        order = self._order if self._order_file else None
        waiting = scanner.waiting
        for at, line in enumerate(lines, first):
            prefix, _, body = line.partition(" NCCL INFO ")
            match = clean(body)
            if match is None or waiting:
                for item in scanner.feed(at, line):
                    self._take(item)
                waiting = scanner.waiting
                continue
            name, op_count, arguments, comm, nranks, rank = match.groups()
            member = members.get((prefix, comm, nranks, rank))
            if member is None and "opCount" not in prefix:
                # The last two words are the header, whatever timestamp stands before them.
                key = (prefix[prefix.rfind(" ", 0, -5) + 1 :], comm, nranks, rank)
                member = members.get(key) or self._behind_prefix(key)
            number = numbers.get(f"{name} {arguments} {nranks}")
            if number is None and member is not None:
                number = self._number(name, arguments, int(nranks), at, line)
            if member is None or number is None:
                for item in scanner.feed(at, line):
                    member = self._take(item)
                    if member and isinstance(item, records.Record):
                        self._cache_member((prefix, comm, nranks, rank), item, member)
                waiting = scanner.waiting
                continue
            counts = member.counts
            counts[number] = counts.get(number, 0) + 1
            if order is not None:
                order.append(member.index)
                order.append(number)
            if member.history is not None:
                member.history.add(number, int(op_count, 16), self.lines + at)
        if self._order_file:
            self._order_file.write(self._order)
            del self._order[:]

    def _cache_member(self, key: _MemberKey, record: records.Record, member: Member) -> None:
        """Cache the member under three keys: the whole prefix, its last two words, and the bare header."""
        prefix = key[0]
        words = prefix[prefix.rfind(" ", 0, -5) + 1 :]
        if not (record.header and member.header) or len(prefix) > _HEADER or "opCount" in prefix:
            return
        if f"{record.header.host}:{record.header.pid}:" in words:
            bare = words[words.rfind(f"{member.header.host}:{member.header.pid}:") :]
            for text in (prefix, words, bare):
                _remember(self._member_cache, (text, *key[1:]), member)

    def _behind_prefix(self, key: _MemberKey) -> Member | None:
        """Look the member up when no space separates its header from a prefix, such as a timestamp."""
        header = records.CLEAN_HEADER.search(key[0][-_HEADER:])
        return self._member_cache.get((header[0], *key[1:])) if header else None

    def _take(self, item: records.Item) -> Member | None:
        """Returns the member that a call was counted for."""
        match item:
            case records.Record():
                return self._count(item)
            case records.Torn(comm=None):
                self._skip(CUT, item.line, item.text)
                self._awaited_tails += 1
                self._mark_process_lost(item.header)
            case records.Torn(comm=str(comm)):
                if self._awaited_tails:
                    self._awaited_tails -= 1  # counted with its beginning
                else:
                    self._skip(CUT, item.line, item.text)
                    if not comm:
                        self._mark_process_lost(None)
                self._mark_members_lost(self._table.candidates(None, comm, item.nranks))
            case records.CommLine():
                self._member_cache.clear()
                if member := self._table.follow(item):
                    self._watch(member)
                    if member.history is not None and not member.counts:
                        # An init that is not complete waits for the other ranks, as a call does.
                        member.history.latest = 0 if member.ready else self.lines + item.line
            case records.Banner():
                self._rccl = item.rccl
                self._from_start = True
            case records.RayDedup():
                self._skip(RAY_DEDUP, item.line, item.text)
                self.ray_deduplicated = True
        return None

    def _count(self, record: records.Record) -> Member | None:
        # Ranks that flush equal buffers to one stdout cut their lines at the same place, and the halves fit.
        if record.header and self._table.is_spliced(record.header, record.comm, record.nranks, self._torn):
            self._skip(SPLICED, record.line, record.text)
            self._mark_process_lost(record.header)
            self._mark_members_lost(self._table.candidates(None, record.comm, record.nranks))
            return None
        number = self._number(record.name, record.arguments, record.nranks, record.line, record.text)
        if number is None:
            self._skip(UNKNOWN if record.name else CUT, record.line, record.text)
            self._mark_members_lost(self._table.candidates(record.header, record.comm, record.nranks))
            return None
        where = (record.header, record.comm, record.nranks, record.rank)
        if record.header is None and len(suspects := self._table.candidates(*where)) > 1:
            self._mark_members_lost(suspects)
        member = self._table.writer(*where, self._from_start)
        self._watch(member)
        member.rccl |= record.rccl
        if member.rank is None:
            member.rank = record.rank
        member.counts[number] = member.counts.get(number, 0) + 1
        if self._order_file:
            self._order.extend((member.index, number))
        if member.history is not None:
            member.history.add(number, record.op_count, self.lines + record.line)
        return member

    def _number(self, name: str, arguments: str, nranks: int, line: int, text: str) -> int | None:
        key = f"{name} {arguments} {nranks}"
        number = self._number_cache.get(key)
        if number is not None:
            return number
        call = decode(name, arguments)
        if call is None or not 0 < nranks <= MAX_RANKS:
            return None
        number = self._numbers.setdefault((call, nranks), len(self.calls))
        if number == len(self.calls):
            if number == MAX_CALLS:
                raise UsageError(
                    f"the logs hold more than {MAX_CALLS:,} distinct calls. Read fewer at a time."
                )
            self.calls.append((call, nranks))
            if reason := why_no_command(call):
                self._no_command[number] = reason
                self._skip(reason, line, text, count=0)
        _remember(self._number_cache, key, number)
        return number

    def _skip(self, reason: str, line: int, text: str, count: int = 1) -> None:
        if reason not in self._skipped:
            example = printable(text.strip()[-_EXAMPLE:])
            self._skipped[reason] = Skipped(reason, 0, self.sources[-1].name, line, example)
        self._skipped[reason].count += count

    def _watch(self, member: Member) -> None:
        member.rccl |= self._rccl
        if self._histories:
            member.history = member.history or History(self.calls)
            self._intact[member.header and member.header.pid].add(member.history)

    def _mark_process_lost(self, header: records.Header | None) -> None:
        """A record of this process is lost, or with no header, a record of any process in the file."""
        self._from_start, self._torn = False, True
        for pid in [header.pid, None] if header else list(self._intact):
            for history in self._intact.pop(pid, ()):
                history.lost = True

    def _mark_members_lost(self, members: list[Member]) -> None:
        self._from_start, self._torn = False, True
        for member in members:
            if member.history is not None:
                member.history.lost = True


def _remember(cache: dict[K, V], key: K, value: V) -> None:
    if len(cache) >= _CACHED:
        cache.clear()
    cache[key] = value
