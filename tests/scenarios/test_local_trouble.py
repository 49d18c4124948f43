"""What the node lacks never hangs the daemon, and is never a rank's fault."""

import os
import signal
import subprocess
import time

import psutil
import pytest

from tests.jobs import LOOP, Loop
from tests.support import HPDAEMON, lacking, program, wait_for

# It fails once it is told to, and succeeds in the next generation.
FAILS_ONCE = 'touch up; until [ -e fail ]; do sleep 0.02; done; echo "generation $HPDAEMON_GENERATION"'
FAILS_ONCE = ("--max-restarts", 1, "--no-python", "sh", "-c", f"{FAILS_ONCE}; [ $HPDAEMON_GENERATION = 1 ]")

HARM = {
    "full": "cat /dev/zero > {0}/filler; true",
    "read-only": "mount --bind -o ro {0} {0}",
    "cleaned": "rm -r {0}/*",
}


def on_own_disk(daemons, folder, *words, before="true", **options):
    """`hpdaemon run`, with a small tmpfs on the folder that only it sees."""
    if os.geteuid() != 0:
        lacking("a private mount needs root")
    mount = (
        f'mkdir -p {folder} && mount -t tmpfs -o size=4m tmpfs {folder} && {{ {before}; }} 2>&-; exec "$@"'
    )
    command = [program("unshare"), "--mount", "sh", "-c", mount, "sh", *HPDAEMON, "run", *map(str, words)]
    return daemons.start(command, **options)


def fork_server(daemon):
    (server,) = (
        each for each in psutil.Process(daemon.pid).children() if "forkserver.server" in each.cmdline()
    )
    return server


def troubles(daemon):
    return " ".join(event["summary"] for event in daemon.events("local_trouble"))


@pytest.mark.parametrize("harm", HARM)
@pytest.mark.parametrize("place", ["/dev/shm", "tmp", "state-node"])
def test_a_disk_that_fails_under_a_job_costs_no_restart(daemons, place, harm):
    folder = daemons.folder / place
    daemon = on_own_disk(daemons, folder, "--tee", 1, *FAILS_ONCE, HPD_BACKOFF=0)
    wait_for((daemons.folder / "up").exists)
    enter = [program("nsenter"), "--mount", "--target", str(daemon.pid)]
    subprocess.run([*enter, "sh", "-c", HARM[harm].format(folder)], check=True, stderr=subprocess.DEVNULL)
    (daemons.folder / "fail").touch()
    assert "generation 1" in daemon.succeeds().stdout
    assert len(daemon.events("incident")) == 1
    assert "Traceback" not in daemon.stderr
    if harm != "cleaned" and place != "state-node":
        assert str(folder) in troubles(daemon)


@pytest.mark.parametrize(
    ("place", "harm", "event"),
    [("/dev/shm", "full", "local_trouble"), ("state-node", "read-only", "state_not_saved")],
)
def test_a_disk_that_has_failed_before_the_job_is_named_and_the_job_runs(daemons, place, harm, event):
    folder = daemons.folder / place
    daemon = on_own_disk(daemons, folder, "--no-python", "echo", "ran", before=HARM[harm].format(folder))
    assert daemon.succeeds().stdout == "ran\n"
    assert str(folder) in daemon.event(event)["summary"]


def test_an_allowance_holds_in_a_shared_memory_that_has_been_cleaned(daemons):
    script = """
        import os, shutil, time, hpdaemon
        hpdaemon.step()
        shutil.rmtree(os.path.dirname(os.environ["HPDAEMON_PAGE"]))
        with hpdaemon.allow("save", 600):
            time.sleep(5)
        os._exit(0)
    """
    assert daemons.run(daemons.script(script), HPD_HANG_TIMEOUT=2).succeeds().events("incident") == []


def test_too_few_descriptors_end_the_job_with_their_name_and_no_incident(daemons):
    words = ["--nproc-per-node", "16", "--max-restarts", "3", "--no-python", "true"]
    daemon = daemons.start([program("prlimit"), "--nofile=32", *HPDAEMON, "run", *words])
    assert daemon.wait() == 1
    assert "Too many open files. Raise `ulimit -n`." in daemon.event("job_finished")["reason"]
    assert daemon.events("incident") == []


