"""Which nodes make up the next generation."""

import re
from bisect import bisect_right
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from math import inf

from ..protocol.cluster import Assignment, Order, Phase, Report, Roster


@dataclass(frozen=True)
class MembershipRules:
    sizes: tuple[int, ...] = (1,)  # the node counts that the job can run on, ascending
    outlives_lead: bool = False
    last_call_s: float = 15.0  # how long to wait for more nodes when there are enough
    join_timeout_s: float = 600.0  # how long to wait when there are not
    node_timeout_s: float = 15.0
    quarantine_after: int = 0  # incidents blamed on a node; 0 is never
    waiting_hint: str = ""  # why nodes may be unable to join; it ends the messages of the first wait

    def size_for(self, nodes: int) -> int:
        """The largest size that so many nodes can fill, or 0."""
        index = bisect_right(self.sizes, nodes)
        return self.sizes[index - 1] if index else 0


def rank_order(lead: str, candidates: Iterable[Report], generation: int, size: int) -> list[Report]:
    """The members of the generation after this one. Survivors are chosen before spares.

    The lead is first, since scripts expect rank 0 at MASTER_ADDR. The others follow by --node-rank, and else
    by name. But names do not move a survivor, whose snapshots in memory are those of its ranks.
    """

    def old_position(report: Report) -> float:
        return report.position if report.ran == generation and report.position is not None else inf

    wanted = sorted(candidates, key=lambda report: (report.node != lead, _wanted_order(report)))
    members = sorted(wanted, key=lambda report: (report.node != lead, old_position(report)))[:size]
    chosen = {member.node for member in members}
    wanted = [report for report in wanted if report.node in chosen]
    if all(old_position(report) in (position, inf) for position, report in enumerate(wanted)):
        return wanted
    return sorted(members, key=lambda report: (report.node != lead, _given_position(report)))


def _given_position(report: Report) -> float:
    return inf if report.given_position is None else report.given_position


def _wanted_order(report: Report) -> tuple[float, list[str | int], str]:
    """Numbers within a name count as numbers, so gpu2 is before gpu10."""
    parts = re.split(r"(\d+)", report.name)
    return _given_position(report), [int(part) if part.isdecimal() else part for part in parts], report.node


def order_warning(members: Sequence[Report], before: Collection[str]) -> str | None:
    """Why these members are not in the order that was asked for. `before` are the last generation's."""
    if [member.node for member in members] == list(before):
        return None
    lead, first = members[0], min(members, key=_wanted_order)
    moved = [
        f"{member.name} has node rank {position}, not {member.given_position}"
        for position, member in enumerate(members)
        if member.given_position not in (None, position)
    ]
    why = f"{lead.name} leads the job, and the lead holds rank 0."
    if moved:
        if not lead.given_position:
            why = f"The {len(members)} nodes' values do not run from 0 to {len(members) - 1}."
        return f"--node-rank cannot be honoured: {'; '.join(moved[:4] + ['...'] * (len(moved) > 4))}. {why}"
    if before or first.name == lead.name or any(member.given_position is not None for member in members):
        return None
    return f"{first.name} is first by name, but {why} The other nodes follow by name."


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
