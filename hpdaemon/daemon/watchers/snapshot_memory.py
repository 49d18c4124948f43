"""The daemon's part in `hpdaemon.State`: memory that outlives the ranks, and the last durable copy.

Ranks are never held up on their way out. What they left in memory is written to disk after they are gone, and
only when this node will start no more of them.
"""

import asyncio
import contextlib
import json
import shutil
import sys
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from ... import children
from ...launch import scratch_folder
from ...launch.ranks import Ranks
from ...launch.spec import Placement
from ...protocol.events import Event
from ...protocol.saved_state import LEAVING, SETUP_VARIABLE, RestoreRecord, Setup, drafts_of, slots_of
from ...ticks import tick
from ..spec import Outcome
from .base import JobView, Watcher

#: For the creation or removal of an empty file in the snapshot folder.
FOLDER_TIMEOUT_S = 5.0
CHECK_EVERY_S = 1.0

_SLOTS = "state-"  # how their names in the keeper begin


class SnapshotMemory(Watcher):
    def __init__(self, job: JobView) -> None:
        super().__init__(job)
        launch, settings = job.spec.launch, self.settings.model_copy(update={"job": job.spec.given_name})
        self._setup = Setup.of(settings, launch.argv)._replace(grace_s=launch.shutdown_timeout_s)
        self._keeper = job.node.keeper
        self._leaving = asyncio.Lock()
        self._last_restore: RestoreRecord | None = None  # in case the folder in memory is cleaned

    @property
    def memory(self) -> Path:
        return Path(self.job.launcher.scratch, "state")

    @property
    def restore(self) -> RestoreRecord | None:
        """The latest of this node's ranks."""
        return RestoreRecord.read(self.memory) or self._last_restore

    @property
    def _slots(self) -> list[Path]:
        return [path for rank in range(self.job.spec.launch.ranks) for path in slots_of(self.memory, rank)]

    async def prepare(self, place: Placement) -> None:
        async with self._leaving:  # a spare that is needed again may still be writing
            if self._keeper.names(_SLOTS) and self._slots[-1].is_symlink():
                return
            await self.close()  # the folder may have been cleaned, and the slots' labels with it
            try:
                self._link_slots()
            except OSError:
                await self.close()  # a rank that misses it says so

    def _link_slots(self) -> None:
        """No name holds this memory, only descriptors. So the kernel frees it even after a SIGKILL."""
        self.memory.mkdir()
        for path in self._slots:
            self._keeper.memory_file(_SLOTS + path.name)
            path.symlink_to(self._keeper.path(_SLOTS + path.name))

    async def during(self, ranks: Ranks) -> None:
        """A cleaning of /dev/shm would stop snapshots, and with them durable copies."""
        while True:
            if self.memory.is_dir():
                self._last_restore = self._last_restore or RestoreRecord.read(self.memory)
            elif self._last_restore is not None and self._keeper.names(_SLOTS):
                with contextlib.suppress(OSError):
                    scratch_folder.make(self.job.launcher.scratch, len(ranks.all))
                    self._link_slots()
                    self._last_restore.write(self.memory)
                    summary = (
                        f"{self.job.launcher.scratch} was removed under the job, and has been made again."
                    )
                    self.job.emit("local_trouble", summary=summary)
            await tick(CHECK_EVERY_S)

    def environment(self, place: Placement) -> dict[str, str]:
        setup = self._setup._replace(
            memory=str(self.memory), first_rank=place.first_rank, world_size=place.world_size
        )
        return {SETUP_VARIABLE: json.dumps(setup._asdict())}

    def on_rank_event(self, event: Event) -> None:
        if event["event"] in ("state_restored", "state_empty"):
            self._last_restore = self.restore

    async def after(self, place: Placement) -> None:
        if RestoreRecord.read(self.memory) is None or not await self._was_the_last(place):
            return
        async with self._leaving:
            restore = RestoreRecord.read(self.memory)
            if restore and restore.folder and self._keeper.names(_SLOTS) and any(self.memory.glob("*.label")):
                await self._write_last_copy(restore, Path(restore.folder), place)
            await self.close()

    async def finish(self, outcome: Outcome) -> Outcome:
        if self.tasks:
            await asyncio.wait(self.tasks, timeout=self.job.spec.launch.shutdown_timeout_s)
        return outcome

    async def close(self) -> None:
        """Free the memory, which takes about 0.2 s for each GiB."""
        names = self._keeper.names(_SLOTS)

        def free() -> None:
            shutil.rmtree(self.memory, ignore_errors=True)
            for name in names:
                self._keeper.release(name)

        if names:
            await asyncio.to_thread(free)

    async def _was_the_last(self, place: Placement) -> bool:
        """Wait until this node has new ranks, or is known to get none."""
        job, changed = self.job, asyncio.Event()
        job.node.on_change.append(changed.set)
        try:
            while job.ranks is None or job.ranks.place is place:
                if job.state in ("stopping", "spare"):
                    return True
                await changed.wait()
                changed.clear()
        finally:
            job.node.on_change.remove(changed.set)
        return False

    async def discard(self) -> None:
        async with self._leaving:
            await self.close()

    async def _write_last_copy(self, restore: RestoreRecord, folder: Path, place: Placement) -> None:
        launch, earlier = self.job.spec.launch, f"Earlier ones in {folder} are whole."
        arguments = str(self.memory), str(launch.ranks), str(self._setup.keep)
        try:
            async with _marked_as_leaving(drafts_of(folder, restore.restore_id), place.first_rank):
                done = await children.run(
                    launch.python or sys.executable, "snapshots.last_copy", *arguments, timeout_s=None
                )
        except asyncio.CancelledError:
            self._say_not_copied(
                f"Time ran out for the last copy: {folder} is slow, or does not answer. {earlier}"
            )
            raise
        for line in done.stdout.splitlines():
            with contextlib.suppress(ValueError, TypeError):  # a library's own output
                event, level, fields = json.loads(line)
                self.job.emit(event, level, **fields)
        if done.code:
            self._say_not_copied(
                f"The last copy failed ({done.last_error or f'code {done.code}'}). {earlier}"
            )

    def _say_not_copied(self, summary: str) -> None:
        self.job.emit("state_not_copied", summary=summary)


async def in_folder(action: Callable[[], None]) -> OSError | None:
    """An action that is too slow goes on in its thread."""
    try:
        async with asyncio.timeout(FOLDER_TIMEOUT_S):
            await asyncio.to_thread(action)
    except OSError as error:
        return error
    return None


@contextlib.asynccontextmanager
async def _marked_as_leaving(drafts: Path, first_rank: int) -> AsyncIterator[None]:
    """If the job goes on without this node, its next ranks wait for as long as this file is there."""
    mark = drafts / f"{LEAVING}{first_rank}"
    await in_folder(mark.touch)
    try:
        yield
    finally:
        await in_folder(mark.unlink)
