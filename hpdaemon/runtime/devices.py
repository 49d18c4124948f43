"""Calls to the accelerator, through the torch that the script has imported."""

import sys
from typing import Any


def mark(device: Any) -> Any:
    """Record a device event, which completes after the work that is queued on the current stream."""
    torch = sys.modules["torch"]
    event = torch.Event(device=device)
    event.record(torch.accelerator.current_stream(device))
    return event


def capturing() -> bool:
    """Whether this thread is capturing a CUDA graph. Its kernels do not run then, and querying a device
    event would break the capture."""
    cuda: Any = sys.modules.get("torch.cuda")
    try:
        return bool(cuda.is_initialized() and cuda.is_current_stream_capturing())
    except AttributeError:  # not imported, or only partly
        return False
