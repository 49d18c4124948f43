"""An unmodified DDP job that runs until a file named `done` appears, and notes each step in `steps.log`."""

import json
import os
import random
import time

import torch
import torch.distributed as dist

time.sleep(random.uniform(0, float(os.environ.get("LOOP_SKEW_S", 0))))
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
port = os.environ.get("HPDAEMON_STORE", os.environ["MASTER_PORT"]).split()[-1]  # differs between generations
about = {
    "generation": int(os.environ["TORCHELASTIC_RESTART_COUNT"]),
    "node": os.environ.get("HPD_NODE"),
    "rank": dist.get_rank(),
    "world": dist.get_world_size(),
    "store": f"{os.environ['MASTER_ADDR']}:{port}",
    "pid": os.getpid(),
}
done = torch.zeros(1)
with open("steps.log", "a", buffering=1) as log:
    while not done:
        model(torch.randn(4, 8)).sum().backward()
        optimizer.step()
        log.write(json.dumps(about | {"at": time.monotonic()}) + "\n")
        if os.path.exists(order := f"raise-{about['rank']}"):
            os.remove(order)
            raise ValueError("the batch is bad")
        time.sleep(0.02)
        done += os.path.exists("done")
        dist.all_reduce(done)
dist.destroy_process_group()
