"""A job's folder of durable copies: what is in it, the fence between restores, publishing and pruning.

step-00000100-era-3.40/      a whole copy; it got this name by one rename
    copy.json                the format's version, the world size, and when it was taken
    passed-aic-0, ...        rank 0 has passed this check since
    checked                  its values were checked as it was taken; an earlier release did not do that
    non-finite               that check, or a restore, has found that they have turned non-finite
    ...                      see `parts`
.era-3/                      the drafts since the latest restore
sdc-aic-step-120-era-3       a taint
"""

import contextlib
import json
import os
import re
import shutil
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from ..policy import snapshot_choice as policy
from ..protocol.saved_state import FORMAT, Key, drafts_of, names_in
from ..protocol.taints import Taint
from .errors import Fenced
from .folder_worker import note_progress

HEADER = "copy.json"
_CHECKED, _NON_FINITE = "checked", "non-finite"
_TRASH = ".trash-"


class Copy(NamedTuple):
    key: Key
    verified: list[str]
    world_size: int = 0  # 0 if its header cannot be read
    taken_at: float = 0.0
    format: int = FORMAT
    checked: bool = False
    non_finite: bool = False


def copies_in(folder: Path) -> list[Copy]:
    keys = ((name, Key.parse(name)) for name in names_in(folder))
    return [_describe(folder / name, key) for name, key in keys if key is not None and str(key) == name]


def _describe(path: Path, key: Key) -> Copy:
    note_progress()
    try:
        header = json.loads((path / HEADER).read_bytes())
        if header["format"] != FORMAT:
            return Copy(key, [], format=int(header["format"]))
        world_size, taken_at = int(header["world_size"]), float(header["taken_at"])
        names = os.listdir(path)
    except (OSError, ValueError, TypeError, KeyError):
        return Copy(key, [])
    if _NON_FINITE in names:
        return Copy(key, [], world_size, taken_at, non_finite=True)
    marks = (re.fullmatch(r"passed-(\w+)-[0-9]+", name) for name in names)
    ranks = Counter(mark[1] for mark in marks if mark)
    verified = sorted(check for check in ranks if ranks[check] == world_size)
    return Copy(key, verified, world_size, taken_at, checked=_CHECKED in names)


def last_restore_id(folder: Path) -> int:
    found = (re.search(r"era-([0-9]+)(\.[0-9]+)?$", name) for name in names_in(folder))
    return max((int(match[1]) for match in found if match), default=0)


def enter(folder: Path, restore_id: int) -> Path:
    """Make the folder for this restore's drafts. Raises Fenced if there has been a later restore."""
    note_progress()
    drafts = drafts_of(folder, restore_id)
    drafts.mkdir(parents=True, exist_ok=True)
    # After the mkdir: either we see the later restore here, or its fence sees us.
    if last_restore_id(folder) > restore_id:
        with contextlib.suppress(OSError):
            drafts.rmdir()
        raise Fenced("a later start of this job has taken over the folder")
    return drafts


def fence(folder: Path, restore_id: int) -> None:
    """Remove the drafts of earlier restores, so that ranks which were cut off cannot publish them."""
    enter(folder, restore_id)
    for name in names_in(folder):  # after a stall, a later restore may have drafts here too
        if (match := re.fullmatch(r"\.era-([0-9]+)", name)) and int(match[1]) < restore_id:
            discard(folder, folder / name)


def mark(folder: Path, restore_id: int, key: Key, rank: int, checks: Collection[str]) -> None:
    for check in checks:
        note_progress()
        for copy in (
            drafts_of(folder, restore_id) / str(key),
            folder / str(key),
        ):  # draft first, as it may move
            with contextlib.suppress(FileNotFoundError):
                if not (copy / _NON_FINITE).exists():
                    (copy / f"passed-{check}-{rank}").touch()
                break


def mark_checked(copy: Path, *, finite: bool) -> None:
    """What one rank has found. A copy is finite if no rank says otherwise."""
    note_progress()
    (copy / (_CHECKED if finite else _NON_FINITE)).touch()


def publish(folder: Path, draft: Path) -> bool:
    """False if another rank has done it."""
    try:
        sync(draft)
        draft.rename(folder / draft.name)
    except OSError:
        if (folder / draft.name).exists():
            return False
        raise
    sync(folder)
    return True


def prune(folder: Path, keep: int, taints: Iterable[Taint]) -> None:
    found = [copy for copy in copies_in(folder) if copy.format == FORMAT]
    copies, non_finite = {copy.key: copy.verified for copy in found}, {c.key for c in found if c.non_finite}
    for key in copies.keys() - policy.to_keep(copies, {*taints, *Taint.all_in(folder)}, keep, non_finite):
        discard(folder, folder / str(key))
    empty_trash(folder)


def discard(folder: Path, path: Path) -> None:
    """Move it to the trash by one rename, so that nobody finds it half removed."""
    note_progress()
    with contextlib.suppress(FileNotFoundError):
        path.rename(folder / f"{_TRASH}{os.urandom(8).hex()}")


def empty_trash(folder: Path) -> None:
    for path in folder.glob(f"{_TRASH}*"):
        with contextlib.suppress(OSError):  # another rank is emptying it too
            for name in names_in(path):  # one by one, since removing a large copy takes long
                note_progress()
                shutil.rmtree(path / name, ignore_errors=True)
                with contextlib.suppress(OSError):
                    (path / name).unlink()
        shutil.rmtree(path, ignore_errors=True)


def write_file(path: Path, text: str) -> None:
    """Whole or not at all, even if the power fails or two ranks write it at once."""
    note_progress()
    draft = path.with_name(f".{path.name}.{os.urandom(8).hex()}")
    with draft.open("w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def sync(folder: Path) -> None:
    note_progress()
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems cannot
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
