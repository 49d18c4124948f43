"""Stamp each event with the contract's fields, and hand it to the log and the broker."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from ..protocol.catalog import declaration
from ..protocol.events import ENVELOPE, MAX_EVENT_BYTES, VERSION, Event, encode, plain, timestamp
from ..settings import Settings
from ..settings.fields import MASK
from ..telemetry.log import EventLog


class Events:
    def __init__(self, settings: Settings) -> None:
        self.log = EventLog(settings)
        self.publish: Callable[[Event, str], None] | None = None
        self._node = settings.node
        self._secrets = [(secret, encode(secret)[1:-1]) for secret in settings.all_secrets()]

    def emit(
        self,
        name: str,
        level: str | None,
        fields: Mapping[str, Any],
        *,
        job: str | None = None,
        generation: int | None = None,
        rank: int | None = None,
        step: int | None = None,
        at: float | None = None,
        shown: bool = True,
    ) -> Event:
        """With no `level`, the event has the one that the catalog declares."""
        declared = declaration(name)
        level = level or declared.level
        event: Event = {"v": VERSION, "ts": timestamp(at or time.time()), "event": name, "level": level}
        event.update(job=job, node=self._node, generation=generation)
        if rank is not None:
            event["rank"] = rank
        if step is not None:
            event["step"] = step
        for key, value in fields.items():
            event[f"{key}_" if key in ENVELOPE else key] = value
        line = encode(event)
        if len(line) > MAX_EVENT_BYTES:
            event = _shrunk(event)
            line = encode(event)
        for secret, spelling in self._secrets:
            if spelling in line:
                own = {
                    k: v
                    for k, v in event.items()
                    if k not in ENVELOPE or (k == "event" and "logger" in event)
                }
                event |= {key: _masked(value, secret) for key, value in own.items()}
                line = encode(event)
        self.log.write(event, line, shown=shown and declared.shown)
        if self.publish is not None:
            self.publish(event, line)
        return event


def _shrunk(event: Event) -> Event:
    event = {**plain(event, text_limit=8192), "truncated": True}
    while len(encode(event)) > MAX_EVENT_BYTES:
        del event[max(event.keys() - ENVELOPE, key=lambda key: len(encode(event[key])) + len(key))]
    return event


def _masked(value: Any, secret: str) -> Any:
    if isinstance(value, str):
        return value.replace(secret, MASK)
    if isinstance(value, dict):
        return {_masked(key, secret): _masked(item, secret) for key, item in plain(value).items()}
    if isinstance(value, list | tuple):
        return [_masked(item, secret) for item in plain(value)]
    return value
