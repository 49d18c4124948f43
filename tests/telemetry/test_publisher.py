import threading

from hpdaemon.telemetry import publisher
from hpdaemon.telemetry.spool import Spool
from tests.brokers import Node, until
from tests.support import free_port


async def test_a_disk_that_hangs_blocks_nobody_and_costs_metrics_before_incidents(tmp_path, monkeypatch):
    append, entered, released, spooled = Spool.append, threading.Event(), threading.Event(), []

    def hanging(spool, events, bookmark):
        entered.set()
        released.wait()
        spooled.extend(line for _, line in events)
        return append(spool, events, bookmark)

    monkeypatch.setattr(Spool, "append", hanging)
    sent = 2 * publisher.QUEUE_BYTES // 10_000
    async with Node(tmp_path, f"mqtt://127.0.0.1:{free_port()}") as node:
        try:
            node.emit("first")
            await until(entered.is_set)
            for _ in range(sent):
                node.emit("metrics", padding="x" * 10_000)
            node.emit("incident", level="error")
            assert node.publisher.congested
        finally:
            released.set()
        await until(lambda: any('"events_dropped"' in line for line in spooled))
    assert sum('"incident"' in line for line in spooled) == 1
    assert node.told("events_dropped")[0]["count"] == sent - sum('"metrics"' in line for line in spooled) > 0


async def test_publishing_before_or_after_the_context_raises_nothing_and_the_early_event_is_kept(tmp_path):
    node = Node(tmp_path, f"mqtt://127.0.0.1:{free_port()}")
    node.emit("early")
    node.publisher.status_changed()
    async with node:
        pass
    await until(lambda: b'"early"' in b"".join(path.read_bytes() for path in tmp_path.glob("spool/0.db*")))
    node.emit("metrics", rank=0, values={"loss": 1})
    node.publisher.status_changed()
