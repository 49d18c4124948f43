"""The places at which a rank waits for others, patched so that they can be timed.

Without any of these parts a wait would count as work, so no step is timed, and no straggler is named.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from . import Unavailable, private
from .dynamo import never_compile

Function = Callable[..., Any]


def backward_queue() -> Callable[[Callable[[], None]], None]:
    """The function that queues a callback for the end of this backward pass, where DDP waits."""
    with private("autograd's queue_callback"):
        queue: Function = sys.modules["torch"].autograd.Variable._execution_engine.queue_callback
        return queue


def compiles_backward() -> bool:
    """Whether a hook on a gradient would be traced."""
    dynamo = sys.modules.get("torch._dynamo")
    try:  # not `private`, which would cost more than the rest in every tenth step
        return dynamo is not None and bool(dynamo.config.compiled_autograd)
    except AttributeError as error:
        raise Unavailable("torch._dynamo.config.compiled_autograd") from error


def wrap_waits(timed: Callable[[Function], Function]) -> None:
    """Put `timed(function)` in the place of `Work.wait`, and of DDP's broadcast of buffers."""
    dist: Any = sys.modules["torch"].distributed
    with private("torch.distributed._broadcast_coalesced"):
        originals = dist.Work.wait, dist._broadcast_coalesced
    # `wraps` keeps the name. Otherwise pybind11 takes the wrapper for an override, and calls it again.
    wrappers: list[Any] = [functools.wraps(function)(timed(function)) for function in originals]
    never_compile(*wrappers)
    for wrapper in wrappers:
        wrapper._torchdynamo_disable = True
    dist.Work.wait, dist._broadcast_coalesced = wrappers


def is_sharded(parameter: Any) -> bool:
    """Whether it belongs to FSDP or to tensor parallelism, which wait on the device's streams alone."""
    tensors = sys.modules.get("torch.distributed.tensor")
    return isinstance(parameter, getattr(tensors, "DTensor", ())) or any(
        hasattr(parameter, flag) for flag in ("_is_flat_param", "_fsdp_flattened")
    )
