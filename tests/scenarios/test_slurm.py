"""Signals from a real Slurm of two nodes, in private namespaces."""

import json
import os
import shlex
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.daemons import SCRIPTS
from tests.support import HPDAEMON, lacking, program, wait_for

RUN = f"{shlex.join(HPDAEMON)} run --max-restarts 3"
STATIC = "--nnodes 2 --node-rank $SLURM_NODEID --master-addr n1"
C10D = "--nnodes 2 --rdzv-backend c10d --rdzv-endpoint n1 --rdzv-id job"
# Each node has its own state folder and event log.
NODE = """#!/bin/sh
export HPD_STATE_DIR=$PWD/state-$SLURMD_NODENAME HPD_EVENT_LOG=$PWD/$SLURMD_NODENAME.jsonl
export HPD_QUARANTINE_AFTER=1 GLOO_SOCKET_IFNAME=lo
"""


class Slurm:
    def __init__(self, folder, pid):
        self.folder = folder
        self._enter = ["nsenter", "--target", str(pid), "--ipc", "--mount", "--net", "--pid", "--uts"]

    def run(self, *words):
        environment = os.environ | {"SLURM_CONF": str(self.folder / "slurm" / "slurm.conf")}
        command = [*self._enter, *map(str, words)]
        return subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout

    def submit(self, batch_script, node_script, *flags):
        """The batch script runs `./node`."""
        for name, text in (("batch", f"#!/bin/sh\n{batch_script}\n"), ("node", f"{NODE}{node_script}\n")):
            (self.folder / name).write_text(text)
            (self.folder / name).chmod(0o755)
        where = ("--chdir", self.folder, "--output", self.folder / "output")
        return self.run("sbatch", "--parsable", *where, *flags, self.folder / "batch").strip()

    @property
    def output(self):
        return path.read_text() if (path := self.folder / "output").exists() else ""

    def printed(self, what, count):
        wait_for(lambda: self.output.count(what) >= count, lambda: f"{what}:\n{self.output[-4000:]}", 120)

    def events(self, name):
        lines = [line for log in self.folder.glob("n?.jsonl") for line in log.read_text().split("\n")[:-1]]
        return [event for event in map(json.loads, lines) if event["event"] == name]

    def endings(self, nodes):
        """Each node's exit code and reason."""

        def ended():
            events = self.events("job_finished") + self.events("job_left")
            return len(events) == nodes and [(event["exit_code"], event["reason"]) for event in events]

        return wait_for(ended, lambda: self.output[-4000:], 120)


@pytest.fixture
def slurm(tmp_path):
    for name in ("slurmctld", "slurmd", "sbatch", "munged", "ip", "nsenter"):
        program(name)
    if os.geteuid() != 0:
        lacking("Slurm needs root")
    command = [Path(__file__).parents[1] / "with-slurm.sh", "sh", "-c", "echo up; exec cat"]
    environment = os.environ | {
        "SLURM_DIR": str(tmp_path / "slurm"),
        "PATH": os.environ["PATH"] + ":/usr/sbin",
    }
    # It all ends when `cat` finds its input closed.
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as started:
        assert started.stdout.readline() == b"up\n"
        (unshare,) = psutil.Process(started.pid).children()
        yield Slurm(tmp_path, unshare.children()[0].pid)


@pytest.mark.parametrize(
    ("batch_script", "nodes", "flags", "targets"),
    [
        ("srun ./node", 2, STATIC, [[]]),  # every process gets the warning
        ("exec ./node", 1, "--nproc-per-node 2", [["--batch"], ["--full"]]),  # only the daemon does
    ],
    ids=["srun", "batch"],
)
def test_each_rank_gets_each_of_scancel_s_signals_once(slurm, batch_script, nodes, flags, targets):
    node_script = f"HPD_WARM_START=false exec {RUN} {flags} {SCRIPTS / 'signalled.py'}"
    job = slurm.submit(batch_script, node_script, "--nodes", nodes)
    slurm.printed("ready", 2)
    sent = []
    for target in targets:
        for name in ("SIGUSR1", "SIGUSR2"):
            slurm.run("scancel", "--signal", name, *target, job)
            sent.append(name)
            slurm.printed(f" {name}\n", 2 * sent.count(name))
    # Cancelling a job with steps can signal a step twice, so where there is a step, only that is cancelled.
    slurm.run("scancel", *([job] if nodes == 1 else ["--signal", "TERM", f"{job}.0"]))
    slurm.printed(" SIGTERM\n", 2)

    def stopping():
        folders = [slurm.folder / f"state-n{n}" for n in range(1, nodes + 1)]
        asked = [
            slurm.run("env", f"HPD_STATE_DIR={at}", *HPDAEMON, "ctl", "status", "--json") for at in folders
        ]
        return all(json.loads(status)["jobs"][0]["state"] == "stopping" for status in asked)

    wait_for(stopping)
    (slurm.folder / "done").touch()
    assert [code for code, _ in slurm.endings(nodes)] == [143] * nodes
    for rank in (0, 1):
        got = [line[2:] for line in slurm.output.splitlines() if line.startswith(f"{rank} SIG")]
        assert got == [*sent, "SIGTERM"]
    assert slurm.events("incident") == []


def test_a_time_limit_warning_ends_a_job_that_has_no_handler_with_its_last_copy(slurm):
    node_script = f"STEPS=9 MISHAPS='pause:0:5 pause:1:5' HPD_SNAPSHOT_DIR=copies exec {RUN} {C10D} "
    node_script += str(SCRIPTS / "resumes.py")
    job = slurm.submit("srun ./node", node_script, "--nodes", 2, "--time", 30, "--signal", "USR1@600")
    wait_for(lambda: len(list(slurm.folder.glob("pause:*"))) == 2, lambda: slurm.output[-4000:], 120)
    slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=9")  # Slurm looks every 30 s
    for code, reason in slurm.endings(2):
        assert (code, reason.startswith("Stopped by SIGUSR1")) == (138, True)
    assert slurm.events("incident") == slurm.events("node_quarantined") == []
    assert len(slurm.events("generation_started")) == 2
    wait_for(lambda: not slurm.run("squeue", "--noheader"))
    slurm.submit("srun ./node", node_script, "--nodes", 2)
    wait_for(lambda: slurm.events("state_restored"), lambda: slurm.output[-4000:], 120)
    assert slurm.events("state_restored")[0]["step"] in (4, 5)
