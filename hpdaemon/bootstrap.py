"""Run a module of this package in the job's interpreter, which need not have hpdaemon installed.

The package is loaded under another name and never put on `sys.path`, so the job's own imports are untouched.
"""

import importlib
import importlib.util
import os
import signal
import sys

if sys.version_info < (3, 10):  # noqa: UP036
    sys.exit(f"{sys.executable} is Python {sys.version.split()[0]}, and a job needs 3.10 or newer.")

ALIAS = "_hpdaemon"
#: The pid of a parent that the process must not outlive.
PARENT_VARIABLE = "HPDAEMON_PARENT"


def command(python: str, module: str) -> list[str]:
    """The command line that calls `main()` of a module such as `rank.startup`. Arguments may follow."""
    return [python, "-u", os.path.abspath(__file__), module]


def _run() -> None:
    if parent := os.environ.pop(PARENT_VARIABLE, None):
        # Slurm and systemd may signal every process of a job. A helper is its parent's to end.
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, signal.SIG_IGN)
    folder = os.path.dirname(os.path.abspath(__file__))
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]  # this folder, whose `metrics` and `errors` would shadow the job's
    spec = importlib.util.spec_from_file_location(ALIAS, os.path.join(folder, "__init__.py"))
    assert spec is not None
    assert spec.loader is not None
    sys.modules[ALIAS] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    if parent:
        importlib.import_module(f"{ALIAS}.processes").die_with_ancestor(int(parent))
    importlib.import_module(f"{ALIAS}.{sys.argv.pop(1)}").main()


if __name__ == "__main__":
    _run()
