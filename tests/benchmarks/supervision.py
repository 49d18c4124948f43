"""One node beside torchrun: restarts, launch, memory and the cost to a step."""

import json
import statistics
import time

import psutil

from hpdaemon import processes
from tests.benchmarks import contest
from tests.benchmarks.contest import MIB, arena, first_steps, launch, rank_kills, show
from tests.brokers import Aggregator, Mosquitto
from tests.jobs import LOOP, Loop
from tests.support import wait_for

FLAGS = ("--standalone", "--nproc-per-node", 2, "--max-restarts", 1000)

TEN_MS_STEPS = """
    import json, sys, time
    import torch, torch.distributed as dist

    if reporting := sys.argv[1] == "hpdaemon":
        import hpdaemon
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    marks = []
    for step in range(int(sys.argv[2])):
        marks.append(time.perf_counter())
        # On the thread's own clock, so that time given to the daemon makes the step longer.
        until = time.thread_time() + 0.009
        while time.thread_time() < until:
            pass
        loss = model(torch.ones(4, 8)).sum()
        loss.backward()
        optimizer.step()
        if reporting:
            hpdaemon.report(loss=loss)
    if dist.get_rank() == 0:
        print(json.dumps([(b - a) / 20 for a, b in zip(marks[20::20], marks[40::20])]))
    dist.destroy_process_group()
    time.sleep(0.1)  # gloo's threads outlive the group, and abort the process if they are busy as it ends
"""

FLOOD = """
    import os, sys, time
    import hpdaemon
    from hpdaemon import runtime

    for part in range(10):
        for index in range(int(sys.argv[1]) // 10):
            hpdaemon.report(index=index)
            if index % 1000 == 999:
                runtime.current().flush()  # so that none is dropped
        runtime.current().flush()
        print(part)
        while not os.path.exists(f"go-{part}"):
            time.sleep(0.01)
"""


def restart(quick):
    """Rank SIGKILL to the next step of both ranks"""
    seconds = {}
    for launcher, count in (("torchrun", 2 if quick else 10), ("hpdaemon", 5 if quick else 40)):
        with arena() as daemons:
            launch(daemons, launcher, *FLAGS, LOOP)
            loop = Loop(daemons)
            seconds[launcher] = [took for took, _ in rank_kills(loop, first_steps(loop, 2), count)]
    contest.speedup(seconds, "must 10x, aim 25x")


def start(quick):
    """Launch to the first step, and memory two seconds later, with MQTT on"""
    seconds, rss, pss = ({name: [] for name in contest.LAUNCHERS} for _ in range(3))
    for _ in range(1 if quick else 5):
        for launcher in contest.LAUNCHERS:
            with arena() as daemons, Mosquitto(daemons.folder) as broker:
                began = time.monotonic()
                agent = launch(daemons, launcher, *FLAGS, LOOP, HPD_MQTT_URL=broker.url)
                seconds[launcher].append(max(step["at"] for step in first_steps(Loop(daemons), 2)) - began)
                time.sleep(2)
                rss[launcher].append(psutil.Process(agent.pid).memory_info().rss / MIB)
                pss[launcher].append(contest.tree_pss(agent.pid) / MIB)
    for launcher, times in seconds.items():
        show(launcher, contest.spread(times))
    ratio = statistics.median(seconds["hpdaemon"]) / statistics.median(seconds["torchrun"])
    show("hpdaemon / torchrun", f"{ratio:.2f}x", "must 1x, aim 0.7x")
    for label, sizes, target in (("RSS", rss, "must 70, aim 50"), ("PSS of the tree", pss, "must be less")):
        ours, theirs = (statistics.median(sizes[launcher]) for launcher in ("hpdaemon", "torchrun"))
        show(label, f"{ours:.1f} MiB; torchrun {theirs:.1f} MiB", target)


