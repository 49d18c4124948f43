"""Tell the culprits of a hang from its victims. A waiting rank is blamed only for a wrong call."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from ..protocol.rank_status import TRANSFERS, Call, Condition, RankStatus
from . import waiting
from .hang_report import describe, location, names, verb
from .membership import spans
from .stalls import DiagnosisSummary
from .waiting import RankStatuses, Wait


@dataclass(frozen=True)
class Finding:
    kind: str
    culprits: tuple[int, ...]  # empty if the evidence does not decide
    sentence: str
    cycle: tuple[int, ...] = ()


@dataclass(frozen=True)
class Diagnosis:
    findings: tuple[Finding, ...]  # at least one; those that name a culprit come first
    ranks: RankStatuses
    missing: tuple[int, ...]  # the ranks of nodes that did not answer
    overview: DiagnosisSummary

    @property
    def culprits(self) -> tuple[int, ...]:
        return tuple(sorted({rank for finding in self.findings for rank in finding.culprits}))

    @property
    def summary(self) -> str:
        return " ".join(finding.sentence for finding in self.findings[:3])

    @property
    def undetermined(self) -> bool:
        return self.findings[0].kind == "undetermined"

    def with_finding(self, finding: Finding) -> "Diagnosis":
        """Use a finding from another source, but only if the ranks' statuses name no culprit."""
        return replace(self, findings=(finding,)) if self.undetermined and finding.culprits else self


def diagnose(statuses: Collection[RankStatus], world_size: int, usual_s: float) -> Diagnosis:
    """`usual_s`: a rank may be idle for this long in a healthy job."""
    ranks = {rank.rank: rank for rank in sorted(statuses, key=lambda rank: rank.rank)}
    missing = tuple(rank for rank in range(world_size) if rank not in ranks)
    idle = [rank.idle_s for rank in ranks.values() if rank.exit_code is None] or [0.0]
    stalled = min(idle) >= usual_s
    # Ranks that still make steps answered at different moments, so their short waits prove nothing.
    long_s = 0.0 if stalled else max(usual_s, max(idle) / 2)
    waits = [w for w in waiting.find_waits(ranks) if any(ranks[r].idle_s >= long_s for r in w.waiters)]
    findings = [
        *_broken(ranks, waits),
        *_absent(ranks, waits),
        *_stuck_devices(ranks, waits),
        *_mismatched(waits),
        *_deadlocks(ranks, waits),
    ]
    if not findings:
        findings = [_from_stacks(ranks, waits, missing) if stalled or waits else _not_stalled(ranks)]
    findings.sort(key=lambda finding: not finding.culprits)
    crashed = any(rank.exit_code for rank in ranks.values())
    overview = DiagnosisSummary(
        not missing, crashed, findings[0].kind == "finishing", *waiting.timeouts(ranks)
    )
    return Diagnosis(tuple(findings), ranks, missing, overview)


def _is_broken(rank: RankStatus) -> bool:
    return rank.condition is Condition.STOPPED or (rank.error is not None and not rank.echo)


def _broken(ranks: RankStatuses, waits: list[Wait]) -> Iterator[Finding]:
    """Ranks that are stopped, or have failed without exiting. They are at fault even if nobody waits yet."""
    broken = [rank for rank in ranks.values() if _is_broken(rank)]
    yield from _grouped_findings(broken, waits, lambda rank: "failed" if rank.error else "stopped")


def _absent(ranks: RankStatuses, waits: list[Wait]) -> Iterator[Finding]:
    """Ranks that others wait for, and that wait for nobody themselves."""
    needed = (ranks[rank] for rank in sorted({rank for wait in waits for rank in wait.needs}))
    absent = [rank for rank in needed if not (waiting.is_blocked(rank) or rank.echo or _is_broken(rank))]
    yield from _grouped_findings(
        [rank for rank in absent if not waiting.may_wait_for_others(rank, ranks)], waits, _kind
    )


def _kind(rank: RankStatus) -> str:
    return "left_early" if waiting.is_done(rank) else "data_loader" if rank.worker else "stuck"


