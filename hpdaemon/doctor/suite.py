"""Doctor from start to end. Its result is the document that `--json` prints."""

import asyncio
import contextlib
import os
import platform
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .. import __version__, scratch
from ..daemon import state_folder
from ..errors import CommandError
from ..protocol.events import shorten
from ..settings import Settings
from ..threads import DetachedExecutor
from . import broker, checks, folders, plan
from .jobs import Run, Runner
from .masking import masker

FORMAT = 1
MAX_LINE = 1000
_SHOWN_VARIABLES = (
    *("HPD_", "TORCH_", "PYTORCH_", "OMP_", "GLOO_"),
    *("CUDA_", "NVIDIA_", "NCCL_", "HIP_", "ROCR_"),
)


async def run_suite(
    settings: Settings, python: str, timeout_s: float, on_progress: Callable[[str], None]
) -> dict[str, Any]:
    began = time.monotonic()
    # A thread that is stuck on a dead mount or broker must not hold up the exit.
    asyncio.get_running_loop().set_default_executor(DetachedExecutor())
    mask = masker(settings, os.environ)
    environment = scratch.machine_environment(os.environ) | plan.forwarded_settings(settings)

    on_progress("Checking the broker and the folders")
    services = {"broker": await broker.check(settings)} | await folders.check(settings)
    quarantine = await _quarantine(settings)
    runs: dict[str, Run] = {}
    with _scratch_folder() as folder:
        runner = Runner(Path(folder), python, environment, timeout_s)
        on_progress(f"Loading torch in {python}")
        probe, machine = await runner.probe()
        jobs = plan.jobs_for(machine) if machine else []
        for number, job in enumerate(jobs, 1):
            on_progress(f"Running job {number} of {len(jobs)}: {job.name}")
            runs[job.name] = await runner.job(job)
            if not runs[jobs[0].name].events("first_step"):
                break

    rows = checks.rows(probe, machine, runs, settings) | services
    to_explain = {row.job for row in rows.values() if not row.ok}
    features_off = {
        event.get("feature"): event for run in runs.values() for event in run.events("feature_off")
    }

    def safe(text: object) -> str:
        return shorten(mask(str(text)), MAX_LINE)

    return {
        "format": FORMAT,
        "ok": all(row.ok for row in rows.values()),
        "seconds": round(time.monotonic() - began, 3),
        "hpdaemon": __version__,
        "platform": platform.platform(),
        "daemon_python": {"path": sys.executable, "python": platform.python_version()},
        "job_python": {"path": python, **(asdict(machine) if machine else {})},
        "environment": {k: safe(v) for k, v in sorted(environment.items()) if k.startswith(_SHOWN_VARIABLES)},
        "quarantine": quarantine and safe(quarantine),
        "checks": [
            {"name": name, **asdict(row)}
            | {"detail": safe(row.detail), "seconds": row.seconds and round(row.seconds, 3)}
            for name, row in rows.items()
        ],
        "features_off": [
            {field: safe(event.get(field)) for field in ("feature", "reason", "summary")}
            for event in features_off.values()
        ],
        "jobs": [
            {
                "name": run.name,
                "exit_code": run.exit_code,
                "seconds": round(run.seconds, 3),
                "output": list(map(safe, run.output)) if run.name in to_explain else None,
            }
            for run in (probe, *runs.values())
        ],
    }


def _scratch_folder() -> tempfile.TemporaryDirectory[str]:
    try:
        return tempfile.TemporaryDirectory(prefix="hpdaemon-doctor-", ignore_cleanup_errors=True)
    except OSError as error:
        raise CommandError(f"No scratch folder can be made: {error.strerror}. Set TMPDIR.") from None


async def _quarantine(settings: Settings) -> str | None:
    with contextlib.suppress(TimeoutError):  # the state folder's row says so
        async with asyncio.timeout(folders.TIMEOUT_S):
            return await asyncio.to_thread(state_folder.known_quarantine, settings)
    return None
