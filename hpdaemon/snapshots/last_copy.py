"""The process in which a daemon writes to disk what its node's last ranks have left in memory."""

import json
import signal
import sys
from pathlib import Path

from ..protocol.saved_state import RestoreRecord, Taint, slots_of
from .copying import Destination
from .slots import Slot


def main() -> None:
    """Arguments: the memory folder, the node's ranks, and the copies to keep. Events go to stdout."""
    place, ranks, keep = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm signals every process; the daemon keeps the time
    memory = Path(place)
    stamp = RestoreRecord.read(memory)
    assert stamp is not None
    assert stamp.folder is not None
    to = Destination(Path(stamp.folder), stamp.restore_id, keep, Taint.all_in(memory), _emit)
    to.write_newest([[Slot(path) for path in slots_of(memory, rank)] for rank in range(ranks)])


def _emit(event: str, level: str, /, **fields: object) -> None:
    sys.stdout.write(json.dumps([event, level, fields]) + "\n")
