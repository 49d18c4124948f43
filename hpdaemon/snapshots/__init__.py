"""`hpdaemon.State`: snapshots that outlive a rank, durable copies, and rollback to verified state.

Read `session` first. It wires `restoring` (what to resume from), `saving` (snapshots in memory) and `copying`
(copies on disk). `ownership` says whose a folder is.
What to keep and what to trust is decided in `policy.snapshot_choice`.
"""

from __future__ import annotations

import operator
from typing import Any

from .. import runtime
from . import generators
from .contents import unwrapped
from .errors import RefusedStateError, StateError
from .session import Session

__all__ = ["RefusedStateError", "State", "StateError"]


class State:
    """The objects that make up a job's state: anything with `state_dict` and `load_state_dict`.

    Every rank makes one, calls `restore` once, and calls `save` at the same steps as the others.
    """

    def __init__(self, **objects: Any) -> None:
        if not objects:
            raise TypeError("State needs the objects to save, as in State(model=model, optimizer=optimizer).")
        for name, each in objects.items():
            for method in ("state_dict", "load_state_dict"):
                if not callable(getattr(each, method, None)):
                    raise TypeError(f"State cannot save {name}: a {type(each).__name__} has no {method}().")
        # The generators come last, since loading another object may draw from them.
        self._objects = {name: unwrapped(each) for name, each in objects.items()}
        self._objects[generators.NAME] = generators.Generators()
        self._session: Session | None = None

    def restore(self) -> int:
        """Load the newest state that is whole, finite and not suspect. Returns its step, or else 0."""
        attached = runtime.current().attached
        used = False
        if (earlier := attached.pop("state", None)) is not None:  # as when a notebook's cell is run again
            earlier.release()
            used = any(each is other for each in self._objects.values() for other in earlier.objects.values())
        self._session = attached["state"] = Session(self._objects, used=used)
        return self._session.step

    def save(self, step: int) -> None:
        """Take a snapshot. `step` is how many steps are complete, and is what `restore` will return."""
        if isinstance(step, bool) or not hasattr(step, "__index__"):
            raise TypeError(f"State.save() takes the number of completed steps, not {step!r}.")
        if not 0 <= (number := operator.index(step)) < 2**62:
            raise ValueError(f"State.save() takes the number of completed steps, not {number}.")
        if self._session is None:
            raise RuntimeError(
                "Call State.restore() before State.save(), or a restart would begin at step 0."
            )
        if self._session.closed:
            raise RuntimeError("This State has ended. A process has one at a time, so give it all objects.")
        self._session.save(number)
