"""What the node is doing, for `ctl status`, systemd and the retained MQTT status."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..protocol import rank as shared
from . import control, state_folder

if TYPE_CHECKING:
    from ..telemetry.publisher import Publisher
    from .node import Node

NEIGHBOURS_EVERY_S = 10.0


class Status:
    def __init__(self, node: Node) -> None:
        self.socket: Path | None = None
        #: How the last job of a `serve` ended.
        self.last: dict[str, Any] | None = None
        self._node = node
        self._publisher: Publisher | None = None
        self._neighbours: list[dict[str, Any]] = []
        self._published: dict[str, Any] | None = None
        self._look = asyncio.Event()
        self._nudge = False

    def brief(self) -> dict[str, Any]:
        job = self._node.job
        if job is None:
            return {
                "state": "quarantined" if self._node.quarantined else "idle",
                "job": None,
                "generation": None,
            }
        return {"state": job.state, "job": job.spec.name, "generation": max(job.report.record.generation, 0)}

    def full(self) -> dict[str, Any]:
        node, job = self._node, self._node.job
        status = {"node": node.settings.node, "pid": os.getpid(), "mode": node.mode, **self.brief()}
        status |= {"quarantine": node.quarantined, "last_job": self.last}
        status["broker_problem"] = self._publisher and self._publisher.problem
        if job is not None:
            status["restarts_used"] = job.report.record.restarts_used
            status["max_restarts"] = job.spec.restart.max_restarts
            status["nodes"] = job.report.record.nodes
            status["leads"] = job.leading is not None
            status["waiting"] = job.order.reason if job.order else "Waiting for the lead."
            status["ranks"] = [
                {"rank": rank.rank, "pid": rank.pid, "step": rank.page[shared.STEP], "exit_code": rank.code}
                for rank in (job.ranks.all if job.ranks else ())
            ]
        return status

    def sentence(self) -> str:
        node, brief = self._node, self.brief()
        if node.job is not None:
            text = f"{brief['job']}: {brief['state']}, generation {brief['generation']}."
        elif node.quarantined is not None:
            text = f"Quarantined: {node.quarantined}"
        else:
            text = "Idle." + (
                f" {self.last['job']} ended with exit code {self.last['exit_code']}." if self.last else ""
            )
        problem = self._publisher and self._publisher.problem
        return f"{text} {problem}" if problem else text

    async def neighbours_busy(self) -> bool:
        """Whether another daemon of this state folder runs a job."""
        await self._ask_neighbours("status")
        return bool(self._neighbours)

    def nudge_neighbours(self) -> None:
        """Have the other daemons of this state folder look at the quarantine, and at us, again."""
        self._nudge = True
        self._look.set()

    def nudged(self) -> None:
        self._look.set()

    @contextlib.asynccontextmanager
    async def publishing(self) -> AsyncIterator[None]:
        node = self._node
        async with contextlib.AsyncExitStack() as stack:
            if node.settings.mqtt_url is not None:
                from ..telemetry.publisher import Publisher  # MQTT is a tenth of the daemon's memory

                publisher = Publisher(node.settings, self._for_mqtt, self._notice, node.events.journal)
                node.events.publisher = publisher
                self._publisher = await stack.enter_async_context(publisher)
                node.on_change.append(self._publish_if_changed)
            stack.callback(asyncio.create_task(self._watch_neighbours()).cancel)
            stack.push_async_callback(self._ask_neighbours, "nudge")
            self.nudge_neighbours()
            yield

    def _notice(self, event: str, level: str, fields: dict[str, Any]) -> None:
        self._node.emit(event, level, **fields)
        self._node.changed()

    def _for_mqtt(self) -> dict[str, Any]:
        own = [self.brief() | {"pid": os.getpid()}] if self._node.job else []
        jobs = [
            {key: job.get(key) for key in ("job", "state", "generation", "pid")}
            for job in own + self._neighbours
        ]
        head = {key: jobs[0][key] for key in ("state", "job", "generation")} if jobs else self.brief()
        return head | {"jobs": jobs, "quarantine": self._node.quarantined}

    def _publish_if_changed(self) -> None:
        if self._publisher is not None and (status := self._for_mqtt()) != self._published:
            self._published = status
            self._publisher.status_changed()

    async def _ask_neighbours(self, command: str) -> None:
        paths = await asyncio.to_thread(control.sockets, self._node.settings.state_dir)
        asked = (
            control.ask(path, {"command": command}, timeout=0.5) for path in paths if path != self.socket
        )
        replies = await asyncio.gather(*asked, return_exceptions=True)
        self._neighbours = [reply for reply in replies if isinstance(reply, dict) and reply.get("job")]

    async def _watch_neighbours(self) -> None:
        node = self._node
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._look.wait(), NEIGHBOURS_EVERY_S)
            self._look.clear()
            nudge, self._nudge = self._nudge, False
            with contextlib.suppress(OSError):
                if nudge or self._publisher is not None:
                    await self._ask_neighbours("nudge" if nudge else "status")
                    self._publish_if_changed()
            # The system daemon cannot reach a user's run to tell it of a quarantine.
            if await asyncio.to_thread(state_folder.known_quarantine, node.settings):
                node.reread_quarantine()
