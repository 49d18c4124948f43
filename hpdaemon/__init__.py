"""Keep PyTorch training alive and correct.

Everything here works with no daemon too. Importing it loads neither torch nor pydantic, and patches nothing.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .runtime import allow, report, step

if TYPE_CHECKING:
    from .loggers.stdlib import init_logger
    from .loggers.structured import get_logger
    from .snapshots import State

__version__ = "0.1.0"
__all__ = ["State", "allow", "get_logger", "init_logger", "report", "step"]

# Loaded on first use: the daemon puts this package into jobs that have no structlog.
_LAZY = {"State": ".snapshots", "get_logger": ".loggers.structured", "init_logger": ".loggers.stdlib"}
_LIBRARIES = ("metrics", "nccl", "planner", "stress")


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name], __name__), name)
    if name in _LIBRARIES:
        return import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