def overhead(quick):
    """Added time on a 10 ms DDP step with one report, with MQTT on: the median of pairs of runs"""
    for ranks, label in ((1, "1 rank"), (2, "2 ranks")):
        means = {name: [] for name in contest.LAUNCHERS}
        for pair in range(1 if quick else 11):  # in pairs, since a shared machine's speed drifts
            for launcher in sorted(contest.LAUNCHERS, reverse=pair % 2 == 1):
                with arena() as daemons, Mosquitto(daemons.folder) as broker:
                    words = daemons.script(TEN_MS_STEPS), launcher, 100 if quick else 500
                    flags = "--standalone", "--nproc-per-node", ranks
                    job = launch(
                        daemons, launcher, *flags, *words, HPD_MQTT_URL=broker.url, OMP_NUM_THREADS=1
                    )
                    means[launcher].append(statistics.median(json.loads(job.succeeds().stdout)))
        added = [ours / theirs - 1 for ours, theirs in zip(means["hpdaemon"], means["torchrun"], strict=True)]
        figure = f"{statistics.median(added):+.2%} ({min(added):+.1%} to {max(added):+.1%}, n={len(added)})"
        show(f"{label} on {psutil.cpu_count()} cores", figure, "must 1%, aim 0.3%")


def _footprint(pid):
    process = psutil.Process(pid)
    return f"{process.memory_info().rss / MIB:.1f} MiB, {process.num_fds()} descriptors"


def skewed(quick):
    """Restarts with ranks that start up to 0.3 s apart, and what they leave behind"""
    count = 10 if quick else 200
    with arena() as daemons, Mosquitto(daemons.folder) as broker:
        daemon = launch(daemons, "hpdaemon", *FLAGS, LOOP, LOOP_SKEW_S=0.3, HPD_MQTT_URL=broker.url)
        loop = Loop(daemons)
        generation = worked = 0
        for done, (_, ranks) in enumerate(rank_kills(loop, first_steps(loop, 2), count), 1):
            worked += {rank["generation"] for rank in ranks} == {generation + 1}
            generation = ranks[0]["generation"]
            if done in (count // 10, count // 2, count):
                parent = processes.descendants(daemon.pid)[0]
                show(f"after {done} restarts: the daemon", _footprint(daemon.pid), "flat")
                show(f"after {done} restarts: the fork server", _footprint(parent), "flat")
        show("the first restart worked", f"{worked} of {count}", "all")
        blamed = [incident["culprits"] for incident in loop.incidents()]
        right = sum(culprits == [1 - trial % 2] for trial, culprits in enumerate(blamed))
        show("incidents that name the killed rank", f"{right} of {len(blamed)}", "all")


def events(quick):
    """The daemon while a rank sends events as fast as they are taken, on to an aggregator"""
    count = 20_000 if quick else 1_000_000
    with (
        arena() as daemons,
        Mosquitto(daemons.folder) as broker,
        Aggregator(daemons.folder, broker.url),
    ):
        daemon = launch(daemons, "hpdaemon", daemons.script(FLOOD), count, HPD_MQTT_URL=broker.url)
        for part in range(10):
            wait_for(lambda part=part: str(part) in daemon.stdout, lambda: daemon.stderr, 300)
            if part in (0, 1, 4, 9):
                show(f"after {(part + 1) * count // 10:,} events", _footprint(daemon.pid), "flat")
            (daemons.folder / f"go-{part}").touch()
        with daemon.succeeds().event_log.open() as log:
            show("in the event log", f"{sum('index' in line for line in log):,} of {count:,}")


def idle(quick):
    """CPU of `hpdaemon serve` with no job, keeper included, with MQTT on"""
    with arena() as daemons, Mosquitto(daemons.folder) as broker:
        daemon = daemons.serve(HPD_MQTT_URL=broker.url)
        daemon.event("daemon_started")
        time.sleep(3)
        pids = daemon.pid, daemon.status()["pid"]
        before, period = sum(map(contest.cpu_seconds, pids)), 3 if quick else 30
        time.sleep(period)
        used = sum(map(contest.cpu_seconds, pids)) - before
        show(f"over {period} s", f"{used / period:.3%} of a core", "none")


if __name__ == "__main__":
    contest.choose(__doc__, [restart, start, overhead, skewed, events, idle])
