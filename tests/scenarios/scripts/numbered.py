"""`loop.py` with saved state. Each step prints its number and reports it, so that a loss of either shows."""

import json
import os
import time

import torch
import torch.distributed as dist

import hpdaemon

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
state = hpdaemon.State(model=model, optimizer=optimizer)
about = {
    "generation": int(os.environ["TORCHELASTIC_RESTART_COUNT"]),
    "rank": dist.get_rank(),
    "world": dist.get_world_size(),
    "store": f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}",
    "pid": os.getpid(),
    "scratch": os.path.dirname(os.environ["HPDAEMON_PAGE"]),
    "colour": os.environ.get("COLOUR"),
}
step, done = state.restore(), torch.zeros(1)
with open("steps.log", "a", buffering=1) as log:
    while not done:
        optimizer.zero_grad()
        model(torch.randn(4, 8)).sum().backward()
        optimizer.step()
        step += 1
        state.save(step)
        print(step)
        hpdaemon.report(number=step)
        log.write(json.dumps(about | {"at": time.monotonic(), "step": step}) + "\n")
        if os.path.exists(order := f"raise-{about['rank']}"):
            os.remove(order)
            raise ValueError("the batch is bad")
        while os.path.exists("stall"):
            time.sleep(0.02)
        time.sleep(0.02)
        done += os.path.exists("done")
        dist.all_reduce(done)
dist.destroy_process_group()
