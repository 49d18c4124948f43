"""The weights that a trial must have, and those that it has left on disk. Neither comes from hpdaemon."""

import multiprocessing
import os
import re
import warnings

import torch
import torch._dynamo  # once, and not in each rank of the clean run
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint

from hpdaemon import processes
from tests.soak import train
from tests.soak.plan import WORLD_SIZE


class CleanRun:
    """The same training with no daemon and no State. It goes as far as it is asked to."""

    def __init__(self, folder):
        self._digests, self._pipes = [], []
        for rank in range(WORLD_SIZE):
            ours, theirs = multiprocessing.Pipe()
            fork = multiprocessing.get_context("fork")
            fork.Process(target=_train, args=[folder, rank, theirs], daemon=True).start()
            theirs.close()
            self._pipes.append(ours)

    def digests(self, step):
        """One for each step from 0 on, up to that one at least."""
        if (missing := step + 1 - len(self._digests)) > 0:
            for pipe in self._pipes:
                pipe.send(missing)
            (digests,) = {pipe.recv() for pipe in self._pipes}
            self._digests += digests
        return self._digests


def _train(folder, rank, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    processes.die_with(multiprocessing.parent_process().pid)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/clean.store", rank=rank, world_size=WORLD_SIZE)
    training = train.Training()
    while count := pipe.recv():
        digests = []
        for _ in range(count):
            digests.append(training.digest())
            training.backward()
            training.update()
        pipe.send(tuple(digests))


def newest_usable(snapshots):
    """The path of the newest durable copy that no corruption has made suspect, or None."""
    taints = [re.fullmatch(r"sdc-(\w+)-step-\d+-era-(\d+)", path.name) for path in snapshots.glob("*/sdc-*")]
    usable = {}
    for copy in snapshots.glob("*/step-*"):
        era, serial = map(int, copy.name.rpartition("-")[2].split("."))
        checks = [taint[1].replace("any", "*") for taint in taints if taint and era <= int(taint[2])]
        if all(any(copy.glob(f"passed-{check}-{rank}")) for check in checks for rank in range(WORLD_SIZE)):
            usable[era, serial] = copy
    return usable[max(usable)] if usable else None


def on_disk(snapshots):
    """The name and digest of that copy, by torch's own reader."""
    if (copy := newest_usable(snapshots)) is None:
        return None
    loaded = {"model": train.network().state_dict()}
    warnings.filterwarnings("ignore", "torch.distributed is")
    try:
        checkpoint.load(loaded, checkpoint_id=copy)
    except (Exception, checkpoint.CheckpointException) as error:
        return copy.name, f"unreadable: {error!r:.200}"
    return copy.name, train.digest(loaded["model"])
