"""Periodic work at shared instants: where ranks use every core, each wake-up of the daemon delays a step."""

import asyncio

TICK_S = 0.25


def next_tick(period_s: float = TICK_S) -> float:
    """The next multiple of the period on the loop's clock. A timer may fire a little early."""
    return ((asyncio.get_running_loop().time() + 0.002) // period_s + 1) * period_s


async def tick(period_s: float = TICK_S) -> None:
    await asyncio.sleep(next_tick(period_s) - asyncio.get_running_loop().time())
