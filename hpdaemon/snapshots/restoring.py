"""Find the newest snapshot that is whole, finite and not suspect, agree on it, and load it."""

from __future__ import annotations

import contextlib
import functools
import io
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .. import runtime
from ..policy import snapshot_choice as policy
from ..protocol.saved_state import FORMAT, LEAVING, Key, RestoreRecord, Setup, drafts_of, names_in
from ..protocol.taints import Origin, Taint, is_suspect, with_inherited
from . import folder as folders
from . import folder_worker, generators
from .agreement import Agreement
from .buckets import Buckets
from .copying import Destination, announce, load_writer, reason
from .errors import Damaged, RefusedStateError, StateError, Unresponsive
from .folder import Copy
from .folder_worker import FolderWorker, note_progress
from .loading import Loading, Source
from .non_finite import FiniteCheck
from .ownership import Owner
from .parts import Reader, read_file
from .restore_events import tell_non_finite, tell_restored, tell_rollback
from .slots import Slot, holding, slot_with
from .survey import count_surveys, vote_of

# How long a node that has left the job may take to say that it is writing its parts.
LEAVING_TIMEOUT_S = 2.0


class Candidate(NamedTuple):
    key: Key
    verified: list[str]
    copy: Copy | None  # None: it is in memory


class Restoring:
    """All ranks call its methods together."""

    def __init__(
        self, setup: Setup, agreement: Agreement, slots: list[Slot], worker: FolderWorker, owner: Owner
    ) -> None:
        self._owner = owner
        self._setup, self._agreement, self._slots, self._worker = setup, agreement, slots, worker
        self._memory = None if setup.memory is None else Path(setup.memory)
        survey = self._take_survey(folder_worker.SHORT_TIMEOUT_S)
        if "unresponsive" in survey and not self._memory_suffices:
            survey = self._take_survey(folder_worker.LONG_TIMEOUT_S)
        self.folder = None if survey["folder"] is None else Path(survey["folder"])
        #: Why the folder has not been listed, if the job has to resume without it.
        self._unresponsive: str | None = None
        self._go_on_if_possible(survey)
        self.restore_id: int = max(survey["era"] + 1, survey.get("first_restore_id", 0))
        self.all_have_memory: bool = survey.get("all_have_memory", self._memory is not None)
        #: The newest snapshot that has been whole, if any rank still has its part of one.
        self._newest_partial = survey["remains"] and Key(*survey["remains"])
        self._damage: list[str] = ["a snapshot's label in memory is garbled"] * survey["garbled"]
        if self.folder is not None and (self._moved or survey["signs"]):
            self._hand_over(self.folder, survey["stamp"], all_here=survey["all_here"])
        #: False if the daemon cannot be told of this restore.
        self.recorded = self._record(RestoreRecord(self.restore_id, survey["folder"]))
        self.copies: list[Copy] = []
        #: The copies whose values were found finite as they were taken.
        self._checked: set[Key] = set()
        if self.folder is not None and self.fenced:
            listing = self._agree(self._fence_and_list(self.folder) if agreement.rank == 0 else {}, _first)
            self._go_on_if_possible(listing)
            self.copies = [Copy(Key(*key), *rest) for key, *rest in listing.get("copies", ())]
            self._checked = {Key(*key) for key in listing.get("checked", ())}
            self.non_finite |= {Key(*key) for key in listing.get("non_finite", ())}

    @property
    def fenced(self) -> bool:
        """False if the folder did not answer, so that earlier restores have yet to be shut out of it."""
        return self._unresponsive is None

    def load(self, objects: Mapping[str, Any], buckets: Buckets, check: FiniteCheck) -> int:
        """Returns the step."""
        candidates = self._candidates()
        while candidates:
            candidate = max(candidates, key=self._preference)
            candidates.remove(candidate)
            finite = candidate.key not in self.non_finite
            where = "memory" if candidate.copy is None else str(self._path(candidate.key))
            what = f"step {candidate.key.step} in {where}"
            loading, levels = None, {}
            vote: dict[str, Any] = {}
            try:
                loading = self._read(candidate, objects)
                levels = check.in_states(loading.states)
                unchecked = candidate.copy is not None and candidate.key not in self._checked
                if finite and unchecked and check.fault(levels):
                    vote = {"non_finite": True}
            except Damaged as error:
                vote = {"damage": f"{what} is damaged (rank {self._agreement.rank}: {error})"}
            except Unresponsive as error:
                vote = {"error": _unreadable(self.folder, f"{error} (rank {self._agreement.rank})")}
            except StateError as error:
                vote = {"error": self._mismatch(what, error)}
            result = self._agree(vote, _first)
            if damage := result.get("damage"):
                self._damage.append(damage)
                if candidate.copy is None:
                    del self.whole[candidate.key]
                continue
            if "non_finite" in result:
                self._mark_non_finite(candidate.key)
                candidates.append(candidate._replace(verified=[]))
                candidates = [each for each in candidates if not self._is_suspect(each)]
                continue
            if finite:
                check.accept(levels)
            assert loading is not None
            buckets.replay(loading.buckets)
            try:
                loading.load()
            except StateError as error:
                raise StateError(self._mismatch(what, error)) from error.__cause__
            self._finish(candidate, where)
            return candidate.key.step
        if self._unresponsive is not None:
            self._damage.append(f"{self.folder} cannot be read: {self._unresponsive}")
        if self._damage:
            way_out = f" To start from step 0, move {self.folder} away." if self.copies else ""
            raise StateError(
                f"Saved state exists and none of it can be read: {'; '.join(self._damage)}.{way_out}"
            )
        self._finish(None, "")
        return 0

    def _agree(self, vote: dict[str, Any], count: Any) -> dict[str, Any]:
        result: dict[str, Any] = self._agreement.agree("State.restore()", vote, count)
        if "error" in result:
            raise (RefusedStateError if "refused" in result else StateError)(result["error"])
        return result

    def _take_survey(self, timeout_s: float) -> dict[str, Any]:
        survey = self._agree(self._survey(timeout_s), count_surveys)
        self.taints = {Taint(*taint) for taint in survey["taints"]}
        #: What every rank has in memory, and the checks that each has passed since.
        self.whole = {Key(*key): checks for key, checks in survey["whole"]}
        #: The snapshots and copies that are known to have turned non-finite on some rank.
        self.non_finite = {Key(*key) for key in survey.get("non_finite", ())}
        self._moved: bool = survey["moved"]
        # On the same nodes as before, memory has the newest state, and every taint since the last restore.
        finite = set(policy.usable(self.whole, self.taints)) - self.non_finite
        self._memory_suffices = not self._moved and bool(finite)
        return survey

    def _go_on_if_possible(self, result: dict[str, Any]) -> None:
        """If the folder has not answered rank 0, resume from memory or raise. Never start from step 0."""
        self._unresponsive = result.get("unresponsive")
        if self._unresponsive is not None and not self._memory_suffices:
            raise StateError(_unreadable(self.folder, self._unresponsive))

    def _survey(self, timeout_s: float) -> dict[str, Any]:
        memory = self._memory
        record = RestoreRecord.read(memory) if memory else None
        vote = vote_of(self._slots, memory, record)
        if self._agreement.rank != 0:
            return vote
        if refusal := self._owner.refusal_within_generation():
            return {"error": refusal, "refused": True}
        # Rank 0's folder is the job's, since command lines may differ between nodes.
        vote |= {"folder": self._setup.folder, "era": 0, "signs": False}
        if self._setup.folder is None:
            return vote
        expected = Path(self._setup.folder)
        if record and record.folder and Path(record.folder).parent == expected.parent:
            expected = Path(record.folder)  # a run stays in the folder that it has used
        self._owner.restarted |= record is not None
        origins = Origin.all_in(memory) if memory else []  # the folder may lack some

        def look() -> dict[str, Any]:
            try:
                folder, last, first = self._owner.claim(expected)
            except RefusedStateError as error:
                return {"error": str(error), "refused": True}
            return {
                "folder": str(folder),
                "era": last,
                "first_restore_id": first,
                "signs": _is_a_node_leaving(drafts_of(folder, last)),
                "taints": with_inherited(vote["taints"] + Taint.all_in(folder), origins),
            }

        return vote | {"folder": str(expected)} | self._ask_folder(expected, look, timeout_s)

    def _ask_folder(
        self, folder: Path, task: Callable[[], dict[str, Any]], timeout_s: float
    ) -> dict[str, Any]:
        """The task's vote, or one that says why there is none."""
        try:
            return self._worker.run(task, timeout_s)
        except Unresponsive as error:
            return {"unresponsive": str(error)}
        except OSError as error:
            return {"error": _unreadable(folder, reason(error))}

    def _hand_over(self, folder: Path, restore_id: int, *, all_here: bool) -> None:
        """Snapshots are on other nodes than the ranks that need them, so pass them through the folder."""
        drafts, leads = drafts_of(folder, restore_id), self._agreement.rank == 0

        def together(task: Callable[[], dict[str, Any]], *, takes_part: bool) -> dict[str, Any]:
            vote = self._ask_folder(folder, task, folder_worker.LONG_TIMEOUT_S) if takes_part else {}
            if "unresponsive" in vote:  # its thread may yet read the slots, so they must not be used again
                vote = {"error": _unreadable(folder, vote["unresponsive"])}
            return self._agree(vote, _first)

        def look() -> dict[str, Any]:
            # A node that has died writes no parts, and without those the copy cannot become whole.
            return {"hope": all_here or _within(LEAVING_TIMEOUT_S, lambda: bool(names_in(drafts)))}

        def write() -> dict[str, Any]:
            self._destination(folder, restore_id).write_newest([self._slots])
            return {}

        def await_leaving_nodes() -> dict[str, Any]:
            _within(self._setup.grace_s, lambda: not _is_a_node_leaving(drafts))
            return {}

        if not together(look, takes_part=leads)["hope"]:
            return
        if holding(self._slots):
            load_writer()
        together(write, takes_part=True)
        if leads:  # if the folder fails here, so does the listing that follows
            self._ask_folder(folder, await_leaving_nodes, folder_worker.LONG_TIMEOUT_S)

    def _destination(self, folder: Path, restore_id: int) -> Destination:
        return Destination(folder, restore_id, self._setup.keep, self.taints, announce)

    def _record(self, record: RestoreRecord) -> bool:
        if self._memory is not None:
            try:
                record.write(self._memory)
            except OSError as error:
                summary = f"Snapshots may not outlive their rank, because {self._memory} cannot be written"
                announce("state_unprotected", "warning", summary=f"{summary}: {reason(error)}.")
                return False
        return True

    def _fence_and_list(self, folder: Path) -> dict[str, Any]:
        def task() -> dict[str, Any]:
            self._destination(folder, self.restore_id).fence()
            # A later one is from a run that has taken the folder just now.
            copies = [copy for copy in folders.copies_in(folder) if copy.key.restore_id < self.restore_id]
            return {
                "copies": [copy[:5] for copy in copies],  # as ranks of an earlier release know them
                "checked": [copy.key for copy in copies if copy.checked],
                "non_finite": [copy.key for copy in copies if copy.non_finite],
            }

        short = self._memory_suffices
        return self._ask_folder(
            folder, task, folder_worker.SHORT_TIMEOUT_S if short else folder_worker.LONG_TIMEOUT_S
        )

    def _read_file(self, *arguments: Any) -> io.BytesIO:
        return self._worker.run(lambda: read_file(*arguments), folder_worker.LONG_TIMEOUT_S)

    def _candidates(self) -> list[Candidate]:
        found = [Candidate(key, checks, None) for key, checks in self.whole.items()]
        for copy in self.copies:
            if copy.format != FORMAT:
                raise StateError(
                    f"{self._path(copy.key)} has format {copy.format}, and this release of hpdaemon reads "
                    f"format {FORMAT}. Use the release that wrote it."
                )
            found.append(Candidate(copy.key, copy.verified, copy))
        return [each for each in found if not self._is_suspect(each)]

    def _is_suspect(self, each: Candidate) -> bool:
        """A copy without a header may have been verified, so it counts as damaged and not as suspect."""
        return not (each.copy and not each.copy.world_size) and is_suspect(*each[:2], self.taints)

    def _preference(self, each: Candidate) -> tuple[bool, Key, bool]:
        """Finite first, then the newest, then memory before disk."""
        return each.key not in self.non_finite, each.key, each.copy is None

    def _mark_non_finite(self, key: Key) -> None:
        """An earlier release wrote this copy. Unmarked, it would count among those that pruning keeps."""
        self.non_finite.add(key)
        if self._agreement.rank == 0:
            with contextlib.suppress(OSError, Unresponsive):
                mark = functools.partial(folders.mark_checked, self._path(key), finite=False)
                self._worker.run(mark, folder_worker.SHORT_TIMEOUT_S)

    def _read(self, candidate: Candidate, objects: Mapping[str, Any]) -> Loading:
        rank, copy = self._agreement.rank, candidate.copy
        if copy is None:
            return Loading(objects, Source.in_memory(slot_with(candidate.key, self._slots)))
        if copy.world_size < 1:
            raise Damaged(f"{folders.HEADER} cannot be read")
        if rank >= copy.world_size:  # a new rank must not draw another's random numbers
            objects = {name: each for name, each in objects.items() if name != generators.NAME}
        reader = Reader(self._path(copy.key), copy.world_size, self._read_file)
        return Loading(objects, Source.on_disk(reader, rank % copy.world_size))

    def _path(self, key: Key) -> Path:
        assert self.folder is not None
        return self.folder / str(key)

    def _mismatch(self, what: str, error: StateError) -> str:
        way_out = "Undo the change, or give the job another name in HPD_JOB to start from step 0."
        return f"The saved state ({what}) does not fit: {str(error).rstrip('.')}. It is untouched. {way_out}"

    def _finish(self, chosen: Candidate | None, where: str) -> None:
        """Drop the snapshots that cannot be used, and emit the events."""
        self.whole = {key: self.whole[key] for key in policy.usable(self.whole, self.taints)}
        for slot in self._slots:
            if slot.label is None or slot.label.key not in self.whole:
                with contextlib.suppress(OSError):  # then `save` cannot use the slot either, and says so
                    slot.relabel(None)
        step = chosen.key.step if chosen else 0
        runtime.current().resume_at(step)
        if chosen is not None:
            self._record_origin(Origin(self.restore_id, chosen.key, tuple(sorted(chosen.verified))))
        if self._agreement.rank != 0:
            return
        if self._unresponsive is not None:
            summary = f"Resuming from memory, without {self.folder}: {self._unresponsive}."
            announce("state_not_copied", "error", summary=summary)
        for damage in self._damage:
            announce("state_damaged", "error", summary=f"Going back to older state, because {damage}.")
        # Only taints from after the chosen snapshot mean a rollback.
        taints = [
            taint for taint in self.taints if chosen is None or chosen.key.restore_id <= taint.restore_id
        ]
        if taints:
            tell_rollback(step, max(taints), verified=chosen is not None)
        elif chosen is None and self._newest_partial:
            why = "no durable copy was finished" if self.folder else "HPD_SNAPSHOT_DIR is not set"
            lost = self._newest_partial.step
            summary = f"Starting from step 0: step {lost} was only in the memory of nodes that "
            announce("state_lost", "error", summary=f"{summary}have changed since, and {why}.")
        elif chosen is None:
            place = "" if self.folder is None else f" in {self.folder}"
            announce("state_empty", "info", summary=f"Starting from step 0: nothing is saved{place}.")
        if chosen is not None:
            tell_non_finite(chosen.key, self.non_finite)
            size, newest = self._agreement.world_size, self._newest_partial
            gone = newest if self._moved and not self.taints and newest not in self.non_finite else None
            sizes = chosen.copy.world_size if chosen.copy else size, size
            tell_restored(step, where if chosen.copy else None, chosen.verified, sizes, gone)

    def _record_origin(self, origin: Origin) -> None:
        """For a verdict that is learnt later."""
        if self._memory is not None:
            with contextlib.suppress(OSError):
                origin.record(self._memory)
        if (folder := self.folder) is not None and self.fenced and self._agreement.rank == 0:
            with contextlib.suppress(OSError, Unresponsive):
                self._worker.run(lambda: origin.record(folder), folder_worker.SHORT_TIMEOUT_S)


def _unreadable(folder: Path | None, why: str) -> str:
    return f"{folder} may hold saved state, and cannot be read: {why}."


def _first(votes: list[dict[str, Any]]) -> dict[str, Any]:
    """For each field, the value of the lowest rank that has one."""
    return {name: value for vote in reversed(votes) for name, value in vote.items()}


def _is_a_node_leaving(drafts: Path) -> bool:
    return any(name.startswith(LEAVING) for name in names_in(drafts))


def _within(seconds: float, condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        note_progress()
        time.sleep(0.02)
    return met