def _grouped_findings(
    culprits: list[RankStatus], waits: list[Wait], kind: Callable[[RankStatus], str]
) -> Iterator[Finding]:
    """One finding for all the culprits that have the same description."""
    sets: dict[tuple[str, str], list[int]] = {}
    for rank in culprits:
        sets.setdefault((kind(rank), describe(rank)), []).append(rank.rank)
    by_number = {rank.rank: rank for rank in culprits}
    for (name, _), members in sets.items():
        sentence = f"{names(members).capitalize()} {describe(by_number[members[0]], len(members))}"
        if blocked := [wait for wait in waits if not wait.needs.isdisjoint(members)]:
            waiters = {rank for wait in blocked for rank in wait.waiters}
            ops = " and ".join(sorted({wait.call.op for wait in blocked}))
            them = "it" if len(members) == 1 else "them"
            sentence += f"; {names(waiters)} {verb('wait', len(waiters))} for {them} in {ops}"
        yield Finding(name, tuple(members), sentence + ".")


def _stuck_devices(ranks: RankStatuses, waits: list[Wait]) -> Iterator[Finding]:
    for wait in waits:
        if late := waiting.devices_behind(wait, ranks):
            sentence = (
                f"{names(late).capitalize()} {verb('have', len(late))} queued {wait.call.op}, but the device "
                f"has not reached it and is still in an earlier kernel; the devices of "
                f"{names(set(wait.waiters) - set(late))} wait in it."
            )
            yield Finding("stuck_device", tuple(late), sentence)


def _call_text(call: Call) -> str:
    return f"{call.op} of {call.shape}" if call.shape else call.op


def _mismatched(waits: list[Wait]) -> Iterator[Finding]:
    for wait in waits:
        if len(wait.sides) < 2:
            continue
        sides = sorted(wait.sides.values(), key=len, reverse=True)
        skippers = [rank for side in sides for rank, call in side.items() if call.skipped in wait.sides]
        parts = [f"{names(side)} called {_call_text(next(iter(side.values())))}" for side in sides[:4]]
        where = f"collective {wait.call.number} of ranks {spans(r for side in sides for r in side)}"
        if 0 < len(skippers) < sum(map(len, sides)):
            sentence = (
                f"{names(skippers).capitalize()} skipped a collective: as {where}, {', and '.join(parts)}."
            )
            yield Finding("skipped", tuple(skippers), sentence)
        elif len(sides[0]) > sum(map(len, sides[1:])):
            sentence = f"{' and '.join(parts[1:])} as {where}, where {parts[0]}."
            odd = tuple(rank for side in sides[1:] for rank in side)
            yield Finding("mismatch", odd, sentence[0].upper() + sentence[1:])
        else:
            yield Finding(
                "mismatch", (), f"As {where}, {', and '.join(parts)}. Which is wrong cannot be told."
            )


def _deadlocks(ranks: RankStatuses, waits: list[Wait]) -> Iterator[Finding]:
    following = waiting.deadlocked(waits)
    calls = {rank: [call for _, call in waiting.blocking_calls(ranks[rank])] for rank in following}
    skips = []
    for wait in waits:
        stuck = sorted(wait.needs & following.keys())
        if skippers := [
            rank for rank in stuck if any(call.skipped == wait.signature for call in calls[rank])
        ]:
            sentence = (
                f"{names(skippers).capitalize()} skipped a call and went on to {calls[skippers[0]][0].op}"
                f"{location(ranks[skippers[0]].stack)}; {names(wait.waiters)} still "
                f"{describe(ranks[wait.waiters[0]], len(wait.waiters))}."
            )
            skips.append(Finding("skipped", tuple(skippers), sentence))
    yield from skips or (_cycle(cycle, following, calls, ranks) for cycle in waiting.cycles(following))


