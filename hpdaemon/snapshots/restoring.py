"""Find the newest snapshot that is whole and not suspect, agree on it, and load it."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .. import runtime
from ..policy import snapshot_choice as policy
from ..protocol.saved_state import FORMAT, LEAVING, Key, RestoreRecord, Setup, Taint, drafts_of, names_in
from . import folder as folders
from . import generators
from .agreement import Agreement
from .buckets import Buckets
from .copying import Destination, announce, reason
from .errors import Damaged, StateError
from .folder import Copy
from .loading import Loading, Source
from .parts import Reader
from .slots import Slot, holding, slot_with

# How long a node that the job has left behind may take to say that it is writing its parts.
NOTICE_S = 2.0


class Candidate(NamedTuple):
    key: Key
    verified: list[str]
    copy: Copy | None  # None: it is in memory


class Restoring:
    """Every rank takes every step here together."""

    def __init__(self, setup: Setup, agreement: Agreement, slots: list[Slot]) -> None:
        self._setup, self._agreement, self._slots = setup, agreement, slots
        self._memory = None if setup.memory is None else Path(setup.memory)
        survey = self._agree(self._survey(), _count_surveys)
        self.folder = None if survey["folder"] is None else Path(survey["folder"])
        self.restore_id: int = survey["era"] + 1
        self.taints = {Taint(*taint) for taint in survey["taints"]}
        #: What every rank has in memory, and the checks that each has passed since.
        self.whole = {Key(*key): checks for key, checks in survey["whole"]}
        #: The newest snapshot that has been whole, if any rank still has its part of one.
        self._remains = survey["remains"] and Key(*survey["remains"])
        self._moved: bool = survey["moved"]
        self._flaws: list[str] = ["a snapshot's label in memory is garbled"] * survey["garbled"]
        if self.folder is not None and (self._moved or survey["signs"]):
            self._hand_over(self.folder, survey["stamp"], all_here=survey["all_here"])
        if self._memory is not None:
            RestoreRecord(self.restore_id, survey["folder"]).write(self._memory)
        self.copies: list[Copy] = []
        if self.folder is not None:
            listing = self._agree(self._fence_and_list(self.folder) if agreement.rank == 0 else {}, _first)
            self.copies = [Copy(Key(*key), *rest) for key, *rest in listing["copies"]]

    def load(self, objects: Mapping[str, Any], buckets: Buckets) -> int:
        """Returns the step."""
        for candidate in self._candidates():
            where = "memory" if candidate.copy is None else str(self._path(candidate.key))
            what = f"step {candidate.key.step} in {where}"
            loading, vote = None, {}
            try:
                loading = self._read(candidate, objects)
            except Damaged as error:
                vote = {"damage": f"{what} is damaged (rank {self._agreement.rank}: {error})"}
            except StateError as error:
                vote = {"error": self._misfit(what, error)}
            if damage := self._agree(vote, _first).get("damage"):
                self._flaws.append(damage)
                if candidate.copy is None:
                    del self.whole[candidate.key]
                continue
            assert loading is not None
            buckets.replay(loading.buckets)
            try:
                loading.load()
            except StateError as error:
                raise StateError(self._misfit(what, error)) from error.__cause__
            self._settle(candidate, where)
            return candidate.key.step
        if self._flaws:
            way_out = f" To start from step 0, move {self.folder} away." if self.copies else ""
            raise StateError(
                f"Saved state exists and none of it can be read: {'; '.join(self._flaws)}.{way_out}"
            )
        self._settle(None, "")
        return 0

    def _agree(self, vote: dict[str, Any], count: Any) -> dict[str, Any]:
        result: dict[str, Any] = self._agreement.agree("State.restore()", vote, count)
        if "error" in result:
            raise StateError(result["error"])
        return result

    def _survey(self) -> dict[str, Any]:
        agreement, memory = self._agreement, self._memory
        labels = [slot.label for slot in self._slots if slot.label is not None]
        stamp = memory and RestoreRecord.read(memory)
        vote: dict[str, Any] = {
            "held": list(holding(self._slots).items()),
            "seats": sorted({(label.rank, label.world_size) for label in labels}),
            "garbled": any(slot.garbled for slot in self._slots),
            "stamp": stamp.restore_id if stamp else 0,
            "taints": Taint.all_in(memory) if memory else [],
        }
        if agreement.rank == 0:  # its folder is the job's, since command lines may differ between nodes
            vote |= {"folder": self._setup.folder, "era": 0, "signs": False}
        if agreement.rank == 0 and self._setup.folder is not None:
            folder = Path(self._setup.folder)
            try:
                restore_id = folders.last_restore_id(folder)
                vote |= {"era": restore_id, "signs": _has_signs(drafts_of(folder, restore_id))}
                vote["taints"] += Taint.all_in(folder)
            except OSError as error:
                return {"error": f"{folder} may hold saved state, and cannot be read: {reason(error)}."}
        return vote

    def _hand_over(self, folder: Path, restore_id: int, *, all_here: bool) -> None:
        """The ranks are not where their snapshots are. So those go by way of the disk."""
        drafts, leads = drafts_of(folder, restore_id), self._agreement.rank == 0
        # A node that has died writes nothing, and then our own parts would be a waste of time.
        hope = leads and (all_here or _within(NOTICE_S, lambda: bool(names_in(drafts))))
        if not self._agree({"hope": hope}, _first)["hope"]:
            return
        Destination(folder, restore_id, self._setup.keep, self.taints, announce).write_newest([self._slots])
        self._agree({}, _first)
        if leads:
            _within(self._setup.grace_s, lambda: not _has_signs(drafts))

    def _fence_and_list(self, folder: Path) -> dict[str, Any]:
        try:
            folders.fence(folder, self.restore_id)
            for taint in self.taints:
                taint.record(folder)
        except OSError as error:
            summary = f"Copies cannot be written to {folder}: {reason(error)}. Training goes on."
            announce("state_not_copied", "error", summary=summary)
        try:
            return {"copies": folders.copies_in(folder)}
        except OSError as error:
            return {"error": f"{folder} may hold saved state, and cannot be read: {reason(error)}."}

    def _candidates(self) -> list[Candidate]:
        """Newest first, and memory before disk."""
        found = [Candidate(key, checks, None) for key, checks in self.whole.items()]
        for copy in self.copies:
            if copy.format != FORMAT:
                raise StateError(
                    f"{self._path(copy.key)} has format {copy.format}, and this release of hpdaemon reads "
                    f"format {FORMAT}. Use the release that wrote it."
                )
            found.append(Candidate(copy.key, copy.verified, copy))
        # A copy without a header may have been verified, so it counts as damaged and not as suspect.
        good = [
            each
            for each in found
            if (each.copy and not each.copy.world_size) or not policy.is_suspect(*each[:2], self.taints)
        ]
        return sorted(good, key=lambda each: (each.key, each.copy is None), reverse=True)

    def _read(self, candidate: Candidate, objects: Mapping[str, Any]) -> Loading:
        rank, copy = self._agreement.rank, candidate.copy
        if copy is None:
            return Loading(objects, Source.in_memory(slot_with(candidate.key, self._slots)))
        if copy.world_size < 1:
            raise Damaged(f"{folders.HEADER} cannot be read")
        if rank >= copy.world_size:  # a new rank must not draw another's random numbers
            objects = {name: each for name, each in objects.items() if name != generators.NAME}
        return Loading(
            objects, Source.on_disk(Reader(self._path(copy.key), copy.world_size), rank % copy.world_size)
        )

    def _path(self, key: Key) -> Path:
        assert self.folder is not None
        return self.folder / str(key)

    def _misfit(self, what: str, error: StateError) -> str:
        way_out = "Undo the change, or give the job another name in HPD_JOB to start from step 0."
        return f"The saved state ({what}) does not fit: {str(error).rstrip('.')}. It is untouched. {way_out}"

    def _settle(self, chosen: Candidate | None, where: str) -> None:
        """Give up what is of no more use, and say what has happened."""
        self.whole = {key: self.whole[key] for key in policy.usable(self.whole, self.taints)}
        for slot in self._slots:
            if slot.label is None or slot.label.key not in self.whole:
                slot.relabel(None)
        step = chosen.key.step if chosen else 0
        runtime.current().resume_at(step)
        if self._agreement.rank != 0:
            return
        for flaw in self._flaws:
            announce("state_damaged", "error", summary=f"Going back to older state, because {flaw}.")
        # Nothing has been saved since these were found.
        taints = [
            taint for taint in self.taints if chosen is None or chosen.key.restore_id <= taint.restore_id
        ]
        if taints:
            self._tell_rollback(step, max(taints), verified=chosen is not None)
        elif chosen is None and self._remains:
            why = "no durable copy was finished" if self.folder else "HPD_SNAPSHOT_DIR is not set"
            summary = f"Starting from step 0: step {self._remains.step} was only in the memory of nodes that "
            announce("state_lost", "error", summary=f"{summary}have changed since, and {why}.")
        elif chosen is None:
            place = "" if self.folder is None else f" in {self.folder}"
            announce("state_empty", "info", summary=f"Starting from step 0: nothing is saved{place}.")
        if chosen is not None:
            self._tell_restored(chosen, where)

    def _tell_rollback(self, step: int, taint: Taint, *, verified: bool) -> None:
        to = (
            f"step {step}, the newest that is verified"
            if verified
            else "step 0, as no saved state is verified"
        )
        summary = f"Corruption was found at step {taint.step}. Going back to {to}."
        discarded = [step + 1, taint.step] if taint.step > step else []
        if discarded:
            summary += f" Steps {step + 1} to {taint.step} are thrown away."
        announce("rolled_back", "warning", discarded_steps=discarded, check=taint.check, summary=summary)

    def _tell_restored(self, chosen: Candidate, where: str) -> None:
        world_size = chosen.copy.world_size if chosen.copy else self._agreement.world_size
        summary = f"Restored step {chosen.key.step} from {where}."
        if world_size != self._agreement.world_size:
            summary += f" The world size was {world_size} and is {self._agreement.world_size}."
        if self._moved and not self.taints and self._remains and self._remains.step > chosen.key.step + 1:
            summary += f" Newer state, up to step {self._remains.step}, was lost with a node."
        announce(
            "state_restored",
            "info",
            source="disk" if chosen.copy else "memory",
            path=where if chosen.copy else None,
            verified=sorted(chosen.verified),
            saved_world_size=world_size,
            summary=summary,
        )


def _count_surveys(votes: list[dict[str, Any]]) -> dict[str, Any]:
    if "error" in votes[0]:
        return votes[0]
    held = [{Key(*key): checks for key, checks in vote["held"]} for vote in votes]
    stamps = {vote["stamp"] for vote in votes}
    seated = all(seat == [rank, len(votes)] for rank, vote in enumerate(votes) for seat in vote["seats"])
    sizes = Counter(world_size for vote in votes for _, world_size in vote["seats"])
    whole = policy.in_common(held) if seated else {}
    # A rank begins a snapshot only when the one before is whole.
    once_whole = [key for keys in held for key in keys if key.serial > 1 or not seated]
    return votes[0] | {
        "era": max(votes[0]["era"], *stamps),
        "stamp": max(stamps) or votes[0]["era"],
        "moved": not seated or len(stamps) > 1,
        "all_here": any(ranks >= world_size for world_size, ranks in sizes.items()),
        "taints": sorted({tuple(taint) for vote in votes for taint in vote["taints"]}),
        "whole": [(key, sorted(checks)) for key, checks in whole.items()],
        "remains": max(once_whole, default=None),
        "garbled": any(vote["garbled"] for vote in votes),
    }


def _first(votes: list[dict[str, Any]]) -> dict[str, Any]:
    """For each field, the word of the lowest rank that has one."""
    return {name: value for vote in reversed(votes) for name, value in vote.items()}


def _has_signs(drafts: Path) -> bool:
    return any(name.startswith(LEAVING) for name in names_in(drafts))


def _within(seconds: float, condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return met
