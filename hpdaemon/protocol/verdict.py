"""A verdict that ends a generation, as a rank leaves it in its page. No queue lies in between to fill up."""

import json
from collections.abc import Mapping
from typing import Any

from .events import shorten
from .rank import TEXT_BYTES, VERDICT_BYTES, read_text, write_text

#: The state folder in which a rank that is found corrupt quarantines its node.
STATE_DIR_VARIABLE = "HPDAEMON_STATE_DIR"

_REASON_CHARACTERS = 600
_MOST_CULPRITS = 64


def leave(page: memoryview, result: Mapping[str, Any]) -> None:
    """`result` is a `stress_round` event. What does not fit is left out, the evidence first."""
    kept = {**result, "culprits": culprits_of(result)[:_MOST_CULPRITS]}
    for name in ("evidence", "reason", "device"):
        if len(json.dumps(kept)) > TEXT_BYTES:
            kept.pop(name, None)
    write_text(page, VERDICT_BYTES, json.dumps(kept))


def left_in(page: memoryview) -> dict[str, Any] | None:
    return json.loads(read_text(page, VERDICT_BYTES)) if page[VERDICT_BYTES] else None


def culprits_of(result: Mapping[str, Any]) -> list[int]:
    named = result.get("culprits")
    return [rank for rank in named if type(rank) is int] if isinstance(named, list) else []


def summary_of(result: Mapping[str, Any]) -> str:
    named = ", ".join(map(str, culprits_of(result)[:_MOST_CULPRITS]))
    where = f"on rank {named}" if named else "that cannot be attributed to one rank"
    summary = f"The {result.get('check')} check found silent data corruption {where}"
    if reason := result.get("reason"):
        summary += f": {shorten(str(reason), _REASON_CHARACTERS).rstrip('.')}"
    suspect = result.get("suspect_steps")
    if isinstance(suspect, list) and len(suspect) == 2:
        summary += f". Steps {suspect[0]} to {suspect[1]} are suspect"
    return f"{summary}."
