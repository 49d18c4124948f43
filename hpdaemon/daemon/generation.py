"""One generation on this node: its ranks, their events, and the watchers that run beside them."""

from __future__ import annotations

import asyncio
import functools
import signal
from typing import TYPE_CHECKING, Any

from ..launch.ranks import Rank, Ranks
from ..launch.spec import Placement
from ..policy.blame import exit_status, signal_name
from ..policy.lead import SETTLE_S
from ..protocol import rank as shared
from ..protocol.cluster import Activity, Certainty, Fault, Order
from .rank_events import RankEvents

if TYPE_CHECKING:
    from .job import Job


class Generation:
    def __init__(self, job: Job, order: Order, store_host: str) -> None:
        assert order.assignment is not None
        record, assignment = order.record, order.assignment
        self._job = job
        self._order = order
        self._place = Placement(
            record.generation,
            assignment.position,
            record.nodes,
            assignment.first_rank,
            order.world_size,
            store_host,
            order.store_port,
        )
        self.ranks = Ranks(
            job.launcher, self._place, functools.partial(RankEvents, job, record.generation), self._on_exit
        )
        self._declared: Fault | None = None
        self._settling: asyncio.TimerHandle | None = None

    async def run(self) -> None:
        job, place, ranks = self._job, self._place, self.ranks
        extra: dict[str, str] = {}
        for watcher in job.watchers:
            with job.guarded(watcher):
                await watcher.prepare(place)
                extra |= watcher.environment(self._order, place)

        def announce(warm: bool) -> None:
            job.emit(
                "generation_started",
                world_size=place.world_size,
                nodes=place.nodes,
                ranks=[rank.rank for rank in ranks.all],
                start="warm" if warm else "cold",
                run=self._order.record.run,
            )

        await ranks.start(extra, announce)
        watching = [job.watch(watcher, watcher.during(ranks)) for watcher in job.watchers]
        try:
            await ranks.ended()
        finally:
            for task in watching:
                task.cancel()
            if self._settling is not None:
                self._settling.cancel()
        self._report(activity=Activity.READY, succeeded=ranks.succeeded and not self._declared)
        ranks.release()
        for watcher in job.watchers:
            job.watch(watcher, watcher.after(ranks))

    def stop(self, number: int = signal.SIGTERM) -> None:
        if not self.ranks.stopping:
            self.ranks.stop(number)
            self._report(activity=Activity.STOPPING)

    def fail(self, fault: Fault) -> None:
        """A fault that no exit shows. The first that names a rank stands."""
        if self._declared is None or (fault.culprits and not self._declared.culprits):
            self._declared = fault
            self.stop()
            self._report()

    def _report(self, **changes: Any) -> None:
        ranks = self.ranks
        fault = self._declared or (None if ranks.succeeded else ranks.fault())
        self._job.update(
            fault=fault, step=ranks.step, stepped=ranks.stepped, healthy_s=ranks.healthy_s, **changes
        )

    def _on_exit(self, rank: Rank) -> None:
        assert rank.code is not None
        fields = {"signal": signal_name(-rank.code)} if rank.code < 0 else {}
        level = "warning" if rank.code and rank.signalled_at is None else "info"
        step = rank.page[shared.STEP]
        self._job.emit(
            "rank_exited", level, rank=rank.rank, step=step, exit_code=exit_status(rank.code), **fields
        )
        if rank.code == 0 or self.ranks.stopping:
            return
        fault = self.ranks.fault()
        if fault is None or fault.certainty < Certainty.CIRCUMSTANTIAL:
            self.stop()
        elif self._settling is None:  # the original may yet show, here or on another node
            self._settling = asyncio.get_running_loop().call_later(SETTLE_S, self.stop)
            self._report()
