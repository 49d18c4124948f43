"""The daemon's own output: events on stderr, for people or as JSON, and in the event log."""

import os
import sys
import time
from datetime import datetime
from typing import Any

from ..errors import UsageError
from ..keeper.outlet import Outlet
from ..protocol.catalog import EVENTS
from ..protocol.events import ENVELOPE, VERSION, Event, encode, printable, timestamp
from ..settings import Settings
from .journal import Journal, Stamped
from .log_file import LogFile

_COLOURS = {"warning": "33", "error": "31", "critical": "1;31"}
_BLOCKS = ("report", "traceback", "exception", "stack")


def render(event: Event, *, colour: bool = False) -> str:
    """An event for people: one line, then its traceback or report, indented."""
    fields = {name: value for name, value in event.items() if name not in ENVELOPE and value is not None}
    evidence = fields.get("evidence")
    holder: dict[str, Any] = evidence if isinstance(evidence, dict) and "summary" in fields else fields
    block = next((holder[name] for name in _BLOCKS if isinstance(holder.get(name), str)), "")
    if "summary" in fields and "logger" not in fields:
        text = " ".join(str(fields[name]) for name in ("summary", "action") if name in fields)
    else:
        text = " ".join(
            f"{name}={value if isinstance(value, str) else encode(value)}"
            for name, value in fields.items()
            if not (block and value is block)
        )
    where = " ".join(f"{n}={event[n]}" for n in ("generation", "rank", "step") if event.get(n) is not None)
    clock = datetime.fromisoformat(event["ts"]).astimezone().strftime("%H:%M:%S")
    level = f"{event['level']:<7}"
    if colour and event["level"] in _COLOURS:
        level = f"\x1b[{_COLOURS[event['level']]}m{level}\x1b[0m"
    head = printable(" ".join(filter(None, (event["event"], where and f"[{where}]", text))))
    return "\n".join([f"{clock} {level} {head}", *(f"    {printable(line)}" for line in block.splitlines())])


def _is_important(event: Event) -> bool:
    return event["level"] in ("error", "critical") or not ("logger" in event or "values" in event)


class EventLog:
    """Neither a full pipe nor a slow disk blocks `write`."""

    def __init__(self, settings: Settings, journal: Journal | None = None) -> None:
        terminal = sys.stderr.isatty()
        self._node = settings.node
        self.for_people = settings.log_format == "console" or (settings.log_format is None and terminal)
        self._colour = terminal and not os.environ.get("NO_COLOR")
        self.stderr = Outlet(2, self.gap_notice)
        self._file: LogFile | None = None
        self._file_failing = False
        if settings.event_log is not None:
            try:
                self._file = LogFile(settings.event_log, self._gap_line, journal)
            except OSError as error:
                raise UsageError(
                    f"HPD_EVENT_LOG={settings.event_log} cannot be written: {error.strerror}."
                ) from None

    @property
    def congested(self) -> bool:
        """Whether the event log's disk is behind, so that sources should wait."""
        return self._file is not None and self._file.congested

    def write(self, event: Event, line: str) -> None:
        """Log an event that is in no journal. `line` is its encoded form."""
        self.write_all([Stamped(event, [line])], 0)

    def write_all(self, batch: list[Stamped], position: int) -> None:
        """Log events that end at this position in the journal. Those not `shown` go only to the file."""
        for event, lines, shown in batch:
            if shown:
                self.stderr.write(self._for_stderr(event, lines[-1]), important=_is_important(event))
        if self._file is not None:
            self._file.write([(stamped.data, _is_important(stamped.event)) for stamped in batch], position)
            if self._file.error and not self._file_failing:
                summary = f"HPD_EVENT_LOG cannot be written: {self._file.error.strerror}."
                self.stderr.write(self._for_stderr(self._own("event_log_failing", summary)), important=True)
            self._file_failing = self._file.error is not None

    def gap_notice(self, count: int) -> bytes:
        return self._for_stderr(self._gap(count))

    def close(self) -> None:
        if self._file is not None:
            self._file.flush()
        self.stderr.flush()

    def _for_stderr(self, event: Event, line: str | None = None) -> bytes:
        text = render(event, colour=self._colour) if self.for_people else line or encode(event)
        return text.encode(errors="backslashreplace") + b"\n"

    def _gap_line(self, count: int) -> bytes:
        return encode(self._gap(count)).encode() + b"\n"

    def _gap(self, count: int) -> Event:
        return self._own("events_dropped", f"{count} lines could not be written here.") | {"count": count}

    def _own(self, name: str, summary: str) -> Event:
        stamp = {"v": VERSION, "ts": timestamp(time.time()), "event": name, "level": EVENTS[name].level}
        return stamp | {"job": None, "node": self._node, "generation": None, "summary": summary}
