"""The demo from start to end."""

import asyncio
import contextlib
import tempfile
from pathlib import Path

from ..aggregator.service import serve_locally
from ..protocol.cluster import EXIT_QUARANTINED
from ..settings import Settings
from . import plot
from .narrator import Narrator
from .stage import NODE, Stage
from .summary import CALM, TROUBLED, summarise

_RUN = ("run", "--nproc-per-node", "2", "--max-restarts", "3", "-m", "hpdaemon.demo.train")


async def tell(*, stay: bool) -> None:
    with tempfile.TemporaryDirectory(prefix="hpdaemon-demo-") as scratch:
        folder = Path(scratch)
        settings = Settings({}, node=NODE, state_dir=folder / "aggregator")
        async with serve_locally(settings) as aggregator:
            dashboard = f"http://{aggregator.http}/"
            print(f"Dashboard: {dashboard}\nBroker:    {aggregator.mqtt_url}", flush=True)
            with contextlib.closing(Narrator()) as narrator:
                stage = Stage(folder, aggregator, narrator.hear)
                await _train(stage, narrator, folder / "copies")
            await asyncio.to_thread(summarise, stage.client)
            if stay:
                print(f"\nThe dashboard stays up at {dashboard} until you press Ctrl-C.", flush=True)
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.Event().wait()
            else:
                print("\nWith --stay, the dashboard stays up.")


async def _train(stage: Stage, narrator: Narrator, copies: Path) -> None:
    guarded = {
        "HPD_JOB": TROUBLED,
        "HPD_METRICS_INTERVAL": "0.25",
        "HPD_SNAPSHOT_DIR": str(copies),
        "HPD_SNAPSHOT_INTERVAL": "0",  # only as the ranks end
        "HPD_STRESS_INTERVAL": str(plot.ROUND_EVERY),
        "HPD_STRESS_DETECT_TYPE": "all",
        "HPD_STRESS_TIME_BUDGET": "0.05",
        "HPD_STRESS_EXIT_ON_SDC": "true",
    }
    mishaps = {plot.VARIABLE: "1", "HPD_HANG_TIMEOUT": "4", "HPD_STRESS_INJECT": plot.INJECT}

    narrator.say(
        "\n1. Two ranks train a small transformer. Rank 1 will be killed, hang, and compute wrongly."
    )
    await stage.hpdaemon(*_RUN, settings=guarded | mishaps, expect=EXIT_QUARANTINED)

    narrator.say("\n2. A cluster would go on with a spare node. Here we lift the quarantine and run again.")
    await stage.hpdaemon("ctl", "release", "--reason", "The fault was injected by the demo.")
    await stage.hpdaemon(*_RUN, settings=guarded)

    narrator.say("\n3. For comparison, the same job with no mishap and no stress round.")
    await stage.hpdaemon(*_RUN, settings={"HPD_JOB": CALM})
