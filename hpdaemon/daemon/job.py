"""This node's part in one job: report to the lead, and carry out its orders."""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import signal
import time
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from ..errors import CommandError
from ..launch.launcher import Launcher
from ..launch.ranks import UNKILLABLE_S, Ranks, Unkillable
from ..policy.follower import Move, follow, is_stale
from ..protocol.cluster import (
    EXIT_FAILED,
    Activity,
    Certainty,
    Departure,
    Fault,
    JobRecord,
    LeaveRequest,
    Note,
    Order,
    Phase,
    Report,
)
from ..settings import SECRETS
from .generation import Generation
from .spec import JobSpec
from .watchers.base import Watcher
from .watchers.verdicts import Inconclusives

if TYPE_CHECKING:
    from .lead_runner import LeadRunner
    from .node import Node

TICK_S = 1.0
CLEANUP_S = 10.0


@dataclass(frozen=True)
class Outcome:
    exit_code: int
    reason: str
    finished: bool  # False if only this node's part has ended


class Job:
    def __init__(
        self, node: Node, spec: JobSpec, identity: str, record: JobRecord, held: Sequence[int]
    ) -> None:
        settings = node.settings
        self.node = node
        self.spec = spec
        self.report = Report(
            identity,
            os.urandom(8).hex(),
            settings.node,
            spec.launch.ranks,
            spec.rendezvous.node_rank,
            record=record,
        )
        #: The newest order of the present lead.
        self.order: Order | None = None
        #: Set while this node leads.
        self.leading: LeadRunner | None = None
        self.watchers: list[Watcher] = []
        self.inconclusives = Inconclusives(self.emit)
        #: The features that this node's ranks have said are off.
        self.features_off: set[str] = set()
        #: Set while this node has no ranks.
        self.idle = asyncio.Event()
        self.idle.set()
        self.closed = asyncio.Event()
        self.outcome: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        self.launcher = Launcher(
            spec.launch,
            preload=settings.preload if settings.warm_start else None,
            setup={"metrics_interval": settings.metrics_interval, "stress": settings.stress_options()},
            secrets=SECRETS,
            console=node.console,
            congested=lambda: node.events.congested,
            keeper=node.keeper,
            on_cold=lambda why: self.emit(
                "cold_start", "warning", reason=why, summary=f"Ranks start cold because {why}."
            ),
            held=held,
        )
        self._generation: Generation | None = None
        self._send: Callable[[Report | Note], None] | None = None
        self._store_host = ""
        self._leadless_since = time.monotonic()
        self._announced: str | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._watching: set[asyncio.Task[None]] = set()
        self._faulty: set[Watcher] = set()

    @property
    def ranks(self) -> Ranks | None:
        return self._generation.ranks if self._generation else None

    @property
    def state(self) -> str:
        if self.report.leave_request or self.outcome.done():
            return "stopping"
        if self._generation is not None:
            return "restarting" if self._generation.ranks.stopping else "running"
        if self.order is not None and self.order.phase in (Phase.RUN, Phase.STOP):
            return "running" if self.order.assignment else "spare"
        return "waiting"

    @property
    def stalled(self) -> bool:
        """Whether this node's ranks have made no step for longer than a lost link can explain."""
        if (ranks := self.ranks) is None:
            return True
        return ranks.idle_s >= max(self.spec.membership.node_timeout_s, 3 * ranks.step_time_s)

    async def run(
        self, find_lead: Callable[[Job], Coroutine[Any, Any, None]], preflight: Awaitable[None]
    ) -> Outcome:
        """`find_lead` finds or becomes the lead, and returns soon after the outcome is known."""
        rendezvous = self._spawn(find_lead(self))
        self._spawn(self._tick())
        self._spawn(self._prepare(preflight))
        try:
            outcome = await self.outcome
            self.stop_ranks()
            await self.idle.wait()
            await asyncio.wait([rendezvous], timeout=CLEANUP_S)
            if self._watching:  # the last durable copy, for one, gets as long as the ranks got
                grace_s = max(CLEANUP_S, self.spec.launch.shutdown_timeout_s)
                await asyncio.wait(self._watching, timeout=grace_s)
            await self.launcher.output.finished()
        finally:
            for task in (*self._tasks, *self._watching):
                task.cancel()
            await asyncio.gather(*self._tasks, *self._watching, return_exceptions=True)
            await self.launcher.close()
        name = "job_finished" if outcome.finished else "job_left"
        level = "error" if outcome.exit_code and not self.report.leave_request else "info"
        summary = f"Exit code {outcome.exit_code}. {outcome.reason}"
        self.emit(
            name,
            level,
            exit_code=outcome.exit_code,
            reason=outcome.reason,
            run=self.report.record.run,
            summary=summary,
        )
        return outcome

    # For the operator and the watchers

    def emit(self, event: str, level: str | None = None, /, **fields: Any) -> None:
        where = {name: fields.pop(name, None) for name in ("rank", "step")}
        generation = fields.pop("generation", max(self.report.record.generation, 0))
        emitted = self.node.events.emit(
            event, level, fields, job=self.spec.name, generation=generation, **where
        )
        for watcher in self.watchers if event == "incident" else ():
            with self.guarded(watcher):
                watcher.on_incident(emitted)

    def fail(self, fault: Fault) -> None:
        """End the generation for a fault that this node has found."""
        if self._generation is not None:
            self._generation.fail(fault)

    def restart(self) -> None:
        if self._generation is None:
            raise CommandError(f"{self.spec.name} has no ranks on this node to restart; it is {self.state}.")
        self.update(restart_asked=True)
        self.stop_ranks()

    def leave(self, leave_request: LeaveRequest, number: int = signal.SIGTERM) -> None:
        """Stop the ranks with this signal, and tell the lead why."""
        if self.report.leave_request is None:
            self.update(leave_request=leave_request)
            self.stop_ranks(number)
            self._spawn(self._depart(leave_request))

    def end(self, outcome: Outcome) -> None:
        if not self.outcome.done():
            self.outcome.set_result(outcome)
            self.node.changed()

    def tell_lead(self, topic: str, body: Any = None) -> None:
        """A note for the lead's watchers. It is lost if the link is down."""
        if self._send is not None:
            self._send(Note(topic, self.report.ran, body))

    def tell_nodes(self, topic: str, body: Any = None) -> None:
        """From the lead, a note for the watchers of every assigned node, its own included."""
        if self.leading is not None:
            self.leading.broadcast(Note(topic, self.report.ran, body))

    # For the link

    async def until_end(self, task: asyncio.Future[Any]) -> None:
        """Wait for the task, or for the job's outcome if that comes first."""
        await asyncio.wait([task, self.outcome], return_when=asyncio.FIRST_COMPLETED)

    def attach(self, send: Callable[[Report | Note], None], lead_host: str) -> None:
        self._send, self._store_host, self._leadless_since, self.order = send, lead_host, math.inf, None
        send(self.report)

    def detach(self, silent_since: float) -> None:
        self._send, self._leadless_since = None, min(self._leadless_since, silent_since)

    def update(self, **changes: Any) -> None:
        self.report = replace(self.report, serial=self.report.serial + 1, **changes)
        if self._send is not None:
            self._send(self.report)
        self.node.changed()

    def receive(self, message: Order | Note, sender: str | None = None) -> None:
        if isinstance(message, Order):
            if not is_stale(message, self.order):
                self._obey(message)
        elif message.generation == self.report.ran:
            for watcher in self.watchers:
                with self.guarded(watcher):
                    watcher.on_note(message, sender)

    def _obey(self, order: Order) -> None:
        last, self.order = self.order, order
        if order.phase is Phase.WAIT and order.reason and self.leading is None and order != last:
            self.emit("waiting", summary=order.reason)
        self.report, move = follow(self.report, order)
        if order.phase is Phase.FINISH:
            self.end(Outcome(order.exit_code, order.reason, finished=True))
        if order.quarantine is not None:
            self.node.quarantine(order.quarantine)
        if order.phase is Phase.RUN and self._announced != order.record.run:
            self._announced = order.record.run
            self.emit("job_started", world_size=order.world_size, run=order.record.run)
        if move is Move.START:
            self.idle.clear()
            self._generation = Generation(self, order, self._store_host)
            self._spawn(self._run_generation(self._generation))
        elif move is Move.STOP:
            self.stop_ranks()
        elif (
            order.phase is Phase.RUN
            and order.assignment is None
            and (last is None or last.assignment or last.phase is not Phase.RUN)
        ):
            self.emit("spare", summary="The job runs without this node, which waits as a spare.")
        if last is None or (last.phase, last.record) != (order.phase, order.record):
            self.update()

    # The job's own tasks

    async def _prepare(self, preflight: Awaitable[None]) -> None:
        await asyncio.gather(preflight, self.launcher.prepare())
        self.update(activity=Activity.READY)

    async def _run_generation(self, generation: Generation) -> None:
        try:
            await generation.run()
        except Unkillable:
            reason = f"A process outlived SIGKILL by {UNKILLABLE_S:g} s. It may be stuck in a driver."
            self.end(Outcome(EXIT_FAILED, reason, finished=False))
        finally:
            self._generation = None
            self.idle.set()
            self.node.changed()

    def stop_ranks(self, number: int = signal.SIGTERM) -> None:
        if self._generation is not None:
            self._generation.stop(number)

    async def _depart(self, leave_request: LeaveRequest) -> None:
        await self.idle.wait()
        # The other nodes' ranks get their time too, and then the lead may end the whole job.
        deadline = (
            time.monotonic() + self.spec.launch.shutdown_timeout_s + self.spec.membership.node_timeout_s
        )
        while self._send is not None and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
            if self.order is not None and (self.order.phase is Phase.WAIT or self.order.assignment is None):
                break
        self.end(
            Outcome(
                leave_request.exit_code, leave_request.reason, finished=leave_request.kind is Departure.END
            )
        )

    async def _tick(self) -> None:
        rules = self.spec.membership
        while True:
            await asyncio.sleep(min(TICK_S, rules.node_timeout_s / 5))
            leadless_s = time.monotonic() - self._leadless_since
            if (ranks := self.ranks) is not None:
                ranks.oom.sample()
                if leadless_s >= rules.node_timeout_s and self.stalled:
                    summary = (
                        f"{self.report.name} lost its link to the lead, and its ranks made no more steps."
                    )
                    culprits = tuple(rank.rank for rank in ranks.all)
                    self.fail(Fault("node_lost", culprits, summary, EXIT_FAILED, Certainty.BARE))
            elif leadless_s >= rules.join_timeout_s:
                self.end(
                    Outcome(EXIT_FAILED, f"Gave up after {leadless_s:.0f} s without a lead.", finished=False)
                )
            if self.leading is not None:
                self.leading.tick()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if task.cancelled() or (error := task.exception()) is None:
                return
            if isinstance(error, CommandError):
                self.end(Outcome(error.exit_code, str(error), finished=False))
            elif not self.outcome.done():
                self.outcome.set_exception(error)

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(done)
        return task

    # A watcher's bug must not end the training that it watches.

    def watch(self, watcher: Watcher, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def done(task: asyncio.Task[None]) -> None:
            self._watching.discard(task)
            if not task.cancelled() and (error := task.exception()) is not None:
                self.watcher_failed(watcher, error)

        self._watching.add(task := asyncio.create_task(work))
        task.add_done_callback(done)
        return task

    @contextlib.contextmanager
    def guarded(self, watcher: Watcher) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.watcher_failed(watcher, error)

    def watcher_failed(self, watcher: Watcher, error: BaseException) -> None:
        if watcher not in self._faulty:
            self._faulty.add(watcher)
            summary = f"hpdaemon's {type(watcher).__name__} failed with {error!r}. Training goes on."
            self.emit(
                "internal_error",
                "error",
                summary=summary,
                traceback="".join(traceback.format_exception(error)),
            )
