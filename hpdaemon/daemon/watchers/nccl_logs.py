"""HPD_NCCL_CAPTURE: keep each generation's NCCL logs, and publish their summary when it ends."""

import asyncio
import glob
import json
import os
import sys

from ... import children, nccl
from ...launch.spec import Placement
from .base import Watcher

FOLDER_TIMEOUT_S = 10.0


class NcclLogs(Watcher):
    def _folder(self, generation: int) -> str:
        return os.path.join(self.job.launcher.output.folder(generation) or os.devnull, "nccl")

    async def prepare(self, place: Placement) -> None:
        try:
            async with asyncio.timeout(FOLDER_TIMEOUT_S):
                await asyncio.to_thread(os.makedirs, self._folder(place.generation), exist_ok=True)
        except OSError as error:
            summary = (
                f"{self._folder(place.generation)} cannot be made: {error.strerror or 'it does not answer'}."
            )
            self.job.emit("local_trouble", summary=f"{summary} No NCCL logs are kept.")

    def environment(self, place: Placement) -> dict[str, str]:
        return nccl.capture_environment(self._folder(place.generation))

    async def after(self, place: Placement) -> None:
        generation = place.generation
        folder = self._folder(generation)
        if not await asyncio.to_thread(glob.glob, "*", root_dir=folder):
            summary = (
                "HPD_NCCL_CAPTURE is on, but no rank wrote an NCCL log. The job may use another backend."
            )
            self.job.emit("nccl_summary_missing", generation=generation, summary=summary)
            return
        # In a child: a log can take minutes and 100 MiB to read, and the next generation is starting.
        try:
            done = await children.run(sys.executable, "daemon.watchers.nccl_summary", folder, timeout_s=None)
        except asyncio.CancelledError:
            self._missing(generation, "the job ended first")
            raise
        if done.code:
            self._missing(generation, done.last_error)
        else:
            summary = f"The NCCL logs of this generation are in {folder}."
            self.job.emit(
                "nccl_summary",
                generation=generation,
                summary=summary,
                folder=folder,
                **json.loads(done.stdout),
            )

    def _missing(self, generation: int, why: str) -> None:
        summary = (
            f"The NCCL logs were not summarised: {why}. Run `hpdaemon nccl` on {self._folder(generation)}."
        )
        self.job.emit("nccl_summary_missing", "warning", generation=generation, summary=summary)
