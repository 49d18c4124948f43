"""Keep the evidence of every incident in the lead's log folder."""

import asyncio
import json
from collections.abc import Callable, Mapping
from pathlib import Path

from ...protocol.events import Event, encode
from ...telemetry.log import render
from .base import JobView, Watcher

# The next generation starts first.
DELAY_S = 0.3


class IncidentFiles(Watcher):
    def on_incident(self, event: Event) -> None:
        def files() -> dict[str, bytes]:
            text = json.dumps(json.loads(encode(event)), indent=1)
            return {
                "incident.json": f"{text}\n".encode(),
                "incident.txt": f"{render(event)}\n".encode(errors="backslashreplace"),
            }

        self.spawn(keep(self.job, event["generation"], files, announce=True))


async def keep(
    job: JobView, generation: int, files: Callable[[], Mapping[str, bytes]], *, announce: bool
) -> None:
    """Write files to a generation's log folder, which may be on a slow disk."""
    if (folder := job.launcher.output.folder(generation)) is None:
        return
    await asyncio.wait([job.outcome], timeout=DELAY_S)

    def write() -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name, content in files().items():
            Path(folder, name).write_bytes(content)

    try:
        await asyncio.to_thread(write)
    except OSError as error:
        summary = f"The evidence cannot be written to {folder}: {error.strerror}."
        job.emit("evidence_not_kept", generation=generation, summary=summary)
    else:
        if announce:
            summary = f"The evidence is in {folder}."
            job.emit("evidence_kept", generation=generation, summary=summary, folder=folder)
