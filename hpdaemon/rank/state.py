"""The documented home of `StateError`. The code is in `hpdaemon.snapshots`."""

from ..snapshots import RefusedStateError, State, StateError

__all__ = ["RefusedStateError", "State", "StateError"]
