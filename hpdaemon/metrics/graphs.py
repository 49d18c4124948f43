"""Keep metrics out of a CUDA graph, whose replays would add to sums that have since been freed."""

import torch

from ..runtime import feature_off
from ..runtime.devices import capturing


def update_is_captured() -> bool:
    """Whether to skip this update. The first skip emits `feature_off`."""
    if torch.compiler.is_compiling() or not capturing():
        return False
    loss = "Metrics leave out updates that are made during the capture of a CUDA graph"
    feature_off("metrics_in_graphs", loss, "a replay runs no Python; update them after each replay")
    return True
