"""Run a function on fresh gloo ranks, forked from one process that has imported torch."""

import contextlib
import datetime
import functools
import gc
import io
import json
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any, NamedTuple

from hpdaemon.stress import ModelStressDetectConfig, OpStressDetectConfig, StressDetectConfig, enable
from tests.support import free_port

LIMIT_S = 150


class Rank(NamedTuple):
    value: Any
    events: list[dict]

    def rounds(self, check=None):
        return [e for e in self.events if e["event"] == "stress_round" and check in (None, e["check"])]

    def verdicts(self, check=None):
        return {event["step"]: event["verdict"] for event in self.rounds(check)}


def passed(event):
    """The parts of a model round that passed."""
    return {name for name, state in event["evidence"]["checks"].items() if state == "pass"}


def rounds_on(every=0, detect="aic", *, model=0, timeout_s=60.0, **op):
    op = OpStressDetectConfig(every, detect_type=detect, time_budget_s=0.01, **op)
    enable(StressDetectConfig(op, ModelStressDetectConfig(model), timeout_s))


def run(world, function, *args, nodes=1, **kwargs):
    """Each rank's result and events. A world of 0 is one process with no process group."""
    pipe = _parent()
    pipe.send((world, nodes, functools.partial(function, *args, **kwargs)))
    try:
        replies = pipe.recv()
    except BaseException:
        _parent.cache_clear()
        raise
    for rank, (failure, _) in enumerate(replies):
        assert failure is None, f"rank {rank} failed:\n{failure}"
    return [reply for _, reply in replies]


@functools.cache
def _parent():
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=_serve, args=(theirs,), daemon=True).start()
    theirs.close()
    return ours


def _serve(pipe):
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
    import torch._dynamo
    import torch.distributed.fsdp

    torch.set_num_threads(1)
    gc.freeze()
    with contextlib.suppress(EOFError):
        while True:
            world, nodes, function = pipe.recv()
            os.environ["MASTER_PORT"] = str(free_port())
            with tempfile.TemporaryDirectory() as folder:
                paths = [Path(folder, str(rank)) for rank in range(max(world, 1))]
                pids = [_fork(rank, world, nodes, function, path) for rank, path in enumerate(paths)]
                ends = [os.waitpid(pid, 0)[1] for pid in pids]
                pipe.send(
                    [
                        pickle.loads(path.read_bytes()) if path.exists() else (f"wait status {end}", None)
                        for path, end in zip(paths, ends, strict=True)
                    ]
                )


def _fork(rank, world, nodes, function, path):
    if pid := os.fork():
        return pid
    try:
        import torch.distributed as dist

        signal.alarm(LIMIT_S)
        sys.stderr = io.StringIO()  # where events go when there is no daemon
        if world:
            os.environ["GROUP_RANK"] = str(rank * nodes // world)
            limit = datetime.timedelta(seconds=LIMIT_S)
            dist.init_process_group("gloo", rank=rank, world_size=world, timeout=limit)
        value = function()
        events = [json.loads(line) for line in sys.stderr.getvalue().splitlines() if line.startswith('{"v"')]
        path.write_bytes(pickle.dumps((None, Rank(value, events))))
    except BaseException:
        path.write_bytes(pickle.dumps((traceback.format_exc(), None)))
    finally:
        os._exit(0)
