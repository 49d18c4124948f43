"""Find the job's lead, or become it, where the flags say who that is."""

import asyncio
import contextlib
import time

from ..cluster import ports
from ..cluster.hub import dial
from ..cluster.link import Join, LinkDown, Refused
from ..errors import UsageError
from ..protocol.cluster import Note, Order
from ..settings.fields import Address
from .job import Job
from .lead_runner import LeadRunner


def join_message(job: Job, term: int = 0) -> Join:
    report = job.report
    return Join(report.node, report.incarnation, report.name, job.spec.terms, report.given_position, term)


async def find_lead(job: Job) -> None:
    rendezvous = job.spec.rendezvous
    (address,) = rendezvous.endpoints
    if rendezvous.backend == "static":
        hosts = rendezvous.node_rank == 0
    else:
        hosts = (
            await asyncio.to_thread(ports.is_local, address.host)
            if rendezvous.is_host is None
            else rendezvous.is_host
        )
    taken = None
    if hosts:
        try:
            listener = ports.listen(*address)
        except OSError as error:
            taken = f"This node should lead, but cannot listen on port {address.port}: {error.strerror}."
        else:
            leading = LeadRunner(job, rendezvous.local_addr or address.host)
            async with contextlib.AsyncExitStack() as stack:
                stack.push_async_callback(leading.close)
                await leading.open(listener, join_message(job))
                await asyncio.wait([job.outcome])
            return
    # Another daemon on this machine may hold the port, and then it leads or says why we are one too many.
    follower = Follower(job)
    while not job.outcome.done():
        await follower.follow(address)
        if taken and not follower.joined and (rendezvous.backend == "static" or rendezvous.is_host):
            raise UsageError(f"{taken} Choose another with --master-port or --rdzv-endpoint.")
        await asyncio.wait([job.outcome], timeout=follower.pause_s)


class Follower:
    def __init__(self, job: Job) -> None:
        self.joined = False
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
            job.attach(link.send, address.host)
            while True:
                if isinstance(message := await link.receive(), Order | Note):
                    job.receive(message)
        except LinkDown as down:
            if not job.outcome.done():
                job.emit("link_lost", "warning", summary=f"Lost the link to the lead at {address}: {down}.")
        finally:
            link.close()
            job.detach(link.heard_at)
            self._down_since = self._said_at = time.monotonic()
