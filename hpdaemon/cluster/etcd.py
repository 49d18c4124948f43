"""The roster of an elastic job: one etcd v3 key, read and swapped through the JSON gateway."""

import base64
import contextlib
import json
import socket
import ssl
from dataclasses import asdict
from typing import Any, NamedTuple
from urllib.parse import quote

import aiohttp
from pydantic import TypeAdapter

from ..errors import UsageError
from ..protocol.cluster import VERSION, Roster
from .rendezvous import Rendezvous

TIMEOUT_S = 3.0
# Even a new token gets these if users or roles change just then. The next try signs in again.
_STALE_TOKEN = ("invalid auth token", "revision of auth store is old")
_ROSTER = TypeAdapter(Roster)


class Unreachable(Exception):
    """No endpoint answered. A swap may or may not have happened."""


class Denied(Unreachable):
    """etcd answered, and refused us: a wrong password, certificate or permission."""


class Reading(NamedTuple):
    roster: Roster
    revision: int  # 0 while the key does not exist


class Etcd:
    def __init__(self, rendezvous: Rendezvous, username: str | None, password: str | None) -> None:
        self.key = f"{rendezvous.etcd_prefix.rstrip('/')}/{quote(rendezvous.id, safe='')}"
        self._endpoints = list(rendezvous.endpoints)
        self._tls = _tls_context(rendezvous)
        self._credentials = {"name": username, "password": password} if username else None
        self._token: str | None = None
        self._http = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=TIMEOUT_S))

    async def close(self) -> None:
        await self._http.close()

    def local_address(self) -> str:
        """This node's address on the route to etcd. It may block on DNS."""
        family, _, _, _, address = socket.getaddrinfo(*self._endpoints[0], type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)  # sends nothing
            return str(probe.getsockname()[0])

    async def read(self) -> Reading:
        found = (await self._call("kv/range", {"key": _base64(self.key)})).get("kvs")
        if not found:
            return Reading(Roster(), 0)
        try:
            stored = json.loads(base64.b64decode(found[0]["value"]))
            if stored["v"] != VERSION:
                raise ValueError
            return Reading(_ROSTER.validate_python(stored), int(found[0]["mod_revision"]))
        except (ValueError, KeyError, TypeError):
            raise Denied(f"the key {self.key} holds something that this release cannot read") from None

    async def swap(self, revision: int, roster: Roster) -> Reading | None:
        """Store the roster if the key is at this revision. After None, read: a retry can hide a success."""
        key = _base64(self.key)
        answer = await self._call(
            "kv/txn",
            {
                "compare": [{"key": key, "target": "MOD", "result": "EQUAL", "mod_revision": str(revision)}],
                "success": [
                    {
                        "request_put": {
                            "key": key,
                            "value": _base64(json.dumps({"v": VERSION, **asdict(roster)})),
                        }
                    }
                ],
            },
        )
        return Reading(roster, int(answer["header"]["revision"])) if answer.get("succeeded") else None

    async def _call(self, path: str, body: object) -> dict[str, Any]:
        failure = Unreachable()
        for endpoint in list(self._endpoints):
            try:
                return await self._call_signed_in(f"http{'s' * bool(self._tls)}://{endpoint}/v3", path, body)
            except aiohttp.ClientSSLError as error:
                failure = Denied(f"TLS with {endpoint} failed: {error.__cause__ or error}")
            except (aiohttp.ClientError, OSError, ValueError) as error:
                failure = Unreachable(f"{endpoint} does not answer ({type(error).__name__})")
            except Unreachable as error:
                failure = error
            self._endpoints.sort(key=endpoint.__eq__)  # try it last from now on
        raise failure

    async def _call_signed_in(self, base: str, path: str, body: object) -> dict[str, Any]:
        if self._credentials is None:
            return await self._post(f"{base}/{path}", body)
        # Keep a token only after a call that worked: some builds drop the connection for a bad one.
        token, self._token = self._token, None
        answer = None
        if token is not None:
            with contextlib.suppress(Unreachable, aiohttp.ServerDisconnectedError, aiohttp.ClientOSError):
                answer = await self._post(f"{base}/{path}", body, token)
        if answer is None:
            token = str((await self._post(f"{base}/auth/authenticate", self._credentials)).get("token"))
            answer = await self._post(f"{base}/{path}", body, token)
        self._token = token
        return answer

    async def _post(self, url: str, body: object, token: str | None = None) -> dict[str, Any]:
        headers = {"Authorization": token} if token else {}
        async with self._http.post(
            url, json=body, headers=headers, ssl=self._tls or True, allow_redirects=False
        ) as reply:
            text = await reply.text(errors="replace")
        if reply.status == 200 and isinstance(answer := json.loads(text), dict) and "header" in answer:
            return answer
        try:
            message = str(json.loads(text)["message"])
        except (ValueError, KeyError, TypeError):
            message = text.strip()
        if reply.status == 400 and "CommonName" in message:
            raise Denied(
                "with authentication on, it takes no client certificate that has a common name (CN). Give "
                "--rdzv-conf an ssl_cert without one, and set HPD_ETCD_USERNAME and HPD_ETCD_PASSWORD"
            )
        denied = reply.status in (400, 401, 403, 404, 412) and not message.endswith(_STALE_TOKEN)
        kind = Denied if denied else Unreachable
        raise kind(f"it answered {reply.status}: {message[:200]}")


def _base64(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


def _tls_context(rendezvous: Rendezvous) -> ssl.SSLContext | None:
    if not rendezvous.tls:
        return None
    try:
        context = ssl.create_default_context(cafile=rendezvous.ca_cert)
        if rendezvous.ssl_cert:
            context.load_cert_chain(rendezvous.ssl_cert, rendezvous.ssl_cert_key, password="")
    except OSError as error:
        raise UsageError(
            f"--rdzv-conf's ca_cert, ssl_cert or ssl_cert_key cannot be loaded: {error}."
        ) from None
    return context
