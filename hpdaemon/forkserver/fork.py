"""Turn a fork of the parent into a rank."""

import contextlib
import importlib
import os
import signal
import sys
from typing import Any, NoReturn

from .. import bootstrap, runtime
from ..protocol import rank as shared
from ..rank import script, startup
from .hidden_imports import HiddenImports
from .preload import Preload, reseed


def redirect(order: dict[str, Any], pipes: list[int]) -> None:
    """Point stdout and stderr where the order says: a file, one of the daemon's pipes, or where they are."""
    if order["folder"]:
        os.makedirs(order["folder"], exist_ok=True)
    for stream, target in zip((1, 2), order["outputs"], strict=True):
        if target is not None:
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
            descriptor = pipes.pop(0) if target == shared.PIPE else os.open(target, flags, 0o666)
            os.dup2(descriptor, stream)
            os.close(descriptor)


def bind(cpus: list[int] | None) -> None:
    """Keep this process on these CPUs. Its later threads and children inherit that."""
    if cpus is None:
        return
    try:
        for thread in os.listdir("/proc/self/task"):  # a preloaded module may start one at each fork
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cpus)
    except OSError as error:
        print(f"hpdaemon: --numa-binding cannot use CPUs {cpus}: {error.strerror}.", file=sys.stderr)
        os._exit(1)


def start_cold(argv: list[str], environment: dict[str, str], *, python: bool) -> NoReturn:
    command = [*bootstrap.command(sys.executable, "rank.startup"), *argv] if python else argv
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec would pass that on
        signal.signal(number, signal.SIG_DFL)
    if callable(signal.getsignal(signal.SIGINT)):  # one that Python has only noted would be lost in exec
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        print(f"hpdaemon: {command[0]} cannot be run: {error.strerror}.", file=sys.stderr)
        os._exit(127 if isinstance(error, FileNotFoundError) else 126)


def start_warm(argv: list[str], environment: dict[str, str], preload: Preload, hidden: HiddenImports) -> None:
    for name in preload.exported.keys() - environment.keys():
        del os.environ[name]
    os.environ.update({k: v for k, v in environment.items() if os.environ.get(k) != v})
    reseed()
    importlib.invalidate_caches()
    write_crash_report = startup.install()
    pid, folder = os.getpid(), os.getcwd()

    def begin_again_cold(variable: str) -> None:
        process = runtime.current()
        if os.getpid() != pid:
            return
        process.page[shared.WANTS_COLD] = 1
        summary = (
            f"The script set {variable} before it imported torch, so this rank begins again, cold. "
            "What the script did up to that import happens twice; HPD_WARM_START=false avoids that."
        )
        process.emit("cold_start", "warning", reason=f"the script set {variable}", summary=summary)
        process.flush()
        os.chdir(folder)
        start_cold(argv, environment, python=True)

    def ended(error: BaseException | None) -> None:
        hidden.reveal()  # torch's own atexit handlers expect to find it
        write_crash_report(error)

    hidden.hide(begin_again_cold)
    script.run(argv, ended)
