"""Which folder a run may use, and whether the state in it is its own. Rank 0 decides before any restore."""

import contextlib
import hashlib
import json
import os
import socket
import sys
from pathlib import Path
from typing import NamedTuple

from .. import runtime
from ..protocol.rank import GENERATION_VARIABLE
from ..protocol.saved_state import LEAVING, SETUP_VARIABLE, Key, Setup, drafts_of, names_in
from . import folder as folders
from . import heartbeat, hyperparameters, runs
from .agreement import Agreement
from .copying import announce
from .errors import RefusedStateError
from .heartbeat import Heartbeat, Liveness
from .hyperparameters import Hyperparameters
from .runs import RUNS, Run

# A run that may be alive can restart without hearing from the folder. Its successor skips this many restore
# ids, so that those restarts stay fenced out.
SKIPPED_RESTORE_IDS = 100


class Claim(NamedTuple):
    folder: Path
    last_restore_id: int  # in that folder
    first_restore_id: int  # the least that this run may take


class Owner:
    """This run, as the owner of a folder. All ranks make one together, and only rank 0's claims."""

    def __init__(
        self, setup: Setup, agreement: Agreement, values: Hyperparameters, *, restarted: bool
    ) -> None:
        """`restarted`: it is known, without the folder, that this run has restored before."""
        self._setup, self._values, self._size = setup, values, str(agreement.world_size)
        self.restarted = self._used = restarted
        self.heartbeat: Heartbeat | None = None
        name = os.urandom(6).hex()
        launchers = [setup.run or name]
        if SETUP_VARIABLE not in os.environ:
            launchers = agreement.agree(
                "State.restore()", _torchrun_agent() or name, lambda votes: sorted(set(votes))
            )
        self._run = Run(name, launchers, socket.gethostname(), setup.task, "", {self._size: values})

    def refusal_within_generation(self) -> str | None:
        """A script may train twice, as in a sweep. The second must not take the state of the first."""
        if self._used:
            return None
        values, command = self._first_restore()
        if changed := hyperparameters.differences(values, self._values):
            first, *_ = changed.values()
            what = f"This job has already called State.restore() with other hyperparameters: {first}."
            if not (self._setup.named or hyperparameters.shows_progress(changed)):
                return f"{what} A job has one state, so run each training as a job of its own."
            summary = f"{what} This one goes on from that state, with the saved values."
            announce("job_changed", "warning", changed=[*changed], summary=summary)
        elif command != _command_digest():
            summary = "Another command of this job has called State.restore(), and this one gets its state."
            announce("job_changed", "warning", changed=["command"], summary=summary)
        return None

    def _first_restore(self) -> tuple[Hyperparameters, str]:
        """The values and the command of the first restore since the launcher last started the ranks."""
        first = self._values, _command_digest()
        if self._setup.memory is not None and (generation := os.environ.get(GENERATION_VARIABLE)):
            path = Path(self._setup.memory, "first-restore")
            with contextlib.suppress(OSError, ValueError):
                written_in, values, command = json.loads(path.read_text())
                if written_in == generation:
                    return values, command
            with contextlib.suppress(OSError):
                path.write_text(json.dumps([generation, *first]))
        elif self._setup.folder is not None and SETUP_VARIABLE not in os.environ and _torchrun_agent():
            first = runtime.current().attached.setdefault(f"first restore in {self._setup.folder}", first)
        return first

    def claim(self, folder: Path) -> Claim:
        """Call it in the folder's thread. Raises RefusedStateError, and has then changed nothing."""
        folder = self._released_folder(folder) or folder
        while True:
            last_id = folders.last_restore_id(folder)  # first: it must not be that of a run which we miss
            records = runs.all_in(folder)
            number, known = max(records, default=0), [run for run in records.values() if run is not None]
            own = next((run for run in reversed(known) if {*run.launchers} & {*self._run.launchers}), None)
            notices: list[tuple[str, list[str]]] = []
            liveness = Liveness.ENDED
            if own is not None and own is not known[-1]:
                self.restarted = True
                folder = heartbeat.give_way(folder, own, known[known.index(own) + 1])
                continue
            if own is not None:
                self.restarted = True
                launchers = sorted({*own.launchers, *self._run.launchers})
                run = own._replace(launchers=launchers, began=self._with_own_values(own))
            else:
                run = self._run._replace(script=_script_digest(), command=_command_digest())
                if known and _holds_state(folder, last_id):
                    notices = [] if self.restarted else self._compare(folder, known[-1], run)
                    run = run._replace(began=known[-1].began if notices else self._with_own_values(known[-1]))
                liveness = self._await_end(folder, known[-1]) if known else liveness
                last_id = folders.last_restore_id(folder)
                skipped = 0 if liveness is Liveness.ENDED else SKIPPED_RESTORE_IDS
                taken = max(last_id, known[-1].first_restore_id if known else 0)
                run = run._replace(first_restore_id=taken + skipped + 1)
            with contextlib.suppress(OSError):  # the fence reports a folder that cannot be written
                (folder / RUNS).mkdir(parents=True, exist_ok=True)
                heartbeat.beat(folder, run)
                if run != own and not runs.add(folder, number + 1, run):
                    continue
                self.stop(ended=False)  # a claim that timed out may have gone on
                self.heartbeat = Heartbeat(folder, run, number + (run != own))
            if liveness is Liveness.STALLED:
                heartbeat.tell_taken_over(folder, f"A stalled run (on {known[-1].host})")
            for summary, changed in notices:
                announce("job_changed", "warning", changed=changed, summary=summary)
            return Claim(folder, last_id, run.first_restore_id)

    def stop(self, *, ended: bool) -> None:
        if self.heartbeat is not None:
            self.heartbeat.stop(ended=ended)

    def _with_own_values(self, run: Run) -> dict[str, Hyperparameters]:
        return run.began | {self._size: run.began.get(self._size, self._values)}

    def _compare(self, folder: Path, saved: Run, new: Run) -> list[tuple[str, list[str]]]:
        """What to warn of, each with the names of what has changed."""
        size = self._size if self._size in saved.began else next(iter(saved.began), "")
        if changed := hyperparameters.differences(saved.began.get(size, {}), self._values):
            first, *others = changed.values()
            what = f"The saved job began with other hyperparameters: {first}."
            more = f" Also, {'; '.join(others[:5])}." if others else ""
            more += "" if size == self._size else f" The world size was {size} and is {self._size}."
            if self._setup.named or hyperparameters.shows_progress(changed):
                why = "HPD_JOB is set" if self._setup.named else "the script has loaded state of its own"
                summary = f"{what}{more} As {why}, it resumes from {folder}, with the saved values."
                return [(summary, [*changed])]
            raise RefusedStateError(  # an incident's summary has only the first line
                f"{what} Undo that to resume, or set HPD_JOB to start a new job from step 0.\n"
                f"The state in {folder} is untouched.{more} "
                f"To resume all the same, with the saved values, remove {folder / RUNS}."
            )
        if saved.command not in ("", new.command) and not self._setup.named:
            summary = f"The script's command has changed since the last run. The job resumes from {folder}. "
            return [(f"{summary}To start from step 0, give it a name in HPD_JOB.", ["command"])]
        if saved.script and new.script and saved.script != new.script:
            summary = f"The script's text has changed since the last run. The job resumes from {folder}. "
            return [(f"{summary}To start from step 0, give it a new name in HPD_JOB.", ["script"])]
        return []

    def _await_end(self, folder: Path, other: Run) -> Liveness:
        if (liveness := heartbeat.watch(folder, other)) is Liveness.TRAINING:
            raise RefusedStateError(
                f"Another run of this job is alive, on {other.host}. Stop it first, or give this one a name "
                f"of its own in HPD_JOB.\nThe state in {folder} is untouched."
            )
        return liveness

    def _released_folder(self, own: Path) -> Path | None:
        """An array task's folder from before tasks had their own, if no other task can have written it."""
        if self._setup.folder_without_task is None or own.exists():
            return None
        folder = Path(self._setup.folder_without_task)
        if known := [run for run in runs.all_in(folder).values() if run is not None]:
            return folder if known[0].task == self._setup.task else None
        if not any(map(Key.parse, names_in(folder))):
            return None
        summary = f"{folder} is from an earlier release, which did not record which array task wrote it. "
        if is_own := any(map(os.path.exists, self._setup.neighbours)):
            summary += (
                f"It is taken to be task {self._setup.task}'s, whose number is in its command or HPD_JOB."
            )
        else:
            summary += (
                f"This task starts from step 0. If that state is its own, stop it and replace {own} by it."
            )
        announce("state_owner_unknown", "warning", path=str(folder), summary=summary)
        return folder if is_own else None


def _holds_state(folder: Path, last_id: int) -> bool:
    """Or is about to, from a daemon that is writing its last copy."""
    drafts = names_in(drafts_of(folder, last_id))
    return any(map(Key.parse, names_in(folder))) or any(name.startswith(LEAVING) for name in drafts)


def _command_digest() -> str:
    program, *arguments = sys.argv or [""]
    return hashlib.sha256(json.dumps([os.path.basename(program), *arguments]).encode()).hexdigest()[:16]


def _script_digest() -> str:
    """Empty if there is no script, as in a notebook."""
    with contextlib.suppress(OSError, TypeError):
        script: str = getattr(sys.modules.get("__main__"), "__file__", "")
        return hashlib.sha256(Path(script).read_bytes()).hexdigest()[:16]
    return ""


def _torchrun_agent() -> str | None:
    """A name for the process that started this rank, and that will restart it."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    with contextlib.suppress(OSError):  # a container's first process has no parent
        started_at = Path(f"/proc/{os.getppid()}/stat").read_text().rpartition(")")[2].split()[19]
        return f"{socket.gethostname()}:{os.getppid()}:{started_at}"
    return None
