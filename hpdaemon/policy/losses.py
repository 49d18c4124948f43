"""Notice a loss that is no longer a finite number, and tell where it began."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ..protocol.events import number, shorten
from .hang_report import names

# `best_loss` begins at infinity, and `loss_scale` is not a loss.
_LOSS = re.compile(r"(?!.*(best|min(?![a-z])|lowest|scale)).*loss", re.IGNORECASE)


class NonFiniteLoss(NamedTuple):
    step: int
    rank: int
    name: str
    value: str


def non_finite_loss(values: Mapping[str, object]) -> tuple[str, str] | None:
    """The name and value of the first loss in a `metrics` event that is NaN or infinite."""
    for name, value in values.items():
        if type(value) is str and not math.isfinite(number(value) or 0.0) and _LOSS.match(name[:200]):
            return shorten(name, 200), value
    return None


def alert(losses: Collection[NonFiniteLoss], world_size: int) -> dict[str, Any]:
    """The `non_finite` event's fields. Gradients spread a NaN in one step, so only the first ranks count."""
    first = min(losses)
    ranks = sorted({loss.rank for loss in losses if loss.step == first.step})
    everywhere = len(ranks) == world_size > 1
    where = "on every rank at once" if everywhere else f"first on {names(ranks)}"
    return {
        "rank": first.rank,
        "step": first.step,
        "culprits": [] if everywhere else ranks,
        "name": first.name,
        "value": first.value,
        "summary": f"{first.name} became {first.value} at step {first.step}, {where}.",
    }
