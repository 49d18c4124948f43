"""The parent of a node's ranks. It forks them, reaps them and whatever they leave, and outlives none of it.

It takes orders from the daemon over a socket. If the socket closes, the daemon is dead: the parent ends
every descendant, frees the job's shared memory, and exits.
"""

import contextlib
import json
import os
import resource
import select
import shutil
import signal
import socket
import sys
import time
import warnings
from typing import Any

from .. import processes
from ..protocol import rank as shared
from ..rank import script
from . import early_settings, fork
from .hidden_imports import HiddenImports
from .preload import Preload, UnsafeToFork

# Slurm and `pkill` signal every process of a job. Those are for the ranks and the daemon to act on.
_OUTLIVED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_CAUGHT = (*_OUTLIVED, signal.SIGCHLD)

Message = dict[str, Any]


class _Parent:
    def __init__(self, link: socket.socket, setup: Message, preload: Preload | None) -> None:
        self._link = link
        self._setup = setup
        self._preload = preload
        self._ranks: set[int] = set()
        self._sweep: int | None = None  # the signal for what the ranks left behind
        self._swept: set[int] = set()
        self._wakeup, self._wakeup_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._wakeup_writer, warn_on_full_buffer=False)
        self._handlers = {number: signal.signal(number, lambda *_: None) for number in _CAUGHT}

    def serve(self) -> tuple[Message, list[int]]:
        """Returns only in a new rank, with its order and its pipes."""
        poller = select.poll()
        for descriptor in (self._link.fileno(), self._wakeup):
            poller.register(descriptor, select.POLLIN)
        while True:
            # While sweeping, keep looking: a dying process may fork, and tells only its own parent.
            ready = dict(poller.poll(self._sweep and 50))
            with contextlib.suppress(BlockingIOError):
                os.read(self._wakeup, 4096)
            if self._link.fileno() in ready:
                order, pipes = _receive(self._link)
                if order is None:
                    self._abandon()
                elif order["do"] != "fork":
                    self._obey(order)
                elif self._fork(pipes):
                    return order, pipes
            self._reap()

    def _obey(self, order: Message) -> None:
        if order["do"] == "check":
            stale = self._preload and self._preload.changed_file()
            _send(self._link, stale=stale, cold=None if stale else self._why_cold(order["variables"]))
        elif order["do"] == "signal":
            pids = self._ranks.intersection(order["pids"])
            if order["alone"]:
                processes.send(pids, order["signal"])
            else:  # a rank that was forked this instant has no group of its own yet
                _stop([-pid if os.getpgid(pid) == pid else pid for pid in pids], order["signal"])
        elif order["do"] == "sweep" or (order["do"] == "hurry" and self._sweep):
            self._sweep = order.get("signal", signal.SIGKILL)
            self._swept.clear()

    def _why_cold(self, variables: list[str]) -> str | None:
        if self._preload is None:
            return None
        if read := [name for name in variables if name in self._preload.read_by_others]:
            return f"a preloaded module reads {read[0]} as it is imported, and each rank has its own"
        return early_settings.find(self._setup["argv"], self._preload)

    def _fork(self, pipes: list[int]) -> bool:
        parent = os.getpid()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _CAUGHT)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            pid = os.fork()
        if pid == 0:
            os.setsid()
            processes.die_with(parent)
            signal.set_wakeup_fd(-1)  # from Python 3.12 on, asyncio's at-fork hook may have done so
            os.close(self._wakeup_writer)
            os.close(self._wakeup)
            self._link.close()
            for descriptor in self._setup["held"]:
                os.close(descriptor)
            for number, handler in self._handlers.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
        else:
            self._ranks.add(pid)
            for descriptor in pipes:
                os.close(descriptor)
            _send(self._link, forked=pid)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return pid == 0

    def _reap(self) -> None:
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] in self._ranks:
                    self._ranks.remove(ended[0])
                    code = os.waitstatus_to_exitcode(ended[1])
                    _send(self._link, exited=ended[0], code=code, at=time.monotonic())
        except ChildProcessError:
            if self._sweep:
                self._sweep = None
                _send(self._link, empty=True)
        if self._sweep:
            fresh = set(processes.descendants(os.getpid())) - self._swept
            _stop(list(fresh), self._sweep)
            self._swept |= fresh

    def _abandon(self) -> None:
        for number, timeout_s in ((signal.SIGTERM, self._setup["grace"]), (signal.SIGKILL, 60)):
            self._sweep, deadline = number, time.monotonic() + timeout_s
            self._swept.clear()
            while self._sweep and time.monotonic() < deadline:
                self._reap()
                time.sleep(0.02)
        shutil.rmtree(self._setup["scratch"], ignore_errors=True)
        with contextlib.suppress(OSError):  # LLVM's OpenMP, in conda's torch, removes it only at a slow exit
            os.unlink(f"/dev/shm/__KMP_REGISTERED_LIB_{os.getpid()}_{os.getuid()}")
        os._exit(0)


def _stop(targets: list[int], number: int) -> None:
    processes.send(targets, number)
    processes.send(targets, signal.SIGCONT)  # a stopped process takes no other signal


def _send(link: socket.socket, **message: object) -> None:
    with contextlib.suppress(OSError):  # `serve` sees the daemon's end
        link.send(json.dumps(message).encode(), socket.MSG_NOSIGNAL)


def _receive(link: socket.socket) -> tuple[Message | None, list[int]]:
    try:
        data, descriptors, _, _ = socket.recv_fds(link, shared.MAX_ORDER_BYTES, 2)
    except ConnectionError:
        return None, []
    return json.loads(data) if data else None, descriptors


def main() -> None:
    """Arguments: the socket's descriptor, the setup, and the script's words, which `ps` then shows."""
    link = socket.socket(fileno=int(sys.argv[1]))
    setup = json.loads(sys.argv[2]) | {"argv": sys.argv[3:]}
    environment = dict(os.environ)
    processes.adopt_orphans()
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, setup["file_limit"])
    preload = hidden = None
    if setup["preload"] is not None:
        script.prepare_path(setup["argv"])
        try:
            preload = Preload(setup["preload"])
        except UnsafeToFork as unsafe:
            _send(link, unsafe=str(unsafe)[:2000])
            os._exit(0)
        hidden = HiddenImports(preload)
    parent = _Parent(link, setup, preload)
    _send(link, unsafe=None)

    order, pipes = parent.serve()
    fork.redirect(order, pipes)
    fork.bind(order["cpus"])
    environment |= order["environment"]
    if preload is None or hidden is None or order["cold"]:
        fork.start_cold(order["argv"], environment, python=setup["python"])
    fork.start_warm(order["argv"], environment, preload, hidden)
