"""The process that `node.run_node_round` starts."""

import functools
import json
import os
import sys
from typing import Any

from ..compat import Unavailable
from ..protocol.events import encode
from . import inject
from .config import from_options
from .node import MARK
from .verdict import Result, detect


def main() -> None:
    options = json.loads(sys.argv[1])
    op = from_options(options).op_stress_detect
    from . import compute, devices, interconnect

    found = devices.of_node()
    fault = options["inject"]
    # One that names a step or a generation is meant for a job.
    if fault and not fault["step"] and fault["generation"] is None and fault["rank"] < len(found):
        try:
            inject.install(fault["kind"], found[fault["rank"]])
        except Unavailable as error:  # a rehearsal that passed would say that the checks are blind
            print(f"HPD_STRESS_INJECT injects nothing, because {error}", file=sys.stderr, flush=True)
            os._exit(1)

    def check_warm(device: Any) -> Result:
        # A process's first products load libraries, which would use up the budget.
        first = compute.check(device, 0.0, op.memory_budget_bytes, in_job=False)
        if first.verdict == "sdc":
            return first
        return compute.check(device, op.time_budget_s, op.memory_budget_bytes, in_job=False)

    plan = []
    if op.detect_type != "hccs":
        plan += [("aic", str(device), functools.partial(check_warm, device)) for device in found]
    if op.detect_type == "hccs" or (op.detect_type == "all" and len(found) > 1):
        plan.append(("hccs", found[0].type, functools.partial(interconnect.check_copies, found)))
    _say(planned=[(name, device) for name, device, _ in plan])
    for name, device, check in plan:
        _say(results=[detect(check, op.num_detections).fields(name, device)])
    os._exit(0)  # unloading torch takes longer than the round


def _say(**message: object) -> None:
    print(MARK + encode(message), flush=True)
