"""Call all of a job's watchers. A watcher's bug must not end the training that it watches."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from ...launch.ranks import Ranks
from ...launch.spec import Placement
from ...protocol.cluster import Note
from ...protocol.events import Event
from ..handover import adapter
from ..spec import Outcome
from .base import Topic, Watcher

CLOSE_S = 10.0


def note_of(topic: Topic[Any], generation: int, body: object) -> Note:
    return Note(topic.name, generation, adapter(topic.body).dump_python(body, mode="json", by_alias=True))


@contextlib.contextmanager
def _guarded(watcher: Watcher) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        watcher.failed(error)


class Watchers:
    def __init__(self, watchers: Sequence[Watcher]) -> None:
        self.all = watchers

    async def environment(self, place: Placement) -> dict[str, str]:
        variables: dict[str, str] = {}
        for watcher in self.all:
            with _guarded(watcher):
                await watcher.prepare(place)
                variables |= watcher.environment(place)
        return variables

    def during(self, ranks: Ranks) -> list[asyncio.Task[None]]:
        return [watcher.spawn(watcher.during(ranks)) for watcher in self.all]

    def after(self, place: Placement) -> None:
        for watcher in self.all:
            watcher.spawn(watcher.after(place))

    def on_rank_event(self, event: Event) -> None:
        for watcher in self.all:
            try:  # for each event, so not through a context manager
                watcher.on_rank_event(event)
            except Exception as error:
                watcher.failed(error)

    def on_ranks_gone(self, ranks: Ranks) -> None:
        for watcher in self.all:
            with _guarded(watcher):
                watcher.on_ranks_gone(ranks)

    def on_incident(self, event: Event) -> None:
        for watcher in self.all:
            with _guarded(watcher):
                watcher.on_incident(event)

    def on_note(self, note: Note, sender: str | None) -> None:
        """With no sender, it is from the lead."""
        for watcher in self.all:
            if found := watcher.handlers.get((note.topic, sender is None)):
                with _guarded(watcher):
                    topic, handler = found
                    body = adapter(topic.body).validate_python(note.body)
                    handler(body) if sender is None else handler(body, sender)

    async def finish(self, outcome: Outcome) -> Outcome:
        """They may change how the job has ended. Then their other tasks get a bounded time."""
        for watcher in self.all:
            with _guarded(watcher):
                outcome = await watcher.finish(outcome)
        await self._wait(CLOSE_S)
        return outcome

    async def _wait(self, timeout_s: float) -> None:
        if tasks := self._tasks():
            await asyncio.wait(tasks, timeout=timeout_s)

    async def close(self) -> None:
        for task in self._tasks():
            task.cancel()
        await self._wait(CLOSE_S)
        for watcher in self.all:
            watcher.spawn(watcher.close())
        await self._wait(CLOSE_S)

    def _tasks(self) -> list[asyncio.Task[None]]:
        return [task for watcher in self.all for task in watcher.tasks]
