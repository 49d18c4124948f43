"""A round outside training, in a child process: a wedged device must not take its caller along."""

import contextlib
import json
import time
from typing import Any

from .. import children
from .config import CHECKS_OF_TYPE
from .verdict import Result

#: Starts the child's own lines. Libraries and site hooks print to stdout too.
MARK = "hpdaemon-stress "


async def run_node_round(python: str, options: dict[str, Any], *, deadline_s: float) -> list[dict[str, Any]]:
    """The fields of a `stress_round` for each device and check. What did not finish is `inconclusive`."""
    began = time.monotonic()
    planned = [(check, "unknown") for check in CHECKS_OF_TYPE[options["op"]["detect_type"]]]
    results: list[dict[str, Any]] = []
    try:
        child = await children.run(python, "stress.child", json.dumps(options), timeout_s=deadline_s)
    except OSError as error:
        reason = f"cannot start {python}: {error.strerror}"
    else:
        last_output = ""
        for line in child.stdout.splitlines():
            before, _, text = line.partition(MARK)
            last_output = before.strip() or last_output
            with contextlib.suppress(ValueError):
                message = json.loads(text)
                planned = message.get("planned", planned)
                results += message.get("results", [])
        reason = _how_it_ended(child.code, deadline_s)
        if detail := child.last_error or last_output:
            reason += f": {detail[:500]}"
    unfinished = Result("inconclusive", reason)
    unfinished.duration_s = time.monotonic() - began
    return results + [unfinished.fields(check, device) for check, device in planned[len(results) :]]


def _how_it_ended(code: int | None, deadline_s: float) -> str:
    if code is None:
        return f"the round did not finish in {deadline_s:g} s"
    if code < 0:
        return f"the round's process died of signal {-code}"
    return f"the round's process exited with {code}"
