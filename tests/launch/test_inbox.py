import json
import os
import socket
import threading
from types import SimpleNamespace

import pytest

from hpdaemon.keeper.interface import Keeper
from hpdaemon.launch import inbox
from hpdaemon.protocol import rank as shared
from tests.brokers import until
from tests.event_path import Reader


@pytest.fixture
async def start(tmp_path):
    """Each call starts the next daemon of one keeper."""
    keeper, readers = Keeper(), []

    def start(**options):
        if readers:
            readers[-1].detach()
            readers[-1].events.log.close()
        readers.append(Reader(keeper, tmp_path, **options))
        return readers[-1]

    start.keeper = keeper
    yield start
    readers[-1].inbox.close()
    assert list(keeper.held) == ["event-journal"]


def log(rank, number, level="info", size=0):
    return rank.send("line", level, {"n": number, "padding": "x" * size}, logger="script", shown=False)


def numbers(reader):
    return [event["n"] for event in reader.logged("line")]


async def test_events_from_before_during_and_after_a_gap_are_stored_once_and_in_order(start):
    first = start()
    rank = first.runtime()
    log(rank, 0)
    await until(lambda: numbers(first))
    log(rank, 1, "error")
    first.detach()
    log(rank, 2)
    second = start()
    log(rank, 3)
    await until(lambda: len(numbers(second)) >= 4)
    second.inbox.end_generation()
    assert numbers(second) == [0, 1, 2, 3]


async def test_plain_metrics_are_read_in_batches_and_a_nan_at_the_next_poll(start, monkeypatch):
    monkeypatch.setattr(inbox, "POLLS_FOR_METRICS", 10**6)
    seen = []
    reader = start(watchers=[SimpleNamespace(on_rank_event=seen.append)])
    rank = reader.runtime()
    rank.report({"loss": 1.0})
    await until(reader.logged)
    rank.report({"loss": 2.0})
    assert not rank.page[shared.EVENTS_WAITING]
    rank.report({"loss": float("nan")})
    await until(lambda: seen)
    assert [event["values"] for event in seen] == [{"loss": "NaN"}]
    monkeypatch.setattr(inbox, "POLLS_FOR_METRICS", 2)
    rank.report({"loss": 3})
    await until(lambda: len(reader.logged()) == 4)
    assert [event["values"]["loss"] for event in reader.logged()] == [1.0, 2.0, "NaN", 3]


async def test_a_flood_in_a_gap_is_bounded_and_counted_and_leaves_room_for_a_verdict(start):
    first = start()
    rank = first.runtime()
    first.detach()
    for number in range(2000):
        log(rank, number, "info" if number < 1800 else "error", 10_000)
    assert not log(rank, 2000, "error")
    assert rank.send("stress_round", "error", {"verdict": "sdc"}, shown=False)
    file = start.keeper.held["rank-events-rank-0-0"]
    assert os.fstat(file).st_size < shared.MAX_BACKLOG_BYTES + 2 * shared.RESERVE_BYTES
    second = start()
    second.inbox.drain(second.page())
    assert len(second.logged("stress_round")) == 1
    assert len(numbers(second)) < 400
    third = start()
    await third.inbox.catch_up()
    assert os.fstat(file).st_blocks * 512 < 2**20
    third.inbox.end_generation()
    stored = numbers(third)
    assert len(set(stored)) == len(stored) > 1700
    assert len(stored) + sum(event["count"] for event in third.logged("events_dropped")) == 2001
    assert len(third.logged("stress_round")) == 1


async def test_errors_pass_a_congested_sink_and_are_not_repeated_after_it(start):
    congested = [True]
    reader = start(congested=lambda: congested[0])
    rank = reader.runtime()
    for number, level in enumerate(["info", "error", "info", "critical"]):
        log(rank, number, level)
    await until(lambda: numbers(reader))
    assert numbers(reader) == [1, 3]
    congested[0] = False
    await until(lambda: len(numbers(reader)) > 2)
    assert numbers(reader) == [1, 3, 0, 2]


async def test_watchers_see_a_verdict_before_it_is_recorded_as_read(start):
    positions = []

    def on_rank_event(event):
        positions.append(reader.events.journal.read_position(0, reader.page()).lines)
        reader.emit("consequence")

    reader = start(watchers=[SimpleNamespace(on_rank_event=on_rank_event)])
    reader.runtime().emit("stress_round", "error", verdict="sdc", fatal=True)
    reader.inbox.drain(reader.page())
    assert positions == [0]
    assert reader.events.journal.read_position(0, reader.page()).lines > 0
    assert [event["event"] for event in reader.logged()] == ["stress_round", "consequence"]


async def test_threads_share_the_file_without_tearing_a_line(start):
    reader = start()
    rank = reader.runtime()

    def write(first):
        for number in range(first, first + 200):
            log(rank, number, size=number * 10)

    threads = [threading.Thread(target=write, args=[first]) for first in range(0, 800, 200)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        reader.inbox.drain(reader.page())
    await reader.inbox.catch_up()
    assert sorted(numbers(reader)) == list(range(800))


async def test_garbage_is_reported_once_and_spoils_no_later_line(start):
    reader = start()
    garbage = b"\xff\n[1]\n" + b"[" * 100_000 + b"\n" + b"z" * 700_000 + b"\n"
    os.write(start.keeper.held["rank-events-rank-0-0"], garbage)
    log(reader.runtime(), 0)
    reader.inbox.end_generation()
    assert [event["event"] for event in reader.logged()] == ["rank_garbled", "line"]


async def test_an_older_copy_of_hpdaemon_sends_through_the_socket(start):
    reader = start()
    message = {"event": "line", "level": "info", "at": 1.5, "step": 0, "fields": {"n": 0}, "logger": "old"}
    for hello in ("stranger", "rank-0-0"):
        with socket.socket(socket.AF_UNIX) as old:
            old.connect(reader.inbox.path)
            old.sendall(
                "".join(f"{json.dumps(m)}\n" for m in ({"hello": hello}, message, {"dropped": 7})).encode()
            )
    await until(reader.logged)
    assert numbers(reader) == [0]
    assert reader.logged("events_dropped")[0]["count"] == 7


async def test_a_process_that_cannot_open_the_file_uses_the_socket_of_each_daemon(start):
    first = start()
    os.unlink(first.page() + shared.EVENTS_SUFFIX)
    rank = first.runtime()
    for number in range(300):  # more than the socket holds
        assert log(rank, number, size=10_000)
    await until(lambda: rank.flush() or len(numbers(first)) == 300)
    second = start()
    assert not log(rank, -1)  # it finds the old connection closed, and the caller prints the event
    assert log(rank, 300)
    second.inbox.drain(second.page())
    assert numbers(second) == list(range(301))
