"""HPD_NCCL_CAPTURE: keep each generation's NCCL logs, and publish their summary when it ends."""

import asyncio
import contextlib
import json
import os
import sys

from ... import bootstrap, nccl
from ...launch.ranks import Ranks
from ...launch.spec import Placement
from ...protocol.cluster import Order
from .base import Watcher


class NcclLogs(Watcher):
    def _folder(self, generation: int) -> str:
        attempt = self.job.launcher.output.folder(generation)
        assert attempt is not None, "the flags were checked"
        return os.path.join(attempt, "nccl")

    def environment(self, order: Order, place: Placement) -> dict[str, str]:
        os.makedirs(folder := self._folder(place.generation), exist_ok=True)
        return nccl.capture_environment(folder)

    async def after(self, ranks: Ranks) -> None:
        generation = ranks.place.generation
        folder = self._folder(generation)
        if not await asyncio.to_thread(os.listdir, folder):
            summary = (
                "HPD_NCCL_CAPTURE is on, but no rank wrote an NCCL log. The job may use another backend."
            )
            self.job.emit("nccl_summary_missing", generation=generation, summary=summary)
            return
        # In a child: a log can take minutes and 100 MiB to read, and the next generation is starting.
        command = bootstrap.command(sys.executable, "daemon.watchers.nccl_summary")
        pipe = asyncio.subprocess.PIPE
        child = await asyncio.create_subprocess_exec(
            *command, folder, str(os.getpid()), stdout=pipe, stderr=pipe
        )
        try:
            output, errors = await child.communicate()
        except asyncio.CancelledError:
            with contextlib.suppress(ProcessLookupError):
                child.kill()
            await child.wait()
            self._missing(generation, "the job ended first")
            raise
        if child.returncode:
            self._missing(generation, errors.decode(errors="replace").strip().rpartition("\n")[2])
        else:
            summary = f"The NCCL logs of this generation are in {folder}."
            self.job.emit(
                "nccl_summary", generation=generation, summary=summary, folder=folder, **json.loads(output)
            )

    def _missing(self, generation: int, why: str) -> None:
        summary = (
            f"The NCCL logs were not summarised: {why}. Run `hpdaemon nccl` on {self._folder(generation)}."
        )
        self.job.emit("nccl_summary_missing", "warning", generation=generation, summary=summary)
