"""The daemon's side of telemetry. It only hands things to the sender's thread, and so never waits."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any, Self

from ..protocol.delivery import MAX_MESSAGE_BYTES, Priority, priority
from ..protocol.events import VERSION, Event, encode, timestamp
from ..settings import Settings
from . import mqtt
from .sender import EXIT_S, Sender
from .warnings import Notice, Warnings

#: What may wait in memory for a slow disk. Each priority has a little more room than the one below.
QUEUE_BYTES = 4 * 2**20
RESERVE_BYTES = 2**20

LATEST_EVERY_S = 2.0
MAX_LATEST_NAMES = 100


class Publisher:
    """Spools events and publishes them, the node's status and its latest metrics, while it is entered."""

    def __init__(self, settings: Settings, status: Callable[[], dict[str, Any]], notice: Notice) -> None:
        if settings.mqtt_ca_file or settings.mqtt_cert_file:
            mqtt.tls_context(settings)  # a bad file is refused before anything starts
        self._settings = settings
        self._status = status
        self._notice = notice
        self._warnings = Warnings(self._relay)
        self._sender = Sender(settings, self._warnings, self._take)
        self._sender_loop = asyncio.new_event_loop()
        self._sender_loop.set_default_executor(mqtt.DetachedExecutor())
        self._lock = threading.Lock()
        self._queue: list[tuple[Priority, str]] = []
        self._queued = 0
        self._latest: dict[int | None, dict[str, Any]] = {}
        self._latest_timer: asyncio.TimerHandle | None = None
        self._latest_at = 0.0
        self._heartbeat: asyncio.Handle | None = None
        self._open = False

    @property
    def problem(self) -> str | None:
        """What keeps events from the broker or the disk, in words."""
        return " ".join(self._warnings.sentences) or None

    @property
    def congested(self) -> bool:
        """Whether the spool's disk is behind, so that a source that floods had better wait."""
        return self._queued > QUEUE_BYTES // 2

    def publish(self, event: Event, line: str) -> None:
        """Queue an event, of which `line` is the encoded form."""
        level = priority(event)
        if self._queued > QUEUE_BYTES + level * RESERVE_BYTES or len(line) > MAX_MESSAGE_BYTES // 2:
            self._warnings.dropped(1)
            return
        with self._lock:
            first = not self._queue
            self._queue.append((level, line))
            self._queued += len(line)
        if first:
            self._hand_over(self._sender.events_arrived)
        if level is Priority.METRICS:
            self._note_metrics(event)
        elif event["event"] == "generation_started":
            self._latest.clear()

    def status_changed(self) -> None:
        if self._open and self._heartbeat is not None:
            self._heartbeat.cancel()
            self._heartbeat = self._loop.call_soon(self._beat)

    async def __aenter__(self) -> Self:
        self._loop = asyncio.get_running_loop()
        self._ended = asyncio.Event()
        self._open = True
        self._beat()
        threading.Thread(target=self._run, name="sender", daemon=True).start()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._beat()
        self._send_latest()
        self._open = False
        for timer in (self._heartbeat, self._latest_timer):
            if timer is not None:
                timer.cancel()
        self._hand_over(self._sender.leave)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(EXIT_S + 1):
                await self._ended.wait()

    def _run(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._sender_loop) as runner:
                runner.run(self._sender.run())
        except Exception as error:  # training goes on without telemetry, and the operator is told
            self._warnings.set(
                "telemetry_failed", f"Telemetry has stopped after an internal error: {error!r}"
            )
        finally:
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._ended.set)

    def _hand_over(self, action: Callable[..., None], *arguments: object) -> None:
        with contextlib.suppress(RuntimeError):  # the sender has ended
            self._sender_loop.call_soon_threadsafe(action, *arguments)

    def _relay(self, event: str, level: str, fields: dict[str, Any]) -> None:
        with contextlib.suppress(RuntimeError):  # the daemon has ended
            self._loop.call_soon_threadsafe(self._notice, event, level, fields)

    def _take(self) -> list[tuple[Priority, str]]:
        with self._lock:
            taken, self._queue, self._queued = self._queue, [], 0
        return taken

    def _beat(self) -> None:
        """From the daemon's own loop, so that a daemon that is wedged goes silent."""
        if self._heartbeat is not None:
            self._heartbeat.cancel()
        self._heartbeat = self._loop.call_later(self._settings.heartbeat_interval, self._beat)
        self._hand_over(self._sender.set_status, self._status() | {"heartbeat": timestamp(time.time())})

    def _note_metrics(self, event: Event) -> None:
        if not self._open or not isinstance(values := event.get("values"), dict):
            return
        latest = self._latest.get(rank := event.get("rank"))
        if latest is None or len(latest["values"]) > MAX_LATEST_NAMES:
            latest = self._latest[rank] = {"values": {}}
        latest["event"] = event
        latest["values"].update(values)
        if self._latest_timer is None:
            self._latest_timer = self._loop.call_at(self._latest_at + LATEST_EVERY_S, self._send_latest)

    def _send_latest(self) -> None:
        if self._latest_timer is None:
            return
        self._latest_timer.cancel()
        self._latest_timer, self._latest_at = None, self._loop.time()
        ranks = {
            rank: {name: latest["event"].get(name) for name in ("ts", "job", "generation", "step")}
            | {"values": latest["values"]}
            for rank, latest in self._latest.items()
        }
        host = ranks.pop(None, None)
        payload = {"v": VERSION, "node": self._settings.node, "ranks": ranks, "host": host}
        self._hand_over(self._sender.set_metrics, encode(payload))
