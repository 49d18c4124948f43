"""Notice forward passes and replays of CUDA graphs from another thread, and change nothing of torch.

A hook would cost every call, and make torch.compile start over. So the interpreter is asked instead. The one
private part is dynamo's wrapper: without it, a compiled function that calls no module goes unnoticed.
"""

import ctypes
import sys
import traceback
from types import CodeType
from typing import Any

from . import private

# CPython leaves 3 and 4 to tools other than debuggers, coverage, profilers and optimizers.
_TOOL_IDS = (4, 3)
_VALID_VERSION_TAG = 1 << 19


class Forwards:
    """Call `poll` now and then. Only `include_compiled` may be called from another thread."""

    def __init__(self, torch: Any) -> None:
        #: How many calls of `poll` found a sign of a forward pass since the call before.
        self.count = 0
        #: Whether a forward pass has been confirmed.
        self.seen = False
        self._detector = _Monitoring() if hasattr(sys, "monitoring") else _TypeCache()
        self._watched: dict[type, CodeType] = {}
        for kind, method in ((torch.nn.Module, "__call__"), (torch.cuda.CUDAGraph, "replay")):
            if (code := getattr(getattr(kind, method), "__code__", None)) is not None:
                self._watched[kind] = code
        self._detector.arm(self._watched)
        self._armed = True

    def include_compiled(self) -> None:
        """Call it once `torch._dynamo` is imported."""
        with private("the wrapper of compiled functions in torch._dynamo.eval_frame"):
            module = sys.modules["torch._dynamo.eval_frame"]
            constants = module._TorchDynamoContext.__call__.__code__.co_consts
            wrapper = {getattr(each, "co_name", ""): each for each in constants}["compile_wrapper"]
            self._watched = self._watched | {module.OptimizeContext: wrapper}

    def poll(self) -> None:
        watched = self._watched
        if self._armed and self._detector.fired(watched):
            self.count += 1
            self.seen = self.seen or self._detector.confirms(watched)
        self._detector.arm(watched)
        self._armed = True

    def pause(self) -> None:
        """Until the next `poll`, forward passes cost nothing and are not noticed."""
        if self._armed:
            self._armed = False
            self._detector.disarm(self._watched)


class _Monitoring:
    """From Python 3.12 on, `sys.monitoring` tells when one of the functions starts."""

    def __init__(self) -> None:
        self._api = api = vars(sys)["monitoring"]
        free = [tool for tool in _TOOL_IDS if api.get_tool(tool) is None]
        if not free:
            raise RuntimeError("other tools have taken every id of sys.monitoring")
        self._tool = free[0]
        self._started: dict[CodeType, int] = {}
        api.use_tool_id(self._tool, "hpdaemon")
        # The callback is a builtin, because torch.compile would try to compile a Python function.
        api.register_callback(self._tool, api.events.PY_START, self._started.__setitem__)

    def arm(self, watched: dict[type, CodeType]) -> None:
        self._started.clear()
        for code in watched.values():
            self._api.set_local_events(self._tool, code, self._api.events.PY_START)

    def disarm(self, watched: dict[type, CodeType]) -> None:
        for code in watched.values():
            self._api.set_local_events(self._tool, code, self._api.events.NO_EVENTS)

    def fired(self, watched: dict[type, CodeType]) -> bool:
        return bool(self._started)

    confirms = fired


class _TypeCache:
    """Before 3.12, a class's flags tell whether an attribute of any instance has been looked up since its
    lookup cache was last emptied. A call is such a look-up, and so is any other use of a module."""

    def arm(self, watched: dict[type, CodeType]) -> None:
        for kind in watched:
            _empty_lookup_cache(kind)

    def disarm(self, watched: dict[type, CodeType]) -> None:
        """Nothing to do: the first look-up refills the cache."""

    def fired(self, watched: dict[type, CodeType]) -> bool:
        return any(kind.__flags__ & _VALID_VERSION_TAG for kind in watched)

    def confirms(self, watched: dict[type, CodeType]) -> bool:
        """Whether a thread is in one of the functions now."""
        frames = (frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
        return any(frame.f_code in watched.values() for frame in frames)


_empty_lookup_cache = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyType_Modified", ctypes.pythonapi))
