import json
import time

import pytest

from hpdaemon.aggregator.search import Search, find
from hpdaemon.aggregator.store import database_path, open_store
from hpdaemon.aggregator.summary import RunView
from hpdaemon.errors import CommandError
from hpdaemon.protocol.delivery import Position
from hpdaemon.telemetry.database import used_bytes
from tests.aggregator.story import Story, status
from tests.brokers import event

DAY = 86400


def names(receiver):
    return dict(receiver.database.execute("SELECT event, count(*) FROM events GROUP BY 1"))


def sweep(receiver, now):
    receiver.fleet.save(now)
    return [job for gone in receiver.retention.sweep(now) for job in gone]


def test_a_newer_database_is_refused_untouched(tmp_path):
    with open_store(tmp_path) as database:
        database.execute("PRAGMA user_version=2")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with (
        pytest.raises(CommandError, match="has format 2, and this hpdaemon reads up to 1"),
        open_store(tmp_path),
    ):
        pass
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_damaged_database_is_refused_with_the_way_out(tmp_path):
    database_path(tmp_path).write_bytes(b"not SQLite" * 100)
    with pytest.raises(CommandError, match="Move it away"), open_store(tmp_path):
        pass


async def test_nothing_is_acknowledged_or_lost_while_the_disk_is_full(open_receiver):
    receiver, feed = open_receiver()
    events = [event("tick", n=n, padding="x" * 1000) for n in range(200)]
    pages = receiver.database.execute("PRAGMA page_count").fetchone()[0]
    receiver.database.execute(f"PRAGMA max_page_count={pages}")
    feed.events(events)
    assert "cannot be written" in receiver.warnings.sentences[0]
    assert receiver.ingest.answer("node", Position("s", 200), "a") == ("s", 0, "a")
    receiver.database.execute("PRAGMA max_page_count=100000")
    receiver.commit()
    assert names(receiver) == {"tick": 200}
    assert receiver.warnings.sentences == []


async def test_by_size_metrics_go_first_and_their_chart_stays(open_receiver):
    receiver, feed = open_receiver(HPD_RETENTION_SIZE="1MiB")
    story = Story().start().say("note", logger="train").train(1500).incident()
    feed.events(story.events)
    sweep(receiver, time.time())
    left = names(receiver)
    assert used_bytes(receiver.database) <= 2**20
    assert 0 < left["metrics"] < 6000
    assert (left["note"], left["incident"], left["job_started"]) == (1, 1, 2)
    assert RunView(receiver.fleet.run("gpt")).series(receiver.database, "loss")["points"][0]["step"] <= 1


async def test_by_size_logs_go_before_lifecycle_events_and_incidents(open_receiver):
    receiver, feed = open_receiver(HPD_RETENTION_SIZE="1MiB")
    story = Story().start().train(5).incident()
    for number in range(3000):
        story.say("chatter", logger="train", n=number, padding="x" * 500)
    feed.events(story.of("n1") + story.of("n0"))
    sweep(receiver, time.time())
    left = names(receiver)
    assert "metrics" not in left
    assert 0 < left["chatter"] < 3000
    assert (left["incident"], left["job_started"]) == (1, 2)


async def test_by_age_all_goes_by_when_it_arrived_and_a_resend_is_still_known(open_receiver):
    receiver, feed = open_receiver(HPD_RETENTION_AGE="7d")
    events = Story(at=1000).start().train(3).finish().events
    feed.events(events)
    feed.status("n0", status(at=time.time()))
    receiver.refresh()
    assert sweep(receiver, time.time() + 6 * DAY) == []
    assert sum(names(receiver).values()) == len(events)
    assert sweep(receiver, time.time() + 8 * DAY) == ["gpt"]
    assert (names(receiver), receiver.fleet.summaries, receiver.fleet.nodes) == ({}, {}, {})
    assert receiver.database.execute("SELECT count(*) FROM points").fetchone() == (0,)
    receiver, feed = open_receiver()
    feed.events(events)
    assert (names(receiver), receiver.counts["repeated"], receiver.ingest.latest) == (
        {},
        len(events),
        len(events),
    )


def read_all(folder, receiver, between=lambda: None, **filters):
    found, cursor = [], None
    while True:
        page = find(database_path(folder), Search(limit=7, cursor=cursor, **filters), receiver.ingest.latest)
        found += map(json.loads, page.bodies)
        if (cursor := page.next) is None:
            return found
        between()


async def test_pages_are_in_order_of_time_across_nodes_and_hold_still_while_events_arrive(
    open_receiver, tmp_path
):
    receiver, feed = open_receiver()
    events = [event("tick", node=f"n{n % 2}", n=n, at=1000 + n) for n in range(60)]
    feed.events(events)

    def arrive():
        feed.events([event("tick", node="late", n=-1, at=1050)])

    assert [each["n"] for each in read_all(tmp_path, receiver, arrive)] == list(range(60))
    assert [each["n"] for each in read_all(tmp_path, receiver, order="newest", node="n1")] == list(
        range(59, 0, -2)
    )


async def test_a_stream_keeps_its_order_when_its_clock_steps_back_or_stands_still(open_receiver, tmp_path):
    receiver, feed = open_receiver()
    times = [5000] * 20 + [100, 4e9, 6000]
    feed.events([event("tick", n=n, at=at) for n, at in enumerate(times)])
    assert [each["n"] for each in read_all(tmp_path, receiver)] == list(range(len(times)))


async def test_every_mix_of_filters_finds_what_a_plain_loop_finds(open_receiver, tmp_path):
    receiver, feed = open_receiver()
    job = "a'; DROP TABLE events; --%"
    events = [
        event(name, level=level, job=job if n % 3 else None, node=f"n{n % 2}", rank=n % 5, at=1000 + n)
        for n, (name, level) in enumerate(
            [("metrics", "info"), ("x", "debug"), ("x", "error"), ("y", "warning")] * 20
        )
    ]
    feed.events(events)
    tests = {
        "job": (job, lambda e: e["job"] == job),
        "node": ("n0", lambda e: e["node"] == "n0"),
        "rank": (0, lambda e: e["rank"] == 0),
        "event": ("x", lambda e: e["event"] == "x"),
        "level": ("warning", lambda e: e["level"] in ("warning", "error")),
        "since": (events[10]["ts"], lambda e: e["ts"] >= events[10]["ts"]),
        "until": (events[70]["ts"], lambda e: e["ts"] < events[70]["ts"]),
        "metrics": (False, lambda e: e["event"] != "metrics"),
    }
    for mask in range(2 ** len(tests)):
        chosen = {name: test for bit, (name, test) in enumerate(tests.items()) if mask >> bit & 1}
        expected = [each for each in events if all(holds(each) for _, holds in chosen.values())]
        assert (
            read_all(tmp_path, receiver, **{name: value for name, (value, _) in chosen.items()}) == expected
        ), chosen
