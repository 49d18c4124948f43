"""Which snapshots may be used, and which are worth keeping."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ..protocol.saved_state import SLOTS, Key
from ..protocol.taints import Taint, is_suspect

#: Snapshots, each with the checks that have passed on every rank since it was taken.
Snapshots = Mapping[Key, Collection[str]]


def usable(snapshots: Snapshots, taints: Collection[Taint], non_finite: Collection[Key] = ()) -> list[Key]:
    """Newest first, but all that are finite before the others."""
    good = (key for key in snapshots if not is_suspect(key, snapshots[key], taints))
    return sorted(good, key=lambda key: (key not in non_finite, key), reverse=True)


def newest_verified(snapshots: Snapshots) -> set[Key]:
    """For each check, what a rollback would go to if that check failed next."""
    return set({check: key for key in sorted(snapshots) for check in snapshots[key]}.values())


def to_keep(
    copies: Snapshots, taints: Collection[Taint], keep: int, non_finite: Collection[Key] = ()
) -> set[Key]:
    """Only finite copies count.

    The newest suspect one stays too, as it may be all that is left of a long run. So does the newest copy of
    all, even if it is not finite. And a verdict that is learnt late can condemn all since the latest restore,
    so the newest verified copy from before that stays.
    """
    finite = {key: checks for key, checks in copies.items() if key not in non_finite}
    good = usable(finite, taints)
    suspect = sorted(finite.keys() - good)
    verified = newest_verified({key: copies[key] for key in good})
    earlier = [key for key in good if copies[key] and key.restore_id < good[0].restore_id]
    return {*good[:keep], *verified, *earlier[:1], *suspect[-1:], *sorted(copies)[-1:]}


def in_common(ranks: Sequence[Snapshots]) -> dict[Key, set[str]]:
    """The snapshots that every rank has, each with the checks that every rank has passed."""
    whole = (key for key in ranks[0] if all(key in held for held in ranks))
    return {key: set.intersection(*(set(held[key]) for held in ranks)) for key in whole}


class RankSnapshots(NamedTuple):
    """What one rank has, after a save."""

    held: Snapshots  # in memory
    copied: Collection[Key] = ()  # on disk
    copying: Key | None = None
    due: bool = False  # whether it is time for a durable copy
    slots: int = SLOTS  # fewer if memory is short
    non_finite: Collection[Key] = ()  # of those that it holds


class Plan(NamedTuple):
    """What every rank does until the ranks agree again, after the next save."""

    keep: list[Key]  # not to be overwritten
    copy: Key | None = None  # to be written to disk now


def plan(ranks: Sequence[RankSnapshots]) -> Plan:
    whole = in_common([rank.held for rank in ranks])
    copying = sorted({rank.copying for rank in ranks if rank.copying})
    if not whole:
        return Plan(copying)
    # Snapshots that are not finite on some rank take turns in the slots that are left.
    newest = max(whole.keys() - {key for rank in ranks for key in rank.non_finite} or whole)
    only_in_memory = {key for key in whole if not all(key in rank.copied for rank in ranks)}
    verified = sorted(newest_verified(whole))
    # The oldest has passed the most checks. Once it is on disk, a newer one may have its slot.
    verified_not_copied = [key for key in verified if key in only_in_memory]
    copy = None
    if not copying and all(rank.due for rank in ranks):
        copy = next((key for key in (*verified_not_copied, newest) if key in only_in_memory), None)
    keep = {newest, *copying, *([copy] if copy else [])}
    if verified and len(keep) < min(rank.slots for rank in ranks) - 1:
        keep.add(verified_not_copied[0] if verified_not_copied else verified[-1])
    return Plan(sorted(keep), copy)
