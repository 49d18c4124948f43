"""How one run learns that another is alive: rank 0 rewrites a small file in the job's folder each second.

The other run watches it change, so clocks need not agree. The file goes when the ranks succeed.
"""

import contextlib
import json
import threading
import time
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from .. import runtime
from ..protocol.saved_state import names_in
from . import runs
from .copying import announce
from .folder_worker import note_progress
from .runs import RUNS, Run

EVERY_S = 1.0
#: A run that is silent for this long is taken to be dead.
SILENT_S = 3.0
#: A run is stalled when it has made no step for this long, and for twice its longest pause so far.
STALLED_S = 10.0
#: A run that is being stopped may make steps for this long.
STOPPING_S = 5.0
#: A run that neither steps nor stalls for this long is starting, or has slow steps.
WATCH_S = 30.0


class Beat(NamedTuple):
    at: float
    progress: int
    stalled: bool


class Liveness(Enum):
    ENDED = auto()
    SILENT = auto()  # killed, frozen or between two restarts
    STALLED = auto()  # as when it is cut off from its other ranks
    TRAINING = auto()


class Heartbeat:
    """It also tells the run when another has taken its folder, or it another's."""

    def __init__(self, folder: Path, run: Run, number: int) -> None:
        """`number` is that of the run's record."""
        self._folder, self._run, self._number = folder, run, number
        #: The calls of `save` so far.
        self.saves = 0
        #: Where to go on, once another run has taken the job's folder.
        self.own_folder: Path | None = None
        self._ended = False
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="hpdaemon-heartbeat", daemon=True)
        self._thread.start()

    def stop(self, *, ended: bool) -> None:
        """`ended`: no restart will follow."""
        self._ended = ended
        self._stopping.set()
        self._thread.join(EVERY_S if ended else 0.0)

    def _serve(self) -> None:
        progress, changed_at, longest_s, saved = 0, time.monotonic(), 0.0, False
        while not self._stopping.wait(EVERY_S):
            now, before, progress = time.monotonic(), progress, self.saves + runtime.current().step
            if progress != before:
                longest_s = max(longest_s, now - changed_at) if saved else 0.0
                changed_at, saved = now, self.saves > 0
            with contextlib.suppress(OSError):
                if not self._is_owner():
                    return
                stalled = saved and now - changed_at > max(STALLED_S, 2 * longest_s)
                beat(self._folder, self._run, progress, stalled=stalled)
        with contextlib.suppress(OSError):
            if self._is_owner() and self._ended:
                _file(self._folder, self._run).unlink()

    def _is_owner(self) -> bool:
        later = [run for run in runs.all_in(self._folder, self._number).values() if run is not None]
        if others := [run for run in later if run.id != self._run.id]:
            self.own_folder = give_way(self._folder, self._run, others[0])
        with contextlib.suppress(FileNotFoundError):
            (note := _file(self._folder, self._run, "displaced")).stat()
            note.unlink()
            tell_taken_over(self._folder, "An earlier run")
        return not later


def beat(folder: Path, run: Run, progress: int = 0, *, stalled: bool = False) -> None:
    _file(folder, run).write_text(json.dumps(Beat(time.time(), progress, stalled)))


def watch(folder: Path, run: Run) -> Liveness:
    """Takes up to WATCH_S."""
    began = heard_at = time.monotonic()
    last: Beat | None = None
    while True:
        note_progress()
        now, before = time.monotonic(), last
        try:
            last = Beat(*json.loads(_file(folder, run).read_bytes())[:3])
        except FileNotFoundError:
            return Liveness.ENDED
        except (ValueError, TypeError):
            pass  # it is being written
        if before and last and last != before:
            heard_at = now
            if last.stalled:
                return Liveness.STALLED
            if now - began > (STOPPING_S if last.progress != before.progress else WATCH_S):
                return Liveness.TRAINING
        elif now - heard_at > SILENT_S:
            return Liveness.SILENT
        time.sleep(EVERY_S / 10)


def give_way(folder: Path, run: Run, successor: Run) -> Path:
    """Tell both runs that the folder has changed hands. Returns the one in which this run can go on."""
    own = runs.own_folder(folder, run)
    if not any(name.startswith(".era-") for name in names_in(own)):  # else it has moved there already
        runs.link_earlier_state(folder, own, successor.first_restore_id)
        with contextlib.suppress(OSError):
            _file(folder, successor, "displaced").touch()
        summary = f"Another run of this job, on {successor.host}, has taken over {folder}. This run keeps "
        summary += f"to its own state, and goes on in {own}. If they are two jobs, give each its own HPD_JOB."
        announce("state_folder_lost", "error", path=str(own), summary=summary)
    return own


def tell_taken_over(folder: Path, whose: str) -> None:
    summary = f"{whose} of this job is still alive, and this run has taken {folder} over from it. "
    summary += "If they are two jobs, give each its own HPD_JOB."
    announce("state_folder_in_use", "warning", path=str(folder), summary=summary)


def _file(folder: Path, run: Run, suffix: str = "alive") -> Path:
    return folder / RUNS / f"{run.id}.{suffix}"
