"""The signals that a daemon takes: those that stop it, and the two that it passes on to the ranks."""

import asyncio
import signal
from collections.abc import Callable, Iterable

from .daemon import Daemon


def handle(
    daemon: Daemon, stop_signals: Iterable[str], on_stop: Callable[[signal.Signals], None]
) -> set[signal.Signals]:
    """Returns those that stop it."""
    loop = asyncio.get_running_loop()
    interrupted = False

    def stop(number: signal.Signals) -> None:
        nonlocal interrupted
        if daemon.job is not None and daemon.job.ranks is not None:
            daemon.job.ranks.expect_signal(number)
            if interrupted and number == signal.SIGINT:  # a second Ctrl-C
                daemon.job.ranks.kill()
        interrupted |= number == signal.SIGINT
        daemon.signalled.set()
        on_stop(number)

    def forward(number: signal.Signals) -> None:
        if daemon.job is not None and daemon.job.ranks is not None:
            daemon.job.ranks.forward(number)

    for number in (signal.SIGUSR1, signal.SIGUSR2):
        loop.add_signal_handler(number, forward, number)
    stopping = {signal.SIGTERM, signal.SIGINT, *(signal.Signals[name] for name in stop_signals)}
    for number in stopping:
        if not (number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN):  # under nohup
            loop.add_signal_handler(number, stop, number)
    return stopping
