"""One rank as its daemon sees it, and what the next daemon needs to know of the ranks."""

import math
import signal
import time
from dataclasses import dataclass, field

from ..policy import blame
from ..protocol import progress
from ..protocol import rank as shared
from .crash_report import CrashReport, read_crash_report


@dataclass(eq=False)
class RankProcess:
    """What the next daemon needs. Times are monotonic."""

    pid: int | None = None
    code: int | None = None
    exited_at: float = math.inf
    signalled_at: float | None = None
    signal_sent: bool = False  # that of `signalled_at`, which is saved before it is sent
    our_signals: set[int] = field(default_factory=set)


@dataclass(eq=False, kw_only=True)
class Rank(RankProcess):
    rank: int
    local_rank: int
    page_path: str = ""
    page: memoryview = field(default_factory=lambda: shared.open_page(None))
    error_file: str | None = None

    @property
    def alive(self) -> bool:
        return self.pid is not None and self.code is None

    def ending(self) -> blame.RankExit:
        failed_at = self.page[shared.FAILED_AT] / 1e9
        at = failed_at or (not self.code and self.page[shared.RETURNED_AT] / 1e9) or self.exited_at
        recorded = self.error_file if self.code and self.code > 0 else None
        has_failed = failed_at or self.code
        crash = read_crash_report(self.page_path, self.page, recorded) if has_failed else CrashReport()
        since = self.page[progress.BLOCKED_SINCE]
        blocked_s = self.exited_at - since / 1e9 if since > self.page[shared.STEP_AT] else 0.0
        timeout_s = self.page[progress.GROUP_TIMEOUT_MS] / 1000 or math.inf
        signals = frozenset(self.our_signals)
        return blame.RankExit(
            self.rank, self.code, at, *crash, self.signalled_at, signals, blocked_s, timeout_s
        )


@dataclass
class RanksState:
    """What the next daemon needs. Times are monotonic."""

    processes: list[RankProcess] = field(default_factory=list)
    started_at: float = field(default_factory=time.monotonic)
    warm: bool | None = None  # None until a server is ready to fork them
    stopping_since: float | None = None
    stop_signal: int = int(signal.SIGTERM)
    killed: bool = False
