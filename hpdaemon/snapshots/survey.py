"""What each rank has in memory as a restore begins, and what that comes to for the job.

Ranks of another release may read a vote or a result, so their fields keep their names.
"""

from collections import Counter
from pathlib import Path
from typing import Any

from ..policy import snapshot_choice as policy
from ..protocol.saved_state import Key, RestoreRecord
from ..protocol.taints import Taint
from .slots import Slot, holding, non_finite_in


def vote_of(slots: list[Slot], memory: Path | None, record: RestoreRecord | None) -> dict[str, Any]:
    labels = [slot.label for slot in slots if slot.label is not None]
    return {
        "held": list(holding(slots).items()),
        "non_finite": list(non_finite_in(slots)),
        "seats": sorted({(label.rank, label.world_size) for label in labels}),
        "garbled": any(slot.garbled for slot in slots),
        "stamp": record.restore_id if record else 0,
        "taints": Taint.all_in(memory) if memory else [],
        "has_memory": memory is not None,
    }


def count_surveys(votes: list[dict[str, Any]]) -> dict[str, Any]:
    """Rank 0's vote also has what it has found in the folder."""
    if "error" in votes[0]:
        return votes[0]
    held = [{Key(*key): checks for key, checks in vote["held"]} for vote in votes]
    recorded_ids = {vote["stamp"] for vote in votes}
    same_ranks = all(
        saved_as == [rank, len(votes)] for rank, vote in enumerate(votes) for saved_as in vote["seats"]
    )
    sizes = Counter(world_size for vote in votes for _, world_size in vote["seats"])
    whole = policy.in_common(held) if same_ranks else {}
    # A rank begins a snapshot only when the one before is whole.
    once_whole = [key for keys in held for key in keys if key.serial > 1 or not same_ranks]
    return votes[0] | {
        "era": max(votes[0]["era"], *recorded_ids, *(key.restore_id for keys in held for key in keys)),
        "stamp": max(recorded_ids) or votes[0]["era"],
        "moved": not same_ranks or len(recorded_ids) > 1,
        "all_here": any(ranks >= world_size for world_size, ranks in sizes.items()),
        "taints": sorted({tuple(taint) for vote in votes for taint in vote["taints"]}),
        "whole": [(key, sorted(checks)) for key, checks in whole.items()],
        "non_finite": sorted({tuple(key) for vote in votes for key in vote.get("non_finite", ())}),
        "remains": max(once_whole, default=None),
        "garbled": any(vote["garbled"] for vote in votes),
        "all_have_memory": all(vote.get("has_memory", True) for vote in votes),
    }
