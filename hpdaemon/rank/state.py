"""The documented home of `StateError`. The code is in `hpdaemon.snapshots`."""

from ..snapshots import State, StateError

__all__ = ["State", "StateError"]
