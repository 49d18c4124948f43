"""Saves step 1, waits until that is on disk, and ends with step 3. Its environment steers it.

WAIT: wait for the file `go` before step 2. SKIP: the rank that has no memory for step 3.
LINGER: wait for it at the end. STUBBORN: ignore SIGTERM, and never end.
PRIVATE: do without the daemon's memory.
"""

import errno
import glob
import json
import os
import signal
import time
from pathlib import Path

import torch

import hpdaemon
from hpdaemon.protocol.saved_state import SETUP_VARIABLE
from hpdaemon.snapshots.slots import Slot

given, rank = os.environ.get, os.environ.get("RANK", "0")


def wait_until(condition):
    while not condition():
        time.sleep(0.02)


def no_memory(slot, size):
    raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))


if given("STUBBORN"):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
if given("PRIVATE"):
    os.environ[SETUP_VARIABLE] = json.dumps(json.loads(given(SETUP_VARIABLE)) | {"memory": "/missing"})
state = hpdaemon.State(model=torch.nn.Linear(4, 4))
state.restore()
state.save(1)
wait_until(lambda: Path("go").exists() or (not given("WAIT") and glob.glob("copies/*/step-*")))
state.save(2)
if given("SKIP") == rank:
    Slot.reserve = no_memory
state.save(3)
Path(f"trained-{rank}").touch()
wait_until(lambda: not given("STUBBORN") and (not given("LINGER") or Path("go").exists()))
print("ended")
