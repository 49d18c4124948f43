"""Whose state a run may resume from: array tasks, changed hyperparameters, and two live runs."""

import json
import os
import random
import shutil
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.optim import lr_scheduler

from hpdaemon.protocol.saved_state import RestoreRecord, Setup, job_folder
from hpdaemon.snapshots import RefusedStateError, heartbeat, hyperparameters, runs
from hpdaemon.snapshots.agreement import Agreement
from hpdaemon.snapshots.contents import initial_states
from hpdaemon.snapshots.folder import copies_in
from hpdaemon.snapshots.ownership import Owner
from tests.snapshots.trainer import Box, Trainer, end_process, give_setup
from tests.support import wait_for

pytestmark = pytest.mark.slow


def run_to(last, **given):
    """The step at which the run began."""
    trainer = Trainer(**given).restore()
    began = trainer.step
    trainer.train_to(last)
    end_process()
    return began


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def root(tmp_path, monkeypatch):
    """HPD_SNAPSHOT_DIR, with no daemon."""
    monkeypatch.setenv("HPD_SNAPSHOT_DIR", str(tmp_path))
    monkeypatch.setattr(sys, "argv", ["train.py"])
    return tmp_path


@pytest.mark.parametrize("name", [None, "sweep"])
def test_each_array_task_resumes_its_own_state_under_any_job_id(root, monkeypatch, events, name):
    if name:
        monkeypatch.setenv("HPD_JOB", name)
    began = []
    for array, task, last in ((7, 0, 3), (7, 1, 2), (8, 0, 4), (8, 1, 4)):
        monkeypatch.setenv("SLURM_ARRAY_JOB_ID", str(array))
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", str(task))
        began.append(run_to(last, lr=0.01 * (task + 1)))
    assert began == [0, 0, 3, 2]
    assert events("job_changed") == events("nothing_to_train") == events("state_owner_unknown") == []


def as_released(root):
    for folder in root.glob("*/runs"):
        shutil.rmtree(folder)


def test_a_released_folder_opens_but_not_for_an_array_task_that_may_not_have_written_it(
    root, monkeypatch, events
):
    monkeypatch.setattr(sys, "argv", ["train.py", "--gpus", "1"])
    run_to(3)
    as_released(root)
    (released,) = root.iterdir()
    assert released.name == job_folder(None, sys.argv, os.getcwd())
    with monkeypatch.context() as patch:
        patch.setenv("SLURM_ARRAY_TASK_ID", "1")
        assert [run_to(1), run_to(2)] == [0, 1]
    assert [event["path"] for event in events("state_owner_unknown")] == [str(released)]
    assert run_to(4, lr=0.5) == 3


@pytest.mark.parametrize("where", ["command", "name"])
def test_released_folders_whose_tasks_were_told_apart_by_their_number_are_found(root, monkeypatch, where):
    def run(task, last):
        if where == "name":
            monkeypatch.setenv("HPD_JOB", f"sweep-{task}")
        else:
            monkeypatch.setattr(sys, "argv", ["train.py", "--gpus", "1", f"--fold={task}"])
        return run_to(last)

    assert [run(0, 2), run(1, 3)] == [0, 0]
    as_released(root)
    for task, last, began in ((0, 4, 2), (1, 5, 3), (1, 6, 5), (2, 1, 0)):
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", str(task))
        assert run(task, last) == began


def test_a_new_run_with_other_hyperparameters_is_refused_and_changes_nothing(tmp_path, events):
    give_setup(tmp_path)
    run_to(0, lr=0.5)  # it saved nothing, so it does not count
    run_to(3)
    before = contents(tmp_path)
    for _ in range(2):
        with pytest.raises(RefusedStateError, match=r"param_groups\.0\.lr was 0\.001 and is 0\.05.*HPD_JOB"):
            run_to(4, lr=0.05)
    assert contents(tmp_path) == before
    assert run_to(4) == 3  # although the scheduler has lowered the saved rate
    shutil.rmtree(tmp_path / "runs")
    assert run_to(5, lr=0.05) == 4
    assert events("job_changed") == []


