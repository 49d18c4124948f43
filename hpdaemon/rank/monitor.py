"""A thread in each rank that looks for signs of progress between steps, and says where the rank stands.

The training thread does nothing for it. While steps are made, it only wakes to see that they are.
"""

import _thread
import atexit
import contextlib
import faulthandler
import json
import os
import select
import signal
import socket
import sys
import threading
import time
from dataclasses import asdict

from .. import runtime
from ..compat import Unavailable, dynamo
from ..compat.forwards import Forwards
from ..protocol import progress
from ..protocol import rank as shared
from ..protocol.rank_status import RankStatus
from ..runtime import Runtime
from ..runtime.imports import when_imported
from .groups import Groups
from .stacks import Stacks

ANSWER_TIMEOUT_S = 2.0


class MonitorThread:
    def __init__(self, process: Runtime) -> None:
        self._process = process
        self._page = process.page
        self._pid = os.getpid()
        self._busy = threading.Lock()
        self._forwards: Forwards | None = None
        self._groups: Groups | None = None
        self._step_at = 0
        self._signs: tuple[int, int, int] | None = None

    def start(self, page_path: str) -> None:
        when_imported("torch", self._on_torch)
        listener = socket.socket(socket.AF_UNIX)
        try:
            with contextlib.suppress(FileNotFoundError):  # it is there if the rank has begun again, cold
                os.unlink(page_path + progress.MONITOR_SUFFIX)
            listener.bind(page_path + progress.MONITOR_SUFFIX)
            listener.listen()
            stacks = os.open(
                page_path + progress.STACKS_SUFFIX, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600
            )
        except OSError:  # progress can still be seen
            listener.close()
        else:
            faulthandler.register(progress.STACKS_SIGNAL, stacks)
        os.register_at_fork(after_in_child=listener.close)
        atexit.register(self._stop_at_exit)
        # The script's signals must not land in this thread, and `threading.enumerate` must not list it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {progress.STACKS_SIGNAL})
        try:
            _thread.start_new_thread(self._run, (listener,))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _on_torch(self) -> None:
        self._groups = Groups(sys.modules["torch"])
        try:
            self._forwards = Forwards(sys.modules["torch"])
        except (AttributeError, RuntimeError) as error:
            runtime.feature_off("forward_passes", "Forward passes do not count as progress", error)
        else:
            when_imported(dynamo.PACKAGE, self._on_dynamo)

    def _on_dynamo(self) -> None:
        assert self._forwards is not None
        try:
            self._forwards.include_compiled()
        except Unavailable as error:
            runtime.feature_off(
                "forward_passes", "Calls of compiled functions do not count as progress", error
            )

    def _stop_at_exit(self) -> None:
        """A thread that is inside torch while the interpreter ends would abort the process."""
        if os.getpid() == self._pid:
            self._busy.acquire(timeout=ANSWER_TIMEOUT_S)
            self._page[progress.MONITOR_THREAD] = 0

    def _run(self, listener: socket.socket) -> None:
        self._page[progress.MONITOR_AT] = time.monotonic_ns()
        self._page[progress.MONITOR_THREAD] = threading.get_native_id()
        callers = select.poll()
        if listener.fileno() >= 0:
            callers.register(listener, select.POLLIN)
        while True:
            asked = callers.poll(progress.MONITOR_TICK_S * 1000)
            if any(events & select.POLLNVAL for _, events in asked):  # the script has closed it
                callers, asked = select.poll(), []
            self._page[progress.MONITOR_AT] = time.monotonic_ns()
            # The daemon takes a missing answer for ignorance, and nothing here may disturb the script.
            with self._busy:
                with contextlib.suppress(Exception):
                    self._look(bool(asked))  # first, so that no rank is ended for progress not yet seen
                with contextlib.suppress(Exception):
                    if asked:
                        self._answer(listener)

    def _look(self, asked: bool) -> None:
        page, forwards, groups = self._page, self._forwards, self._groups
        if self._step_at != page[shared.STEP_AT]:
            self._step_at, self._signs = page[shared.STEP_AT], None
            page[progress.IN_ROUND] = page[progress.BLOCKED_SINCE] = 0
            if forwards is not None:
                forwards.pause()
            if groups is not None:
                groups.check()
            return
        in_round = page[progress.IN_ROUND] = int(self._process.attached.get("in_round", False))
        if groups is None:
            return
        if forwards is not None:
            forwards.poll()
        traffic = groups.traffic(fresh=asked)
        signs = forwards.count if forwards else 0, traffic.total, in_round
        # With nothing to compare against, there may have been progress up to this moment.
        if signs != self._signs:
            self._signs = signs
            page[progress.ACTIVE_AT], page[progress.BLOCKED_SINCE] = time.monotonic_ns(), 0
            page[progress.SEEN_ACTIVE] |= any((forwards and forwards.seen, *signs[1:]))
            page[progress.GROUP_TIMEOUT_MS] = int(groups.shortest_timeout_s() * 1000)
        elif traffic.unfinished - {"gloo"}:  # a device's stream may block its rank anywhere
            self._note_blocked()

    def _note_blocked(self) -> None:
        self._page[progress.BLOCKED_SINCE] = self._page[progress.ACTIVE_AT]

    def _answer(self, listener: socket.socket) -> None:
        with listener.accept()[0] as caller:
            caller.settimeout(ANSWER_TIMEOUT_S)
            caller.sendall(progress.ACKNOWLEDGED, socket.MSG_NOSIGNAL)
            caller.sendall(json.dumps(asdict(self._status())).encode() + b"\n", socket.MSG_NOSIGNAL)

    def _status(self) -> RankStatus:
        stacks, groups = Stacks(), self._groups
        function, arguments = stacks.distributed_call()
        leaving = function == "destroy_process_group"
        described = groups.describe(function, arguments) if groups else ()
        # The counters alone can miss it; see `recorder.counters`.
        if any(call.pending for group in described if group.backend != "gloo" for call in group.calls):
            self._note_blocked()
        return RankStatus(
            rank=0,  # the daemon knows
            answered=True,
            stack=stacks.main(),
            threads=stacks.others(),
            may_wait=stacks.may_wait(),
            worker=stacks.worker(),
            blocked_in=None if leaving else function,
            groups=described,
            left=leaving or (groups is not None and groups.left),
        )
