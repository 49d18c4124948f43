"""The rows of the job in which a rank is killed, and then hangs."""

from collections.abc import Sequence
from datetime import datetime

from ...protocol.events import Event
from ..jobs import SCRIPT, Run
from ..plan import RECOVERY, Machine
from ..rows import Result
from .runs import REPORT, Runs, all_events, describe_exit, from_every_rank, require_events, require_run


def warm_start(machine: Machine, runs: Runs) -> Result:
    if cold := all_events(runs, "cold_start"):
        fix = (
            "Take the cause out of HPD_PRELOAD or the interpreter's start-up files; a module of your own "
            "must be on PYTHONPATH. HPD_WARM_START=false accepts slower restarts."
        )
        return Result("fail", f"Ranks start cold: {cold[0]['reason']}.", fix)
    run = require_run(runs, RECOVERY)
    starts, ranks = run.events("generation_started"), run.events("doctor_started")
    if any(start["start"] != "warm" for start in starts) or not all(rank["preloaded"] for rank in ranks):
        return Result("fail", "A rank began without torch loaded.", REPORT, job=RECOVERY)
    restarted = require_events(run, "a restart", "doctor_started", generation=1)
    began = require_events(run, "a restart", "generation_started", generation=1)[0]
    took = max(_seconds_between(began, event) for event in restarted)
    return Result("pass", f"Ranks of {len(starts)} generations began with torch loaded.", None, took)


def kill_restart(machine: Machine, runs: Runs) -> Result:
    run = require_run(runs, RECOVERY)
    fault = require_events(run, "the kill", "doctor_fault", kind="kill")[0]
    incidents = run.events("incident", generation=0)
    found = [(event["cause"], event["culprits"], event["evidence"].get("signal")) for event in incidents]
    if found != [("crash", [machine.faulty_rank], "SIGKILL")]:
        detail = f"Rank {machine.faulty_rank} was killed. {_reported(incidents)}"
        return Result("fail", detail, REPORT, job=RECOVERY)
    return _restarted(machine, run, fault, f"Rank {machine.faulty_rank} was killed, and named.")


def hang_restart(machine: Machine, runs: Runs) -> Result:
    run = require_run(runs, RECOVERY)
    fault = require_events(run, "the hang", "doctor_fault", kind="hang")[0]
    incidents = run.events("incident", generation=1)
    if [event["cause"] for event in incidents] != ["hang"]:
        detail = f"Rank {machine.faulty_rank} hung. {_reported(incidents)}"
        return Result("fail", detail, REPORT, job=RECOVERY)
    return _restarted(
        machine, run, fault, f"The hang was ended after {_seconds_between(fault, incidents[0]):.0f} s."
    )


def hang_culprit(machine: Machine, runs: Runs) -> Result:
    run = require_run(runs, RECOVERY)
    require_events(run, "the hang", "doctor_fault", kind="hang")
    incident = require_events(run, "a diagnosis", "incident", cause="hang", generation=1)[0]
    line = str(incident["evidence"].get("line"))
    if incident["culprits"] == [machine.faulty_rank] and SCRIPT in line:
        return Result("pass", f"Rank {machine.faulty_rank} was named, at {line.rpartition('/')[2]}.")
    off = run.events("feature_off", feature="hang_diagnosis")
    fix = f"{off[0]['reason']}. Deal with that first." if off else REPORT
    return Result("fail", f"Rank {machine.faulty_rank} hung. {_reported([incident])}", fix, job=RECOVERY)


def exact_resume(machine: Machine, runs: Runs) -> Result:
    run = require_run(runs, RECOVERY)
    resumed = require_events(run, "final weights", "doctor_weights")
    steps: list[int] = []
    for generation in range(1, max(resumed[0]["generation"], 1) + 1):
        at = {event["step"] for event in run.events("state_restored", generation=generation)}
        continued_from = {event["step"] - 1 for event in run.events("first_step", generation=generation)}
        if not continued_from:
            return Result(
                "untried", f"Generation {generation} of the {run.name} job made no step.", job=run.name
            )
        if len(at) != 1 or at != continued_from or at == {0}:
            messages = [e for name in ("snapshot_skipped", "state_unprotected") for e in run.events(name)]
            detail = f"Generation {generation} did not resume from a saved step."
            detail += f" {messages[0]['summary']}" if messages else ""
            fix = "Snapshots need free memory within the job's limit, and a /proc that shows the daemon."
            return Result("fail", detail, fix, job=RECOVERY)
        steps += at
    others = {name: other for name, other in runs.items() if name != RECOVERY}
    unbroken = {event["sha256"] for event in all_events(others, "doctor_weights")}
    if not unbroken:
        return Result("untried", "No unbroken run finished, so there is nothing to compare with.")
    if len(unbroken) > 1:
        fix = (
            "Exact resume needs deterministic kernels and sums. With NCCL, try NCCL_ALGO=Ring. "
            "If runs still differ, suspect a device, and run `hpdaemon stress`."
        )
        return Result("fail", "Even unbroken runs of one job end with different weights here.", fix)
    detail = f"Resumed from step {' and '.join(map(str, steps))}."
    if not from_every_rank(machine, resumed) or {event["sha256"] for event in resumed} != unbroken:
        return Result("fail", f"{detail} The weights differ from an unbroken run's.", REPORT, job=RECOVERY)
    return Result("pass", f"{detail} The weights equal an unbroken run's, bit for bit.")


def _restarted(machine: Machine, run: Run, fault: Event, detail: str) -> Result:
    steps = run.events("first_step", generation=fault["generation"] + 1)
    if not from_every_rank(machine, steps):
        fix = "See the job's output. A device in exclusive mode, or slow to free memory, refuses new ranks."
        return Result("fail", f"{detail} No step followed: the job {describe_exit(run)}", fix, job=run.name)
    took = max(_seconds_between(fault, step) for step in steps)
    return Result("pass", f"{detail} Training went on.", None, took)


def _seconds_between(earlier: Event, later: Event) -> float:
    return (datetime.fromisoformat(later["ts"]) - datetime.fromisoformat(earlier["ts"])).total_seconds()


def _reported(incidents: Sequence[Event]) -> str:
    messages = [str(event.get("summary")) for event in incidents]
    return f"Reported: {' '.join(messages)}" if messages else "No incident was reported."
