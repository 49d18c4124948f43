"""A node's link to a lead on another node."""

import asyncio
import os
import time

from ..cluster.hub import dial
from ..cluster.link import Join, LinkDown, Refused
from ..errors import UsageError
from ..protocol.cluster import Note, Order
from ..settings.fields import Address
from .job import Job
from .job_state import LINK


def join_message(job: Job, term: int = 0) -> Join:
    report = job.report
    return Join(report.node, report.incarnation, report.name, job.spec.terms, report.given_position, term)


class Follower:
    def __init__(self, job: Job) -> None:
        self.joined = LINK in job.node.keeper.held or job.report.ran >= 0  # under an earlier daemon
        self._job = job
        self._down_since = self._said_at = time.monotonic()

    @property
    def pause_s(self) -> float:
        """Before the next try."""
        return min(0.05 + (time.monotonic() - self._down_since) / 20, 2.0)

    async def follow(self, address: Address, term: int = 0, hint: str = "") -> None:
        """Join the lead at this address, and return when that fails, the link goes down or the job ends."""
        talking = asyncio.create_task(self._talk(address, term, hint))
        try:
            await self._job.until_end(talking)
        finally:
            talking.cancel()
            await asyncio.wait([talking])
        if not talking.cancelled():
            talking.result()

    def say_waiting(self, summary: str) -> None:
        """Less and less often, down to every five minutes."""
        now = time.monotonic()
        if now - self._said_at >= min(max(self._said_at - self._down_since, 2.0), 300.0):
            self._said_at = now
            self._job.emit("waiting", summary=summary)

    async def _talk(self, address: Address, term: int, hint: str) -> None:
        job = self._job
        try:
            timeout_s = job.spec.membership.node_timeout_s
            link = await dial(address, join_message(job, term), job.node.settings.link_secret(), timeout_s)
        except (LinkDown, Refused) as failure:
            # A node that has been in the job stays: it is the newcomer at the lead's address that is wrong.
            if isinstance(failure, Refused) and not self.joined:
                raise UsageError(f"The lead at {address} and this node do not match. {failure}") from None
            self.say_waiting(f"Waiting for the lead at {address}: {str(failure).rstrip('.')}.{hint}")
            return
        self.joined = True
        try:
            job.node.keeper.hold(LINK, os.dup(link.fileno()))
            job.linked(link.send, address.host)
            while True:
                if isinstance(message := await link.receive(), Order | Note):
                    job.receive(message)
        except LinkDown as down:
            if not job.outcome.done():
                job.emit("link_lost", summary=f"Lost the link to the lead at {address}: {down}.")
        finally:
            link.close()
            job.node.keeper.release(LINK)
            job.unlinked(link.heard_at)
            self._down_since = self._said_at = time.monotonic()
