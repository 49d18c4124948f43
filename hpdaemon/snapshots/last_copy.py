"""The process in which a daemon writes to disk what its node's last ranks have left in memory."""

import json
import signal
import sys
from pathlib import Path

from ..protocol.saved_state import RestoreRecord, slots_of
from ..protocol.taints import Taint
from .copying import Destination
from .slots import Slot


def main() -> None:
    """Arguments: the memory folder, the node's ranks, and the copies to keep. Events go to stdout."""
    place, ranks, keep = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm signals every process; the daemon keeps the time
    memory = Path(place)
    restore = RestoreRecord.read(memory)
    assert restore is not None
    assert restore.folder is not None
    to = Destination(Path(restore.folder), restore.restore_id, keep, Taint.all_in(memory), _emit)
    to.write_newest([[Slot(path) for path in slots_of(memory, rank)] for rank in range(ranks)])


def _emit(event: str, level: str, /, **fields: object) -> None:
    sys.stdout.write(json.dumps([event, level, fields]) + "\n")
