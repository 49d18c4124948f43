import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpdaemon.policy.blame import RankExit, first_fault
from hpdaemon.policy.incident import root_cause
from hpdaemon.protocol.cluster import Assignment, Certainty, Fault, Report

GLOO = "RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer [127.0.0.1]:52370"


def raised(rank, at, *errors, code=1, **more):
    return RankExit(rank, code, at, own_code=1, errors=errors, **more)


def stopped(rank, at, code=-signal.SIGTERM):
    return RankExit(rank, code, at + 0.01, signalled_at=at, our_signals=frozenset({signal.SIGTERM}))


@given(
    culprit=st.sampled_from(
        [RankExit(3, -9, 5.0), RankExit(3, -11, 5.0), RankExit(3, 4, 5.0), raised(3, 5.0, "KeyError")]
    ),
    times=st.lists(st.tuples(st.floats(0, 10), st.booleans()), max_size=6),
    data=st.data(),
)
def test_victims_are_never_blamed_whenever_they_end(culprit, times, data):
    victims = [
        raised(10 + n, at, GLOO) if secondary else stopped(10 + n, at)
        for n, (at, secondary) in enumerate(times)
    ]
    assert first_fault(data.draw(st.permutations([culprit, *victims]))).culprits == (3,)


def test_of_two_ranks_that_fail_by_themselves_the_first_is_blamed():
    assert first_fault([raised(0, 2.001, "ValueError"), raised(1, 2.0, "ValueError")]).culprits == (1,)


def test_a_sigkill_that_is_reported_a_moment_late_still_comes_first():
    assert first_fault([RankExit(0, 1, 1.0), RankExit(1, -9, 1.05)]).culprits == (1,)


def test_an_error_that_wraps_a_communication_error_accuses_no_one():
    fault = first_fault([raised(0, 1.0, "TrainingError: step failed", GLOO), stopped(1, 3.0)])
    assert (fault.culprits, fault.exit_code) == ((), 1)


def test_what_a_rank_does_on_our_signal_is_no_fault():
    late = raised(1, 2.0, "RuntimeError: preempted", signalled_at=1.0)
    assert first_fault([stopped(0, 1.0, code=143), late]) is None


def test_a_rank_keeps_its_own_code_if_we_cut_its_clean_up_short():
    ending = RankExit(
        0, -signal.SIGTERM, 1.0, own_code=3, signalled_at=3.0, our_signals=frozenset({signal.SIGTERM})
    )
    assert first_fault([ending]).exit_code == 3


@pytest.mark.parametrize(
    ("ending", "oom_killed", "cause"),
    [
        (raised(0, 1, "OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"), False, "oom"),
        (raised(0, 1, "MemoryError"), False, "oom"),
        (raised(0, 1, "RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed."), True, "oom"),
        (raised(0, 1, "ValueError: the model is out of memory slots"), False, "crash"),
        (RankExit(0, -9, 1), True, "oom"),
        (RankExit(0, -9, 1), False, "crash"),
        (RankExit(0, -11, 1), True, "crash"),
    ],
)
def test_out_of_memory_is_told_from_a_crash(ending, oom_killed, cause):
    assert first_fault([ending], oom_killed=oom_killed).cause == cause


def test_across_nodes_the_kind_of_fault_decides_and_not_who_was_heard_first():
    assignments = {"a": Assignment("1", 0, 0, 2), "b": Assignment("2", 1, 2, 2)}
    names = {"a": "A", "b": "B"}
    secondary = Report("a", "1", "A", 2, fault=first_fault([raised(0, 1.0, GLOO)]))
    original = Report("b", "2", "B", 2, fault=first_fault([raised(3, 9999.0, "KeyError")]))
    assert root_cause([secondary, original], [], assignments, [], names).culprits == (3,)
    lost = root_cause([secondary], [], assignments, ["b"], names)
    assert (lost.cause, lost.culprits) == ("node_lost", (2, 3))
    assert root_cause([secondary], [], assignments, [], names).culprits == ()
    assert root_cause([secondary], ["b"], assignments, [], names).culprits == (2, 3)
    assert root_cause([secondary], ["b", "c"], assignments, [], names).culprits == ()


def test_an_interface_that_gloo_cannot_find_is_the_ranks_own_error():
    error = "RuntimeError: [enforce fail at gloo/transport/tcp/device.cc:84] Unable to find address for: eth9"
    assert first_fault([raised(1, 1.0, error)]).culprits == (1,)


def aborted(blocked_s, timeout_s=600):
    return RankExit(0, -signal.SIGABRT, 1.0, blocked_s=blocked_s, group_timeout_s=timeout_s)


@pytest.mark.parametrize(
    ("blocked_s", "timeout_s", "culprits"),
    [(0, 600, (0,)), (6, 600, (0,)), (60, 600, ()), (660, 600, ()), (10, 10, ()), (1, 10, (0,))],
)
def test_an_abort_is_secondary_only_after_as_long_a_wait_as_the_watchdog_needs(
    blocked_s, timeout_s, culprits
):
    assert first_fault([aborted(blocked_s, timeout_s)]).culprits == culprits


def test_a_rank_that_fails_after_the_watchdog_has_aborted_another_is_still_the_culprit():
    assert first_fault([aborted(660), raised(1, 2.0, "KeyError")]).culprits == (1,)


def test_the_suspect_of_a_stall_is_named_after_a_timeout_and_after_no_other_failure():
    suspected = Fault("hang", (1,), "Rank 1 is idle.", 124, Certainty.CIRCUMSTANTIAL)

    def fault(ending):
        report = Report("a", "1", "A", 2, fault=first_fault([ending]))
        return root_cause([report], [], {"a": Assignment("1", 0, 0, 2)}, [], {"a": "A"}, suspected)

    timed_out = fault(aborted(660))
    assert (timed_out.culprits, timed_out.evidence["aborted"]["signal"]) == ((1,), "SIGABRT")
    assert fault(aborted(6)).culprits == (0,)
    assert fault(aborted(90)).culprits == ()
    assert fault(raised(0, 1.0, GLOO)).culprits == ()
