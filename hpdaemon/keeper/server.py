"""The main process of `hpdaemon serve`: it runs the daemon as its child, and starts it again when it dies.

It holds what the daemon leaves with it, and does not know what any of that is for. The fork server's socket
is among that, so ranks outlive a daemon. It imports nothing after its start, since its files may be replaced.
"""

import contextlib
import os
import select
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from math import inf
from typing import Any

from .. import processes
from ..build import build
from ..errors import exit_status
from ..protocol import keeper as messages
from ..protocol import packets, systemd
from ..protocol.keeper import Attached, Ready, Replace
from .relays import Relays

TICK_S = 1.0
#: For a daemon to become ready, other than the first, whose job may have devices to count.
START_TIMEOUT_S = 60.0
MAX_PAUSE_S = 5.0
#: A daemon that fails within this time of being ready has not worked.
TRIAL_S = 5.0
#: After a stop signal, so many daemons get to try to stop the ranks in order.
MAX_ENDS_WHILE_STOPPING = 5
#: When the keeper exits, the fork server gets this long to end the ranks and free their memory.
CLEANUP_S = 5.0
#: And then the reader of their output gets this long.
FLUSH_S = 10.0

_PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


class _Daemon:
    """One run of the daemon. Its times are on the keeper's clock."""

    def __init__(self, how: Ready | Replace, attached: Attached, now: float, replaces: Ready | None) -> None:
        self.link, theirs = packets.pair()
        with theirs:
            packets.send(self.link, attached)
            self.process = subprocess.Popen(
                [*how.command, str(theirs.fileno())],
                env=how.environment,
                pass_fds=[theirs.fileno(), *attached.held.values()],
                start_new_session=True,  # Ctrl-C reaches it once, through the keeper
            )
        self.link.setblocking(False)
        #: For a reload: how to start the daemon before, should this one fail.
        self.replaces = replaces
        self.heard_at, self.ready_at = now, inf
        self.quits = False
        self.successor: Replace | None = None
        self.killed_because: str | None = None

    @property
    def ready(self) -> bool:
        return self.ready_at < inf

    @property
    def has_worked(self) -> bool:
        return self.heard_at - self.ready_at >= TRIAL_S


