"""What a real daemon does about its devices: Xids from the stand-in for NVML, and rounds outside training."""

import pytest

from tests.daemons import alive
from tests.health.driver import Driver
from tests.support import wait_for

# Each rank is a shell, and the process that stands for its training is that shell's child.
SHELLS = (
    *("--nproc-per-node", 2, "--max-restarts", 3, "--no-python", "sh", "-c"),
    "(until [ -e done ]; do sleep 0.05; done) & ln -s $! pid-$RANK; wait",
)

ENDLESS = "ln -sfn $$ round; exec tail --pid=$HPDAEMON_PARENT -f /dev/null"


@pytest.fixture
def driver(tmp_path):
    return Driver(tmp_path)


def pid_in(link):
    return wait_for(link.is_symlink) and int(str(link.readlink()))


def reading(daemon, **values):
    def found():
        return any(values.items() <= event["values"].items() for event in daemon.events("metrics"))

    wait_for(found, lambda: f"{values}:\n{daemon.stderr[-2000:]}")


@pytest.mark.parametrize("listed", [True, False])
def test_a_fatal_xid_is_one_device_incident_and_quarantines_the_node(daemons, driver, listed):
    daemon = daemons.run(*SHELLS, HPD_HEALTH_INTERVAL="50ms", **driver.environment)
    pid = pid_in(daemons.folder / "pid-1")
    driver.set("pid", pid if listed else 1)  # in a container, the host's number is some other process's
    driver.set("xid", 31)
    assert daemon.event("device_fault")["level"] == "warning"
    driver.set("xid", 79)
    assert daemon.wait() == 86
    (incident,) = daemon.events("incident")
    assert (incident["cause"], incident["culprits"]) == ("device", [1] * listed)
    assert incident["evidence"] == {"device": 1, "uuid": "GPU-1", "xid": 79}
    assert (len(daemon.events("generation_started")), len(daemon.events("node_quarantined"))) == (1, 1)
    refused = daemons.run("--no-python", "true")
    assert (refused.wait(), "fallen off the bus" in refused.stderr) == (86, True)


@pytest.mark.parametrize("why", ["it is on another device", "the driver lets it finish"])
def test_a_job_runs_to_its_end_and_then_the_node_is_quarantined(daemons, driver, why):
    daemon = daemons.run(*SHELLS[2:], HPD_HEALTH_INTERVAL="50ms", **driver.environment)
    elsewhere = why == "it is on another device"
    driver.set("pid_on_0" if elsewhere else "pid", pid_in(daemons.folder / "pid-0"))
    reading(daemon, **{f"gpu{int(not elsewhere)}_processes": 1})
    if elsewhere:
        driver.set("xid", 48)
    else:
        driver.set("action", 4)
        driver.set("recovery", 1)
    assert daemon.event("device_fault")["level"] == "error"
    assert daemon.status()["state"] == "running"
    (daemons.folder / "done").touch()
    assert daemon.succeeds().events("incident") == []
    assert "GPU 1" in daemon.event("node_quarantined")["reason"]
    assert daemons.run("--no-python", "true").wait() == 86


def test_a_gpu_that_needed_a_reset_before_ends_a_job_only_once_a_rank_is_seen_on_it(daemons, driver):
    driver.set("recovery", 1)
    driver.set("action", 1)
    daemon = daemons.run(*SHELLS, HPD_HEALTH_INTERVAL="50ms", **driver.environment)
    assert daemon.event("device_fault")["level"] == "error"
    driver.set("pid_on_0", pid_in(daemons.folder / "pid-0"))
    reading(daemon, gpu0_processes=1)
    assert daemon.status()["state"] == "running"

    driver.set("pid", pid_in(daemons.folder / "pid-1"))
    assert (daemon.wait(), daemon.event("incident")["culprits"]) == (86, [1])