def test_a_script_that_has_loaded_its_own_checkpoint_is_not_refused(tmp_path, events):
    give_setup(tmp_path)
    first = Trainer().restore().train_to(3)
    end_process()
    again = Trainer()
    again.optimizer.load_state_dict(first.optimizer.state_dict())
    assert again.restore().step == 3
    assert "the script has loaded state of its own" in events("job_changed")[0]["summary"]


def test_a_named_job_resumes_with_a_warning_each_time_and_a_restart_with_none(tmp_path, events):
    give_setup(tmp_path, named=True)
    assert [run_to(1), run_to(2, lr=0.05), run_to(3, lr=0.05), run_to(4)] == [0, 1, 2, 3]
    assert ["optimizer.param_groups.0.lr" in event["changed"] for event in events("job_changed")] == [
        True
    ] * 2
    give_setup(tmp_path, run="one")
    assert [run_to(5), run_to(6, lr=0.002), run_to(6)] == [4, 5, 6]
    assert (len(events("job_changed")), events("nothing_to_train")) == (2, [])


def test_a_changed_script_and_a_run_with_nothing_to_do_resume_with_a_warning(tmp_path, monkeypatch, events):
    monkeypatch.setattr(
        sys.modules["__main__"], "__file__", str(script := tmp_path / "train.py"), raising=False
    )
    give_setup(tmp_path / "job")
    script.write_text("one")
    run_to(2)
    script.write_text("two")
    assert [run_to(3), run_to(3)] == [2, 3]
    assert [event["changed"] for event in events("job_changed")] == [["script"]]
    assert [event["step"] for event in events("nothing_to_train")] == [3]
    monkeypatch.setattr(sys, "argv", [*sys.argv, "--seed=2"])  # as a wrapper may, under --no-python
    assert run_to(4) == 3
    assert events("job_changed")[-1]["changed"] == ["command"]


def test_objects_that_have_been_trained_in_this_process_are_restored_again(tmp_path):
    give_setup(tmp_path)
    assert Trainer().restore().train_to(3).restore().step == 3


def values_of(config=(), kind=torch.optim.AdamW, milestones=(2, 5), start_factor=0.5, **options):
    optimizer = kind(torch.nn.Linear(2, 2).parameters(), **options)
    parts = [lr_scheduler.LinearLR(optimizer, start_factor), lr_scheduler.MultiStepLR(optimizer, milestones)]
    noise = {"seed": random.randrange(99), "startTime": 5, "t": time.time(), "where": f"/tmp/{uuid.uuid4()}"}
    noise |= {"x": random.random(), "key": uuid.uuid4().hex, "order": random.sample(range(20), 20)}
    objects = {"optimizer": optimizer, "scheduler": lr_scheduler.SequentialLR(optimizer, parts, [1])}
    objects["config"] = Box({"batch": 8, "activation": "gelu", "w": torch.rand(()), **noise, **dict(config)})
    return json.loads(json.dumps(hyperparameters.of(objects, initial_states(objects))))


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"betas": (0.9, 0.95)}, "optimizer.param_groups.0.betas"),
        ({"lr": torch.tensor(0.25)}, "optimizer.param_groups.0.lr"),
        ({"kind": torch.optim.Adam}, "optimizer"),
        ({"milestones": (2, 6)}, "scheduler._schedulers.1.milestones"),
        ({"start_factor": 0.1}, "scheduler._schedulers.0.start_factor"),
        ({"config": {"batch": 16}}, "config.batch"),
        ({"config": {"activation": "relu"}}, "config.activation"),
    ],
)
def test_a_changed_setting_is_named(change, name):
    assert name in hyperparameters.differences(values_of(), values_of(**change))


def test_seeds_paths_times_weights_and_new_options_are_no_change():
    now = values_of({"batch": 8.0, "startTime": 6, "new": 1}, foreach=True)
    assert hyperparameters.differences(values_of(), now) == {}


