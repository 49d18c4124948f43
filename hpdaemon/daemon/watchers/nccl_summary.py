"""The child process of `nccl_logs`: print the summary of a folder of logs."""

import json
import os
import sys

from ... import nccl, processes


def main() -> None:
    folder, daemon = sys.argv[1:]
    processes.die_with(int(daemon))
    os.nice(19)
    print(json.dumps(nccl.summarize([folder])))
