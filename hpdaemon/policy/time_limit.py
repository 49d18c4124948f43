"""Whether ranks ended because of a scheduler's time-limit warning, SIGUSR1 or SIGUSR2, or really crashed.

Scripts also use those signals to save and go on, so a warning does not excuse every later failure.
"""

from typing import NamedTuple

from ..protocol.cluster import Certainty, Fault
from .blame import signal_name

#: Schedulers warn a few minutes before the limit.
HOLDS_S = 600.0
#: A script may finish its step, and take one more for its ranks to agree, before it acts.
STEPS_TO_ACT = 2
#: The limit where steps are not counted, or there is a pause between them.
TIME_TO_ACT_S = 120.0


class Warned(NamedTuple):
    """The last warning that the ranks got."""

    number: int
    age_s: float
    steps_since: int

    @property
    def may_be_acting(self) -> bool:
        """Whether the ranks may still be busy with it, as with saving."""
        return self.age_s <= TIME_TO_ACT_S and self.steps_since <= STEPS_TO_ACT

    def explains(self, fault: Fault) -> bool:
        if "signal" in fault.evidence:
            return self.age_s <= HOLDS_S and fault.evidence["signal"] == signal_name(self.number)
        if fault.cause != "crash":
            return False
        exited = bool(fault.culprits) and fault.evidence.get("error", "SystemExit").startswith("SystemExit")
        if exited or fault.certainty is Certainty.CIRCUMSTANTIAL:  # perhaps at the end of an epoch
            return self.age_s <= HOLDS_S
        return self.may_be_acting
