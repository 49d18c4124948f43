"""`hpdaemon doctor`"""

import asyncio
import json
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..doctor.suite import run_suite
from ..protocol.events import printable
from .arguments import Parser
from .given import job_python, settings_with, timeout_s
from .interrupts import interruptible
from .output import print_line, table, writing_stdout

OUTPUT_LINES = 15


def main(argv: list[str]) -> int:
    parser = Parser(
        prog="hpdaemon doctor",
        description="Prove this machine and its devices with small real jobs, in about a minute. It uses "
        "scratch state, and quarantines and publishes nothing. Exits 0 if all that applies works.",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON document, for a bug report")
    parser.add_argument("--env-file", type=Path, metavar="FILE", help="take the service's settings from it")
    parser.add_argument("--timeout", default="5m", metavar="DURATION", help="the deadline of each job (5m)")
    arguments = parser.parse_args(argv)
    deadline_s = timeout_s(arguments.timeout, "a job")
    in_force, python = settings_with(arguments.env_file), job_python(absolute=True)

    async def run() -> int:
        report = await run_suite(in_force, python, deadline_s, _show_progress)
        with writing_stdout():
            if arguments.json:
                print(json.dumps(report, indent=2))
            else:
                for line in _lines(report):
                    print_line(line)
        return 0 if report["ok"] else 1

    return asyncio.run(interruptible(run()))


def _show_progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"{text} ...", file=sys.stderr)


def _lines(report: dict[str, Any]) -> Iterator[str]:
    checks = report["checks"]
    yield from table(_versions(report)).split("\n")
    yield ""
    rows = [("CHECK", "RESULT", "TIME", "DETAIL")]
    for check in checks:
        status = check["status"].upper() if check["status"] in ("fail", "untried") else check["status"]
        took = "" if check["seconds"] is None else f"{check['seconds']:.2f} s"
        rows.append((_label(check), status, took, printable(check["detail"])))
    yield from table(rows).split("\n")

    notes = [f"Feature off ({off['feature']}): {off['summary']}" for off in report["features_off"]]
    if report["quarantine"]:
        notes.append(f"This node is quarantined: {report['quarantine']} `hpdaemon ctl release` lifts that.")
    notes += [f"To fix {_label(check)}: {check['fix']}" for check in checks if check["fix"]]
    for job in report["jobs"]:
        if job["output"]:
            yield from ("", f"The end of the {job['name']} job's output (--json has more):")
            yield from (f"    {line}" for line in job["output"][-OUTPUT_LINES:])
    for note in notes:
        yield from ("", note)
    counts = ", ".join(f"{count} {status}" for status, count in Counter(c["status"] for c in checks).items())
    verdict = "All that applies works" if report["ok"] else "Not everything works"
    yield from ("", f"{verdict}: {counts}, in {report['seconds']:.0f} s.")


def _label(check: dict[str, Any]) -> str:
    return str(check["name"]).replace("_", " ")


def _versions(report: dict[str, Any]) -> list[tuple[str, str]]:
    daemon, job = report["daemon_python"], report["job_python"]
    rows = [
        ("hpdaemon", f"{report['hpdaemon']} on {report['platform']}"),
        ("Daemon's Python", f"{daemon['python']}, {daemon['path']}"),
    ]
    if "torch" not in job:
        return [*rows, ("Job's Python", job["path"])]
    library = (
        f"with hpdaemon {job['hpdaemon']}" if job["hpdaemon"] else "where scripts cannot import hpdaemon"
    )
    parts = {"ROCm" if job["rocm"] else "CUDA": job["rocm"] or job["cuda"], "NCCL": job["nccl"]}
    parts["driver"] = job["driver"]
    devices = ", ".join(f"{count} x {name}" for name, count in Counter(job["devices"]).items())
    return [
        *rows,
        ("Job's Python", f"{job['python']}, {job['path']}, {library}"),
        ("torch", ", ".join([job["torch"], *(f"{name} {found or 'none'}" for name, found in parts.items())])),
        ("Devices", devices or "the CPU"),
        ("Backend", job["backend"]),
    ]
