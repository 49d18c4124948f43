"""Real brokers, aggregators and subscribers on free loopback ports, for tests and benchmarks to break."""

import asyncio
import contextlib
import getpass
import json
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import paho.mqtt.client as paho

from hpdaemon import settings
from hpdaemon.aggregator.client import Client
from hpdaemon.keeper.interface import Keeper
from hpdaemon.protocol.events import encode, timestamp
from hpdaemon.settings.fields import Address
from hpdaemon.telemetry.journal import Journal, Stamped
from hpdaemon.telemetry.publisher import Publisher
from tests.support import HPDAEMON, free_port, program, wait_for


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def environment(**given):
    """This process's environment, with these HPD_* settings and no others."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("HPD_")}
    return kept | {f"HPD_{name.upper()}": str(value) for name, value in given.items() if value is not None}


class Server:
    """A process that listens on `port`, and can be killed, frozen and started again."""

    def __init__(self, command, port, log, env=None):
        self.command, self.port, self.log, self.env = command, port, Path(log), env
        self.process = None

    def start(self):
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log, env=self.env)
        wait_for(lambda: self.process.poll() is not None or listening(self.port), self.log.read_text)
        assert self.process.poll() is None, self.log.read_text()
        return self

    def kill(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()

    def stop(self):
        self.process.terminate()
        return self.process.wait(30)

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.kill()
            raise

    def __exit__(self, *_):
        self.kill()


class Mosquitto(Server):
    def __init__(self, folder, config=None, port=None):
        port = port or free_port()
        config = config or f"listener {port} 127.0.0.1\nallow_anonymous true\nset_tcp_nodelay true"
        path = Path(folder, "mosquitto.conf")
        # Started by root, it would switch to a user who cannot read the test's files.
        path.write_text(f"user {getpass.getuser()}\n{config}\n")
        super().__init__([program("mosquitto"), "-c", str(path)], port, path.with_suffix(".log"))
        self.url = f"mqtt://127.0.0.1:{port}"


class Aggregator(Server):
    """`hpdaemon aggregate`. With no `mqtt_url` it runs the embedded broker, at `url`."""

    def __init__(self, folder, mqtt_url=None, **given):
        port, self.broker_port = free_port(), free_port()
        self.url = mqtt_url or f"mqtt://127.0.0.1:{self.broker_port}"
        self.state_dir = Path(folder, "aggregator")
        self.address = Address("127.0.0.1", port)
        self.client = Client(self.address, given.get("http_token"))
        command = [*HPDAEMON, "aggregate", *([] if mqtt_url else ["--broker-port", str(self.broker_port)])]
        env = environment(state_dir=self.state_dir, http_addr=self.address, mqtt_url=mqtt_url, **given)
        super().__init__(command, port, Path(folder, "aggregator.log"), env)


class Subscriber:
    """A plain MQTT client, as `mosquitto_sub` is. `messages` holds (topic, payload)."""

    def __init__(self, port, topic="hpd/v1/#", *, login=None, ca=None):
        self.messages = []
        self.ready = False
        self.client = paho.Client(paho.CallbackAPIVersion.VERSION2)
        self.client.on_connect = lambda client, *_: client.subscribe(topic)
        self.client.on_subscribe = lambda *_: setattr(self, "ready", True)
        self.client.on_message = lambda _, __, message: self.messages.append((message.topic, message.payload))
        if login:
            self.client.username_pw_set(*login)
        if ca:
            self.client.tls_set(str(ca))
        self.port = port

    def __enter__(self):
        self.client.connect("127.0.0.1", self.port)
        self.client.loop_start()
        wait_for(lambda: self.ready, "the subscription")
        return self

    def __exit__(self, *_):
        self.client.disconnect()
        self.client.loop_stop()

    def publish(self, topic, payload, *, retain=False):
        data = payload if isinstance(payload, str | bytes) else json.dumps(payload)
        self.client.publish(topic, data, qos=1, retain=retain).wait_for_publish(30)

    def on(self, kind):
        """The payloads on topics that end in `kind`."""
        return [json.loads(data) for topic, data in list(self.messages) if topic.endswith(kind) and data]

    def events(self):
        return [event for batch in self.on("/events") for event in batch["events"]]


def event(name, *, at=None, level="info", job="job", node="node", generation=0, **fields):
    stamp = {"v": 1, "ts": timestamp(time.time() if at is None else at), "event": name, "level": level}
    return stamp | {"job": job, "node": node, "generation": generation} | fields


class Node:
    """A Publisher with as much of a daemon around it as it needs."""

    def __init__(self, folder, mqtt_url, node="node", keeper=None, **given):
        self.name = node
        self.notices = []
        self.status = {"state": "idle", "job": None, "generation": None, "jobs": [], "quarantine": None}
        loaded = settings.load(environment(state_dir=folder, mqtt_url=mqtt_url, node=node, **given))
        self.journal = Journal(keeper or Keeper(), log=False, spool=True)
        self.publisher = Publisher(loaded, lambda: self.status, self._notice, self.journal)

    def emit(self, name, **fields):
        made = event(name, **{"node": self.name} | fields)
        stamped = Stamped(made, [encode(made)])
        self.publisher.publish_all([stamped], self.journal.append(stamped.data))

    def told(self, name):
        return [fields for said, fields in self.notices if said == name]

    def _notice(self, name, level, fields):
        self.notices.append((name, fields))
        self.emit(name, level=level, job=None, generation=None, **fields)

    async def __aenter__(self):
        await self.publisher.__aenter__()
        return self

    async def __aexit__(self, *details):
        await self.publisher.__aexit__(*details)


async def until(condition, what="the condition", timeout=60):
    """`wait_for`, with the event loop left to turn."""
    return await asyncio.to_thread(wait_for, condition, what, timeout)


def make_certificate(folder, name, *, signed_by=None, host=None):
    """(certificate, key). With no `signed_by`, it is a CA."""
    certificate, key = Path(folder, f"{name}.crt"), Path(folder, f"{name}.key")
    command = [program("openssl"), "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    command += ["-nodes", "-days", "2", "-subj", f"/CN={name}", "-out", certificate, "-keyout", key]
    if signed_by is None:
        command += ["-addext", "keyUsage=critical,keyCertSign"]
    else:
        command += ["-CA", signed_by[0], "-CAkey", signed_by[1], "-addext", "basicConstraints=CA:FALSE"]
    if host:
        command += ["-addext", f"subjectAltName={host}"]
    subprocess.run(command, check=True, capture_output=True)
    return certificate, key


@contextlib.contextmanager
def frozen(server):
    server.freeze()
    try:
        yield
    finally:
        server.thaw()
