"""The result of a check."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

Verdict = Literal["pass", "inconclusive", "sdc"]
LEVELS = {"pass": "info", "inconclusive": "warning", "sdc": "error"}
EXIT_SDC = 86


class SilentDataCorruptionError(RuntimeError):
    """Raised from the step whose round found corruption, under `exit_training_on_sdc` with no daemon."""


class CannotJudge(Exception):
    """A check cannot go on. The message is the reason that users read."""


@dataclass
class Result:
    verdict: Verdict
    reason: str = ""
    evidence: dict[str, Any] = field(default_factory=dict)
    culprits: list[int] = field(default_factory=list)
    #: This rank passed, but knows that others did not.
    sdc_elsewhere: bool = False
    duration_s: float = 0.0

    def fields(self, check: str, device: object) -> dict[str, Any]:
        """Those of a `stress_round` event."""
        fields: dict[str, Any] = {
            "check": check,
            "verdict": self.verdict,
            "duration_s": round(self.duration_s, 6),
            "device": str(device),
            "evidence": self.evidence,
        }
        if self.reason:
            fields["reason"] = self.reason
        if self.verdict == "sdc" or self.sdc_elsewhere:
            fields["culprits"] = self.culprits
        return fields


def explain(error: Exception) -> str:
    if isinstance(error, CannotJudge):
        return str(error)
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:500]}"


def detect(check: Callable[[], Result], times: int = 1) -> Result:
    """The worst of so many runs. Corruption ends them early, and no exception gets out."""
    began = time.monotonic()
    worst: Result | None = None
    runs = 0
    while runs < times:
        runs += 1
        try:
            result = check()
        except Exception as error:
            result = Result("inconclusive", explain(error))
        if result.verdict == "sdc" or result.sdc_elsewhere:
            worst = result
            break
        if worst is None or worst.verdict == "pass":
            worst = result
    assert worst is not None
    worst.evidence["detections"] = runs
    worst.duration_s = time.monotonic() - began
    return worst
