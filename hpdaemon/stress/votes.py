"""From the replicas' votes to a verdict. No I/O. A rank is accused only where others show what is right."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from .verdict import Result

#: How a replay compared with what it repeats. `varies`: it does not even equal itself.
#: `unordered`: it differs, but ran an operator that is known to add in no fixed order.
Replayed = Literal["matches", "differs", "varies", "unordered"]


class Finding(NamedTuple):
    """`skipped` does not apply to this model. `disputed` is a difference not attributable to a rank."""

    state: Literal["pass", "skipped", "disputed", "sdc"]
    reason: str = ""
    culprits: tuple[int, ...] = ()


def vote(values: Mapping[int, Any], what: str) -> Finding:
    """Ranks that differ from a strict majority are culprits."""
    if len(values) < 2:
        return Finding("skipped", "there is no replica to compare with")
    winner, count = Counter(values.values()).most_common(1)[0]
    if count == len(values):
        return Finding("pass")
    if len(values) == 2:
        return Finding("disputed", f"the two replicas differ in {what}, and a vote needs three")
    if 2 * count <= len(values):
        return Finding("disputed", f"the {len(values)} replicas differ in {what}, with no majority")
    outvoted = tuple(rank for rank, value in values.items() if value != winner)
    return Finding("sdc", f"{_ranks(outvoted)} differed from {count} other replicas in {what}", outvoted)


def excused(finding: Finding, excuse: str) -> Finding:
    """The finding with no culprit, if `excuse` gives a harmless explanation for it."""
    if finding.state == "sdc" and excuse:
        return Finding("disputed", f"{finding.reason}, but {excuse}")
    return finding


def same_input(
    part: str, values: Mapping[int, str], setups: Mapping[int, str], replays: Mapping[int, Replayed]
) -> Finding:
    """Replicas that differ are compared only with those of the same setup, and if each repeats itself."""
    if len(set(values.values())) == 1:
        return Finding("pass")
    if (unsteady := _unsteady(part, replays)) is not None:
        return unsteady
    groups: dict[str, dict[int, str]] = defaultdict(dict)
    for rank, value in values.items():
        groups[setups[rank]][rank] = value
    if len(groups) == len(values):
        return Finding("skipped", "the replicas differ in device, settings or attributes")
    if len(set(values.values())) == len(values) > 2:
        return Finding("skipped", f"the {part} pass depends on the rank")
    what = f"the {part} pass of one input" + " (among those with one kind of device)" * (len(groups) > 1)
    return worst([vote(group, what) for group in groups.values()])


def unless_alone(finding: Finding, values: Mapping[int, str], rank: int) -> Finding:
    """Where only the others have agreed, this rank has not passed."""
    if finding.state == "pass" and Counter(values.values())[values[rank]] == 1:
        return Finding("skipped", "no other replica has this one's device, settings and attributes")
    return finding


def audit(part: str, replays: Mapping[int, Replayed], *, proven: bool) -> Finding:
    """`proven` counts where there are no replicas: this rank has replayed this model exactly before."""
    if (unsteady := _unsteady(part, replays)) is not None:
        return unsteady
    differing = tuple(rank for rank, replayed in replays.items() if replayed == "differs")
    if not differing:
        return Finding("pass")
    if 2 * len(differing) <= len(replays) or (len(replays) == 1 and proven):
        reason = f"the real {part} pass of {_ranks(differing)} differed from its replays, which agree"
        return Finding("sdc", reason, differing)
    return Finding("skipped", f"its {part} pass depends on something that a replay does not restore")


def _unsteady(part: str, replays: Mapping[int, Replayed]) -> Finding | None:
    varying = [rank for rank, replayed in replays.items() if replayed == "varies"]
    if "unordered" in replays.values() or 2 * len(varying) >= len(replays):
        return Finding("skipped", f"its {part} pass is not deterministic")
    if varying:
        return Finding("disputed", f"the {part} pass is not deterministic on {_ranks(varying)} alone")
    return None


def worst(findings: Collection[Finding]) -> Finding:
    return max(findings, key=lambda finding: ("skipped", "pass", "disputed", "sdc").index(finding.state))


def conclude(findings: Mapping[str, Finding], rank: int) -> Result:
    """This rank's result. The checks that applied decide it; the evidence says why others did not."""
    evidence: dict[str, Any] = {
        "checks": {name: finding.state for name, finding in findings.items()},
        "reasons": {name: finding.reason for name, finding in findings.items() if finding.reason},
    }
    state = worst(findings.values()).state
    deciding = [finding for finding in findings.values() if finding.state == state]
    reason = "; ".join(dict.fromkeys(finding.reason for finding in deciding))
    if state != "sdc":
        return Result("pass" if state == "pass" else "inconclusive", reason, evidence)
    culprits = sorted({culprit for finding in deciding for culprit in finding.culprits})
    if rank in culprits:
        return Result("sdc", reason, evidence, culprits)
    return Result("pass", reason, evidence, culprits, sdc_elsewhere=True)


def _ranks(ranks: Sequence[int]) -> str:
    listed = ", ".join(map(str, ranks[:8])) + ", and more" * (len(ranks) > 8)
    return f"rank {listed}" if len(ranks) == 1 else f"ranks {listed}"
