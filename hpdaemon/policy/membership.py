"""Which nodes make up the next generation."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from ..protocol.cluster import Assignment, Order, Phase, Report, Roster


@dataclass(frozen=True)
class MembershipRules:
    sizes: tuple[int, ...] = (1,)  # the node counts that the job can run on, ascending
    outlives_lead: bool = False
    last_call_s: float = 15.0  # how long to wait for more nodes when there are enough
    join_timeout_s: float = 600.0  # how long to wait when there are not
    node_timeout_s: float = 15.0
    quarantine_after: int = 0  # incidents blamed on a node; 0 is never

    def size_for(self, nodes: int) -> int:
        """The largest size that so many nodes can fill, or 0."""
        index = bisect_right(self.sizes, nodes)
        return self.sizes[index - 1] if index else 0


def rank_order(lead: str, candidates: Iterable[Report], generation: int) -> list[Report]:
    """The lead; then given node ranks; then survivors in their old order; then spares by arrival."""

    def sort_key(report: Report) -> tuple[bool, bool, int]:
        position = report.given_position
        if position is None and report.ran == generation:
            position = report.position
        return report.node != lead, position is None, position or 0

    return sorted(candidates, key=sort_key)


def assign_ranks(members: Iterable[Report]) -> dict[str, Assignment]:
    assignments = {}
    first_rank = 0
    for position, member in enumerate(members):
        assignments[member.node] = Assignment(member.incarnation, position, first_rank, member.ranks)
        first_rank += member.ranks
    return assignments


def run_order(last: Order, members: Sequence[Report], store_port: int) -> Order:
    """The order that starts the generation after that of `last`. The first member leads."""
    record = replace(
        last.record,
        generation=last.record.generation + 1,
        handled=False,
        nodes=len(members),
        lead_name=members[0].name,
        lead_ranks=members[0].ranks,
    )
    world_size = sum(member.ranks for member in members)
    return Order(Phase.RUN, record, None, world_size, store_port, last_cause=last.last_cause)


def spans(numbers: Iterable[int], most: int = 8) -> str:
    """`0-3, 7`, cut short after `most` runs."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    parts = [str(low) if low == high else f"{low}-{high}" for low, high in runs]
    return ", ".join(parts[:most] + ["..."] * (len(parts) > most))


def takeover_delay(roster: Roster, node: str, *, deposed: bool, node_timeout_s: float) -> float | None:
    """How long a node without ranks waits for the lead before it claims the roster. None: it may not.

    Only a listed member may. Every generation holds all listed members, so once one of them has no ranks and
    follows no older lead, nothing that an older lead started, or may yet start, can make a step.
    """
    if not roster.members:
        return 0.0
    if node not in roster.members:
        return None
    if deposed:  # or two sides of a partition would take the roster from each other for ever
        return 3 * node_timeout_s
    if roster.lead == node:
        return 0.0
    others = [member for member in roster.members if member != roster.lead]
    return min(0.2 + 0.5 * others.index(node), node_timeout_s)
