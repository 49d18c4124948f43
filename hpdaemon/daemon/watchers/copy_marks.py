"""The files by which nodes follow each other's last copy. Their link has closed by then. Each call may block.

They lie among the drafts, so the next restore removes them:

leaving-8       the node whose first rank is 8 is writing; it touches this file every second
final-KEY       the ranks have succeeded, and this is their last snapshot; `final-` if they have none
failed-8        that node has given up, and why; every node then exits with 74
"""

import contextlib
import os
import re
import threading
import time
from pathlib import Path
from typing import NamedTuple

from ...protocol.saved_state import LEAVING, Key, drafts_of, names_in
from ...protocol.taints import Taint

TOUCH_EVERY_S = 1.0

_FINAL, _FAILED = "final-", "failed-"


class Marks(NamedTuple):
    """What one look at the folder has shown."""

    copies: list[Key]
    begun: bool  # whether any node has left a `final-` file
    final: Key | None
    parts: set[int]  # the ranks that have their part in the draft of `final`
    touched: dict[str, int]  # by each node that is writing: when it last said so
    failure: str | None
    non_finite: bool  # whether some rank has found that of `final`
    taint: Taint | None = None  # what makes all that these ranks saved suspect

    @property
    def whole(self) -> bool:
        return self.final is None or self.final in self.copies


class Drafts(NamedTuple):
    """Those of one restore."""

    folder: Path
    restore_id: int

    @classmethod
    def latest_in(cls, folder: Path) -> "Drafts | None":
        found = (re.fullmatch(r"\.era-([0-9]+)", name) for name in names_in(folder))
        return max((cls(folder, int(match[1])) for match in found if match), default=None)

    @property
    def path(self) -> Path:
        return drafts_of(self.folder, self.restore_id)

    def mark_final(self, key: Key | None) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        (self.path / f"{_FINAL}{key or ''}").touch()

    def mark_failed(self, first_rank: int, why: str) -> None:
        """On a full disk it stays empty."""
        (self.path / f"{_FAILED}{first_rank}").write_text(why, errors="replace")

    def look(self, final: Key | None) -> Marks:
        """`final` is what this node knows itself, which it may have been unable to mark."""
        names = names_in(self.path)
        finals = [Key.parse(name.removeprefix(_FINAL)) for name in names if name.startswith(_FINAL)]
        final = max(filter(None, [final, *finals]), default=None)
        taint = max((t for t in Taint.all_in(self.folder) if t.restore_id == self.restore_id), default=None)
        if taint is not None:
            final = None  # it is suspect, and the job ends for that reason
        parts = (re.fullmatch(r"rank-([0-9]+)\.json", name) for name in names_in(self.path / str(final)))
        ranks = {int(match[1]) for match in parts if match}
        touched, failure = {}, None
        for name in names:
            if name.startswith(LEAVING):
                # NFS may answer `stat` from its cache, but not `open`.
                with contextlib.suppress(OSError), open(self.path / name, "rb") as file:
                    touched[name] = os.fstat(file.fileno()).st_mtime_ns
            elif name.startswith(_FAILED) and failure is None:
                failure = (self.path / name).read_text(errors="replace")
                failure = failure or f"the node of rank {name.removeprefix(_FAILED)} has given up"
        copies = [key for name in names_in(self.folder) if (key := Key.parse(name))]  # last: a draft may move
        non_finite = (self.folder / str(final) / "non-finite").exists()
        return Marks(copies, bool(finals), final, ranks, touched, failure, non_finite, taint)


class Heartbeat:
    """Keeps this node's `leaving-` file fresh. The next ranks of a job that goes on wait for it too."""

    def __init__(self, drafts: Drafts, first_rank: int) -> None:
        self.ended = threading.Event()
        self._path = drafts.path / f"{LEAVING}{first_rank}"
        self._answered_at = 0.0

    def run(self) -> None:
        while not self.ended.is_set():
            with contextlib.suppress(OSError):
                self._path.touch()
            self._answered_at = time.monotonic()
            self.ended.wait(TOUCH_EVERY_S)
        with contextlib.suppress(OSError):
            self._path.unlink()

    def folder_answers(self) -> bool:
        return time.monotonic() - self._answered_at < 10 * TOUCH_EVERY_S
