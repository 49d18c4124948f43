"""Find out whether a node's snapshot folder is the one that rank 0 has, or only has the same path."""

import contextlib
import os
import threading
from pathlib import Path

from ..protocol.saved_state import Key, drafts_of, names_in
from .folder_worker import note_progress
from .parts import part_path

LOOKS = 20
LOOK_EVERY_S = 0.25

_MARK = ".rank-0-era-"


def leave_mark(folder: Path, restore_id: int) -> None:
    """Rank 0 does it before any rank begins a copy. So a slow node does not look like a missing mount."""
    (folder / f"{_MARK}{restore_id}").touch()
    for name in names_in(folder):
        number = name.removeprefix(_MARK)
        if name.startswith(_MARK) and number.isdecimal() and int(number) < restore_id:
            (folder / name).unlink(missing_ok=True)


def is_unshared(folder: Path, restore_id: int, key: Key, cancelled: threading.Event) -> bool:
    """Call it once this rank has written its part of that copy. False if in doubt."""
    rank_0_part = part_path(drafts_of(folder, restore_id) / str(key), 0)
    with contextlib.suppress(OSError):
        for _ in range(LOOKS):
            note_progress()
            if rank_0_part.exists() or {f"{_MARK}{restore_id}", str(key)} & {*names_in(folder)}:
                return False
            # An NFS client drops its cached listing of a folder that it changes itself.
            (probe := folder / f".probe-{os.urandom(8).hex()}").touch()
            probe.unlink()
            if cancelled.wait(LOOK_EVERY_S):
                return False
        return True
    return False
