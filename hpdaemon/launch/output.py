"""Where the ranks' stdout and stderr go, and torchrun's layout of log files. The keeper does the copying."""

import contextlib
import os
import re
import socket
import tempfile
from dataclasses import dataclass
from string import Template
from typing import Any

from ..keeper.interface import Keeper
from ..protocol.forkserver import PIPE
from ..protocol.keeper import Relay
from .spec import LaunchSpec, Placement, Streams

_NAMES = {Streams.OUT: "stdout", Streams.ERR: "stderr"}


@dataclass(frozen=True)
class Console:
    """How the ranks' lines appear on the daemon's own stdout and stderr."""

    job: str
    node: str
    tagged: bool  # each gets its node, rank and generation. If not, ranks write there themselves
    json: bool


@dataclass
class Route:
    """One rank's outputs, for the request that forks it."""

    targets: list[str | None]
    pipes: list[int]  # writing ends, which the caller closes


def new_run_folder(spec: LaunchSpec) -> str | None:
    """The name of a run's log folder. Raises OSError if it is to be a temporary one, and none can be made."""
    if spec.output.log_dir == os.devnull:
        return None
    root = spec.output.log_dir or tempfile.mkdtemp(prefix="torchelastic_")
    name = re.sub(r"[/\0]", "_", spec.run_id)[:100]
    return os.path.abspath(os.path.join(root, f"{name}_{os.urandom(4).hex()}"))


class Output:
    def __init__(self, spec: LaunchSpec, console: Console, keeper: Keeper, run_folder: str | None) -> None:
        self.run_folder = run_folder
        self._spec = spec
        self._console = console
        self._keeper = keeper

    def folder(self, generation: int, local_rank: int | None = None) -> str | None:
        """A generation's log folder, or a rank's. The first to write makes it: the disk may be slow."""
        attempt = self.run_folder and os.path.join(self.run_folder, f"attempt_{generation}")
        return attempt if attempt is None or local_rank is None else os.path.join(attempt, str(local_rank))

    def route(self, place: Placement, local_rank: int) -> Route:
        spec, route = self._spec.output, Route([], [])
        folder = self.folder(place.generation, local_rank)
        teed = spec.tee.get(local_rank, Streams.NONE)
        filed = teed | spec.redirects.get(local_rank, Streams.NONE)
        shown = spec.shown_ranks is None or local_rank in spec.shown_ranks
        for stream, name in _NAMES.items():
            if stream in filed and folder:
                route.targets.append(path := os.path.join(folder, f"{name}.log"))
                if stream in teed and shown:
                    self._keeper.relay(self._relay(stream, place, local_rank)._replace(path=path))
            elif not shown or (stream in filed and stream not in teed and spec.log_dir == os.devnull):
                route.targets.append(os.devnull)
            elif self._console.tagged:
                read_end, write_end = os.pipe()
                self._keeper.relay(self._relay(stream, place, local_rank), read_end)
                route.targets.append(PIPE)
                route.pipes.append(write_end)
            else:
                route.targets.append(None)
        return route

    def remove_if_empty(self) -> None:
        """The temporary folder. It may block."""
        if self._spec.output.log_dir is None and self.run_folder is not None:
            for folder, _, _ in os.walk(os.path.dirname(self.run_folder), topdown=False):
                with contextlib.suppress(OSError):
                    os.rmdir(folder)

    def _relay(self, stream: Streams, place: Placement, local_rank: int) -> Relay:
        spec, console, name = self._spec.output, self._console, _NAMES[stream]
        rank = place.first_rank + local_rank
        header = Template(spec.prefix_template).safe_substitute(
            role_name=self._spec.role, rank=rank, local_rank=local_rank, hostname=socket.gethostname()
        )
        source: dict[str, Any] = {"job": console.job, "node": console.node, "generation": place.generation}
        return Relay(
            stream=int(stream),
            prefix=f"[node={console.node} rank={rank} generation={place.generation}] "
            if console.tagged
            else header,
            fields=source | {"rank": rank, "stream": name} if console.tagged and console.json else None,
            gap_fields=source if console.json else None,
            filters=spec.stdout_filters if stream is Streams.OUT else spec.stderr_filters,
            copy_path=os.path.join(self.folder(place.generation) or os.devnull, f"filtered_{name}.log"),
            copy_prefix=header,
        )