class KeeperServer:
    def __init__(self, command: Sequence[str]) -> None:
        environment = {k: v for k, v in os.environ.items() if k not in systemd.VARIABLES}
        #: Of the last daemon that became ready. Until one has, the keeper lives and dies with the first.
        self._last = Ready(list(command), environment, [], inf, inf)
        self._held: dict[str, int] = {}
        self._relays = Relays()
        self._attached = Attached(messages.VERSION, build(), self._held, processes.raise_file_limit())
        self._daemon: _Daemon | None = None
        self._exit_code: int | None = None
        self._stop_signal: int | None = None
        self._ends_since_stop = 0
        self._failures = 0  # daemons in a row that did not last
        # Time counts only while this process runs, and so not while the whole unit is suspended.
        self._now = self._renewed_at = self._start_at = 0.0
        self._wakeup, wakeup_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup_writer, warn_on_full_buffer=False)
        self._catch([signal.SIGCHLD, *_PASSED_ON])

    def run(self) -> int:
        processes.adopt_orphans()
        tick_s = min(TICK_S, (systemd.watchdog_s() or inf) / 3)
        self._start(self._last)
        read_at, fed_at = time.monotonic(), -inf
        while self._exit_code is None:
            self._wait(tick_s if self._daemon else min(tick_s, max(self._start_at - self._now, 0.0)))
            now = time.monotonic()
            self._now, read_at = self._now + min(now - read_at, 2 * tick_s), now
            if systemd.watchdog_s() and now - fed_at >= tick_s / 2:
                systemd.notify("WATCHDOG=1")
                fed_at = now
            self._read_messages()
            self._pass_on_signals()
            self._reap()
            self._check_deadlines()
        self._end_everything()
        return self._exit_code

    def _wait(self, timeout_s: float) -> None:
        poller = select.poll()
        poller.register(self._wakeup, select.POLLIN)
        if self._daemon is not None and self._daemon.link.fileno() >= 0:
            poller.register(self._daemon.link, select.POLLIN)
        poller.poll(timeout_s * 1000)

    # The daemon's life

    def _start(self, how: Ready | Replace) -> None:
        before_reload = self._last if isinstance(how, Replace) else None
        try:
            self._daemon = _Daemon(how, self._attached, self._now, before_reload)
        except OSError as error:
            if self._attached.predecessor is None:
                raise
            self._replace(f"could not be run ({error})", before_reload, failed=True, was_ready=False)

    def _reap(self) -> bool:
        """Whether any child is left. Those of dead daemons are among them."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if self._daemon is not None and ended[0] == self._daemon.process.pid:
                    self._read_messages()
                    self._ended(self._daemon, os.waitstatus_to_exitcode(ended[1]))
        except ChildProcessError:
            return False
        return True

    def _ended(self, daemon: _Daemon, code: int) -> None:
        self._daemon, daemon.process.returncode = None, code
        daemon.link.close()
        how = daemon.killed_because or (
            f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        )
        status = exit_status(code)
        self._ends_since_stop += self._stop_signal is not None
        if daemon.quits or self._ends_since_stop > MAX_ENDS_WHILE_STOPPING:
            self._exit_code = status
        elif daemon.successor is not None:
            self._attached = self._attached._replace(predecessor="")
            self._start(daemon.successor)
        elif not daemon.ready and (self._attached.predecessor is None or (self._stop_signal and code > 0)):
            if code < 0 or self._attached.predecessor is not None:  # else it has said why
                self._say(
                    f"The daemon {how} as it started. Any ranks are ended, and no last copy is written."
                )
            self._exit_code = status
        else:
            # A SIGKILL or SIGTERM that is not ours says nothing about the daemon.
            by_itself = daemon.killed_because is not None or -code not in (signal.SIGKILL, signal.SIGTERM)
            self._replace(
                how, daemon.replaces, failed=by_itself and not daemon.has_worked, was_ready=daemon.ready
            )

    def _replace(self, how: str, before_reload: Ready | None, *, failed: bool, was_ready: bool) -> None:
        if before_reload is not None and (failed or not was_ready):
            self._last, self._attached = before_reload, self._attached._replace(reload_error=how)
            failed = False
        else:
            self._attached = self._attached._replace(predecessor=how)
        if failed:
            left_s = self._last.lease_s - (self._now - self._renewed_at)
            self._say(f"The daemon {how} as it started. Ranks go on without one for {left_s:.0f} s more.")
        self._plan_start(failed=failed)

    def _plan_start(self, *, failed: bool) -> None:
        self._failures = self._failures + 1 if failed else 0
        self._start_at = self._now + min(0.1 * (2 ** min(self._failures, 10) - 1), MAX_PAUSE_S)

    def _check_deadlines(self) -> None:
        daemon = self._daemon
        if self._exit_code is not None:
            return
        if self._now - self._renewed_at >= self._last.lease_s:
            self._say(f"No daemon has run for {self._last.lease_s:g} s (HPD_LEASE), so the ranks are ended.")
            self._exit_code = 1
        elif daemon is None:
            if self._now >= self._start_at:
                self._start(self._last)
        elif daemon.ready or self._attached.predecessor is not None or self._stop_signal is not None:
            limit_s = (
                min(self._last.watchdog_s, systemd.watchdog_s() or inf) if daemon.ready else START_TIMEOUT_S
            )
            if self._now - daemon.heard_at >= limit_s:
                daemon.killed_because = f"was killed by the watchdog after {limit_s:g} s without an answer"
                processes.send([daemon.process.pid], signal.SIGKILL)

    def _end_everything(self) -> None:
        if self._daemon is not None:
            processes.send([self._daemon.process.pid], signal.SIGKILL)
            self._daemon = None
        while self._held:
            self._release(next(iter(self._held)))
        for _ in range(2):
            deadline = time.monotonic() + CLEANUP_S
            while (left := self._reap()) and time.monotonic() < deadline:
                time.sleep(0.02)
            if left:
                processes.send(processes.descendants(os.getpid()), signal.SIGKILL)
        _in_thread(self._relays.flush, FLUSH_S)

    def _say(self, sentence: str) -> None:
        self._relays.say(f"hpdaemon: {sentence}")
        systemd.notify(f"STATUS={sentence}")

    # Signals

    def _catch(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            if not (number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN):  # under nohup
                signal.signal(number, lambda *_: None)

    def _pass_on_signals(self) -> None:
        with contextlib.suppress(BlockingIOError):
            for number in os.read(self._wakeup, 4096):
                if number in (signal.SIGTERM, signal.SIGINT, *self._last.stop_signals):
                    self._stop_signal = number  # for a daemon that has yet to start, too
                daemon = self._daemon
                if (
                    number != signal.SIGCHLD
                    and daemon
                    and (daemon.ready or self._attached.predecessor is None)
                ):
                    send = processes.send if daemon.ready else processes.stop
                    send([daemon.process.pid], number)

    # Messages

    def _read_messages(self) -> None:
        daemon = self._daemon
        while daemon is not None and daemon.link.fileno() >= 0:
            try:
                message, descriptors = packets.receive(daemon.link, messages.FROM_DAEMON)
            except BlockingIOError:
                return
            except EOFError:
                daemon.link.close()
            else:
                self._obey(daemon, message, descriptors[0] if descriptors else None)

    def _obey(self, daemon: _Daemon, message: Any, descriptor: int | None) -> None:
        match message:
            case messages.Ready():
                self._catch(message.stop_signals)
                if self._stop_signal is not None and not daemon.ready:
                    processes.send([daemon.process.pid], self._stop_signal)
                self._last, daemon.ready_at = message, min(daemon.ready_at, self._now)
                self._attached = self._attached._replace(reload_error=None)
                self._heard(daemon)
            case messages.Alive() if daemon.ready:
                self._heard(daemon)
            case messages.Hold(name) if descriptor is not None:
                self._release(name)
                self._held[name] = descriptor
            case messages.Release(name):
                self._release(name)
            case messages.Locate(name):
                with contextlib.suppress(OSError):
                    packets.send(daemon.link, messages.Located(name, self._held.get(name)))
            case messages.Relay():
                self._relays.start(message, descriptor)
            case messages.EndRelays():
                self._relays.end_files()
            case messages.Notify(assignment):
                systemd.notify(assignment)
            case messages.Replace():
                daemon.successor = message
            case messages.Quit():
                daemon.quits = True

    def _heard(self, daemon: _Daemon) -> None:
        daemon.heard_at = self._now
        if daemon.has_worked or not self._failures:  # daemons that keep failing at once renew nothing
            self._renewed_at = self._now

    def _release(self, name: str) -> None:
        if (descriptor := self._held.pop(name, None)) is None:
            return
        if os.fstat(descriptor).st_size < 2**24:
            os.close(descriptor)
        else:  # freeing memory takes about 0.2 s for each GiB
            _in_thread(lambda: os.close(descriptor), wait_s=0.0)


def _in_thread(work: Callable[[], None], wait_s: float) -> None:
    thread = threading.Thread(target=work, daemon=True)
    try:
        thread.start()
    except RuntimeError:  # a limit on processes has been reached
        work()
    else:
        thread.join(wait_s)
