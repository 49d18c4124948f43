"""The embedded broker, for one machine: it listens on loopback only and asks for no password."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator
from typing import Any

from amqtt.broker import Broker
from amqtt.errors import BrokerError

from ..errors import CommandError
from ..settings.fields import Address

HOST = "127.0.0.1"


class _Broker(Broker):  # type: ignore[misc]
    async def _publish_retained_messages_for_subscription(self, subscription: Any, session: Any) -> None:
        # amqtt gives each new client the retained messages of every other client's subscriptions too.
        if any(subscriber is session for subscriber, _ in self.subscriptions.get(subscription[0], ())):
            await super()._publish_retained_messages_for_subscription(subscription, session)


@contextlib.asynccontextmanager
async def embedded_broker(port: int) -> AsyncIterator[Address]:
    """Port 0 takes a free one."""
    # amqtt logs each lost connection with a traceback.
    for name in ("amqtt", "transitions"):
        logging.getLogger(name).setLevel(logging.CRITICAL + 1)
    broker = _Broker(
        {
            "listeners": {"default": {"type": "tcp", "bind": f"{HOST}:{port}"}},
            "plugins": {"amqtt.plugins.authentication.AnonymousAuthPlugin": {"allow_anonymous": True}},
        }
    )
    try:
        await broker.start()
    except BrokerError as error:
        number = getattr(error.__cause__, "errno", None)
        reason = os.strerror(number) if number else error
        raise CommandError(
            f"The embedded broker cannot listen on {HOST}:{port}: {reason}. "
            f"To use a broker that is there, set HPD_MQTT_URL=mqtt://{HOST}:{port}. Else give --broker-port."
        ) from None
    try:
        yield Address(HOST, broker._servers["default"].instance.sockets[0].getsockname()[1])
    finally:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(2):
                await broker.shutdown()
