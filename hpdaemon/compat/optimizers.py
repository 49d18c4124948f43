"""Notice training steps in a script that does not announce them.

torch's global hooks fire for every call of every optimizer. One step is one outermost call of the *primary*:
the first optimizer to step, until another takes over. A call that GradScaler skips counts, so ranks agree.

That needs a patch of `GradScaler.step`, without which a skipped call is not counted, and the name of a local
variable in torch's wrapper of `step`, without which a call from within another counts too.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from . import Unavailable

# How often another optimizer may step without the primary before it takes over. A GAN's critic steps less.
STEPS_TO_TAKE_OVER = 16


class OptimizerWatch:
    def __init__(
        self, before: Callable[[Any], None], after: Callable[[], None], inexact: Callable[[Unavailable], None]
    ) -> None:
        """`inexact` is called for each private part of torch that is missing."""
        self._inexact = inexact
        self._before = before
        self._after = after
        self._primary: Callable[[], object] = lambda: None
        self._other_steps: dict[int, int] = {}
        self._outermost: FrameType | None = None
        self._calls = 0

    def install(self) -> None:
        import torch
        from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

        register_optimizer_step_pre_hook(self._hook(self._enter))
        register_optimizer_step_post_hook(self._hook(self._leave))
        try:
            scaler_step = torch.amp.GradScaler.step
        except AttributeError:
            self._inexact(Unavailable("torch.amp.GradScaler.step"))
            return

        @functools.wraps(scaler_step)
        def step(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            calls = self._calls
            result = scaler_step(scaler, optimizer, *args, **kwargs)
            if self._calls == calls and not torch.compiler.is_compiling():
                self._stepped(optimizer)
            return result

        torch.amp.GradScaler.step = step  # type: ignore[method-assign,assignment]

    @staticmethod
    def _hook(method: Callable[[Any], None]) -> Callable[..., None]:
        """A hook that torch.compile runs as it is, and does not trace into a graph."""
        import torch

        untraced: Callable[[Any], None] | None = None

        def hook(optimizer: Any, *_: object) -> None:
            nonlocal untraced
            if untraced is None:
                untraced = torch.compiler.disable(method)  # late: it imports torch._dynamo, as optimizers do
            untraced(optimizer)

        return hook

    def _enter(self, optimizer: Any) -> None:
        # Frames, not a depth counter, which would stick when `step` raises.
        if (caller := _calling_step()) is None:
            self._inexact(Unavailable("the wrapper of Optimizer.step"))
        if self._outermost is not None:
            frame = caller and caller.f_back
            while frame is not None:
                if frame is self._outermost:
                    return
                frame = frame.f_back
        self._outermost = caller
        self._before(optimizer)

    def _leave(self, optimizer: Any) -> None:
        if _calling_step() is self._outermost:
            self._outermost = None
            self._stepped(optimizer)

    def _stepped(self, optimizer: Any) -> None:
        self._calls += 1
        primary = self._primary()
        if optimizer is not primary:
            steps = self._other_steps[id(optimizer)] = self._other_steps.get(id(optimizer), 0) + 1
            if primary is not None and steps <= STEPS_TO_TAKE_OVER:
                return
            self._primary = weakref.ref(optimizer)
        self._other_steps.clear()
        self._after()


def _calling_step() -> FrameType | None:
    """The frame of the `Optimizer.step` wrapper that called the hook."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and "profile_name" not in frame.f_code.co_varnames:
        frame = frame.f_back
    return frame
