"""`hpdaemon.State` in real jobs: whatever happens, they end with the weights of an undisturbed run."""

import contextlib
import signal
import sys

import pytest

from tests.daemons import SCRIPTS, Daemons
from tests.jobs import Etcd
from tests.memories import snapshot_memory
from tests.support import free_port, wait_for

SCRIPT = SCRIPTS / "resumes.py"
THREE = ("--standalone", "--nproc-per-node", 3)
DURABLE = {"HPD_SNAPSHOT_DIR": "copies", "HPD_SNAPSHOT_INTERVAL": 0}
ROUNDS = {"HPD_STRESS_INTERVAL": 3, "HPD_STRESS_EXIT_ON_SDC": "true", "HPD_STRESS_TIME_BUDGET": 0.02}


def final(daemon):
    (line,) = (line for line in daemon.stdout.splitlines() if "final" in line)
    return line


def restores(daemon):
    return [(event["step"], event["source"]) for event in daemon.events("state_restored")]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    with contextlib.closing(Daemons(tmp_path_factory.mktemp("undisturbed"))) as daemons:
        return final(daemons.run(*THREE, SCRIPT).succeeds())


def test_a_kill_a_kill_within_a_save_and_an_exception_each_cost_two_steps_at_most(daemons, undisturbed):
    job = daemons.run(*THREE, "--max-restarts", 3, SCRIPT, MISHAPS="kill:1:3 tear:0:6 raise:2:9").succeeds()
    assert final(job) == undisturbed
    # A rank that is stopped at once may not have finished the snapshot before.
    for (step, source), failed in zip(restores(job), (3, 6, 9), strict=True):
        assert (source, failed - step) in (("memory", 1), ("memory", 2))
    assert [event["culprits"] for event in job.events("incident")] == [[1], [0], [2]]
    assert job.events("resume_not_exact") == []


def test_after_corruption_and_a_release_the_same_command_resumes_from_the_verified_copy(daemons, undisturbed):
    first = daemons.run(*THREE, SCRIPT, HPD_STRESS_INJECT="compute,rank=1,step=8", **DURABLE | ROUNDS)
    assert first.wait() == 86, first.stderr
    first.ctl("release")
    second = daemons.run(*THREE, SCRIPT, **DURABLE | ROUNDS).succeeds()
    assert second.event("rolled_back")["discarded_steps"] == [6, 9]
    assert restores(second) == [(5, "disk")]
    assert second.event("first_step")["resumed_from"] == 5  # from which goodput counts the lost steps
    assert final(second) == undisturbed


def test_corruption_on_one_node_of_an_elastic_job_with_a_spare_ends_with_the_clean_weights(
    daemons, undisturbed
):
    with Etcd(daemons.folder) as etcd:
        flags = [
            "--rdzv-backend",
            "etcd",
            "--rdzv-endpoint",
            etcd.endpoint,
            "--rdzv-id",
            "j",
            "--nnodes",
            "2:2",
        ]
        given = {"HPD_STRESS_INJECT": "compute,rank=2,step=8,generation=0", "MISHAPS": "pause:0:1"}

        def start(node, ranks):
            words = [*flags, "--nproc-per-node", ranks, "--shutdown-timeout", 90, SCRIPT]
            return daemons.run(*words, node=node, OMP_NUM_THREADS=1, **DURABLE | ROUNDS | given)

        healthy = start("healthy", 2)
        healthy.event("waiting")
        faulty = start("faulty", 1)
        faulty.event("generation_started")
        spare = start("spare", 1)
        spare.event("spare")
        (daemons.folder / "go").touch()
        assert [node.wait() for node in (healthy, faulty, spare)] == [0, 86, 0]
    assert [(event["cause"], event["culprits"]) for event in healthy.events("incident")] == [("sdc", [2])]
    assert healthy.event("rolled_back")["discarded_steps"] == [6, 9]
    assert final(healthy) == undisturbed
    assert len(list(daemons.folder.glob("copies/*/step-00000012-*"))) == 1  # written by two nodes


def test_sigterm_writes_a_copy_with_a_daemon_and_without_and_each_finds_the_other_s(daemons):
    def paused(step):
        wait_for((daemons.folder / f"pause:0:{step}").exists, f"step {step}", 120)

    given = DURABLE | {"MISHAPS": "pause:0:4 pause:0:7 pause:0:9"}
    alone = {"RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    plain = daemons.start([sys.executable, SCRIPT], **given | alone)
    paused(4)
    plain.signal(signal.SIGTERM)
    assert plain.wait() == -signal.SIGTERM
    assert len(list(daemons.folder.glob("copies/*/step-00000004-*"))) == 1, plain.stderr

    service = daemons.serve(HPD_COMMAND=f"--standalone {SCRIPT}", **given)
    paused(7)
    service.event("state_restored")  # a rank's event reaches the log after the rank has gone on
    assert restores(service) == [(4, "disk")]
    assert sum(size > 0 for size in snapshot_memory(service.pid)) == 2
    service.ctl("stop")
    service.event("job_finished")
    assert [event["saved_step"] for event in service.events("state_copied")] == [7]
    wait_for(lambda: not snapshot_memory(service.pid), "the daemon to free the job's memory")

    service.ctl("start")
    paused(9)
    service.signal(signal.SIGTERM)
    assert [event["saved_step"] for event in service.succeeds().events("state_copied")] == [7, 9]


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_second_training_in_one_job_does_not_take_the_state_of_the_first(daemons, wrapped):
    script = daemons.script("""
        import sys, torch, hpdaemon

        for lr in map(float, sys.argv[1:]):
            model = torch.nn.Linear(2, 2)
            state = hpdaemon.State(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=lr))
            print(state.restore())
            state.save(1)
    """)
    stages = f"{sys.executable} {script} 0.1 0.1 && {sys.executable} {script} 0.5"
    job = daemons.run(
        "--standalone", *(["--no-python", "sh", "-c", stages] if wrapped else [script, 0.1, 0.1, 0.5])
    )
    assert (job.wait(), job.stdout.split()) == (1, ["0", "1"])
    assert "optimizer.param_groups.0.lr was 0.1 and is 0.5. A job has one state" in job.stderr


def test_a_job_that_ends_on_nan_says_so_in_its_last_line(daemons):
    script = daemons.script("""
        import torch, hpdaemon

        state = hpdaemon.State(model=(model := torch.nn.Linear(2, 2)))
        state.save(state.restore() + 1)
        model.weight.data.fill_(torch.nan)
        state.save(2)
    """)
    job = daemons.run("--standalone", script, **DURABLE).succeeds()
    assert job.event("job_finished")["reason"].endswith("But the final state is not finite.")
