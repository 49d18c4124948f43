"""The aggregator's ingest rate, its fit with a large fleet, and its pages on a large database.

The nodes are simulated: one client publishes what their daemons would. Each rank's event has five values,
or two in the large database. The full size needs 2.5 GB in the temporary folder.
"""

import argparse
import http.client
import json
import multiprocessing
import shutil
import sqlite3
import statistics
import tempfile
import time
from pathlib import Path

import paho.mqtt.client as paho
import psutil

from hpdaemon import settings
from hpdaemon.aggregator.receiver import BUSY_COMMIT_DELAY_S, Receiver
from hpdaemon.aggregator.store import open_store
from hpdaemon.protocol.delivery import Batch
from hpdaemon.protocol.topics import all_nodes, node_topic
from tests.aggregator.story import status
from tests.brokers import Aggregator, Mosquitto, Subscriber, event
from tests.support import free_port, wait_for

RANKS = 8
REPORT_EVERY_S = 2
HEARTBEAT_S = 10
MORE_VALUES = {"steps_per_s": 0.503105, "memory_rss_bytes": 7_654_321_098, "device_memory_bytes": 2**36}
BROKER = "listener {port} 127.0.0.1\nallow_anonymous true\nset_tcp_nodelay true\nmax_queued_messages 0"


class SimulatedNode:
    def __init__(self, index, nodes):
        self.name, self.seq, self.step = f"gpu-{index:04}", 0, 0
        self._ranks = range(index * RANKS, (index + 1) * RANKS)
        self._world_size = nodes * RANKS

    def events(self, reports, *, brief=False):
        """The next `reports` events of each of its ranks."""
        made = []
        if not self.step:
            shape = {"node": self.name, "run": "r", "world_size": self._world_size}
            made += [
                event("job_started", **shape),
                event("generation_started", ranks=[*self._ranks], **shape),
            ]
        for _ in range(reports):
            self.step += 1
            values = {"loss": 9 / self.step**0.2, "step_time_s": 1.9876543} | ({} if brief else MORE_VALUES)
            report = event("metrics", node=self.name, step=self.step, values=values)
            made += [report | {"rank": rank} for rank in self._ranks]
        self.seq += len(made)
        return made

    def message(self, reports):
        before = self.seq
        batch = {"stream": "s", "first_seq": before + 1, "after": ["s", before] if before else None}
        payload = json.dumps(batch | {"events": self.events(reports)}, separators=(",", ":"))
        return node_topic(self.name, "events"), payload

    def heartbeat(self):
        beat = status("running", job="job", at=time.time(), sent=["s", self.seq], attempt="a")
        return node_topic(self.name, "status"), json.dumps(beat)


def mosquitto(folder):
    port = free_port()
    return Mosquitto(folder, BROKER.format(port=port), port)


def bare_subscriber(port, path, total, ready, done):
    """Parse, and insert into one table with no index. It commits as durably as the aggregator."""
    database = sqlite3.connect(path)
    database.executescript(
        "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; CREATE TABLE events (node, body)"
    )
    stored, committed = 0, time.monotonic()

    def on_message(client, _, message):
        nonlocal stored, committed
        events = json.loads(message.payload)["events"]
        database.executemany("INSERT INTO events VALUES (?, ?)", [(e["node"], json.dumps(e)) for e in events])
        stored += len(events)
        if stored == total or time.monotonic() - committed > BUSY_COMMIT_DELAY_S:
            database.commit()
            committed = time.monotonic()
        if stored == total:
            done.set()

    client = paho.Client(paho.CallbackAPIVersion.VERSION2)
    client.on_message, client.on_subscribe = on_message, lambda *_: ready.set()
    client.connect("127.0.0.1", port)
    client.subscribe(all_nodes("events"))
    client.loop_forever()


def drain(pid, peer, messages, finished):
    """Seconds, and the process's CPU seconds, to take in a backlog that queued while it was stopped."""
    process = psutil.Process(pid)
    process.suspend()
    for message in messages[:-1]:
        peer.client.publish(*message)
    peer.publish(*messages[-1])
    cpu, began = sum(process.cpu_times()[:2]), time.perf_counter()
    process.resume()
    wait_for(finished, "the backlog to be stored", 120)
    return time.perf_counter() - began, sum(process.cpu_times()[:2]) - cpu


