"""Check what a rank sends before it becomes an event. A script cannot speak for the daemon."""

import time
from typing import Any, NamedTuple

from ..protocol.catalog import RANK, declaration
from ..protocol.events import LEVELS, shorten


class RankEvent(NamedTuple):
    name: str
    level: str
    fields: dict[str, Any]
    step: int
    at: float
    shown: bool


def check(message: dict[str, Any]) -> RankEvent | None:
    name, level, fields = message.get("event"), message.get("level"), message.get("fields")
    step, at, logger = message.get("step"), message.get("at"), message.get("logger")
    if not (type(name) is str and level in LEVELS and type(fields) is dict and type(step) is int):
        return None
    if not (type(at) is float and 0 < at < time.time() + 86400 and 0 <= step < 2**63):
        return None
    declared = declaration(name)
    if logger is not None:
        if "logger" in fields:
            fields["logger_"] = fields.pop("logger")
        fields["logger"] = shorten(str(logger), 256)
        name = f"script.{name}" if declared.reserved else shorten(name, 8192)
    elif (
        (declared.reserved and RANK not in declared.source)
        or len(name) > 100
        or (name == "metrics" and type(fields.get("values")) is not dict)
    ):
        return None
    return RankEvent(name, str(level), fields, step, at, message.get("shown") is not False)
