"""The child process of `nccl_logs`: print the summary of a folder of logs."""

import json
import os
import sys

from ... import nccl


def main() -> None:
    os.nice(19)
    print(json.dumps(nccl.summarize([sys.argv[1]])))
