"""A folder that stalls, in one process. To open a FIFO blocks as a call on a hung mount does."""

import contextlib
import io
import os
import threading
import time

import pytest
import torch

import hpdaemon
from hpdaemon.snapshots import StateError, copying, folder_worker, parts, writing
from tests.snapshots.trainer import Trainer, end_process, give_setup
from tests.support import wait_for

pytestmark = pytest.mark.slow


TIMEOUT_S = 1.0


@pytest.fixture(autouse=True)
def short_timeouts(monkeypatch):
    copying.load_writer()
    monkeypatch.setattr(folder_worker, "SHORT_TIMEOUT_S", TIMEOUT_S)
    monkeypatch.setattr(folder_worker, "LONG_TIMEOUT_S", TIMEOUT_S)
    monkeypatch.setattr(copying, "WARN_AFTER_S", TIMEOUT_S)


@contextlib.contextmanager
def hanging(path):
    content = path.read_bytes()
    os.mkfifo(fifo := path.parents[2] / "fifo")
    os.link(fifo, link := path.parents[2] / "link")
    link.replace(path)
    try:
        yield
    finally:
        link.write_bytes(content)
        link.replace(path)
        with contextlib.suppress(OSError):  # nobody waits
            os.close(os.open(fifo, os.O_WRONLY | os.O_NONBLOCK))


@pytest.fixture
def folder(tmp_path):
    """It has a copy of step 2."""
    give_setup(tmp_path / "job")
    Trainer().restore().train_to(2)
    end_process()
    return tmp_path / "job"


def says(event, folder):
    return str(folder) in event["summary"] and "has not answered" in event["summary"]


def train_until(trainer, condition):
    wait_for(lambda: trainer.train_to(trainer.step + 1) and condition())


def test_a_stall_is_reported_once_training_goes_on_and_copies_resume_after_it(folder, tmp_path, events):
    give_setup(folder, tmp_path / "memory", interval_s=1e-6, keep=100)
    trainer = Trainer().restore()
    with hanging(next(folder.glob("step-*/copy.json"))):
        train_until(trainer, lambda: events("state_not_copied"))
        stalled_at = trainer.train_to(trainer.step + 20).step
        (event,) = events("state_not_copied")
    assert says(event, folder)
    train_until(trainer, lambda: events("state_copied")[-1]["saved_step"] > stalled_at)


def test_a_rank_ends_and_the_next_resumes_from_memory_while_the_folder_hangs(folder, tmp_path, events):
    unbroken = Trainer().train_to(9, save=False).weights()
    give_setup(folder, tmp_path / "memory", interval_s=1e-6, keep=100)
    trainer = Trainer().restore()
    with hanging(next(folder.glob("step-*/copy.json"))):
        trainer.train_to(6)
        trainer = Trainer().restore()
        assert (trainer.step, events("state_restored")[-1]["source"]) == (6, "memory")
        assert trainer.train_to(9).weights() == unbroken
        assert [says(e, folder) for e in events("state_not_copied") if "from memory" in e["summary"]] == [
            True
        ]
    train_until(trainer, lambda: list(folder.glob("step-*-era-3.*")))


@pytest.mark.parametrize("file", ["copy.json", "rank-0.json", "data-*/*.distcp"])
def test_a_restore_that_needs_the_folder_raises_and_takes_no_older_state(folder, events, file):
    Trainer().restore().train_to(4)
    end_process()
    with hanging(next(folder.glob(f"step-00000004*/{file}"))), pytest.raises(StateError) as raised:
        Trainer().restore()
    assert says({"summary": str(raised.value)}, folder)
    assert (Trainer().restore().step, events("state_damaged")) == (4, [])


def test_with_no_daemon_the_last_copy_is_given_up_and_reported(folder, events):
    Trainer().restore().train_to(4)
    with hanging(next(folder.glob("step-*/copy.json"))):
        end_process()
        (event,) = events("state_not_copied")
    assert says(event, folder)
    assert "The last copy" in event["summary"]
    wait_for(lambda: "hpdaemon-folder" not in [thread.name for thread in threading.enumerate()])


def test_one_tensor_that_takes_longer_than_the_timeout_is_written_and_read(tmp_path, events, monkeypatch):
    def slowly():
        """For each MiB. The tensor has 16."""
        time.sleep(TIMEOUT_S / 8)

    class SlowDisk(io.FileIO):
        def write(self, data):
            for _ in range(len(data) // 2**20):
                slowly()
            return super().write(data)

        def read(self, size):
            for _ in range(len(data := super().read(size)) // 2**20):
                slowly()
            return data

    open_file = parts.Path.open
    monkeypatch.setattr(writing.io, "FileIO", SlowDisk)
    monkeypatch.setattr(writing, "MAX_UNSYNCED_BYTES", 5 * 2**20)
    monkeypatch.setattr(
        parts.Path,
        "open",
        lambda path, *how, **more: (
            SlowDisk(path) if path.name == parts.DATA else open_file(path, *how, **more)
        ),
    )
    give_setup(tmp_path / "job")
    saved, loaded = (torch.nn.Linear(2048, 2048, bias=False) for _ in range(2))
    state = hpdaemon.State(model=saved)
    state.restore()
    state.save(1)
    assert hpdaemon.State(model=loaded).restore() == 1
    assert torch.equal(loaded.weight, saved.weight)
    assert events("state_copied")[0]["duration_s"] > TIMEOUT_S
    assert events("state_not_copied") == []
