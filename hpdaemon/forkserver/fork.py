"""Turn a fork of the server into a rank or a helper."""

import contextlib
import errno
import importlib
import os
import signal
import sys
import traceback
from typing import NoReturn

from .. import bootstrap, runtime
from ..protocol import rank as shared
from ..protocol.forkserver import PIPE, Fork, StartHelper
from ..rank import script, startup
from .hidden_imports import HiddenImports
from .preload import Preload, reseed


def redirect(request: Fork, pipes: list[int], environment: dict[str, str]) -> None:
    """Point stdout and stderr where the request says. A log folder that cannot be written stops no rank."""
    try:
        _make_log_folder(request.log_folder)
        files = [_open(target) for target in request.outputs]
    except OSError as error:
        with contextlib.suppress(OSError):
            shared.open_page(request.page_path)[shared.LOG_ERRNO] = error.errno or errno.EIO
        environment["TORCHELASTIC_ERROR_FILE"] = ""  # `@record` would raise over the script's own error
        files = [_open(target) if target == os.devnull else None for target in request.outputs]
    for stream, target, file in zip((1, 2), request.outputs, files, strict=True):
        if (descriptor := pipes.pop(0) if target == PIPE else file) is not None:
            os.dup2(descriptor, stream)
            os.close(descriptor)


def _make_log_folder(folder: str | None) -> None:
    if folder is not None:
        os.makedirs(folder, exist_ok=True)
        space = os.statvfs(folder)
        if space.f_blocks and not space.f_bavail:  # the script's first `print` would raise
            raise OSError(errno.ENOSPC, "")


def _open(target: str | None) -> int | None:
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
    return None if target is None or target == PIPE else os.open(target, flags, 0o666)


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


def start_helper(request: StartHelper, streams: list[int]) -> NoReturn:
    for number, descriptor in zip((1, 2, 0), streams, strict=False):
        os.dup2(descriptor, number)
        os.close(descriptor)
    for name in [name for name in os.environ if name.startswith("HPD_")]:
        del os.environ[name]
    sys.argv[1:] = request.arguments
    try:
        importlib.import_module(f"{bootstrap.ALIAS}.{request.module}").main()
    except Exception:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)  # its streams are unbuffered, and unloading torch is slow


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
    for name in os.environ.keys() - environment.keys():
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