def _cycle(
    cycle: tuple[int, ...], following: Mapping[int, int], calls: Mapping[int, list[Call]], ranks: RankStatuses
) -> Finding:
    links = [
        f"rank {rank} waits for rank {following[rank]} in {calls[rank][0].op}{location(ranks[rank].stack)}"
        for rank in cycle[:4]
    ]
    sentence = f"Deadlock of {names(cycle)}: {', '.join(links)}{', and so on' * (len(cycle) > 4)}."
    # In any other cycle, most likely one rank made a wrong call and the rest are its victims.
    blocking = [each for rank in cycle for each in waiting.blocking_calls(ranks[rank])]
    if all(call.op in TRANSFERS and not waiting.is_only_queued(group, call) for group, call in blocking):
        return Finding("deadlock", tuple(sorted(cycle)), sentence, cycle)
    return Finding("deadlock", (), f"{sentence} Which of them is wrong cannot be told.", cycle)


def _not_stalled(ranks: RankStatuses) -> Finding:
    step = max((rank.step for rank in ranks.values()), default=0)
    return Finding("none", (), f"No rank has waited for longer than is usual. The job is at step {step}.")


def _from_stacks(ranks: RankStatuses, waits: list[Wait], missing: tuple[int, ...]) -> Finding:
    """For when the recorded calls name no culprit."""
    if missing:
        return _undetermined(f"The daemon of {names(missing)} did not answer")
    blocked = [rank for rank in ranks.values() if waiting.is_blocked(rank)]
    unblocked = [rank for rank in ranks.values() if not waiting.is_blocked(rank)]
    working = [rank for rank in unblocked if not waiting.is_done(rank)]
    if any(rank.echo for rank in ranks.values()):
        if early := [rank.rank for rank in unblocked if waiting.is_done(rank)]:
            sentence = f"{names(early).capitalize()} ended without an error, and others then lost contact."
            return Finding("left_early", tuple(early), sentence)
        return _undetermined("A rank has lost contact with a peer, and has not exited")
    if not blocked and len(working) < len(ranks):
        rest = working or [rank for rank in unblocked if rank.exit_code is None] or unblocked
        sentence = f"{names([rank.rank for rank in rest]).capitalize()} {verb('have', len(rest))} yet to exit"
        return Finding(
            "finishing", (), f"{sentence}. Training seems over and nobody waits, so the job is left alone."
        )
    if unsure := [rank.rank for rank in unblocked if waiting.may_wait_for_others(rank, ranks)]:
        return _undetermined(
            f"It is not recorded whether the last sends and recvs of {names(unsure)} have ended"
        )
    # The others wait in calls that are not recorded, such as init_process_group or an irecv.
    unrecorded = not any(wait.call.number is not None and not wait.needs for wait in waits)
    if (
        len(unblocked) == len(working) == 1
        and unrecorded
        and (not blocked or _is_outside_any_call(unblocked[0]))
    ):
        others = "; every other rank waits in torch.distributed" * bool(blocked)
        return Finding(
            _kind(unblocked[0]),
            (unblocked[0].rank,),
            f"Rank {unblocked[0].rank} {describe(unblocked[0])}{others}.",
        )
    if not blocked:
        return _undetermined("No rank is seen to wait for another")
    if not unblocked and waits and all(waiting.is_only_queued(wait.group, wait.call) for wait in waits):
        return _undetermined(
            "Every rank has queued its call, and it is not recorded whose device has reached it. A kernel "
            "may be stuck or a link at fault"
        )
    if not unblocked:
        return _undetermined("Every rank waits in communication, as when a link or a device is at fault")
    numbers = [rank.rank for rank in blocked]
    return _undetermined(f"It is not recorded whom {names(numbers)} {verb('wait', len(numbers))} for")


def _is_outside_any_call(rank: RankStatus) -> bool:
    """Whether the rank is certainly not blocked in a call that the flight recorder misses."""
    return rank.answered and not rank.may_wait and all(group.backend == "gloo" for group in rank.groups)


def _undetermined(why: str) -> Finding:
    return Finding("undetermined", (), f"{why}, so which rank is at fault cannot be told.")
