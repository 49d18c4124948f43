"""Learn of each DistributedDataParallel model as it is made, and which ranks hold its parameters.

Without `group_and_ignored`, a model-level stress round audits such a model but compares it with no replica.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from . import private


@contextlib.contextmanager
def on_construction(callback: Callable[[Any], None]) -> Iterator[None]:
    """Pass each new DistributedDataParallel to `callback`. torch has no hook, so `__init__` is wrapped."""
    from torch.nn.parallel import DistributedDataParallel

    wrapper: Any = DistributedDataParallel
    construct, inside = wrapper.__init__, True

    @functools.wraps(construct)
    def construct_and_call(model: Any, *args: Any, **kwargs: Any) -> None:
        construct(model, *args, **kwargs)
        if inside:
            callback(model)

    wrapper.__init__ = construct_and_call
    try:
        yield
    finally:
        inside = False
        if wrapper.__init__ is construct_and_call:  # or another library's later patch would be lost
            wrapper.__init__ = construct


def group_and_ignored(model: Any) -> tuple[Any, frozenset[str]]:
    """Its process group, and the names of the parameters that each rank has for itself."""
    with private("DistributedDataParallel.process_group or .parameters_to_ignore"):
        return model.process_group, frozenset(model.parameters_to_ignore)
