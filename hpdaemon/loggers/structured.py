"""The logger that scripts use. It has its own processors, and leaves structlog's configuration alone."""

import contextlib
import logging
import os
import sys
import time
from datetime import datetime
from types import FrameType
from typing import Any

import structlog
from structlog.typing import EventDict

from .. import runtime
from ..protocol.events import ENVELOPE, VERSION, encode, plain, shorten, timestamp
from .once import once

_NOT_THE_CALLER = (__name__, "structlog.", "hpdaemon.loggers.once")
_threshold = logging.INFO


def set_threshold(level: int) -> None:
    """`init_logger` sets it. Only debug events depend on it: the others fire on every rank, always."""
    global _threshold
    _threshold = level


def _add_call_site(_: object, __: str, event: EventDict) -> EventDict:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_NOT_THE_CALLER):
        frame = frame.f_back
    if frame is not None:
        event.setdefault("filename", os.path.basename(frame.f_code.co_filename))
        event.setdefault("lineno", frame.f_lineno)
    return event


def _split(_: object, __: str, event: EventDict) -> tuple[tuple[Any, ...], dict[str, Any]]:
    name = plain(event.pop("event"))
    return (shorten(name if isinstance(name, str) else encode(name), 8192), plain(event)), {}


_PROCESSORS = (
    structlog.contextvars.merge_contextvars,
    structlog.processors.StackInfoRenderer(additional_ignores=[__name__]),
    structlog.processors.format_exc_info,
    _add_call_site,
    _split,
)


class _Sink:
    """Where a finished event goes: to the daemon, or with none to stderr."""

    def __init__(self, name: str) -> None:
        self.name = name

    def write(self, level: str, event: str, fields: dict[str, Any]) -> bool:
        process = runtime.current()
        if process.send(event, level, fields, logger=self.name):
            return True
        stamp = {"v": VERSION, "ts": timestamp(time.time()), "event": event, "level": level}
        stamp |= {"rank": runtime.global_rank(), "logger": self.name}
        own = {f"{key}_" if key in (*ENVELOPE, "logger") else key: value for key, value in fields.items()}
        with contextlib.suppress(OSError, ValueError, AttributeError):
            sys.stderr.write(_render(stamp | own) + "\n")
            return True
        return False


def _render(event: dict[str, Any]) -> str:
    style = os.environ.get("HPD_LOG_FORMAT") or ("console" if _interactive() else "json")
    if style != "console":
        return encode(event)
    event["timestamp"] = datetime.fromisoformat(event.pop("ts")).astimezone().strftime("%H:%M:%S")
    del event["v"]
    return structlog.dev.ConsoleRenderer(colors=False)(None, event["level"], event)


def _interactive() -> bool:
    return sys.stderr.isatty() or "ipykernel" in sys.modules


class RankLogger(structlog.BoundLoggerBase):
    """`bind`, `new` and `unbind` work as in structlog. Positional arguments fill the event's %s."""

    _logger: _Sink

    def _log(self, level: str, event: object, args: tuple[object, ...], fields: dict[str, Any]) -> bool:
        if args:
            try:
                event = str(event) % args
            except (TypeError, ValueError):  # a mistake in a log call must not end a job
                fields = {**fields, "positional_args": args}
        if "event" in fields:
            fields["event_"] = fields.pop("event")
        finished, _ = self._process_event(level, "" if event is None else event, fields)  # type: ignore[arg-type]
        return self._logger.write(level, *finished)

    def debug(self, event: object = None, /, *args: object, **fields: Any) -> None:
        if _threshold <= logging.DEBUG:
            self._log("debug", _named(event, fields), args, fields)

    def info(self, event: object = None, /, *args: object, **fields: Any) -> None:
        self._log("info", _named(event, fields), args, fields)

    def warning(self, event: object = None, /, *args: object, **fields: Any) -> None:
        self._log("warning", _named(event, fields), args, fields)

    def error(self, event: object = None, /, *args: object, **fields: Any) -> None:
        self._log("error", _named(event, fields), args, fields)

    def exception(self, event: object = None, /, *args: object, **fields: Any) -> None:
        self.error(event, *args, **{"exc_info": True, **fields})

    def critical(self, event: object = None, /, *args: object, **fields: Any) -> None:
        self._log("critical", _named(event, fields), args, fields)

    warn = warning
    fatal = critical

    def log(self, level: int, event: object = None, /, *args: object, **fields: Any) -> None:
        getattr(self, level_name(level))(event, *args, **fields)

    def info_rank0(self, event: object = None, /, *args: object, **fields: Any) -> None:
        """As `info`, on global rank 0 only."""
        if runtime.global_rank() == 0:
            self.info(event, *args, **fields)

    def warning_rank0(self, event: object = None, /, *args: object, **fields: Any) -> None:
        """As `warning`, on global rank 0 only."""
        if runtime.global_rank() == 0:
            self.warning(event, *args, **fields)

    def info_once(self, event: object = None, /, *args: object, **fields: Any) -> None:
        """As `info`, the first time that this rank logs this event, whatever its values."""
        self._once("info", _named(event, fields), args, fields)

    def warning_once(self, event: object = None, /, *args: object, **fields: Any) -> None:
        """As `warning`, the first time that this rank logs this event, whatever its values."""
        self._once("warning", _named(event, fields), args, fields)

    def _once(self, level: str, event: object, args: tuple[object, ...], fields: dict[str, Any]) -> None:
        once.run(
            ("structlog", self._logger.name, level, event), lambda: self._log(level, event, args, fields)
        )


def _named(event: object, fields: dict[str, Any]) -> object:
    """structlog also takes the event as a keyword."""
    return fields.pop("event", None) if event is None else event


def level_name(number: int) -> str:
    return ("debug", "debug", "info", "warning", "error", "critical")[min(max(number // 10, 0), 5)]


def get_logger(name: str | None = None, **context: Any) -> RankLogger:
    """A logger whose events carry their rank and reach the daemon. With no daemon they go to stderr."""
    return RankLogger(_Sink(str(name or "root")), _PROCESSORS, context)