@pytest.fixture
def other_run(tmp_path, monkeypatch):
    """Starts rank 0's part of another run in the folder `job`."""
    for name, seconds in {"EVERY_S": 0.02, "STALLED_S": 0.3, "STOPPING_S": 0.1, "SILENT_S": 30.0}.items():
        monkeypatch.setattr(heartbeat, name, seconds)
    owners = []

    def start(run):
        owners.append(owner := Owner(Setup(None, 0.0, 2, run=run), Agreement(), {}, restarted=False))
        owner.claim(tmp_path / "job")
        return owner

    give_setup(tmp_path / "job", run="ours")
    yield start
    for owner in owners:
        owner.stop(ended=True)


def test_a_run_that_is_training_keeps_its_folder_and_a_stalled_one_loses_it_aloud(other_run, events):
    other, stalls = other_run("theirs"), threading.Event()

    def train():
        while not stalls.wait(0.005):
            other.heartbeat.saves += 1

    with ThreadPoolExecutor() as pool, pytest.MonkeyPatch.context() as patch:
        patch.setattr(heartbeat, "STALLED_S", 60.0)
        pool.submit(train)
        try:
            with pytest.raises(RefusedStateError, match=r"Another run of this job is alive.*HPD_JOB"):
                Trainer().restore()
        finally:
            stalls.set()
    assert events("state_folder_lost") == []
    heartbeat.STOPPING_S = 60.0
    Trainer().restore()
    assert events("state_folder_in_use")
    wait_for(lambda: events("state_folder_lost"))


def test_of_two_runs_that_start_at_once_one_is_refused(other_run, monkeypatch):
    monkeypatch.setattr(heartbeat, "WATCH_S", 0.1)
    both_have_looked, add = threading.Barrier(2, timeout=60), runs.add
    monkeypatch.setattr(runs, "add", lambda *arguments: (both_have_looked.wait(), add(*arguments))[1])
    with ThreadPoolExecutor() as pool:
        errors = [future.exception() for future in [pool.submit(other_run, run) for run in "ab"]]
    assert {type(error) for error in errors} == {type(None), RefusedStateError}


def test_a_run_that_loses_its_folder_while_it_stalls_writes_on_in_one_of_its_own(tmp_path, other_run, events):
    give_setup(tmp_path / "job", tmp_path / "memory", interval_s=1e-6, run="ours")
    heartbeat.STOPPING_S = 60.0
    trainer = Trainer().restore().train_to(2)
    other_run("theirs")
    own = Path(wait_for(lambda: events("state_folder_lost"))[0]["path"])
    wait_for(lambda: trainer.train_to(trainer.step + 1) and any(c.key.step > 2 for c in copies_in(own)))
    assert RestoreRecord.read(tmp_path / "memory").folder == str(own)
    assert all(copy.key.step <= 2 for copy in copies_in(tmp_path / "job"))
    assert Trainer().restore().step == trainer.step
    assert len(events("state_folder_lost")) == 1


@pytest.mark.parametrize("keeps_memory", [True, False])
def test_a_run_whose_folder_was_taken_restarts_from_its_own_line(tmp_path, monkeypatch, events, keeps_memory):
    monkeypatch.setattr(heartbeat, "SILENT_S", 0.1)
    unbroken = Trainer().train_to(8, save=False).weights()
    folder, memory = tmp_path / "job", tmp_path / "memory"
    give_setup(folder, run="a")
    run_to(2)
    give_setup(folder, memory, run="a")
    run_to(4)
    heartbeat.beat(folder, runs.all_in(folder)[1])  # as its ranks leave it when they crash

    give_setup(folder, run="b")
    theirs = Trainer().restore()
    assert theirs.step == 2
    theirs.model[0].weight.data.zero_()
    theirs.train_to(6)
    end_process()

    give_setup(folder, memory if keeps_memory else None, run="a")
    ours = Trainer().restore()
    assert (ours.step, ours.train_to(8).weights()) == (4 if keeps_memory else 2, unbroken)
    assert Trainer().restore().step == 8
    (lost,) = events("state_folder_lost")
    assert lost["path"].startswith(f"{folder}-run-")

    give_setup(folder, run="b")
    assert Trainer().restore().step == 6
    wait_for(lambda: events("state_folder_in_use"))
