"""All that a lead needs to go on under another daemon, besides the nodes' next reports."""

from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

from ..protocol.cluster import JobRecord, Order, Phase, Stored
from .actions import Action, Announce, WriteRoster
from .departures import Refusal
from .gathering import Gathering, Listing
from .generation_state import GenerationState
from .node_history import NodeHistory


@dataclass(frozen=True)
class LeadState(Stored):
    """Another release may read it, so every field here and in its parts has a default and keeps its name.

    Times are on the machine's monotonic clock. Dump it with `dump_python(mode="json")` and `json.dumps`:
    `dump_json` refuses the lone surrogates that a rank's traceback may hold.
    """

    order: Order = Order(Phase.WAIT, JobRecord())  # noqa: RUF009 - it is frozen
    generation: GenerationState = field(default_factory=GenerationState)
    history: NodeHistory = field(default_factory=NodeHistory)
    gathering: Gathering = field(default_factory=Gathering)
    listing: Listing = field(default_factory=Listing)
    linked: tuple[str, ...] = ()  # the nodes that will dial again
    incident: dict[str, Any] | None = None  # the fields of one that may not have been emitted yet
    refusals: dict[str, Refusal] = field(default_factory=dict)

    @classmethod
    def first(cls, run: str, listed: tuple[str, ...] | None, now: float) -> "LeadState":
        listing = Listing(None if listed is None else frozenset(listed))
        return cls(Order(Phase.WAIT, JobRecord(run)), listing=listing).resumed(now)

    def resumed(self, now: float) -> "LeadState":
        """Nodes could not reach the lead while no daemon ran, so the waits for them begin again."""
        state = self.copy()
        state.gathering.begin(now)
        for node in state.generation.awaited:
            state.generation.lost.pop(node, None)
        return state

    def unfinished_actions(self) -> list[Action]:
        """Those that followed the save, and that no report will cause again."""
        actions: list[Action] = []
        if self.incident:
            actions.append(Announce("incident", self.incident, repeated=True))
        if self.listing.writing:
            actions.append(WriteRoster(self.listing.writing))
        return actions

    def copy(self) -> "LeadState":
        """One that shares nothing that the lead changes. `deepcopy` would also copy every report."""
        parts = {
            name: copy(getattr(self, name)) for name in ("generation", "history", "gathering", "listing")
        }
        for part in parts.values():
            vars(part).update({name: copy(value) for name, value in vars(part).items()})
        return replace(self, **parts)
