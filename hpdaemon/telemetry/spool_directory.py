"""The folder of spools: one for each live daemon, and what to do when one is left over, damaged or full."""

import contextlib
import itertools
import sqlite3
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, TypeVar

from .database import NewerFormatError, claim, open_database
from .spool import FORMAT, SCHEMA, Spool, is_damage
from .warnings import Warnings

MEMORY_BYTES = 8 * 2**20

# With an exclusive lock, WAL needs no shared memory, so a home folder on NFS will do.
_PRAGMAS = "PRAGMA locking_mode=EXCLUSIVE; PRAGMA synchronous=NORMAL; PRAGMA cache_size=-128"

T = TypeVar("T")


class SpoolDirectory:
    """Always has a spool that works: on disk if it can, else in memory until the disk is back."""

    def __init__(self, folder: Path, limit: int, warnings: Warnings) -> None:
        self._folder = folder
        self._limit = limit
        self._warnings = warnings
        self._held: tuple[Path, BinaryIO] | None = None
        self._refused: set[Path] = set()
        self._spool = self._in_memory()
        self.maintain()

    def use(self, action: Callable[[Spool], T]) -> T:
        """Act on the spool, or on its replacement if it fails."""
        try:
            return action(self._spool)
        except sqlite3.Error as error:
            if self._held is None:
                raise
            path, lock = self._held
            self._spool.close()
            self._held, self._spool = None, self._in_memory()
            with lock:
                self._release_failed(path, error)
            return action(self._spool)

    def maintain(self) -> None:
        """Try the disk again if the spool is in memory, and take over the spools of daemons that ended."""
        try:
            if self._held is None:
                self._take_first_free()
            for path in sorted(self._folder.glob("*.db")):
                if self._held and path != self._held[0] and (opened := self._open(path)):
                    with opened[1], contextlib.closing(opened[0]) as left:
                        if not left.empty:
                            self._warnings.dropped(self._spool.absorb(left))
        except (OSError, sqlite3.Error) as error:
            if self._held is None:
                self._report_disk(error)

    def close(self) -> None:
        self._spool.close()
        if self._held is not None:
            self._held[1].close()

    def _in_memory(self) -> Spool:
        database = sqlite3.connect(":memory:")
        database.executescript(SCHEMA)
        return Spool(database, min(self._limit, MEMORY_BYTES))

    def _take_first_free(self) -> None:
        for number in itertools.count():
            path = self._folder / f"{number}.db"
            if opened := self._open(path):
                spool, lock = opened
                with contextlib.ExitStack() as undo:
                    undo.enter_context(lock)
                    undo.callback(spool.close)
                    self._warnings.dropped(spool.absorb(self._spool))
                    undo.pop_all()
                self._spool.close()
                self._held, self._spool = (path, lock), spool
                self._warnings.clear("spool_unwritable")
                return

    def _open(self, path: Path) -> tuple[Spool, BinaryIO] | None:
        """The spool at `path` and its lock, unless it is another daemon's or a newer release's."""
        if path in self._refused or (lock := claim(path)) is None:
            return None
        try:
            try:
                return self._load(path), lock
            except sqlite3.Error as error:
                if not is_damage(error):
                    raise
                return self._set_aside(path, error), lock
        except NewerFormatError as error:
            lock.close()
            self._refused.add(path)
            self._warnings.emit("spool_refused", f"{error} Events go to another spool.")
            return None
        except BaseException:
            lock.close()
            raise

    def _load(self, path: Path) -> Spool:
        database = open_database(path, SCHEMA, FORMAT, _PRAGMAS)
        try:
            return Spool(database, self._limit)
        except BaseException:
            database.close()
            raise

    def _set_aside(self, path: Path, error: Exception) -> Spool:
        """A new spool in place of a damaged one, with all that could be read from it."""
        aside = path.with_suffix(".corrupt")
        path.replace(aside)
        Path(f"{aside}-wal").unlink(missing_ok=True)
        with contextlib.suppress(FileNotFoundError):
            Path(f"{path}-wal").replace(f"{aside}-wal")
        self._warnings.emit(
            "spool_corrupt",
            f"The spool was damaged ({error}) and is set aside as {aside}. "
            "Events that could still be read from it will be sent, and any others are lost.",
        )
        spool = self._load(path)
        with contextlib.suppress(sqlite3.Error), contextlib.closing(sqlite3.connect(aside)) as damaged:
            damaged.execute("PRAGMA locking_mode=EXCLUSIVE")
            self._warnings.dropped(spool.copy_from(damaged))
        return spool

    def _release_failed(self, path: Path, error: sqlite3.Error) -> None:
        """Set the file aside if it is damaged, so that `maintain` can open a spool here again."""
        try:
            if not is_damage(error):
                raise error
            self._set_aside(path, error).close()
        except (OSError, sqlite3.Error) as failure:
            self._report_disk(failure)

    def _report_disk(self, error: Exception) -> None:
        reason = error.strerror if isinstance(error, OSError) else error
        self._warnings.set(
            "spool_unwritable",
            f"The spool in {self._folder} cannot be written ({reason}). "
            "Events are still published, but wait in memory and would be lost if this daemon ended.",
        )
