"""Take snapshots in turn into three slots, never into one that a restore might need.

`save` only copies. A thread then takes the fingerprint, looks for values that have turned non-finite,
labels the slot, and agrees with the other ranks on what is whole. The next `save` waits for that agreement,
so no rank is ever more than one snapshot ahead.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

import torch

from ..policy import snapshot_choice as policy
from ..policy.snapshot_choice import Plan, RankSnapshots
from ..protocol.saved_state import SLOTS, Key
from .agreement import Agreement, StoreGone
from .contents import Capture, Contents
from .copying import Copier, announce, reason
from .errors import StateError
from .non_finite import FiniteCheck
from .slots import Label, Slot, holding, non_finite_in, slot_with
from .worker import Worker

# Up to this size the fingerprint takes less time than the switch to another thread.
INLINE_BYTES = 2**23


class Saver:
    def __init__(
        self,
        restore_id: int,
        agreement: Agreement,
        slots: list[Slot],
        held: RankSnapshots,
        copier: Copier | None,
        check: FiniteCheck,
        move: Callable[[Path], Copier],
    ) -> None:
        """`move` replaces the copier by one for another folder."""
        self._restore_id, self._serial = restore_id, 0
        self._agreement = agreement
        self._slots = slots
        self._copier = copier
        self._check = check
        self._move = move
        #: Rank 0 sets it, for all ranks to go on in that folder from the next save.
        self.next_folder: Path | None = None
        self._relabelling = threading.Lock()
        self._worker = Worker("hpdaemon-snapshots")
        self._labelled: Future[None] = self._worker.submit(lambda: None)
        self._planned = self._worker.submit(lambda: policy.plan([held]))
        self._skipped = self._told_non_finite = False
        #: The step of the newest snapshot and what is wrong with it, if it is not finite.
        self._non_finite: tuple[int, str] | None = None

    def save(self, step: int, capture: Capture) -> None:
        text = capture.contents.encode()
        self._serial += 1
        key, size = Key(self._restore_id, self._serial, step), capture.nbytes + len(text)
        if self._copier is not None:
            self._copier.note_save(key)
        try:
            plan = self._planned.result()
        except StoreGone:
            self._skip("the store is gone")
            return
        slot, usable_slots = self._free_slot(plan.keep, size)
        if slot is not None:
            events = slot.fill(capture, text)
            label = Label(
                key, self._agreement.rank, self._agreement.world_size, time.time(), capture.nbytes, size, ""
            )
            finish = functools.partial(self._label, slot, label, capture.contents, events)
            if events or size > INLINE_BYTES:
                self._labelled = self._worker.submit(finish)
            else:
                finish()
        due = self._copier is not None and self._copier.is_due()
        self._planned = self._worker.submit(functools.partial(self._agree, key, due, usable_slots))

    def pass_checks(self, checks: Collection[str]) -> None:
        """A round has passed on this rank, after all the snapshots that it has."""
        wait([self._labelled])
        for slot in self._slots:
            with self._relabelling, contextlib.suppress(OSError):  # it only stays unverified
                slot.pass_checks(checks)
        if self._copier is not None:
            self._copier.pass_checks(checks)

    def stop(self, timeout_s: float) -> None:
        """Finish the last snapshot, and wait this long for the other ranks to have done so."""
        wait([self._labelled], max(timeout_s, 1.0))
        wait([self._worker.submit(self._agreement.leave)] if timeout_s else [], timeout_s)
        self._agreement.cancelled.set()
        self._worker.finish(1.0)
        if timeout_s and self._non_finite is not None and self._agreement.rank == 0:
            step, what = self._non_finite
            summary = f"The job ends with state that is not finite: at step {step}, {what}. "
            summary += "It is no result, and a new run goes back to the last finite state, if one is saved."
            announce("final_state_not_finite", "error", saved_step=step, summary=summary)

    def _free_slot(self, keep: list[Key], size: int) -> tuple[Slot | None, int]:
        """A slot of this size to overwrite, and how many slots this rank can use."""
        free = [slot for slot in self._slots if slot.label is None or slot.label.key not in keep]
        try:
            # Prefer a slot that has its memory already, and then the one with the oldest snapshot.
            slot = min(free, key=lambda slot: (slot.size == 0, slot.label.key if slot.label else ()))
            slot.reserve(size)
        except OSError as error:
            if error.filename is None:
                self._skip(f"there is no room for {size / 2**20:.0f} MiB more ({reason(error)})")
            else:
                self._skip(f"{error.filename} cannot be used ({reason(error)})")
            return None, SLOTS - len(free)
        return slot, SLOTS

    def _label(self, slot: Slot, label: Label, contents: Contents, events: dict[torch.device, Any]) -> None:
        for device, event in events.items():
            # A thread begins on device 0. To use or free an event from there would open a context on it.
            torch.accelerator.set_device_index(device)
            event.synchronize()
        levels = self._check.in_snapshot(contents, slot.span)
        if not (fault := self._check.fault(levels)):
            self._check.accept(levels)
        try:
            slot.relabel(label._replace(fingerprint=slot.fingerprint(label.total_bytes), non_finite=fault))
        except OSError as error:
            self._skip(f"the label beside {slot.path} cannot be written ({reason(error)})")

    def _agree(self, saved: Key, due: bool, usable_slots: int) -> Plan:
        self._labelled.result()
        copier = self._copier
        copying = copier and copier.copying  # read it first: it is cleared after `copied` is set
        vote = [
            saved.step,
            list(holding(self._slots).items()),
            list(copier.copied) if copier else [],
            copying,
            due,
            usable_slots,
        ]
        moves = copier is not None and self.next_folder not in (None, copier.to.folder)
        # Otherwise the vote is one that an earlier release can count.
        if (non_finite := non_finite_in(self._slots)) or moves:
            vote += [list(non_finite.items()), str(self.next_folder) if moves else None]
        steps, keep, copy, *news = self._agreement.agree("State.save() at the same steps", vote, _count)
        if len(steps) > 1:
            raise StateError(
                f"The ranks called State.save() with different steps, such as {steps[0]} and {steps[1]}. "
                "Every rank must call it at the same steps."
            )
        fault, folder = news or (None, None)
        self._non_finite = None
        if fault is not None:
            self._note_non_finite(Key(*fault[0]), fault[1])
        plan = Plan([Key(*key) for key in keep], copy and Key(*copy))
        if folder is not None:
            self._copier = self._move(Path(folder))
            self._copier.note_save(saved)
        elif copier is not None and plan.copy is not None:
            copier.start(slot_with(plan.copy, self._slots))
        return plan

    def _note_non_finite(self, key: Key, what: str) -> None:
        """Every rank labels it so, since each node decides alone what its last copy needs."""
        self._non_finite = key.step, what
        for slot in self._slots:
            with self._relabelling, contextlib.suppress(OSError):
                if slot.label is not None and slot.label.key == key and not slot.label.non_finite:
                    slot.relabel(slot.label._replace(verified=(), non_finite=what))
        if not self._told_non_finite and self._agreement.rank == 0:
            self._told_non_finite = True
            summary = f"The state of step {key.step} is not finite: {what}. Training goes on. "
            summary += "Such state is never verified, and a restart goes back to the last finite state."
            announce("state_not_finite", "error", saved_step=key.step, summary=summary)

    def _skip(self, why: str) -> None:
        if not self._skipped:
            self._skipped = True
            summary = f"Snapshots are skipped while {why}. Training goes on, and earlier ones are whole."
            announce("snapshot_skipped", "error", summary=summary)


def _count(votes: list[Any]) -> list[Any]:
    """The distinct steps, and the plan. If there is either: what is not finite, and the folder to move to."""
    ranks, faults = [], []
    for rank, (_, pairs, copied, copying, due, slots, *more) in enumerate(votes):
        held = {Key(*key): checks for key, checks in pairs}
        non_finite = {Key(*key): what for key, what in more[0]} if more else {}
        if non_finite and (what := non_finite.get(max(held))):
            faults.append([max(held), f"{what} on rank {rank}"])
        on_disk = {Key(*key) for key in copied}
        ranks.append(RankSnapshots(held, on_disk, copying and Key(*copying), due, slots, non_finite))
    news = [faults[0] if faults else None, votes[0][7] if len(votes[0]) > 7 else None]
    return [sorted({vote[0] for vote in votes})[:2], *policy.plan(ranks), *(news if any(news) else ())]
