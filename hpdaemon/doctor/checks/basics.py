"""The rows that say whether a job runs here at all."""

from ...protocol.events import amount
from ..jobs import PROBE, Run
from ..plan import CLEAN_ROUND, RECOVERY, Machine
from ..rows import Result
from .runs import REPORT, SLOW, Runs, describe_exit, from_every_rank, require_run
from .stress import rounds_of


def interpreter(probe: Run, machine: Machine | None) -> Result:
    if machine is not None:
        return Result("pass", f"Python {machine.python} loads torch {machine.torch}.", None, probe.seconds)
    fix = "Set PYTHON_EXEC to a Python 3.10 or newer that has torch 2.9 or newer, or install torch there."
    if probe.exit_code is None:
        fix = f"Check that `import torch` and the devices' driver answer. {SLOW}"
    return Result("fail", f"The job's Python {describe_exit(probe)}", fix, probe.seconds, PROBE)


def devices(machine: Machine, runs: Runs) -> Result:
    if machine.unusable_devices:
        detail = (
            f"torch counts {machine.unusable_devices} devices and cannot open them, so jobs ran on the CPU."
        )
        fix = (
            f"Install a driver that supports torch {machine.torch}, or a torch that is built for this driver."
        )
        return Result("fail", detail, fix, job=PROBE)
    if not machine.devices:
        return Result("skipped", "torch sees no accelerator, so jobs ran on the CPU.")
    used = {event["device"] for event in rounds_of(runs, "aic", CLEAN_ROUND)}
    if used != {f"{machine.device_type}:{index}" for index in range(machine.ranks)}:
        detail = f"torch sees {machine.ranks}, and the ranks' checks ran on {', '.join(sorted(used))}."
        return Result("fail", detail, REPORT, job="aic")
    return Result("pass", f"A rank ran on each of {', '.join(sorted(used))}.")


def training(machine: Machine, runs: Runs) -> Result:
    run = next(iter(runs.values()))
    if from_every_rank(machine, weights := run.events("doctor_weights")):
        if len({event["sha256"] for event in weights}) > 1:
            fix = "Suspect a device or a link. See the rows of the stress checks, and run `hpdaemon stress`."
            return Result(
                "fail", "The ranks of one DDP model ended with different weights.", fix, run.seconds
            )
        detail = f"{amount(machine.ranks, 'rank')} trained on {machine.device_type}, with {machine.backend}."
        return Result("pass", detail, None, run.seconds)
    fix = {
        "gloo": "If gloo cannot connect, set GLOO_SOCKET_IFNAME to an interface that is up.",
        "nccl": "Run again with NCCL_DEBUG=INFO. Check NCCL_SOCKET_IFNAME, the size of /dev/shm and the "
        "devices' free memory, and leave out a busy device with CUDA_VISIBLE_DEVICES.",
    }.get(machine.backend, f"Check that torchrun can run a job with {machine.backend} here.")
    if run.exit_code is None:
        fix = f"{fix} {SLOW}"
    if run.events("node_quarantined"):
        fix = "Deal with the device first. The quarantine that it reports held only for doctor's job."
    return Result(
        "fail", f"The job {describe_exit(run)}", f"See the job's output. {fix}", run.seconds, run.name
    )


def clean_exit(machine: Machine, runs: Runs) -> Result:
    require_run(runs, RECOVERY)
    for run in runs.values():
        if errors := run.events("internal_error"):
            detail = f"The {run.name} job's daemon had an internal error: {errors[0].get('summary')}"
            return Result("fail", detail, REPORT, job=run.name)
        if run.exit_code != 0 or not run.events("job_finished", exit_code=0):
            fix = SLOW if run.exit_code is None else f"See the job's output. If it shows no cause: {REPORT}"
            return Result("fail", f"The {run.name} job {describe_exit(run)}", fix, job=run.name)
    return Result("pass", f"All {len(runs)} jobs finished, with exit code 0.")
