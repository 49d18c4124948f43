"""The aggregator's database. Events and cursors commit together; views are a checkpoint derived from them."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from ..errors import CommandError
from ..telemetry.database import NewerFormatError, claim, open_database
from ..telemetry.spool import is_damage

FORMAT = 1
# `at` orders events. It is the event's time, capped at its arrival time, and never decreases within a stream.
# Metrics (priority 0) are nearly all rows, and stay out of the indexes that people's searches use.
SCHEMA = """
CREATE TABLE streams (
    id INTEGER PRIMARY KEY AUTOINCREMENT, node TEXT NOT NULL, name TEXT NOT NULL,
    cursor INTEGER NOT NULL, at REAL NOT NULL, heard REAL NOT NULL, UNIQUE (node, name)
);
CREATE TABLE events (
    id INTEGER PRIMARY KEY, stream INTEGER NOT NULL, received INTEGER NOT NULL, at REAL NOT NULL,
    ts REAL NOT NULL, node TEXT NOT NULL, job TEXT, rank INTEGER, event TEXT NOT NULL,
    level INTEGER NOT NULL, priority INTEGER NOT NULL, body TEXT NOT NULL
);
CREATE INDEX events_all ON events (at);
CREATE INDEX events_notable ON events (at) WHERE priority > 0;
CREATE INDEX events_by_job ON events (job, at) WHERE priority > 0;
CREATE INDEX events_by_node ON events (node, at) WHERE priority > 0;
CREATE INDEX events_by_name ON events (event, at) WHERE priority > 0;
CREATE INDEX warnings_all ON events (at) WHERE level > 1;
CREATE INDEX warnings_by_job ON events (job, at) WHERE level > 1;

CREATE TABLE checkpoint (folded INTEGER NOT NULL, last_run INTEGER NOT NULL);
INSERT INTO checkpoint VALUES (0, 0);
CREATE TABLE nodes (name TEXT PRIMARY KEY, state BLOB NOT NULL);
CREATE TABLE runs (
    id INTEGER PRIMARY KEY, job TEXT NOT NULL, run TEXT NOT NULL, started REAL NOT NULL,
    heard REAL NOT NULL, summary TEXT NOT NULL, state BLOB NOT NULL, UNIQUE (job, run)
);
CREATE INDEX runs_by_start ON runs (job, started);
CREATE INDEX runs_by_age ON runs (heard);
CREATE TABLE bindings (stream INTEGER, job TEXT, run TEXT NOT NULL, PRIMARY KEY (stream, job)) WITHOUT ROWID;
CREATE TABLE points (
    run INTEGER, name TEXT, generation INTEGER, bucket INTEGER,
    total REAL, weight REAL, low REAL, high REAL, non_finite INTEGER,
    PRIMARY KEY (run, name, generation, bucket)
) WITHOUT ROWID
"""

# A full sync, because nodes delete what is acknowledged.
_PRAGMAS = "PRAGMA synchronous=FULL; PRAGMA cache_size=-16384; PRAGMA wal_autocheckpoint=8000"


def database_path(state_dir: Path) -> Path:
    return state_dir / "aggregator.db"


@contextlib.contextmanager
def open_store(state_dir: Path) -> Iterator[sqlite3.Connection]:
    """The one connection that writes."""
    path = database_path(state_dir)
    with contextlib.ExitStack() as stack:
        try:
            if (lock := claim(path)) is None:
                raise CommandError(f"Another aggregator is using {path}. Stop it, or set HPD_STATE_DIR.")
            stack.enter_context(lock)
            database = open_database(path, SCHEMA, FORMAT, _PRAGMAS)
            stack.callback(database.close)
            database.execute("SELECT folded FROM checkpoint").fetchone()
        except NewerFormatError as error:
            raise CommandError(f"{error} Upgrade hpdaemon, or set HPD_STATE_DIR.") from None
        except OSError as error:
            raise CommandError(f"Cannot write {path}: {error.strerror}. Check HPD_STATE_DIR.") from None
        except sqlite3.Error as error:
            way_out = "Move it away to start an empty one." if is_damage(error) else "Check HPD_STATE_DIR."
            raise CommandError(f"Cannot use the database {path}: {error}. {way_out}") from None
        yield database
