"""Start rounds from the daemon's settings, for a script that does not configure them."""

from collections.abc import Callable
from typing import Any

from . import inject, rounds
from .config import from_options


def start(options: dict[str, Any]) -> Callable[[dict[str, Any]], None]:
    """Call it in each rank before the script runs, with `Settings.stress_options()`. It imports no torch.

    Returns what to call, between steps, with the options after a reload. Their `inject` is not applied.
    """
    started = rounds.start(from_options(options), from_daemon=True)
    if options["inject"]:
        inject.schedule(options["inject"])
    return lambda reloaded: started.reconfigure(from_options(reloaded))
