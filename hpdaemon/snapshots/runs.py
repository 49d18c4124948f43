"""The record of the runs that have used a job's folder. The newest owns it.

A run is one submission of the job, with all its restarts. Nothing here is a lock, so nothing that a dead
node leaves behind can keep the next run out.

runs/3/run.json       a `Run`. It got this number by one rename, so two runs cannot both have it
runs/ID.alive         see `heartbeat`
"""

import contextlib
import json
import os
import shutil
from pathlib import Path
from typing import NamedTuple

from ..protocol.saved_state import names_in
from ..protocol.taints import Origin, Taint
from . import folder as folders
from .folder_worker import note_progress
from .hyperparameters import Hyperparameters

RUNS = "runs"


class Run(NamedTuple):
    id: str
    launchers: list[str]  # a restart has one of these in common with it
    host: str  # rank 0's
    task: str | None  # of a Slurm array
    script: str  # a digest of its text
    began: dict[str, Hyperparameters]  # what the saved job first began with, at each world size
    first_restore_id: int = 0  # all that is older is from the runs before it
    command: str = ""  # a digest of rank 0's own, which behind a wrapper is not in the folder's name


def all_in(folder: Path, after: int = 0) -> dict[int, Run | None]:
    """By number, oldest first. None stands for one that cannot be read."""
    numbers = sorted(int(name) for name in names_in(folder / RUNS) if name.isdecimal())
    return {number: _read(folder / RUNS / str(number)) for number in numbers if number > after}


def _read(path: Path) -> Run | None:
    note_progress()
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        fields = json.loads((path / "run.json").read_bytes())
        return Run(**{name: fields[name] for name in Run._fields if name in fields})
    return None


def add(folder: Path, number: int, run: Run) -> bool:
    """False if another run has got the number first."""
    path, draft = folder / RUNS / str(number), folder / RUNS / f".{os.urandom(8).hex()}"
    try:
        draft.mkdir(parents=True)
        folders.write_file(draft / "run.json", json.dumps(run._asdict()))
        draft.rename(path)
    except OSError:
        shutil.rmtree(draft, ignore_errors=True)
        if path.exists():
            return False
        raise
    return True


def own_folder(folder: Path, run: Run) -> Path:
    """For a run that has lost the job's folder."""
    return folder.with_name(f"{folder.name}-run-{run.id}")


def link_earlier_state(folder: Path, into: Path, before: int) -> None:
    """Give another folder what is left of the copies and taints from before this restore id."""
    with contextlib.suppress(OSError):  # no copy is linked unless its taints are
        into.mkdir(exist_ok=True)
        records: list[Taint | Origin] = [*Taint.all_in(folder), *Origin.all_in(folder)]
        for record in records:
            if record.restore_id < before:
                record.record(into)
        for copy in folders.copies_in(folder):
            if copy.key.restore_id < before and not (into / str(copy.key)).exists():
                _link(folder / str(copy.key), into)


def _link(copy: Path, into: Path) -> None:
    def link(source: str, target: str) -> None:
        note_progress()
        os.link(source, target)

    draft = into / f".{os.urandom(8).hex()}"
    with contextlib.suppress(OSError):  # it has just been pruned, or the file system has no hard links
        shutil.copytree(copy, draft, copy_function=link)
        draft.rename(into / copy.name)
    shutil.rmtree(draft, ignore_errors=True)
