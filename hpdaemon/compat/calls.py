"""Intercept one model's calls, and tell whether torch is compiling it or is in a backward pass.

Without any of these, a model-level stress round replays nothing, and only compares parameters.
"""

import importlib.util
import sys
from collections.abc import Callable
from typing import Any

from . import Unavailable, private

# `Module.__call__` goes through this attribute if it is set, as `Module.compile` does. Unlike a hook, it is
# left out when the script pickles or copies the model.
_CALL = "_compiled_call_impl"


def plain_call(module: Any) -> Callable[..., Any]:
    """What a call of the module runs when nothing intercepts it: its hooks and its `forward`."""
    with private("Module._call_impl"):
        return module._call_impl  # type: ignore[no-any-return]


def intercept(module: Any, call: Callable[..., Any]) -> None:
    """From now on, `module(...)` is `call(...)`."""
    with private(f"Module.{_CALL}"):
        getattr(type(module), _CALL)
    vars(module)[_CALL] = call


def stop_intercepting(module: Any, call: Callable[..., Any]) -> None:
    """Undo `intercept`, unless something else has replaced `call` since."""
    if vars(module).get(_CALL) == call:
        del vars(module)[_CALL]


def is_intercepted(module: Any) -> bool:
    """Whether `Module.compile` or `intercept` has replaced the module's call."""
    return vars(module).get(_CALL) is not None


def has_compiled() -> bool:
    """Whether `torch.compile` has made any graph in this process."""
    if "torch._dynamo" not in sys.modules:
        if importlib.util.find_spec("torch._dynamo") is None:  # it may be compiling under another name
            raise Unavailable("_dynamo")
        return False
    with private("_dynamo.utils.counters"):
        return bool(sys.modules["torch._dynamo.utils"].counters.get("stats", {}).get("unique_graphs"))


def in_backward() -> bool:
    with private("_C._current_graph_task_id"):
        return bool(sys.modules["torch"]._C._current_graph_task_id() != -1)
