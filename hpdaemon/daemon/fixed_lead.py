"""Find the job's lead, or become it, where the flags say who that is."""

import asyncio

from ..cluster import ports
from ..cluster.rendezvous import Rendezvous
from ..errors import UsageError
from .follower import Follower, join_message
from .job import Job
from .job_state import LINK
from .lead_runner import LeadRunner, held_listener


async def find_lead(job: Job) -> None:
    rendezvous = job.spec.rendezvous
    (address,) = rendezvous.endpoints
    listener, taken = held_listener(job), None
    if listener is None and LINK not in job.node.keeper.held and await _should_lead(rendezvous):
        try:
            listener = ports.listen(*address)
        except OSError as error:
            taken = f"This node should lead, but cannot listen on port {address.port}: {error.strerror}."
    if listener is not None:
        leading = LeadRunner(job, rendezvous.local_addr or address.host)
        try:
            await leading.open(listener, join_message(job))
            await asyncio.wait([job.outcome])
        finally:
            await leading.close()
        return
    # Another daemon on this machine may hold the port, and then it leads or says why we are one too many.
    follower = Follower(job)
    while not job.outcome.done():
        await follower.follow(address)
        if taken and not follower.joined and (rendezvous.backend == "static" or rendezvous.is_host):
            raise UsageError(f"{taken} Choose another with --master-port or --rdzv-endpoint.")
        await asyncio.wait([job.outcome], timeout=follower.pause_s)


async def _should_lead(rendezvous: Rendezvous) -> bool:
    if rendezvous.backend == "static":
        return rendezvous.node_rank == 0
    if rendezvous.is_host is not None:
        return rendezvous.is_host
    return await asyncio.to_thread(ports.is_local, rendezvous.endpoints[0].host)
