"""Read from an aggregator's API. It blocks: from the aggregator's own event loop, call it in a thread."""

import contextlib
import http.client
import json
from collections.abc import Iterator
from itertools import islice
from typing import Any
from urllib.parse import urlencode

from ..errors import CommandError, UsageError
from ..protocol.events import Event
from ..settings.fields import Address

_ANY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class UnreachableError(CommandError):
    pass


class NotFoundError(CommandError):
    pass


class Client:
    def __init__(self, address: Address, token: str | None = None) -> None:
        self._address = Address(_ANY_ADDRESS.get(address.host, address.host), address.port)
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        #: The cursor from which `newer` continues.
        self._follow: str | None = None

    def events(self, **filters: object) -> Iterator[Event]:
        """Every stored event that matches, oldest first."""
        return self._pages(filters)

    def recent(self, count: int, **filters: object) -> tuple[list[Event], bool]:
        """The last `count` matches, oldest first, and whether there are earlier ones."""
        events = list(islice(self._pages(filters | {"order": "newest", "limit": count + 1}), count + 1))
        return events[:count][::-1], len(events) > count

    def newer(self, **filters: object) -> Iterator[Event]:
        """The matches that have arrived since this client last read to the end."""
        return self._pages(filters | {"order": "stored", "cursor": self._follow})

    def summary(self, job: str) -> dict[str, Any] | None:
        """The summary of the job's newest run, or None if none of its events has arrived."""
        try:
            summary: dict[str, Any] = self.get("job", job=job)["summary"]
        except NotFoundError:
            return None
        return summary

    def get(self, route: str, **query: object) -> dict[str, Any]:
        """The answer to GET /api/v1/ROUTE."""
        given = urlencode(
            {name: value for name, value in query.items() if value is not None}, errors="replace"
        )
        where = f"the aggregator at {self._address}"
        try:
            # Not urllib, which would send the token to whatever proxy the environment names.
            with contextlib.closing(http.client.HTTPConnection(*self._address, timeout=5)) as connection:
                connection.request("GET", f"/api/v1/{route}?{given}", headers=self._headers)
                connection.sock.settimeout(70)
                response = connection.getresponse()
                answer = json.loads(response.read())
                if not isinstance(answer, dict) or (response.status != 200 and "error" not in answer):
                    raise ValueError
        except (OSError, http.client.IncompleteRead) as error:
            reason = getattr(error, "strerror", None) or "it does not answer"
            raise UnreachableError(
                f"Cannot reach {where}: {reason}. Start `hpdaemon aggregate`, or set HPD_HTTP_ADDR."
            ) from None
        except (ValueError, http.client.HTTPException):
            raise CommandError(
                f"What answers at {self._address} is not an aggregator. Check HPD_HTTP_ADDR."
            ) from None
        if response.status == 401:
            fault = "refused the token" if self._headers else "wants a token"
            raise CommandError(
                f"The aggregator at {self._address} {fault}. Set HPD_HTTP_TOKEN_FILE or HPD_HTTP_TOKEN."
            )
        if response.status != 200:
            raise {400: UsageError, 404: NotFoundError}.get(response.status, CommandError)(answer["error"])
        return answer

    def _pages(self, query: dict[str, object]) -> Iterator[Event]:
        while True:
            page = self.get("events", **{"limit": 5000} | query)
            if "events" not in page:
                raise CommandError(
                    f"What answers at {self._address} is not an aggregator. Check HPD_HTTP_ADDR."
                )
            self._follow = page["follow"]
            yield from page["events"]
            if page["next"] is None:
                return
            query = query | {"cursor": page["next"]}
