import contextlib
import json
import resource
import signal
import sqlite3
from collections import deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpdaemon.aggregator import store
from hpdaemon.aggregator.ingest import Ingest
from hpdaemon.protocol import delivery
from hpdaemon.protocol.delivery import Ack, Batch, Position, Priority, priority
from hpdaemon.protocol.events import encode
from hpdaemon.telemetry import flow, spool
from hpdaemon.telemetry.database import used_bytes
from hpdaemon.telemetry.flow import Flow
from hpdaemon.telemetry.spool import Spool
from hpdaemon.telemetry.spool_directory import SpoolDirectory
from hpdaemon.telemetry.warnings import Warnings
from tests.brokers import event

MIB = 2**20


def in_memory(schema):
    database = sqlite3.connect(":memory:")
    database.executescript(schema)
    return database


def lines(numbers, level=Priority.NOTICE, padding=0):
    return [(level, encode(event("tick", n=number, padding="x" * padding))) for number in numbers]


def drain(use):
    numbers = []
    while batch := use(Spool.unsent):
        numbers += [json.loads(line)["n"] for line in batch.lines]
        use(lambda held: held.mark_published(Position(batch.stream, batch.seqs[-1])))
    return numbers


@pytest.fixture
def told():
    return []


@pytest.fixture
def directory(tmp_path, told):
    def make():
        warnings = Warnings(lambda name, _, fields: told.append((name, fields["summary"])))
        return contextlib.closing(SpoolDirectory(tmp_path, 64 * MIB, warnings))

    return make


def put(held, events):
    held.use(lambda target: target.append(events))


def test_routine_events_have_the_lowest_priority_and_incidents_the_highest():
    ladder = [
        event("metrics"),
        event("incident", logger="a script's own"),
        event("anything", logger="train", level="error"),
        event("incident"),
    ]
    assert list(map(priority, ladder)) == list(Priority)
    assert priority(event("stress_round", verdict="pass")) < priority(event("job_finished"))
    assert priority(event("stress_round", verdict="sdc")) is Priority.ALERT


def test_a_full_spool_sheds_the_oldest_of_the_lowest_priority_and_counts_them():
    database = in_memory(spool.SCHEMA)
    full = Spool(database, MIB)
    shed = full.append(lines([-1], Priority.ALERT) + lines([-2], Priority.LOG))
    for start in range(0, 6000, 100):
        shed += full.append(lines(range(start, start + 100), Priority.METRICS, 200))
        assert used_bytes(database) <= MIB
    assert shed > 0
    assert drain(lambda action: action(full)) == [-1, -2, *range(shed, 6000)]


def test_a_spool_full_of_incidents_is_still_bounded_and_keeps_the_newest():
    database = in_memory(spool.SCHEMA)
    full = Spool(database, MIB)
    shed = sum(full.append(lines([number], Priority.ALERT, 30_000)) for number in range(100))
    assert used_bytes(database) <= MIB
    assert drain(lambda action: action(full)) == list(range(shed, 100))


def test_daemons_that_share_a_folder_have_a_spool_each_and_inherit_what_is_left(directory):
    with directory() as first:
        with directory() as second:
            put(second, lines([1, 2]))
            assert drain(second.use) == [1, 2]
            put(second, lines([3]))
            first.maintain()
            assert drain(first.use) == []
        first.maintain()
        assert drain(first.use) == [3]
        first.use(Spool.rewind)
        assert drain(first.use) == [1, 2, 3]
        with directory() as third:
            assert third.use(lambda held: held.empty)


def test_a_newer_spool_is_refused_untouched_and_another_is_used(directory, tmp_path, told):
    with directory() as held:
        put(held, lines([1]))
    with contextlib.closing(sqlite3.connect(tmp_path / "0.db")) as database:
        database.execute("PRAGMA user_version=2")
    before = (tmp_path / "0.db").read_bytes()
    with directory() as held:
        put(held, lines([2]))
        held.maintain()
    with directory() as held:
        assert drain(held.use) == [2]
    assert (tmp_path / "0.db").read_bytes() == before
    assert [name for name, _ in told] == ["spool_refused"] * 2
    assert "has format 2" in told[0][1]


def zero_last_leaves(data):
    """An interior page may lie among them, and would take all the events below it along."""
    pages = [data[start : start + 4096] for start in range(0, len(data), 4096)]
    leaves = [page for page in pages if page[0] == 0x0A]  # SQLite's type for a leaf of such a table
    return b"".join(bytes(4096) if page in leaves[-2:] else page for page in pages)


