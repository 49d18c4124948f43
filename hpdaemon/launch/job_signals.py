"""Tell a signal that went to every process of the job from one that went to the daemon alone.

Slurm and systemd may do either. The fork server has a session of its own, as each rank has, so if it got the
signal too, so did the ranks.
"""

import asyncio
import contextlib
import math
import signal
from collections.abc import Iterable

from ..protocol.forkserver import Ping
from .forkserver_client import ForkServer, ServerLost, ServerSilent

#: How long a sender gets to reach all processes, on all nodes, before the daemon acts on its signal.
SPREAD_S = 0.25
#: How long before the daemon the others may have got it.
EARLIER_S = 1.0
#: The same signal again within this time is one signal. At a time limit Slurm signals a step, then its job.
REPEAT_S = 0.05

_SENT_TO_JOBS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}


class JobSignals:
    def __init__(self) -> None:
        self._matched_until: dict[int, float] = {}  # by signal: the server's up to then are accounted for

    async def went_to_all(self, server: ForkServer, number: int, at: float) -> bool:
        """Call it once for each signal that the daemon gets, `at` that time. In doubt, it is False."""
        await asyncio.sleep(SPREAD_S)
        with contextlib.suppress(ServerLost, ServerSilent, OSError):
            await server.ask(Ping(), timeout_s=1)
        for got, got_at in self._unmatched(server):
            if got == number and got_at >= at - EARLIER_S:
                self._matched_until[number] = got_at + REPEAT_S
                return True
        return False

    def expected_until(self, server: ForkServer, exits: Iterable[tuple[int, float]]) -> float:
        """Until when the daemon may yet get a signal that explains these exits, each a code and a time."""
        times = [at for code, at in exits if -code in _SENT_TO_JOBS]
        return max([*times, *(at for _, at in self._unmatched(server))], default=-math.inf) + EARLIER_S

    def _unmatched(self, server: ForkServer) -> list[tuple[int, float]]:
        return [(got, at) for got, at in server.state.signals if at > self._matched_until.get(got, 0.0)]
