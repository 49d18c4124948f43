"""A job with the three lines of `State`, whose every step draws from all three generators.

Its environment steers it, since its command line is its name:
STEPS, and MISHAPS such as `kill:1:4 pause:0:9` (what, on which rank, in which step; once each).
"""

import hashlib
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import hpdaemon

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
nn = torch.nn
layers = [
    nn.Linear(17, 150),
    nn.BatchNorm1d(150),
    nn.Dropout(),
    nn.Linear(150, 131),
    nn.Tanh(),
    nn.Linear(131, 1),
]
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
for seed in (torch.manual_seed, random.seed, np.random.seed):
    seed(rank + 1)


def say(what, step):
    """With a digest of the parameters and of Adam's state."""
    digest = hashlib.sha256()
    for parameter in model.parameters():
        for _, tensor in [("", parameter), *sorted(optimizer.state.get(parameter, {}).items())]:
            digest.update(tensor.detach().numpy().tobytes())
    if rank == 0:
        print(f"{what} {step} {digest.hexdigest()[:16]}\n", end="")


def meets(mishap, step):
    name = f"{mishap}:{rank}:{step}"
    if name not in os.environ.get("MISHAPS", "").split() or Path(name).exists():
        return False
    Path(name).write_text(str(os.getpid()))
    return True


state = hpdaemon.State(model=model, optimizer=optimizer, scheduler=scheduler)
first, total = state.restore(), int(os.environ.get("STEPS", 12))
say("restored", first)
for step in range(first + 1, total + 1):
    optimizer.zero_grad()
    batch = torch.randn(8, 17) * random.random() + np.random.rand()
    model(batch).square().mean().backward()
    optimizer.step()
    scheduler.step()
    if meets("kill", step):
        os.kill(os.getpid(), signal.SIGKILL)
    if meets("raise", step):
        raise ValueError("the batch is bad")
    if meets("tear", step):  # in the middle of the copy
        hpdaemon.snapshots.slots._copy = lambda target, _: (
            target.fill_(7),
            os.kill(os.getpid(), signal.SIGKILL),
        )
    state.save(step)
    if meets("pause", step):
        while not Path("go").exists():
            time.sleep(0.02)
say("final", total)
dist.destroy_process_group()
