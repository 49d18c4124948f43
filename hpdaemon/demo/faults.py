"""The faults that are injected into the demo's job. Each hits rank 1, in a different generation."""

import os
import signal
import threading

STEPS = 200
ROUND_EVERY = 40
CRASH_AT, HANG_AT, CORRUPTION_AT = 50, 90, 130
FAULTY_RANK = 1

#: Set for the run that gets the faults.
VARIABLE = "HPDAEMON_DEMO_FAULTS"
INJECT = f"compute,rank={FAULTY_RANK},step={CORRUPTION_AT},generation=2"


def inject(step: int) -> None:
    """Called in each rank before each step."""
    if VARIABLE not in os.environ or int(os.environ["RANK"]) != FAULTY_RANK:
        return
    now = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), step
    if now == (0, CRASH_AT):
        os.kill(os.getpid(), signal.SIGKILL)
    if now == (1, HANG_AT):
        threading.Event().wait()  # like a read from a disk that has gone away
