"""What a job keeps on this node from one generation to the next: the warm parent and its scratch folder."""

import contextlib
import json
import os
import resource
import shutil
import sys
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from ..errors import CommandError
from ..keeper.interface import Keeper
from ..protocol import rank as shared
from . import numa
from .environment import job_environment
from .forkserver_client import Parent, ParentLost
from .inbox import Inbox
from .output import Console, Output
from .spec import LaunchSpec

# With the daemon dead, a new one may be about to start, and must not find the old ranks on its devices.
ORPHAN_GRACE_S = 2.0
# A lead raises its own limit. Ranks get the one that the daemon was given.
_FILE_LIMIT = resource.getrlimit(resource.RLIMIT_NOFILE)


class Launcher:
    def __init__(
        self,
        spec: LaunchSpec,
        *,
        preload: Sequence[str] | None,
        setup: Mapping[str, Any],
        secrets: Collection[str],
        console: Console,
        congested: Callable[[], bool],
        keeper: Keeper,
        on_cold: Callable[[str], None],
        held: Sequence[int] = (),
    ) -> None:
        """`preload` is None for cold starts. The parent keeps `held` open until the last rank is gone."""
        self.spec = spec
        #: In shared memory. It lasts as long as the job, and is freed even if the daemon is killed.
        self.scratch = tempfile.mkdtemp(
            prefix="hpdaemon-", dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None
        )
        self.inbox = Inbox(keeper, self.scratch, congested)
        self.output = Output(spec, console)
        self.environment = job_environment(spec, os.environ, secrets) | {
            shared.SOCKET_VARIABLE: self.inbox.path,
            shared.SETUP_VARIABLE: json.dumps(setup),
        }
        self._preload = preload if spec.python else None
        self._held = held
        self._on_cold = on_cold
        self._said: str | None = None
        self._parent: Parent | None = None

    def give_up_warm_starts(self, reason: str) -> None:
        self._preload = None
        self._say_cold(reason)

    async def prepare(self) -> Parent:
        """A parent that is ready to fork."""
        reason = numa.why_cold(self.spec.cpus, self.environment) if self._preload is not None else None
        if reason:
            self._preload = None
        while self._parent is None or self._parent.lost:
            if self._parent is not None:
                await self._parent.close()
            self._parent = self._start_parent()
            try:
                unsafe = (await self._parent.reply())["unsafe"]
            except ParentLost:
                if self._preload is None:
                    python = self.spec.python or sys.executable
                    raise CommandError(f"{python} did not start. It must be Python 3.10 or newer.") from None
                unsafe = "the warm parent died while it imported torch"
            if unsafe:
                self._parent.abandon()
                self._preload, reason = None, unsafe
        if reason:  # only now: if no parent starts at all, the cause is not the imports
            self._say_cold(reason)
        return self._parent

    async def parent_for(self, variables: Collection[str]) -> tuple[Parent, bool]:
        """A parent that holds no outdated code, and whether ranks with these variables can start warm."""
        while True:
            parent = await self.prepare()
            if self._preload is None:
                return parent, False
            parent.send(do="check", variables=list(variables))
            with contextlib.suppress(ParentLost):
                answer = await parent.reply()
                if not answer["stale"]:
                    self._say_cold(answer["cold"])
                    return parent, not answer["cold"]
                parent.abandon()

    async def close(self) -> None:
        if self._parent is not None:
            await self._parent.close()
        self.inbox.close()
        self.output.close()
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _start_parent(self) -> Parent:
        setup = {
            "preload": self._preload,
            "python": self.spec.python is not None,
            "scratch": self.scratch,
            "grace": min(self.spec.shutdown_timeout_s, ORPHAN_GRACE_S),
            "held": list(self._held),
            "file_limit": _FILE_LIMIT,
        }
        python = self.spec.python or sys.executable
        try:
            with numa.parent_binding(self.spec.cpus):
                return Parent(python, setup, self.spec.argv, self.environment)
        except OSError as error:
            raise CommandError(f"{python} cannot be run: {error.strerror}.") from None

    def _say_cold(self, reason: str | None) -> None:
        if reason and reason != self._said:
            self._on_cold(reason)
        self._said = reason
