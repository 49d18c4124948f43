"""Background tasks that are kept until they end, and whose failure is never lost."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any


def spawn(
    tasks: set[asyncio.Task[None]], work: Coroutine[Any, Any, None], on_error: Callable[[BaseException], None]
) -> asyncio.Task[None]:
    """The task is in `tasks` while it runs. Being cancelled is no error."""

    def done(task: asyncio.Task[None]) -> None:
        tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) is not None:
            on_error(error)

    tasks.add(task := asyncio.create_task(work))
    task.add_done_callback(done)
    return task
