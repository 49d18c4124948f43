"""What a daemon leaves unstored, its successor stores, once."""

import json
import os
import random
import subprocess
import sys
import threading
import time

import pytest

from hpdaemon import settings
from hpdaemon.daemon.events import Events
from hpdaemon.keeper.interface import Keeper
from hpdaemon.protocol.rank import ReadPosition
from hpdaemon.telemetry import journal as journals
from hpdaemon.telemetry.journal import LOG, SPOOL, Journal, Mark
from tests.brokers import Node, until
from tests.event_path import Reader, spooled
from tests.support import free_port

LINES = b'{"n":0}\n{"n":1}\n{"n":2}\n'


@pytest.fixture
def keeper():
    keeper = Keeper()
    yield keeper
    for name in list(keeper.held):
        keeper.release(name)


@pytest.fixture
def no_broker():
    return f"mqtt://127.0.0.1:{free_port()}"


class Killed(BaseException):
    pass


def test_lines_and_their_mark_are_recorded_together_wherever_an_append_ends():
    outcomes = set()
    for lines_to_run in range(60):
        keeper, left = Keeper(), iter(range(lines_to_run))
        journal = Journal(keeper, log=True, spool=False)
        journal.append(b"old\n", Mark(3, "page", ReadPosition(1, 1, 1)))

        def trace(frame, event, _, left=left):
            if event == "line" and next(left, None) is None:
                raise Killed
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            journal.append(b"new\n", Mark(3, "page", ReadPosition(2, 2, 2)))
        except Killed:
            pass
        finally:
            sys.settrace(before)
        Journal(keeper, log=True, spool=False).append(b"own\n")  # a daemon that reads no rank
        journal = Journal(keeper, log=True, spool=False)
        outcomes.add((journal.unstored(LOG)[0], journal.read_position(3, "page")))
        assert journal.read_position(3, "the next generation's") == (0, 0, 0)
        keeper.release("event-journal")
    assert outcomes == {(b"old\nown\n", (1, 1, 1)), (b"old\nnew\nown\n", (2, 2, 2))}


@pytest.mark.parametrize("written", range(len(LINES) + 1))
def test_a_write_to_the_log_that_was_cut_anywhere_is_completed(keeper, tmp_path, written):
    log, journal = tmp_path / "log", Journal(keeper, log=True, spool=False)
    journal.append(LINES)
    journal.log_offset = len(b"earlier\n")
    log.write_bytes(b"earlier\n" + LINES[:written])
    for _ in range(2):
        Events(settings.load({"HPD_EVENT_LOG": str(log)}), keeper).log.close()
    assert log.read_bytes() == b"earlier\n" + LINES


def test_a_sink_that_a_daemon_lacks_holds_no_memory_and_starts_at_the_present(keeper):
    Journal(keeper, log=True, spool=True).append(LINES)
    journal = Journal(keeper, log=True, spool=False)
    assert journal.unstored(LOG)[0] == LINES
    for _ in range(100):
        journal.stored(LOG, journal.append(LINES * 4000))
    assert os.fstat(keeper.held["event-journal"]).st_blocks * 512 < 2**20
    assert Journal(keeper, log=False, spool=True).unstored(SPOOL)[0] == b""


def test_a_sink_that_hangs_costs_bounded_memory_and_keeps_whole_lines(keeper, monkeypatch):
    monkeypatch.setattr(journals, "MAX_BYTES", len(LINES) + 3)
    journal = Journal(keeper, log=True, spool=False)
    journal.append(LINES * 5)
    assert journal.unstored(LOG)[0] == LINES


async def test_a_commit_that_was_not_recorded_is_not_repeated(keeper, tmp_path, no_broker, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "stored", lambda *_: None)
        async with Node(tmp_path, no_broker, keeper=keeper) as first:
            first.emit("tick", n=0)
    first.emit("tick", n=1)
    async with Node(tmp_path, no_broker, keeper=keeper) as second:
        second.emit("tick", n=2)
    streams, numbers, events = zip(*spooled(tmp_path), strict=True)
    assert [event["n"] for event in events if "n" in event] == [0, 1, 2]
    assert (len(set(streams)), numbers) == (1, tuple(range(1, len(events) + 1)))


async def test_a_stream_ends_once_another_daemon_has_used_its_spool(keeper, tmp_path, no_broker):
    for number, owner in enumerate([keeper, Keeper(), keeper]):
        async with Node(tmp_path, no_broker, keeper=owner) as node:
            node.emit("tick", n=number)
    ticks = [(stream, event["n"]) for stream, _, event in spooled(tmp_path) if "n" in event]
    assert [number for _, number in ticks] == [0, 1, 2]
    assert len(dict(ticks)) == 3


def run_and_kill(keeper, arguments, chance):
    """Returns how many events of its own the daemon is known to have emitted."""
    argv = [sys.executable, "-m", "tests.event_path", json.dumps(keeper.held), *arguments]
    with subprocess.Popen(argv, pass_fds=keeper.held.values(), stdout=subprocess.PIPE) as daemon:
        try:
            lines = [daemon.stdout.readline() for _ in range(chance.randrange(1, 80))]
            time.sleep(chance.random() * 0.002)  # anywhere in its loop
        finally:
            daemon.kill()
        return int([*lines, *daemon.stdout][-1]) + 1


async def test_no_event_is_lost_or_repeated_when_daemons_are_killed(keeper, tmp_path, no_broker):
    first = Reader(keeper, tmp_path, ranks=2, event_log=None)
    first.detach()
    Journal(keeper, log=True, spool=True)
    ranks, done, sent = [first.runtime(0), first.runtime(1)], threading.Event(), []

    def train():
        while not done.wait(0.001):
            for rank in ranks:
                rank.report({"n": len(sent)})
                rank.send("line", "error", {"n": len(sent)}, logger="script", shown=False)
            sent.append(len(sent))

    (training := threading.Thread(target=train)).start()
    chance, emitted = random.Random(0), {}
    try:
        for life in range(int(os.environ.get("TEST_KILLS", 6))):
            emitted[life] = run_and_kill(keeper, [tmp_path, no_broker, str(life)], chance)
    finally:
        done.set()
        training.join()
    last = Reader(keeper, tmp_path, ranks=2, mqtt_url=no_broker)
    async with last.events.publisher:
        await last.inbox.catch_up()
        last.inbox.close()
        await until(lambda: not last.events.journal.unstored(SPOOL)[0])
    events = last.logged()
    assert [event for _, _, event in spooled(tmp_path)] == events
    assert len({stream for stream, _, _ in spooled(tmp_path)}) == 1
    for rank in (0, 1):
        assert [e["values"]["n"] for e in events if e.get("rank") == rank and "values" in e] == sent
        assert [e["n"] for e in events if e.get("rank") == rank and "n" in e] == sent
    for life, count in emitted.items():
        own = [event["number"] for event in events if event.get("life") == life]
        assert own in (list(range(count)), list(range(count + 1)))
