"""The spool: numbered events in SQLite, kept until the aggregator acknowledges them."""

import os
import sqlite3
import time
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..protocol.delivery import Position, Priority
from .database import used_bytes

FORMAT = 1
SCHEMA = """
CREATE TABLE streams (name TEXT PRIMARY KEY, published INTEGER NOT NULL);
CREATE TABLE events (
    stream TEXT, seq INTEGER, priority INTEGER NOT NULL, crc INTEGER NOT NULL, line BLOB NOT NULL,
    PRIMARY KEY (stream, seq)
) WITHOUT ROWID
"""
# One row: the journal whose events were appended last, the position after them, and their stream and number.
# Releases that do not know this table ignore it, so it needs no new format.
_BOOKMARK = "CREATE TABLE IF NOT EXISTS bookmark (journal TEXT, position INTEGER, stream TEXT, seq INTEGER)"

BATCH_EVENTS = 500
BATCH_BYTES = 128 * 1024


class Unsent(NamedTuple):
    stream: str
    seqs: list[int]
    lines: list[bytes]
    after: Position | None
    #: The alerts among the lines that have never been published.
    alerts: list[bytes]
    #: Whether nothing is left to send after it.
    last: bool = False


@dataclass(slots=True)
class _Stream:
    last: int = 0
    #: How far the broker has ever taken it.
    published: int = 0
    #: How far this pass has come. Behind `published` only while sending again.
    sent: int = 0


