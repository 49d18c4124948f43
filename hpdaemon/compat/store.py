"""Delay a rank's connection to the store until the store listens.

If rank 0 is 20 ms late, torch's own retry sleeps for 400 to 800 ms, several times the rest of a restart.
This patches a private function of torch. Where it is missing, a start is only slower.
"""

import functools
import os
import socket
import sys
import time
from typing import Any

from . import private

TIMEOUT_S = 10.0


def hold_connections() -> None:
    module: Any = sys.modules.get("torch.distributed.rendezvous")
    if module is None:  # a build without torch.distributed
        return
    with private("torch.distributed.rendezvous._create_c10d_store"):
        create = module._create_c10d_store
    ours = os.environ.get("MASTER_PORT")

    @functools.wraps(create)
    def create_once_listening(*args: Any, **kwargs: Any) -> Any:
        if len(args) >= 3 and args[2] != 0 and str(args[1]) == ours:
            _await_listener(args[0], args[1])
        return create(*args, **kwargs)

    module._create_c10d_store = create_once_listening


def _await_listener(host: str, port: int) -> None:
    began = time.monotonic()
    while (waited := time.monotonic() - began) < TIMEOUT_S:
        try:
            socket.create_connection((host, port), timeout=1).close()
        except ConnectionRefusedError:
            time.sleep(min(0.001 + waited / 20, 0.2))
        except OSError:
            return  # torch has its own message for a name or route that fails
        else:
            return
