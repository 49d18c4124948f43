"""The job of `hangs.overhead`. It times waits in every other window, so that drift cancels."""

import json
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from hpdaemon import runtime
from hpdaemon.protocol import progress

process = runtime.current()
waits = next(each.__self__ for each in process.after_step if type(each.__self__).__name__ == "Waits")
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
batch = torch.randn(4, 8)


def window():
    """The training thread's CPU time in each step of a window."""
    spent = []
    for _ in range(progress.WINDOW_STEPS):
        time.sleep(0.01)
        began = time.thread_time()
        model(batch).sum().backward()
        optimizer.step()
        spent.append(time.thread_time() - began)
    return spent


def window_untimed():
    process.after_step.remove(waits._step_ended)
    process.before_optimizer.remove(waits._meet)
    spent = window()
    waits.install()
    return spent


def usual(windows):
    return statistics.mean(map(statistics.median, zip(*windows, strict=True)))


def witness_s():
    return (
        int(Path(f"/proc/self/task/{process.page[progress.MONITOR_THREAD]}/schedstat").read_text().split()[0])
        / 1e9
    )


for _ in range(progress.WINDOW_STEPS + progress.TIMED_STEPS):  # to where no step is being timed
    model(batch).sum().backward()
    optimizer.step()
steps, witness_before = int(sys.argv[1]), witness_s()
timed, untimed = zip(
    *((window(), window_untimed()) for _ in range(steps // 2 // progress.WINDOW_STEPS)), strict=True
)
if dist.get_rank() == 0:
    monitor = (witness_s() - witness_before) / steps
    print(json.dumps({"timing its waits": usual(timed) - usual(untimed), "the witness": monitor}))
dist.destroy_process_group()
