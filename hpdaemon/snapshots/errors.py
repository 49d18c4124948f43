"""Why saved state cannot be used, or a copy not written."""


class StateError(RuntimeError):
    """Saved state exists and cannot be restored, or the ranks disagree on it. None of it has been removed."""


class RefusedStateError(StateError):
    """The saved state is another job's. The daemon knows this name, and does not restart the ranks."""


class Damaged(Exception):
    """One snapshot is not what was saved. An older one may do."""


class Fenced(OSError):
    """A later start of the job has taken over its folder."""


class Unresponsive(Exception):
    """The snapshot folder does not answer. It is no OSError, since those count as damage to a copy."""


class Cancelled(Exception):
    """The process is ending."""
