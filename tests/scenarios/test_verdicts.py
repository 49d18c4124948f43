"""A verdict of corruption reaches the quarantine and the saved state, whatever second fault is in its way."""

import contextlib
import os
import signal

import pytest

from tests.daemons import SCRIPTS, Daemons
from tests.support import free_port, wait_for

SETTINGS = {
    "HPD_SNAPSHOT_DIR": "copies",
    "HPD_SNAPSHOT_INTERVAL": "1ms",
    "HPD_STRESS_INTERVAL": 3,
    "HPD_STRESS_EXIT_ON_SDC": "true",
    "HPD_STRESS_TIME_BUDGET": 0.02,
    "HPD_STRESS_INJECT": "compute,rank=1,step=7,generation=0",
    "HPD_NODE_TIMEOUT": 4,
    "OMP_NUM_THREADS": 1,
}

# Steps 7 and 8 are corrupt, and the round of step 9 finds that. Until then every step goes to disk.
GATED = f"""
    import glob, os, runpy, signal, time
    from _hpdaemon import runtime
    from _hpdaemon.stress import halting
    from hpdaemon.snapshots.copying import Copier

    copiers, is_due, record = [], Copier.is_due, halting.record
    Copier.is_due = lambda copier: copiers.append(copier) or is_due(copier)

    def until(condition):
        while not condition():
            time.sleep(0.01)

    def before_step(_):
        generation, step = os.environ["HPDAEMON_GENERATION"], runtime.current().step
        if generation == "0" and step:
            until(lambda: glob.glob(f"copies/*/step-{{step:08d}}-*") and not copiers[-1].copying)
        if (gate := f"{{generation}}-{{step + 1}}") in ("0-9", "1-11"):
            open(f"at-{{gate}}", "w").close()
            until(lambda: os.path.exists(f"pass-{{gate}}"))

    runtime.current().before_optimizer.append(before_step)
    if os.environ.get("FREEZE_IN_ROUND"):
        halting.record = lambda *given: (os.kill(os.getpid(), signal.SIGSTOP), record(*given))
    runpy.run_path({str(SCRIPTS / "resumes.py")!r})
"""


def final(daemon):
    return [line for line in daemon.stdout.splitlines() if "final" in line][-1]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    with contextlib.closing(Daemons(tmp_path_factory.mktemp("undisturbed"))) as daemons:
        return final(daemons.run("--standalone", "--nproc-per-node", 2, SCRIPTS / "resumes.py").succeeds())


class Cluster:
    """Node a leads, b is corrupt, and c is the spare. They are held before step 9."""

    def __init__(self, daemons, **settings):
        self._folder, port = daemons.folder, free_port()
        script = daemons.script(GATED)

        def start(node):
            flags = ["--nnodes", 2, "--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{port}"]
            flags += ["--rdzv-conf", f"is_host={int(node == 'a')}", "--local-addr", "127.0.0.1"]
            return daemons.run(*flags, script, node=node, **SETTINGS | settings)

        self.lead, self.faulty = start("a"), start("b")
        self.faulty.event("generation_started")
        self.spare = start("c")
        self.spare.event("spare")
        self.reaches("0-9")

    def reaches(self, gate):
        wait_for((self._folder / f"at-{gate}").exists, lambda: self.lead.stderr[-4000:], 120)

    def passes(self, gate):
        (self._folder / f"pass-{gate}").touch()

    def incidents(self):
        return [
            (each["cause"], each["generation"], each["culprit_nodes"])
            for each in self.lead.events("incident")
        ]


def test_with_the_culprit_s_daemon_frozen_its_rank_records_the_verdict(daemons, undisturbed):
    job = Cluster(daemons)
    job.faulty.signal(signal.SIGSTOP)
    job.passes("0-9")
    job.reaches("1-11")
    assert job.lead.event("rolled_back")["discarded_steps"] == [6, 9]
    assert "corruption on rank 1" in (daemons.folder / "state-b" / "quarantine.json").read_text()

    job.faulty.signal(signal.SIGCONT)
    assert job.faulty.wait() == 86
    assert len(job.faulty.events("node_quarantined")) == 1
    job.lead.event("incident", cause="sdc")
    job.passes("1-11")
    assert (job.lead.wait(), job.spare.wait()) == (0, 0)
    assert job.incidents() == [("node_lost", 0, ["b"]), ("sdc", 0, ["b"])]
    assert len(job.lead.events("generation_started")) == 2  # it had rolled back already
    assert final(job.lead) == undisturbed


def test_a_verdict_that_comes_after_the_restart_undoes_what_was_trained_since(daemons, undisturbed):
    job = Cluster(daemons, FREEZE_IN_ROUND=1)
    rank = job.faulty.status()["ranks"][0]["pid"]
    job.faulty.signal(signal.SIGSTOP)
    job.passes("0-9")
    job.reaches("1-11")
    assert job.lead.event("state_restored")["step"] == 8

    os.kill(rank, signal.SIGCONT)  # its daemon stays frozen, so only the folder tells
    assert (job.lead.wait(), job.spare.wait()) == (0, 0)
    assert [event["step"] for event in job.lead.events("state_restored")] == [8, 5]
    assert [cause for cause, *_ in job.incidents()] == ["node_lost"]
    assert final(job.lead) == undisturbed


def test_a_verdict_whose_event_is_dropped_is_no_crash(daemons):
    script = daemons.script(f"""
        import runpy
        from _hpdaemon import runtime

        runtime.current()._channel.send = lambda *_, **__: False
        runpy.run_path({str(SCRIPTS / "resumes.py")!r})
    """)
    job = daemons.run("--standalone", "--nproc-per-node", 2, "--max-restarts", 3, script, **SETTINGS)
    assert job.wait() == 86
    assert job.events("stress_round") == []
    assert [(event["cause"], event["culprits"]) for event in job.events("incident")] == [("sdc", [1])]
    assert len(job.events("node_quarantined")) == 1
    assert [path.name for path in daemons.folder.glob("copies/*/sdc-*")] == ["sdc-aic-step-9-era-1"]