class Spool:
    """Appends to a new stream unless it can `resume`, so even a restored backup uses no number twice."""

    def __init__(self, database: sqlite3.Connection, limit: int) -> None:
        self._database = database
        self._limit = limit
        # Names sort by age, and older streams go out first.
        self.stream = f"{time.time_ns() // 1000:014x}{os.urandom(5).hex()}"
        self._seq = 0
        self._streams: dict[str, _Stream] = {}
        database.execute(_BOOKMARK)
        self._read_streams()

    @property
    def empty(self) -> bool:
        return not self._streams

    def resume(self, journal: str, position: int) -> int:
        """Before any `append`: go on with this journal's stream, if nobody else has written here since.

        The journal has recorded `position`. Returns the one that was committed, which may be later.
        """
        query = "SELECT position, stream, seq FROM bookmark WHERE journal = ? AND position >= ?"
        found = self._database.execute(query, (journal, position)).fetchone()
        if found is not None and tuple(map(type, found)) == (int, str, int):
            position, self.stream, self._seq = found
        return position

    def append(self, events: Sequence[tuple[Priority, str]], bookmark: tuple[str, int] = ("", 0)) -> int:
        """Commit encoded events, and the journal and position of their end. Returns how many were shed."""
        rows = []
        for seq, (priority, text) in enumerate(events, self._seq + 1):
            line = text.encode()
            rows.append((self.stream, seq, int(priority), zlib.crc32(line), line))
        with self._database:
            self._database.execute("INSERT OR IGNORE INTO streams VALUES (?, 0)", (self.stream,))
            self._database.executemany("INSERT INTO events VALUES (?, ?, ?, ?, ?)", rows)
            self._database.execute(
                "REPLACE INTO bookmark (rowid, journal, position, stream, seq) VALUES (1, ?, ?, ?, ?)",
                (*bookmark, self.stream, self._seq + len(rows)),
            )
            shed = self._shed()
        if self.stream not in self._streams:
            self._streams[self.stream] = _Stream(self._seq, self._seq, self._seq)
        self._seq = self._streams[self.stream].last = self._seq + len(rows)
        if shed:
            self._read_streams()
        return shed

    def unsent(self) -> Unsent | None:
        """The next batch of this pass."""
        behind = [name for name, stream in self._streams.items() if stream.sent < stream.last]
        if not behind:
            return None
        name = min(behind)
        stream = self._streams[name]
        before = self._database.execute(
            "SELECT stream, seq FROM events WHERE (stream, seq) <= (?, ?) ORDER BY 1 DESC, 2 DESC LIMIT 1",
            (name, stream.sent),
        ).fetchone()
        batch = Unsent(name, [], [], before and Position(*before), [])
        size = 0
        for seq, priority, crc, line in self._database.execute(
            "SELECT seq, priority, crc, line FROM events WHERE stream = ? AND seq > ? ORDER BY seq LIMIT ?",
            (name, stream.sent, BATCH_EVENTS),
        ):
            # SQLite does not notice a changed byte, and one bad line would block its batch for ever.
            if not _intact(seq, crc, line):
                raise sqlite3.DatabaseError("an event does not match its checksum")
            batch.seqs.append(seq)
            batch.lines.append(line)
            if priority == Priority.ALERT and seq > stream.published:
                batch.alerts.append(line)
            if (size := size + len(line)) >= BATCH_BYTES:
                break
        if not batch.seqs:
            raise sqlite3.DatabaseError("events are missing from it")
        return batch._replace(last=len(behind) == 1 and batch.seqs[-1] == stream.last)

    def mark_published(self, position: Position) -> None:
        if (stream := self._streams.get(position.stream)) is None:
            return
        stream.sent = max(stream.sent, position.seq)
        if position.seq > stream.published:
            stream.published = position.seq
            with self._database:
                self._database.execute("UPDATE streams SET published = ?2 WHERE name = ?1", position)

    def acknowledge(self, position: Position) -> bool:
        """Delete what the aggregator has. Returns whether anything was deleted."""
        if (stream := self._streams.get(position.stream)) is None:
            return False
        with self._database:
            deleted = self._database.execute("DELETE FROM events WHERE stream = ? AND seq <= ?", position)
            if position.seq >= stream.last:
                self._database.execute("DELETE FROM streams WHERE name = ?", (position.stream,))
        stream.sent = max(stream.sent, position.seq)
        if position.seq >= stream.last:
            del self._streams[position.stream]
        return deleted.rowcount > 0

    def awaited(self) -> Position | None:
        """In the oldest stream that has any, the last event that is sent and not acknowledged."""
        for name in sorted(self._streams):
            (seq,) = self._database.execute(
                "SELECT max(seq) FROM events WHERE stream = ? AND seq <= ?", (name, self._streams[name].sent)
            ).fetchone()
            if seq is not None:
                return Position(name, seq)
        return None

    def rewind(self) -> None:
        for stream in self._streams.values():
            stream.sent = 0

    def skip_repeats(self) -> None:
        for stream in self._streams.values():
            stream.sent = max(stream.sent, stream.published)

    def absorb(self, other: "Spool") -> int:
        """Move another spool's events here. They keep their numbers, so a crash midway does no harm."""
        with other._database:  # first, or the stream might go on there while its older events are here
            other._database.execute("DELETE FROM bookmark")
        shed = self.copy_from(other._database)
        with other._database:
            other._database.execute("DELETE FROM events")
            other._database.execute("DELETE FROM streams")
        return shed

    def copy_from(self, source: sqlite3.Connection) -> int:
        """Copy every event that is intact and can be reached. Returns how many were shed."""
        rows = _readable(source, "SELECT stream, seq, priority, crc, line FROM events")
        with self._database:
            self._database.executemany(
                "INSERT OR IGNORE INTO events VALUES (?, ?, ?, ?, ?)",
                (row for row in rows if isinstance(row[0], str) and _intact(row[1], row[3], row[4])),
            )
            self._database.executemany(
                "INSERT OR IGNORE INTO streams VALUES (?, ?)",
                _readable(source, "SELECT name, published FROM streams"),
            )
            self._database.execute("INSERT OR IGNORE INTO streams SELECT DISTINCT stream, 0 FROM events")
            shed = self._shed()
        self._read_streams()
        return shed

    def close(self) -> None:
        self._database.close()

    def _read_streams(self) -> None:
        known, self._streams = self._streams, {}
        for name, published, last in self._database.execute(
            "SELECT name, published, (SELECT max(seq) FROM events WHERE stream = name) FROM streams"
        ).fetchall():
            if last is None:
                with self._database:
                    self._database.execute("DELETE FROM streams WHERE name = ?", (name,))
            elif (type(name), type(published), type(last)) == (str, int, int):
                self._streams[name] = _Stream(
                    last, published, known[name].sent if name in known else published
                )
            else:
                raise sqlite3.DatabaseError("its list of streams is damaged")

    def _shed(self) -> int:
        """Oldest first within the lowest priority, and a tenth more than needed, so that it is rare."""
        if used_bytes(self._database) <= self._limit:
            return 0
        shed = 0
        for priority in Priority:
            start = ("", 0)
            while used_bytes(self._database) > self._limit * 0.9:
                oldest = self._database.execute(
                    "SELECT stream, seq FROM events WHERE (stream, seq) > (?, ?) AND priority = ? LIMIT ?",
                    (*start, int(priority), 200 if priority < Priority.NOTICE else 1),
                ).fetchall()
                if not oldest:
                    break
                self._database.executemany("DELETE FROM events WHERE stream = ? AND seq = ?", oldest)
                shed += len(oldest)
                start = oldest[-1]
        return shed


def _intact(seq: object, crc: object, line: object) -> bool:
    return isinstance(seq, int) and isinstance(line, bytes) and zlib.crc32(line) == crc


def _readable(source: sqlite3.Connection, query: str) -> Iterable[tuple[object, ...]]:
    """The rows up to the first damaged page. A transient error, such as one of I/O, is raised."""
    try:
        yield from source.execute(query)
    except sqlite3.Error as error:
        if not is_damage(error):
            raise


def is_damage(error: Exception) -> bool:
    """Whether the file's content is at fault, and not the disk under it."""
    transient = (
        "SQLITE_FULL",
        "SQLITE_IOERR",
        "SQLITE_CANTOPEN",
        "SQLITE_READONLY",
        "SQLITE_BUSY",
        "SQLITE_NOMEM",
    )
    return isinstance(error, sqlite3.Error) and not getattr(error, "sqlite_errorname", "").startswith(
        transient
    )
