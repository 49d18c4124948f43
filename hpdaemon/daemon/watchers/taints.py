"""Mark the job's saved state as suspect when corruption is found."""

from dataclasses import dataclass
from pathlib import Path

from ...protocol.events import Event
from ...protocol.taints import Taint
from .base import JobView, Topic, Watcher
from .snapshot_memory import SnapshotMemory, in_folder

_CHECKS = ("aic", "hccs", "model")


@dataclass(frozen=True)
class Corruption:
    check: str | None
    step: int | None

    @classmethod
    def of(cls, check: object, step: object) -> "Corruption":
        return cls(str(check) if check in _CHECKS else None, step if type(step) is int else None)


TAINT = Topic("taint", Corruption)


class Taints(Watcher):
    def __init__(self, job: JobView, snapshots: SnapshotMemory) -> None:
        super().__init__(job)
        self._snapshots = snapshots
        self.from_lead(TAINT, lambda found: self._taint(found, durably=False))

    def on_rank_event(self, event: Event) -> None:
        if event["event"] == "stress_round" and event.get("verdict") == "sdc" and event.get("fatal"):
            self._taint(Corruption.of(event.get("check"), event.get("step")))

    def on_incident(self, event: Event) -> None:
        if event.get("cause") == "sdc":
            self._taint(found := Corruption.of(event["evidence"].get("check"), event.get("step")))
            self.job.tell_nodes(TAINT, found)

    def _taint(self, found: Corruption, *, durably: bool = True) -> None:
        if (restore := self._snapshots.restore) is None:
            return
        taint = Taint(restore.restore_id, found.step or 0, found.check or "any")
        if durably and restore.folder is not None:
            self.spawn(self._record(taint, Path(restore.folder)))
        try:
            taint.record(self._snapshots.memory)
        except OSError:  # what cannot be marked must not be restored
            self.spawn(self._snapshots.discard())

    async def _record(self, taint: Taint, folder: Path) -> None:
        if (error := await in_folder(lambda: taint.record(folder))) is not None:
            self.job.emit(
                "state_not_copied", summary=taint.message(folder, error.strerror or "it does not answer")
            )