def test_a_low_soft_limit_of_descriptors_binds_the_ranks_but_not_the_daemon(daemons):
    words = ["--nproc-per-node", "16", "--no-python", "sh", "-c", "ulimit -n"]
    daemon = daemons.start([program("prlimit"), "--nofile=32:", *HPDAEMON, "run", *words])
    assert daemon.succeeds().stdout == "32\n" * 16


def test_closed_streams_do_not_turn_success_into_failure(daemons):
    words = ["--no-python", "sh", "-c", "echo out && echo err >&2"]
    daemons.start(["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh", *HPDAEMON, "run", *words]).succeeds()


def test_a_slow_reader_gets_teed_output_until_a_stop_signal_comes(daemons):
    daemon = daemons.run("--tee", 1, "--no-python", "seq", 3_000_000, stdout=subprocess.PIPE)

    def read_a_little():
        return os.read(daemon.process.stdout.fileno(), 1024) and daemon.process.poll()

    began = time.monotonic()
    wait_for(
        lambda: read_a_little() is None and daemon.events("job_finished") and time.monotonic() > began + 6
    )
    daemon.signal(signal.SIGTERM)
    wait_for(lambda: read_a_little() is not None, timeout=30)
    daemon.process.stdout.close()


def test_no_secret_reaches_the_processes_that_check_the_flags(daemons):
    wrapper = daemons.folder / daemons.script(f'#!/bin/sh\nenv >> seen\nexec {HPDAEMON[0]} "$@"\n', "python")
    wrapper.chmod(0o755)
    secret = {"HPD_CLUSTER_SECRET": "correct horse", "HPD_WARM_START": "false"}
    daemons.run("-m", "this", PYTHON_EXEC=wrapper, **secret).succeeds()
    seen = (daemons.folder / "seen").read_text()
    assert (seen.count("TEST_MARK="), "correct horse" in seen) == (2, False)


def test_a_command_line_of_a_megabyte_reaches_the_rank(daemons):
    script = daemons.script("import sys\nprint(sum(map(len, sys.argv[1:])))")
    assert daemons.run(script, *["é" * 50_000] * 10).succeeds().stdout == "500000\n"


def test_a_stuck_preload_is_named_and_the_ranks_start_cold(daemons):
    daemons.script("import time\nopen('importing', 'w').close()\ntime.sleep(300)", "stuck.py")
    script = daemons.script("print('ran')")
    waiting = daemons.run(script, HPD_PRELOAD="stuck", node="other")
    wait_for((daemons.folder / "importing").exists)
    waiting.signal(signal.SIGTERM)
    assert waiting.wait(20) == 143

    daemon = daemons.run(script, HPD_PRELOAD="stuck", HPD_PRELOAD_TIMEOUT="8s")
    assert daemon.succeeds().stdout == "ran\n"
    assert "importing stuck made no progress for 8 s" in daemon.event("cold_start")["reason"]


def test_a_stopped_fork_server_is_continued_and_the_job_restarts_warm(daemons):
    daemon, loop = daemons.run("--nproc-per-node", 2, "--max-restarts", 1, LOOP), Loop(daemons)
    ranks = loop.running(world=2)
    fork_server(daemon).suspend()
    os.kill(ranks[1]["pid"], signal.SIGKILL)
    assert daemon.event("generation_started", generation=1)["start"] == "warm"
    assert daemon.event("incident")["culprits"] == [1]
    assert "SIGCONT" in troubles(daemon)


def test_a_fork_server_that_no_signal_wakes_is_replaced_once_its_ranks_are_gone(daemons):
    daemon = daemons.run(*FAILS_ONCE, HPD_BACKOFF=0)
    wait_for((daemons.folder / "up").exists)
    seize = "import ctypes, sys; p = ctypes.CDLL(None).ptrace; print(p(16, int(sys.argv[1]), 0, 0)); input()"
    command = [HPDAEMON[0], "-u", "-c", seize, str(fork_server(daemon).pid)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as debugger:
        if debugger.stdout.readline() != b"0\n":
            lacking("ptrace is not allowed")
        (daemons.folder / "fail").touch()
        assert daemon.succeeds().event("incident")["evidence"]["exit_code"] == 1
        debugger.kill()
    assert "does not answer" in troubles(daemon)