def test_an_idle_nodes_quarantine_survives_the_death_of_its_daemon(daemons, driver):
    driver.set("xid", 95)
    first = daemons.serve(HPD_HEALTH_INTERVAL="50ms", **driver.environment)
    first.event("node_quarantined")
    assert first.status()["state"] == "quarantined"
    first.process.kill()
    second = daemons.serve(HPD_COMMAND="--no-python true")
    assert "Xid 95" in second.event("job_refused")["reason"]


@pytest.fixture
def python(tmp_path):
    def write(body):
        path = tmp_path / "python"
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)
        return path

    return write


def test_idle_rounds_leave_a_gpu_in_use_alone_and_raise_one_alert_if_they_keep_failing(
    daemons, driver, python
):
    driver.set("pid", 4321)
    failing = python("echo no torch here; exit 1")
    daemon = daemons.serve(HPD_STRESS_IDLE_EVERY="10ms", PYTHON_EXEC=failing, **driver.environment)
    assert "4321" in daemon.event("stress_round_skipped")["summary"]
    assert daemon.events("stress_round") == []
    driver.set("pid", 0)
    wait_for(lambda: len(daemon.events("stress_round", verdict="inconclusive")) > 3)
    (alert,) = daemon.events("stress_inconclusive")
    assert "no torch here" in alert["summary"]


def test_a_quarantined_node_leaves_its_gpus_free_for_a_reset_and_watches_them_again_once_released(
    daemons, driver, python
):
    def host_readings():
        return sum("host_shm_free_bytes" in event["values"] for event in daemon.events("metrics"))

    def stays_closed():
        enough = host_readings() + 10
        while host_readings() < enough:
            assert daemon.process.poll() is None
            assert (driver.users(), alive(pid_in(daemons.folder / "round"))) == ([], False)

    driver.set("recovery", 1)
    rounds = {"HPD_STRESS_IDLE_EVERY": "10ms", "PYTHON_EXEC": python(ENDLESS)}
    daemon = daemons.serve(HPD_HEALTH_INTERVAL="50ms", **rounds, **driver.environment)
    first = pid_in(daemons.folder / "round")
    reading(daemon, gpu1_recovery_action=0)
    driver.set("action", 1)
    daemon.event("node_quarantined")
    wait_for(lambda: not driver.users() and not alive(first))
    stays_closed()

    driver.set("action", 0)
    daemon.ctl("release", "it was reset")
    driver.set("xid", 31)
    wait_for(lambda: "Xid 31" in daemon.events("device_fault")[-1]["summary"])
    wait_for(lambda: pid_in(daemons.folder / "round") != first)
    assert driver.users()
    daemon.ctl("quarantine", "to reset it by hand")
    stays_closed()


@pytest.mark.parametrize("whose", ["its own", "another daemon's"])
def test_an_idle_round_gives_way_to_a_job(daemons, python, whose):
    (daemons.folder / "done").touch()
    job = "--no-python sh -c 'until [ -e done ]; do sleep 0.05; done'"
    endless = python(ENDLESS)
    daemon = daemons.serve(HPD_COMMAND=job, HPD_STRESS_IDLE_EVERY="10ms", PYTHON_EXEC=endless)
    pid = pid_in(daemons.folder / "round")
    daemon.event("job_finished")
    (daemons.folder / "done").unlink()
    if whose == "its own":
        daemon.ctl("start")
        wait_for(lambda: len(daemon.events("generation_started")) == 2)
        assert not alive(pid)
    else:
        daemons.run("--no-python", "sleep", "300")
        wait_for(lambda: not alive(pid), "the round to end")
    assert daemon.events("stress_round") == []


def test_corruption_before_a_job_keeps_it_from_starting(daemons):
    variables = {"HPD_STRESS_BEFORE_JOB": 1, "HPD_STRESS_EXIT_ON_SDC": 1, "HPD_STRESS_INJECT": "compute"}
    daemon = daemons.run("--no-python", "echo", "ran", **variables)
    assert (daemon.wait(), daemon.stdout) == (86, "")
    told = [event["event"] for event in daemon.events() if event["level"] != "info"]
    assert told[:3] == ["stress_injector_armed", "stress_round", "node_quarantined"]
    assert "silent data corruption on cpu" in daemon.stderr