def race(folder, messages, last_node, total):
    """What `drain` gives for the bare subscriber, and then for the aggregator."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    with mosquitto(folder) as broker, Subscriber(broker.port, node_topic(last_node.name, "ack")) as peer:
        context = multiprocessing.get_context("spawn")
        ready, done = context.Event(), context.Event()
        bare = context.Process(
            target=bare_subscriber, args=(broker.port, folder / "bare.db", total, ready, done)
        )
        bare.start()
        try:
            wait_for(ready.is_set)
            theirs = drain(bare.pid, peer, messages, done.is_set)
        finally:
            bare.kill()
        with Aggregator(folder, broker.url) as aggregator:
            await_subscription(peer, last_node.name)
            ours = drain(
                aggregator.process.pid, peer, messages, lambda: peer.on("/ack")[-1]["seq"] == last_node.seq
            )
            assert int(aggregator.client.get("events", limit=1)["follow"]) == total
    shutil.rmtree(folder)
    return theirs, ours


def ingest(folder, reports, rounds):
    """Batches of `reports` events from each rank of 100 nodes. The best of three alternating runs."""
    nodes = [SimulatedNode(index, 100) for index in range(100)]
    messages = [node.message(reports) for _ in range(rounds) for node in nodes]
    total = sum(node.seq for node in nodes)
    trials = [race(folder, messages, nodes[-1], total) for _ in range(3)]
    theirs, ours = (min(side) for side in zip(*trials, strict=True))
    print(
        f"Ingest, {reports * RANKS} events a message: {total / ours[0]:,.0f} events/s, bare subscriber "
        f"{total / theirs[0]:,.0f}. Ratio {theirs[0] / ours[0]:.2f}, by CPU time {theirs[1] / ours[1]:.2f} "
        "(target: at least 0.5)"
    )


def await_subscription(peer, node):
    peer.publish(node_topic(node, "status"), status(at=time.time(), sent=["s", 0]), retain=True)
    wait_for(lambda: peer.on("/ack"), "the aggregator to subscribe")


def load_page(aggregator, page):
    """Seconds for the requests that one refresh of a page makes."""
    paths = {
        "fleet": [
            "fleet",
            "jobs?limit=15",
            "nodes?limit=20000",
            "events?event=incident&order=newest&limit=5",
        ],
        "job": ["job?job=job", "ranks?job=job&limit=65536"]
        + [f"series?job=job&name={name}" for name in ("loss", "step_time_s")],
    }
    connection = http.client.HTTPConnection(*aggregator.address)
    began = time.perf_counter()
    for path in paths[page]:
        connection.request("GET", f"/api/v1/{path}")
        response = connection.getresponse()
        body = response.read()
        assert response.status == 200, body
    connection.close()
    return time.perf_counter() - began


def peak_mib(pid):
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def fleet(folder, count, seconds):
    """One job on all nodes, in real time, with someone watching both pages."""
    nodes = [SimulatedNode(index, count) for index in range(count)]
    folder = Path(tempfile.mkdtemp(dir=folder))
    lags = []
    with (
        mosquitto(folder) as broker,
        Aggregator(folder, broker.url) as aggregator,
        Subscriber(broker.port, node_topic(nodes[-1].name, "ack")) as peer,
    ):
        await_subscription(peer, nodes[-1].name)
        process, sent = psutil.Process(aggregator.process.pid), {}
        peer.client.on_message = lambda _, __, ack: (
            (when := sent.pop(json.loads(ack.payload)["seq"], None)) and lags.append(time.monotonic() - when)
        )
        cpu, began, rounds = sum(process.cpu_times()[:2]), time.monotonic(), seconds // REPORT_EVERY_S
        for turn in range(rounds):
            for index, node in enumerate(nodes):
                time.sleep(max(began + (turn + index / count) * REPORT_EVERY_S - time.monotonic(), 0))
                message = node.message(1)
                if node is nodes[-1]:
                    sent[node.seq] = time.monotonic()
                peer.client.publish(*message)
                if (turn + index) % (HEARTBEAT_S // REPORT_EVERY_S) == 0:
                    peer.client.publish(*node.heartbeat(), retain=True)
            load_page(aggregator, "fleet")
            if turn % 5 == 1:
                load_page(aggregator, "job")
        wait_for(lambda: nodes[-1].seq not in sent, "the last acknowledgement")
        elapsed = time.monotonic() - began
        stored, total = int(aggregator.client.get("events", limit=1)["follow"]), sum(n.seq for n in nodes)
        print(
            f"{count:,} nodes of {RANKS} ranks for {seconds} s: {stored:,} of {total:,} events stored after "
            f"{elapsed:.1f} s, acknowledged within {max(lags):.2f} s, on "
            f"{(sum(process.cpu_times()[:2]) - cpu) / elapsed:.0%} of a core, "
            f"in {peak_mib(process.pid):.0f} MiB (target: keeps up, in under 300 MiB)"
        )


def fill(state_dir, nodes, goal):
    """Grow the database through the aggregator's own ingest, with no broker between."""
    with open_store(state_dir) as database:
        database.execute("PRAGMA synchronous=OFF")
        receiver = Receiver(settings.load({"HPD_STATE_DIR": str(state_dir)}), database, print)
        while receiver.ingest.latest < goal:
            batches = []
            for node in nodes:
                first, events = node.seq + 1, node.events(5, brief=True)
                if node is nodes[0] and node.step % 100 == 0:
                    events.append(
                        event("incident", level="error", cause="crash", culprits=[1], summary="It did.")
                    )
                    node.seq += 1
                batches.append((node.name, Batch("s", range(first, node.seq + 1), events, None, None)))
            receiver.fleet.apply(receiver.ingest.store(batches, time.time()).stored, time.time())
        receiver.fleet.save(time.time())


def pages(folder, sizes):
    nodes = [SimulatedNode(index, 100) for index in range(100)]
    aggregator, times = Aggregator(folder), []
    for size in sizes:
        fill(aggregator.state_dir, nodes, size)
        with aggregator:
            times.append(
                {p: statistics.median(load_page(aggregator, p) for _ in range(41)) for p in ("fleet", "job")}
            )
    for page in ("fleet", "job"):
        small, large = (each[page] for each in times)
        print(
            f"The {page} page's requests: {small * 1000:.1f} ms on {sizes[0]:,} events, "
            f"{large * 1000:.1f} ms on {sizes[1]:,}. Ratio {large / small:.2f} (target: at most 2)"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--only", choices=["ingest", "fleet", "pages"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.only in (None, "ingest"):
            ingest(folder, reports=50, rounds=1 if options.quick else 3)
            ingest(folder, reports=1, rounds=25 if options.quick else 100)
        if options.only in (None, "fleet"):
            fleet(folder, *((200, 6) if options.quick else (1000, 20)))
        if options.only in (None, "pages"):
            pages(folder, (20_000, 200_000) if options.quick else (500_000, 5_000_000))


if __name__ == "__main__":
    main()
