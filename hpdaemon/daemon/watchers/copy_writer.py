"""Run `snapshots.last_copy` for as long as it makes progress, and again if it is killed."""

import asyncio
import contextlib
import json
import os
from collections.abc import Callable, Mapping

from ... import children
from ...policy.blame import signal_name
from .base import JobView

#: A writer is killed after this long without progress.
STALL_S = 60.0
#: How many writers get a try. A stall uses up two.
TRIES = 3
POLL_S = 0.25


class CopyWriter:
    def __init__(self, job: JobView) -> None:
        self._job = job
        self._process: asyncio.Task[children.Finished] | None = None
        self._pipe: list[int] = []
        self._failure: str | None = None
        self._left_s = 0.0  # counted in polls and not by the clock, since the whole job may be suspended

    @property
    def started(self) -> bool:
        return self._process is not None

    def start(self) -> None:
        """Have a process do its imports, and then wait for `write`. Raises OSError."""
        if self._process is None:
            self._pipe = list(os.pipe())
            path = f"/proc/{os.getpid()}/fd/{self._pipe[0]}"
            running = self._job.launcher.run_helper("snapshots.last_copy", path, on_line=self._on_line)
            self._process = asyncio.create_task(running)

    async def write(self, request: Mapping[str, object], folder_answers: Callable[[], bool]) -> str | None:
        """What went wrong, if anything did. It has been reported as an event."""
        if self._process is not None and self._process.done():  # it has died while it waited
            await self.stop()
        self._failure, tries = None, TRIES
        while True:
            try:
                done = await self._try(request)
            except OSError as error:
                problem, tries = f"its writer cannot be started ({error.strerror})", 0
            else:
                if done is None and folder_answers():
                    problem, tries = f"its writer has made no progress for {STALL_S:g} s", tries - 2
                elif done is None:
                    problem, tries = f"the folder has not answered for {STALL_S:g} s", 0
                elif done.code is not None and done.code < 0:
                    problem, tries = f"its writer was killed by {signal_name(-done.code)}", tries - 1
                elif done.code:
                    problem, tries = f"its writer failed ({done.last_error or f'code {done.code}'})", 0
                else:
                    return self._failure
            if tries <= 0:
                self._job.emit("state_not_copied", summary=f"The last copy failed: {problem}.")
                return problem
            self._job.emit("local_trouble", summary=f"Beginning the last copy again, since {problem}.")

    async def stop(self) -> None:
        process, self._process = self._process, None
        while self._pipe:
            os.close(self._pipe.pop())
        if process is not None:
            process.cancel()
            await asyncio.gather(process, return_exceptions=True)

    async def _try(self, request: Mapping[str, object]) -> children.Finished | None:
        """None if it has stalled."""
        try:
            self.start()
            assert self._process is not None
            os.write(self._pipe[1], json.dumps(request).encode() + b"\n")
            self._left_s = STALL_S
            while self._left_s > 0:
                if (await asyncio.wait([self._process], timeout=POLL_S))[0]:
                    return self._process.result()
                self._left_s -= POLL_S
            return None
        finally:
            await self.stop()

    def _on_line(self, line: str) -> None:
        with contextlib.suppress(ValueError):  # a library's own output
            match json.loads(line):
                case float(next_may_take_s):
                    self._left_s = max(self._left_s, STALL_S + next_may_take_s)
                case [str(event), str(level), dict(fields)]:
                    self._job.emit(event, level, **fields)
                case str(failure):
                    self._failure = failure
