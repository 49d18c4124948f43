"""Uses the launcher's store in the ways that its arguments name, one after the other."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
generation = os.environ["TORCHELASTIC_RESTART_COUNT"]


def wait_for(condition):
    while not condition():
        time.sleep(0.01)


def count_ranks(group=None):
    dist.all_reduce(total := torch.ones(1), group=group)
    assert total == dist.get_world_size(group)


def start_and_destroy(url=None):
    dist.init_process_group("gloo", init_method=url, rank=rank, world_size=size)
    count_ranks()
    dist.destroy_process_group()


for use in sys.argv[1:]:
    if use.startswith("tcp://"):
        start_and_destroy(use)
    elif use == "client":  # it also shows that nothing is left from the generation before
        store = dist.TCPStore(host, port, is_master=False)
        assert store.add(f"starts of {rank}", 1) == 1
        store.set(f"large {rank}", large := os.urandom(2**20))
        assert store.get(f"large {rank}") == large
    elif use == "server":
        dist.TCPStore(host, port, size, is_master=rank == 0)
    elif use == "again":  # whoever comes first would read the other's old address
        for late in (0, 1, 0):
            time.sleep(0.1 * (rank == late))
            start_and_destroy()
    elif use == "crash":
        assert generation != "0" or rank == 0
    elif use == "pause":
        Path(f"paused-{generation}-{rank}").touch()
        wait_for(Path(f"go-{generation}").exists)
    elif use == "kept":
        assert store.add(f"starts of {rank}", 0) == 1
        assert dist.TCPStore(host, port, is_master=False).add(f"starts of {rank}", 0) == 1
    elif use == "early":
        dist.init_process_group("gloo")
        count_ranks()
        if rank == 0:
            Path("first.new").write_text(str(os.getpid()))
            os.rename("first.new", "first")
            break
        wait_for(lambda: Path("first").exists() and not Path("/proc", Path("first").read_text()).exists())
        count_ranks(dist.new_group(list(range(1, size)), use_local_synchronization=True))
    else:
        raise ValueError(use)
Path(f"ok-{generation}-{rank}").write_text(f"{port} {os.environ['TORCHELASTIC_USE_AGENT_STORE']}")
