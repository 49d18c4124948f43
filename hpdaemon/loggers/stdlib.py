"""`init_logger`: the opt-in for scripts that use the standard logging module."""

import logging
import sys
import threading
from collections.abc import Callable
from typing import Any, TextIO

from .. import runtime
from ..protocol.events import plain, shorten
from .once import once
from .structured import level_name, set_threshold

DEFAULT_FORMAT = "%(asctime)s [rank %(rank)s] %(levelname)s %(name)s: %(message)s"

_handled = threading.local()


class _Handler(logging.StreamHandler):  # type: ignore[type-arg]  # not generic before Python 3.11
    """Writes to its stream, and forwards to the daemon, which does not print the record a second time."""

    def emit(self, record: logging.LogRecord) -> None:
        super().emit(record)
        process = runtime.current()
        if not process.supervised:
            return
        try:
            fields = {"filename": record.filename, "lineno": record.lineno, "exception": record.exc_text}
            fields = plain({name: value for name, value in fields.items() if value})
            event = shorten(record.getMessage(), 8192)
            process.send(event, level_name(record.levelno), fields, logger=record.name, shown=False)
        except Exception:
            self.handleError(record)


def init_logger(
    level: int | str = logging.INFO,
    fmt: str | None = None,
    datefmt: str | None = None,
    stream: TextIO | None = None,
) -> None:
    """Tag the standard module's records with their rank, forward them, and add the four rank-aware methods.

    Calling it again replaces what the earlier call set. Handlers that others added stay.
    """
    root = logging.getLogger()
    handler = _Handler(sys.stderr if stream is None else stream)
    handler.setFormatter(logging.Formatter(fmt or DEFAULT_FORMAT, datefmt))
    root.setLevel(level.upper() if isinstance(level, str) else level)
    set_threshold(root.level)
    for earlier in [known for known in root.handlers if isinstance(known, _Handler)]:
        root.removeHandler(earlier)
    root.addHandler(handler)
    if not hasattr(logging.Logger, "_hpdaemon"):
        _extend_loggers()


def _extend_loggers() -> None:
    call_handlers = logging.Logger.callHandlers

    # Not a record factory: with one, a caller's `extra={"rank": ...}` would raise.
    def tag_and_call_handlers(logger: logging.Logger, record: logging.LogRecord) -> None:
        vars(record).setdefault("rank", runtime.global_rank())
        _handled.level = record.levelno
        call_handlers(logger, record)

    additions = {
        "_hpdaemon": True,
        "callHandlers": tag_and_call_handlers,
        "info_rank0": _on_rank0(logging.INFO),
        "warning_rank0": _on_rank0(logging.WARNING),
        "info_once": _only_once(logging.INFO),
        "warning_once": _only_once(logging.WARNING),
    }
    for name, value in additions.items():
        setattr(logging.Logger, name, value)


def _on_rank0(level: int) -> Callable[..., None]:
    def method(
        logger: logging.Logger, msg: object, *args: object, stacklevel: int = 1, **kwargs: Any
    ) -> None:
        if runtime.global_rank() == 0:
            logger.log(level, msg, *args, stacklevel=stacklevel + 1, **kwargs)

    return method


def _only_once(level: int) -> Callable[..., None]:
    def method(
        logger: logging.Logger, msg: object, *args: object, stacklevel: int = 1, **kwargs: Any
    ) -> None:
        def emit() -> bool:
            _handled.level = None
            logger.log(level, msg, *args, stacklevel=stacklevel + 3, **kwargs)  # past emit, run and method
            return _handled.level is not None and _has_handler_for(logger, level)

        once.run(("logging", logger.name, level, msg), emit)

    return method


def _has_handler_for(logger: logging.Logger | None, level: int) -> bool:
    handlers: list[logging.Handler] = []
    while logger is not None:
        handlers += logger.handlers
        logger = logger.parent if logger.propagate else None
    return any(level >= handler.level for handler in handlers) if handlers else level >= logging.WARNING
