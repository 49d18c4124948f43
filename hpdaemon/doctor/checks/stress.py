"""Two rows for each stress check: it passes with no fault, and it catches an injected one."""

from collections.abc import Sequence

from ...protocol.events import Event, amount
from ..plan import CLEAN_ROUND, FAULTS, FAULTY_ROUND, Machine
from ..rows import Result
from .runs import REPORT, Runs, from_every_rank, require_events, require_run


def check_passes(check: str, machine: Machine, runs: Runs) -> Result:
    rounds = rounds_of(runs, check, CLEAN_ROUND)
    if corrupt := [event for event in rounds if event["verdict"] == "sdc"]:
        fix = (
            "No fault had been injected, so suspect the hardware. Confirm with `hpdaemon stress`, and take "
            "the node out with `hpdaemon ctl quarantine`."
        )
        return Result("fail", _verdict(corrupt[0]), fix, job=check)
    if unsure := [event for event in rounds if event["verdict"] != "pass"]:
        fix = (
            "Remove that cause, or this check protects nothing here. It needs free device memory, "
            f"a large enough HPD_STRESS_MEMORY_BUDGET, and no NVIDIA_TF32_OVERRIDE=1. Otherwise: {REPORT}"
        )
        return Result("fail", _verdict(unsure[0]), fix, job=check)
    if not from_every_rank(machine, rounds):
        return Result(
            "fail", f"Only {len(rounds)} of {machine.ranks} ranks gave a verdict.", REPORT, job=check
        )
    return Result(
        "pass", f"With no fault, it passed on {amount(machine.ranks, 'rank')}.", None, _longest(rounds)
    )


def check_catches(check: str, machine: Machine, runs: Runs) -> Result:
    if not check_passes(check, machine, runs).ok:
        return Result("untried", "The check fails without a fault, so its verdict on one proves nothing.")
    require_events(runs[check], "the injected fault", "stress_fault_injected", rank=machine.faulty_rank)
    rounds = rounds_of(runs, check, FAULTY_ROUND)
    caught = [event for event in rounds if event["verdict"] == "sdc"]
    fault = f"A {FAULTS[check]} fault on rank {machine.faulty_rank}"
    if machine.faulty_rank not in {event["rank"] for event in caught}:
        own = [event for event in rounds if event["rank"] == machine.faulty_rank] or rounds
        return Result("fail", f"{fault} was missed. {_verdict(own[0])}", REPORT, job=check)
    named = {rank for event in caught for rank in event["culprits"]}
    if check == "hccs" and machine.ranks == 2 and not named:
        return Result("pass", f"{fault} was caught. Two ranks cannot tell which end.", None, _longest(rounds))
    if named != {machine.faulty_rank}:
        return Result("fail", f"{fault} was blamed on {sorted(named) or 'nobody'}.", REPORT, job=check)
    return Result("pass", f"{fault} was caught, and the rank named.", None, _longest(rounds))


def rounds_of(runs: Runs, check: str, step: int) -> list[Event]:
    return require_events(
        require_run(runs, check), f"a round at step {step}", "stress_round", check=check, step=step
    )


def _longest(rounds: Sequence[Event]) -> float:
    return float(max(event["duration_s"] for event in rounds))


def _verdict(event: Event) -> str:
    reason = f": {event['reason']}" if event.get("reason") else ""
    return f"Rank {event['rank']} on {event['device']} says {event['verdict']}{reason.rstrip('.')}."
