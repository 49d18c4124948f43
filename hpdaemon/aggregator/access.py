"""Who may read the aggregator's pages."""

import hmac
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web

from ..errors import UsageError
from ..protocol.events import encode
from ..settings import Settings
from ..settings.fields import parse_address
from ..settings.telemetry import is_loopback

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def json_error(kind: type[web.HTTPError], sentence: str, **headers: str) -> web.HTTPError:
    return kind(text=encode({"error": sentence}), content_type="application/json", headers=_HEADERS | headers)


def check_exposure(settings: Settings) -> None:
    if not (is_loopback(settings.http_addr.host) or settings.token() or settings.http_allow_anonymous):
        raise UsageError(
            f"HPD_HTTP_ADDR={settings.http_addr} lets other machines read every job's logs. Set a token with "
            "HPD_HTTP_TOKEN_FILE or HPD_HTTP_TOKEN, or else HPD_HTTP_ALLOW_ANONYMOUS=true."
        )


def guard(settings: Settings) -> Any:
    token = settings.token()
    local = is_loopback(settings.http_addr.host)
    hosts = {_host(name) for name in settings.http_hosts} - {""}

    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        # Against DNS rebinding: a web page can point its name at 127.0.0.1, but cannot fake this header.
        host = _host(request.headers.get("Host", "localhost"))
        if local and not (is_loopback(host) or host in hosts):
            raise json_error(web.HTTPForbidden, "This host name is not served. Add it to HPD_HTTP_HOSTS.")
        # The dashboard's files hold no data, and must load in order to ask for the token.
        if token and not (request.path in ("/", "/healthz") or request.path.startswith("/static/")):
            scheme, _, given = request.headers.get("Authorization", "").partition(" ")
            matches = hmac.compare_digest(given.strip().encode(errors="replace"), token.encode())
            if scheme.lower() != "bearer" or not matches:
                sentence = "The token is missing or wrong. Send it as `Authorization: Bearer TOKEN`."
                raise json_error(web.HTTPUnauthorized, sentence, **{"WWW-Authenticate": "Bearer"})
        response = await handler(request)
        response.headers.update(_HEADERS)
        return response

    return middleware


def _host(header: str) -> str:
    try:
        return parse_address(header, 80).host.lower()
    except ValueError:
        return ""
