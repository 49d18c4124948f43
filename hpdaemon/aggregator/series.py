"""One metric of one run, combined over ranks by step."""

import sqlite3
from dataclasses import dataclass, field
from math import inf, isfinite
from typing import Annotated, Any

from pydantic import Field

MAX_POINTS = 600
MAX_OPEN_STEPS = 10_000

#: [total, weight, lowest, highest, how many values were not finite]
Point = list[float]
# SQLite stores the NaN of two opposite overflows as NULL. Such a point has no value.
_COLUMNS = "ifnull(total, 0), (total NOTNULL) * ifnull(weight, 0), low, high, non_finite"


@dataclass(slots=True)
class Reading:
    """The value at one step is `total / weight`: the mean of plain values, or a ratio's exact one."""

    generation: int
    step: int
    total: float = 0.0
    weight: float = 0.0
    low: float = inf
    high: float = -inf
    reports: int = 0

    @property
    def value(self) -> float | None:
        return self.total / self.weight if self.weight else None


@dataclass(slots=True)
class Series:
    #: A point of the chart covers 2**shift steps. It grows with the run, which bounds a chart's size.
    shift: int = 0
    saved_points: int = 0
    latest: Reading | None = None
    better: str | None = None
    #: For ratios: the newest and the best step that every rank has reported, and those still open.
    whole: Reading | None = None
    best: Reading | None = None
    open: dict[str, Reading] = field(default_factory=dict)
    #: Each rank's (generation, step, index of its report). An evaluation loop may report often in one step.
    turns: dict[int, tuple[int, int, int]] = field(default_factory=dict)
    #: What has been added since the last checkpoint, by (generation, bucket).
    unsaved: Annotated[dict[tuple[int, int], Point], Field(exclude=True)] = field(default_factory=dict)

    def add(self, generation: int, step: int, value: float, total: float, weight: float) -> None:
        """A hot path: it runs for every value from every rank."""
        key = generation, step >> self.shift
        point = self.unsaved.get(key)
        if point is None:
            point = self.unsaved[key] = [0.0, 0.0, inf, -inf, 0]
        if isfinite(value):
            point[0] += total
            point[1] += weight
            if value < point[2]:
                point[2] = value
            if value > point[3]:
                point[3] = value
        else:
            point[4] += 1

        latest = self.latest
        if latest is None or step != latest.step or generation != latest.generation:
            if latest is None or (generation, step) > (latest.generation, latest.step):
                self.latest = Reading(generation, step, total, weight, value, value, 1)
            return
        latest.total += total
        latest.weight += weight
        latest.reports += 1
        if value < latest.low:
            latest.low = value
        if value > latest.high:
            latest.high = value

    def add_part(
        self, generation: int, step: int, rank: int, total: float, count: float, world_size: int | None
    ) -> None:
        """One rank's part of a ratio. A rank with nothing to count still completes the step."""
        if count:
            self.add(generation, step, total / count, total, count)
        if world_size is None:
            return
        last = self.turns.get(rank)
        turn = last[2] + 1 if last and last[:2] == (generation, step) else 0
        self.turns[rank] = generation, step, turn
        key = f"{generation}.{step}.{turn}"
        if (reading := self.open.get(key)) is None:
            if len(self.open) >= MAX_OPEN_STEPS:
                self.open = dict(list(self.open.items())[MAX_OPEN_STEPS // 10 :])
            reading = self.open[key] = Reading(generation, step)
        reading.reports += 1
        if count:
            reading.total += total
            reading.weight += count
            reading.low, reading.high = min(reading.low, total / count), max(reading.high, total / count)
        if reading.reports >= world_size:
            self._complete(self.open.pop(key))

    def _complete(self, reading: Reading) -> None:
        if (value := reading.value) is None:
            return
        if self.whole is None or (reading.generation, reading.step) >= (
            self.whole.generation,
            self.whole.step,
        ):
            self.whole = reading
        if self.better is None or not isfinite(value):
            return
        best = self.best.value if self.best else None
        if best is None or (value < best if self.better == "lower" else value > best):
            self.best = reading

    def save(self, database: sqlite3.Connection, run: int, name: str) -> None:
        """Add the unsaved points to the stored ones, and merge neighbours while there are too many."""
        if not self.unsaved:
            return
        database.executemany(
            "INSERT INTO points VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?) "
            "ON CONFLICT (run, name, generation, bucket) DO UPDATE SET "
            "total = total + excluded.total, weight = weight + excluded.weight, low = min(low, excluded.low),"
            "high = max(high, excluded.high), non_finite = non_finite + excluded.non_finite",
            [(run, name, *key, *point) for key, point in self.unsaved.items()],
        )
        self.saved_points += len(self.unsaved)  # an upper bound, recounted once it passes the limit
        self.unsaved = {}
        which, key = "FROM points WHERE run = ? AND name = ?", (run, name)
        while self.saved_points > MAX_POINTS:
            self.saved_points = database.execute(
                f"SELECT count(*) - 2 * count(DISTINCT generation) {which}", key
            ).fetchone()[0]
            if self.saved_points <= MAX_POINTS * 0.9:
                return
            merged = database.execute(
                "SELECT run, name, generation, bucket >> 1, total(total), total(weight), min(low), "
                f"max(high), sum(non_finite) {which} GROUP BY 3, 4",
                key,
            ).fetchall()
            database.execute(f"DELETE {which}", key)
            database.executemany("INSERT INTO points VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", merged)
            self.shift += 1
            self.saved_points = len(merged)

    def points(self, database: sqlite3.Connection, run: int, name: str) -> list[dict[str, Any]]:
        """Stored and unsaved points in order. `step` is the first of each, in its generation's count."""
        query = f"SELECT generation, bucket, {_COLUMNS} FROM points WHERE run = ? AND name = ?"
        merged = {row[:2]: row[2:] for row in database.execute(query, (run, name))}
        for key, unsaved in self.unsaved.items():
            merged[key] = _merge(merged[key], unsaved) if key in merged else unsaved
        return [
            {
                "generation": generation,
                "step": bucket << self.shift,
                "value": total / weight if weight else None,
                "min": low if weight else None,
                "max": high if weight else None,
                "non_finite": non_finite,
            }
            for (generation, bucket), (total, weight, low, high, non_finite) in sorted(merged.items())
        ]


def _merge(a: Point, b: Point) -> Point:
    return [a[0] + b[0], a[1] + b[1], min(a[2], b[2]), max(a[3], b[3]), a[4] + b[4]]
