"""Run real `hpdaemon` commands in a scratch folder, and read their events from the aggregator."""

import asyncio
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from .. import scratch
from ..aggregator.client import Client
from ..aggregator.service import Aggregator
from ..errors import CommandError
from ..protocol.events import Event

NODE = "demo-node"

_POLL_S = 0.1


class CommandRunner:
    def __init__(self, folder: Path, aggregator: Aggregator, on_event: Callable[[Event], None]) -> None:
        self.client = Client(aggregator.http)
        self._folder = folder
        self._on_event = on_event
        # The user's settings for real jobs must not affect the demo.
        self._environment = scratch.machine_environment(os.environ) | {
            "HPD_NODE": NODE,
            "HPD_STATE_DIR": str(folder / "node"),
            "HPD_MQTT_URL": aggregator.mqtt_url,
            "HPD_LOG_FORMAT": "console",
            "CUDA_VISIBLE_DEVICES": "",
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
        }

    async def hpdaemon(self, *argv: str, settings: Mapping[str, str] = {}, expect: int = 0) -> None:
        log = self._folder / "output.log"
        command = [sys.executable, "-m", "hpdaemon", *argv]
        async with scratch.running(command, self._environment | dict(settings), log) as process:
            ended = asyncio.create_task(process.wait())
            while not ended.done():
                await asyncio.wait([ended], timeout=_POLL_S)
                for event in await asyncio.to_thread(lambda: list(self.client.newer())):
                    self._on_event(event)
        if process.returncode != expect:
            print(*scratch.tail(log, 30), sep="\n", file=sys.stderr)
            raise CommandError(f"`hpdaemon {argv[0]}` exited with {process.returncode}, not {expect}.")
