"""What kills and reloads of the daemon cost a job under `hpdaemon serve`, and the keeper's memory."""

import random
import statistics
import time

import psutil

from tests.benchmarks import contest
from tests.benchmarks.contest import MIB, arena, show
from tests.brokers import Aggregator, Mosquitto
from tests.jobs import Loop, numbers, serve_nodes
from tests.support import wait_for


def kills(quick):
    """SIGKILLs and reloads of the daemons at random moments, with MQTT on"""
    chance = random.Random(0)
    for count in (1, 2):
        with (
            arena() as daemons,
            Mosquitto(daemons.folder) as broker,
            Aggregator(daemons.folder, broker.url) as aggregator,
        ):
            nodes, loop = serve_nodes(daemons, count, HPD_MQTT_URL=broker.url), Loop(daemons)
            loop.running(world=2)
            actions = (["SIGKILL"] * 5 + ["reload"]) * (2 if quick else 20)
            chance.shuffle(actions)
            seconds = {"SIGKILL": [], "reload": []}
            for action in actions:
                time.sleep(chance.uniform(0, 1.2))
                node, began = chance.choice(nodes), time.monotonic()
                node.kill_daemon() if action == "SIGKILL" else node.ctl("reload")
                seconds[action].append(time.monotonic() - began)
            loop.finish()
            for node in nodes:
                node.event("job_finished")
            print(f"  {count} node(s)")
            for action, times in seconds.items():
                show(f"{action} to the next daemon", contest.spread(times))
            _show_losses(nodes, loop, aggregator.client)


def _show_losses(nodes, loop, client):
    made = [step["step"] for step in loop.steps() if step["rank"] == 1]
    show("steps lost or made twice", f"{len(made) - len(set(made))} of {len(made)}", "0")
    generations = len({step["generation"] for step in loop.steps()})
    show("restarts, incidents", f"{generations - 1}, {len(loop.incidents())}", "0")
    wait_for(lambda: len(list(client.events(event="job_finished"))) >= len(nodes))
    printed, reported = numbers(nodes, 1)
    stored = [event["values"].get("number") for event in client.events(event="metrics", rank=1)]
    for label, got in (
        ("output", printed),
        ("the event log", reported),
        ("the aggregator", list(filter(None, stored))),
    ):
        show(f"{label}: lost, repeated", f"{len(set(made) - set(got))}, {len(got) - len(set(got))}", "0")


def memory(quick):
    """RSS five seconds into a job, with MQTT on"""
    sizes = []
    for _ in range(1 if quick else 3):
        with arena() as daemons, Mosquitto(daemons.folder) as broker:
            (node,) = serve_nodes(daemons, 1, HPD_MQTT_URL=broker.url)
            Loop(daemons).running(world=2)
            time.sleep(5)
            sizes.append(
                [psutil.Process(pid).memory_info().rss / MIB for pid in (node.status()["pid"], node.pid)]
            )
    daemon, keeper = map(statistics.median, zip(*sizes, strict=True))
    show("daemon + keeper", f"{daemon:.1f} + {keeper:.1f} = {daemon + keeper:.1f} MiB", "must 60, aim 50")


if __name__ == "__main__":
    contest.choose(__doc__, [kills, memory])
