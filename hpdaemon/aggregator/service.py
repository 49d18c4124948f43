"""The aggregator as a whole: database, broker connection, HTTP server, and the embedded broker if need be."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator
from typing import NamedTuple

from aiohttp import web
from pydantic import SecretStr

from ..errors import CommandError
from ..settings import Settings
from ..settings.fields import Address
from ..telemetry import mqtt
from ..telemetry.warnings import Notice
from .access import check_exposure
from .receiver import Receiver
from .store import open_store
from .web import application

EMBEDDED_PORT = 1883


class Aggregator(NamedTuple):
    http: Address
    #: With no password in it.
    mqtt_url: str
    receiver: Receiver


@contextlib.asynccontextmanager
async def serve(
    settings: Settings, notice: Notice, *, broker_port: int = EMBEDDED_PORT
) -> AsyncIterator[Aggregator]:
    """Run while entered. With no HPD_MQTT_URL, the embedded broker listens on `broker_port`."""
    check_exposure(settings)
    mqtt.tls_context(settings)
    async with contextlib.AsyncExitStack() as stack:
        database = stack.enter_context(open_store(settings.state_dir))
        if settings.mqtt_url is None:
            from .embedded import embedded_broker  # amqtt is slow to import and not needed beside mosquitto

            address = await stack.enter_async_context(embedded_broker(broker_port))
            settings = settings.model_copy(update={"mqtt_url": SecretStr(f"mqtt://{address}")})
        url = settings.broker_url()
        assert url is not None
        receiver = Receiver(settings, database, notice)

        # aiohttp logs a traceback for each garbled request, which anyone who can connect could flood.
        quiet = logging.Logger("http")
        quiet.addHandler(logging.lastResort or logging.NullHandler())
        quiet.addFilter(lambda record: not record.exc_info or "aiohttp" not in str(record.exc_info[0]))
        runner = web.AppRunner(
            application(receiver, settings), access_log=None, logger=quiet, shutdown_timeout=1
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        try:
            await web.TCPSite(runner, *settings.http_addr).start()
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror or error
            raise CommandError(f"Cannot listen on HPD_HTTP_ADDR={settings.http_addr}: {reason}.") from None

        running = asyncio.create_task(receiver.run())
        stack.push_async_callback(_stop, running)
        # If the receiver fails, cancel the caller, so that the process exits and does not serve stale data.
        owner = asyncio.current_task()
        running.add_done_callback(lambda _: running.cancelled() or (owner and owner.cancel()))
        http = Address(settings.http_addr.host, runner.addresses[0][1])
        yield Aggregator(http, f"{'mqtts' if url.tls else 'mqtt'}://{url.address}", receiver)


@contextlib.asynccontextmanager
async def serve_locally(settings: Settings) -> AsyncIterator[Aggregator]:
    """The embedded broker and an aggregator, ready and quiet, on free loopback ports and with no token."""
    private = Settings({}, node=settings.node, state_dir=settings.state_dir, http_addr="127.0.0.1:0")
    async with serve(private, lambda *_: None, broker_port=0) as aggregator:
        await aggregator.receiver.connection_attempted.wait()
        yield aggregator


async def _stop(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()
