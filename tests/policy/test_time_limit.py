import signal

import pytest

from hpdaemon.policy.blame import RankExit, first_fault
from hpdaemon.policy.time_limit import HOLDS_S, STEPS_TO_ACT, Warned

AT_ONCE = Warned(signal.SIGUSR1, 1.0, STEPS_TO_ACT)
STEPS_LATER = Warned(signal.SIGUSR1, 1.0, STEPS_TO_ACT + 1)
MUCH_LATER = Warned(signal.SIGUSR1, HOLDS_S + 1, 0)


def raised(error):
    return RankExit(1, 1, 2.0, own_code=1, errors=[error])


LOST_PEER = raised("RuntimeError: Connection closed by peer")


@pytest.mark.parametrize(
    ("endings", "excused_by"),
    [
        ([RankExit(1, -signal.SIGUSR1, 2.0)], [AT_ONCE, STEPS_LATER]),
        ([RankExit(1, 3, 2.0, own_code=3)], [AT_ONCE, STEPS_LATER]),
        ([raised("SystemExit: out of time")], [AT_ONCE, STEPS_LATER]),
        ([RankExit(0, 0, 1.0), LOST_PEER], [AT_ONCE, STEPS_LATER]),
        ([LOST_PEER], [AT_ONCE]),
        ([raised("RuntimeError: DataLoader worker (pid 7) is killed by signal")], [AT_ONCE]),
        ([raised("OutOfMemoryError: CUDA out of memory")], []),
        ([RankExit(1, -signal.SIGUSR2, 2.0)], []),
        ([RankExit(1, -signal.SIGKILL, 2.0)], []),
        ([RankExit(1, -signal.SIGSEGV, 2.0)], []),
    ],
)
def test_which_endings_a_warning_explains(endings, excused_by):
    fault = first_fault(endings)
    assert [each for each in (AT_ONCE, STEPS_LATER, MUCH_LATER) if each.explains(fault)] == excused_by


def test_where_no_steps_are_counted_an_exception_minutes_later_is_a_failure():
    assert Warned(signal.SIGUSR1, 60.0, 0).explains(first_fault([raised("ValueError: a bad batch")]))
    assert not Warned(signal.SIGUSR1, 180.0, 0).explains(first_fault([raised("ValueError: a bad batch")]))
