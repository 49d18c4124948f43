"""The way to add something to a job without touching its loop."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...launch.ranks import Ranks
from ...launch.spec import Placement
from ...protocol.cluster import Note, Order
from ...protocol.events import Event

if TYPE_CHECKING:
    from ..job import Job


class Watcher:
    """One for each job on each node. Override what you need. An exception is logged, and the job goes on."""

    def __init__(self, job: Job) -> None:
        self.job = job

    async def prepare(self, place: Placement) -> None:
        """Work that `environment` needs and that must not block the loop. The start waits for it."""

    def environment(self, order: Order, place: Placement) -> dict[str, str]:
        """More variables for the ranks of the generation that is about to start."""
        return {}

    async def during(self, ranks: Ranks) -> None:
        """Runs once the ranks have been forked, and is cancelled when the last is gone."""

    async def after(self, ranks: Ranks) -> None:
        """Runs beside the next generation. The job's end waits for it, for a bounded time."""

    def on_rank_event(self, event: Event) -> None:
        """One of hpdaemon's own events, from a rank of this node. Plain finite metrics are left out."""

    def on_incident(self, event: Event) -> None:
        """On the lead, as the incident is emitted."""

    def on_note(self, note: Note, sender: str | None) -> None:
        """A note of the present generation: from a node if we lead, or with no sender from the lead."""
