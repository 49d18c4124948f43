"""The daemon's part in `hpdaemon.State`: memory that outlives the ranks, taints, and the last durable copy.

Ranks are never held up on their way out. What they left in memory is written to disk after they are gone, and
only when this node will start no more of them.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import shutil
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import TYPE_CHECKING

from ... import bootstrap, processes
from ...launch.ranks import Ranks
from ...launch.spec import Placement
from ...protocol.cluster import Note, Order
from ...protocol.events import Event
from ...protocol.saved_state import LEAVING, SETUP_VARIABLE, RestoreRecord, Setup, Taint, drafts_of, slots_of
from .base import Watcher

if TYPE_CHECKING:
    from ..job import Job

_CHECKS = ("aic", "hccs", "model")


class Snapshots(Watcher):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        launch = job.spec.launch
        self._memory = Path(job.launcher.scratch, "state")
        self._setup = Setup.of(job.node.settings, launch.argv)._replace(grace_s=launch.shutdown_timeout_s)
        self._slots: list[int] = []
        self._leaving = asyncio.Lock()
        self._closed = asyncio.ensure_future(job.closed.wait())
        self._closed.add_done_callback(lambda _: self._free())

    async def prepare(self, place: Placement) -> None:
        async with self._leaving:  # a spare that is needed again may still be writing
            if self._slots:
                return
            # No name holds this memory, only our descriptors. So the kernel frees it even after a SIGKILL.
            try:
                self._memory.mkdir()
                for local_rank in range(self.job.spec.launch.ranks):
                    for path in slots_of(self._memory, local_rank):
                        self._slots.append(processes.memory_file("hpdaemon-state"))
                        path.symlink_to(f"/proc/{os.getpid()}/fd/{self._slots[-1]}")
            except OSError:
                self._free()  # a rank that misses it says so

    def environment(self, order: Order, place: Placement) -> dict[str, str]:
        setup = self._setup._replace(
            memory=str(self._memory), first_rank=place.first_rank, world_size=place.world_size
        )
        return {SETUP_VARIABLE: json.dumps(setup._asdict())}

    def on_rank_event(self, event: Event) -> None:
        if event["event"] == "stress_round" and event.get("verdict") == "sdc" and event.get("fatal"):
            self._taint(event.get("check"), event.get("step"))

    def on_incident(self, event: Event) -> None:
        if event.get("cause") == "sdc":
            found = {"check": event["evidence"].get("check"), "step": event.get("step")}
            self._taint(**found)
            self.job.tell_nodes("taint", found)

    def on_note(self, note: Note, sender: str | None) -> None:
        if note.topic == "taint" and sender is None:
            self._taint(note.body["check"], note.body["step"], durably=False)

    async def after(self, ranks: Ranks) -> None:
        if RestoreRecord.read(self._memory) is None or not await self._were_the_last(ranks):
            return
        async with self._leaving:
            restore = RestoreRecord.read(self._memory)
            try:
                if restore and restore.folder and any(self._memory.glob("*.label")):
                    async with _announced(
                        drafts_of(Path(restore.folder), restore.restore_id), ranks.place.first_rank
                    ):
                        await self._write_last_copy(restore)
            finally:
                self._free()

    async def _were_the_last(self, ranks: Ranks) -> bool:
        """Wait until this node has new ranks, or is known to get none."""
        job, changed = self.job, asyncio.Event()
        job.node.on_change.append(changed.set)
        try:
            while job.ranks in (None, ranks):
                if job.state in ("stopping", "spare"):
                    return True
                await changed.wait()
                changed.clear()
        finally:
            job.node.on_change.remove(changed.set)
        return False

    def _free(self) -> None:
        shutil.rmtree(self._memory, ignore_errors=True)
        while self._slots:
            os.close(self._slots.pop())

    def _taint(self, check: object, step: object, *, durably: bool = True) -> None:
        if (restore := RestoreRecord.read(self._memory)) is None:
            return
        taint = Taint(
            restore.restore_id, step if type(step) is int else 0, str(check) if check in _CHECKS else "any"
        )
        if durably and restore.folder is not None:
            self.job.watch(self, self._record(taint, Path(restore.folder)))
        taint.record(self._memory)

    async def _record(self, taint: Taint, folder: Path) -> None:
        try:
            await asyncio.to_thread(taint.record, folder)
        except OSError as error:
            self._complain(taint.message(folder, str(error.strerror)))

    async def _write_last_copy(self, restore: RestoreRecord) -> None:
        launcher = self.job.launcher
        process = await asyncio.create_subprocess_exec(
            *bootstrap.command(launcher.spec.python or sys.executable, "snapshots.last_copy"),
            json.dumps([str(self._memory), launcher.spec.ranks, self._setup.keep, os.getpid()]),
            env=launcher.environment,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            start_new_session=True,  # a second Ctrl-C is not meant for it
        )
        try:
            told, errors = await process.communicate()
        except asyncio.CancelledError:
            process.kill()
            await process.wait()
            self._complain(f"Time ran out for the last copy. Earlier ones in {restore.folder} are whole.")
            raise
        for line in told.splitlines():
            with contextlib.suppress(ValueError, TypeError):  # a library's own chatter
                event, level, fields = json.loads(line)
                self.job.emit(event, level, **fields)
        if process.returncode:
            why = errors.decode(errors="replace").strip().rpartition("\n")[2] or f"code {process.returncode}"
            self._complain(f"The last copy failed ({why}). Earlier ones in {restore.folder} are whole.")

    def _complain(self, summary: str) -> None:
        self.job.emit("state_not_copied", "error", summary=summary)


@contextlib.asynccontextmanager
async def _announced(drafts: Path, first_rank: int) -> AsyncIterator[None]:
    """If the job goes on without this node, its next ranks wait for as long as this sign is there."""
    sign = drafts / f"{LEAVING}{first_rank}"
    with contextlib.suppress(OSError):
        await asyncio.to_thread(sign.touch)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            await asyncio.to_thread(sign.unlink)
