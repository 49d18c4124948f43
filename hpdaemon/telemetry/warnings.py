"""Telemetry's problems: each is in the status for as long as it lasts, and is logged once."""

import threading
import time
from collections.abc import Callable
from typing import Any

from ..protocol.catalog import EVENTS

#: Emits an event: (name, level, fields).
Notice = Callable[[str, str, dict[str, Any]], None]

REPEAT_AFTER_S = 600.0
DROPS_EVERY_S = 10.0


class Warnings:
    def __init__(self, notice: Notice) -> None:
        self._notice = notice
        self._open: dict[str, str] = {}
        self._emitted_at: dict[str, float] = {}
        self._announced: set[str] = set()
        self._counting = threading.Lock()
        self._dropped = 0
        self._drops_emitted_at = -DROPS_EVERY_S

    @property
    def sentences(self) -> list[str]:
        return list(dict.fromkeys(self._open.copy().values()))

    def emit(self, event: str, summary: str, **fields: object) -> None:
        self._notice(event, EVENTS[event].level, {**fields, "summary": summary})

    def set(self, event: str, summary: str) -> None:
        """A lasting problem. One that comes and goes is logged once in ten minutes."""
        if self._open.get(event) == summary:
            return
        self._open[event] = summary
        now = time.monotonic()
        self._emitted_at = {
            text: when for text, when in self._emitted_at.items() if now - when < REPEAT_AFTER_S
        }
        if summary not in self._emitted_at:
            self._emitted_at[summary] = now
            self._announced.add(event)
            self.emit(event, summary)

    def clear(self, event: str) -> bool:
        """Returns whether it had been logged, in which case its end should be logged too."""
        self._open.pop(event, None)
        announced = event in self._announced
        self._announced.discard(event)
        return announced

    def dropped(self, count: int) -> None:
        """Count lost events. Thread-safe."""
        with self._counting:
            self._dropped += count

    def emit_drops(self, *, now: bool = False) -> bool:
        """Returns whether it emitted an event."""
        with self._counting:
            if not self._dropped or not (now or time.monotonic() - self._drops_emitted_at >= DROPS_EVERY_S):
                return False
            count, self._dropped, self._drops_emitted_at = self._dropped, 0, time.monotonic()
        summary = (
            f"{count} events were shed, routine ones first, before an aggregator had them: "
            "the spool was full (HPD_SPOOL_SIZE) or its disk too slow."
        )
        self.emit("events_dropped", summary, count=count)
        return True