@pytest.mark.parametrize(
    ("damage", "at_least"),
    [
        (lambda data: b"garbage" * 999, 0),
        (lambda data: data[: len(data) // 2], 0),
        (zero_last_leaves, 900),
        (lambda data: data.replace(b'"n":700,', b'"n":7"0,'), 999),
    ],
    ids=["overwritten", "cut short", "zeroed pages", "one changed byte"],
)
def test_a_corrupt_spool_is_set_aside_and_what_is_sound_goes_on(directory, tmp_path, told, damage, at_least):
    with directory() as held:
        put(held, lines(range(1000)))
    damaged = damage((tmp_path / "0.db").read_bytes())
    (tmp_path / "0.db").write_bytes(damaged)
    with directory() as held:
        put(held, lines([1000]))
        seen = drain(held.use)
        held.maintain()
        seen += drain(held.use)
    assert seen == sorted(set(seen))
    assert len(seen) > at_least
    assert seen[-1] == 1000
    assert [name for name, _ in told] == ["spool_corrupt"]
    assert (tmp_path / "0.corrupt").exists()


def test_while_the_disk_is_full_events_wait_in_memory_and_then_return_to_it(directory, told):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    with directory() as held:
        put(held, lines(range(10)))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        try:
            put(held, lines(range(10, 500), padding=500))
            held.maintain()
            put(held, lines([500]))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        held.maintain()
    with directory() as held:
        assert drain(held.use) == list(range(501))
    assert [name for name, _ in told] == ["spool_unwritable"]


def test_an_aggregator_sets_the_pace_until_it_stops_answering():
    pace = Flow("d")
    pace.heard(Ack("s", 0), 0, news=False)
    for seq in range(flow.WINDOW):
        assert pace.may_send
        pace.sent(Position("s", seq + 1), 0)
    assert not pace.may_send
    assert not pace.should_ask(0.5)
    assert [pace.should_ask(now) for now in range(1, 9)] == [True] * 5 + [False] * 3
    assert pace.may_send
    assert not pace.aggregator_present


def test_many_complaints_about_one_loss_cause_one_resend_and_another_daemon_s_cause_none():
    pace = Flow("d")
    complaint = Ack("s", 0, pace.attempt)
    assert not pace.heard(Ack("s", 0, Flow("other").attempt), 0, news=False)
    assert [pace.heard(complaint, 0, news=False) for _ in range(3)] == [True, False, False]


class Wire:
    """A node and an aggregator, both real, with messages between them that the test may lose or repeat."""

    def __init__(self):
        self.disk, self.database = in_memory(spool.SCHEMA), in_memory(store.SCHEMA)
        self.out, self.back, self.count, self.daemons = deque(), deque(), 0, 0
        self.restart_node()
        self.restart_aggregator()

    def restart_node(self):
        self.daemons += 1
        self.spool, self.flow = Spool(self.disk, MIB), Flow(str(self.daemons))

    def restart_aggregator(self):
        self.ingest = Ingest(self.database)

    def emit(self):
        self.spool.append(lines([self.count, self.count + 1]))
        self.count += 2

    def send(self):
        if unsent := self.spool.unsent():
            self.out.append(delivery.encode_batch(Batch(*unsent[:4], self.flow.attempt)))
            self.spool.mark_published(Position(unsent.stream, unsent.seqs[-1]))

    def ask(self):
        if awaited := self.spool.awaited():
            self.back.append(self.ingest.answer("node", awaited, self.flow.attempt))

    def deliver(self):
        if self.out:
            outcome = self.ingest.store([("node", delivery.read_batch(json.loads(self.out.popleft())))], 0)
            self.back.extend(ack for _, ack in outcome.acks)

    def answer(self):
        if self.back:
            ack = delivery.read_ack(json.loads(self.back.popleft().encode()))
            if self.flow.heard(ack, 0, news=self.spool.acknowledge(Position(ack.stream, ack.seq))):
                self.spool.rewind()

    def lose(self):
        self.out = deque(list(self.out)[1:])

    def lose_answers(self):
        self.back.clear()

    def repeat(self):
        self.out.extend(list(self.out)[:1])

    def reorder(self):
        self.out.rotate()


MOVES = (
    "emit emit send send ask deliver answer lose lose_answers repeat reorder restart_node restart_aggregator"
)


@given(st.lists(st.sampled_from(MOVES.split()), min_size=20, max_size=80))
@settings(max_examples=200)
def test_whatever_is_lost_repeated_or_restarted_each_event_is_stored_once_and_in_order(moves):
    wire = Wire()
    for move in moves + ["send", "deliver", "deliver", "ask", "answer", "answer", "answer"] * 60:
        getattr(wire, move)()
    stored = [json.loads(body).get("n") for (body,) in wire.database.execute("SELECT body FROM events")]
    assert stored == list(range(wire.count))
    assert wire.spool.empty
