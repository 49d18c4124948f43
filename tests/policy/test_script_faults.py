"""Who is blamed when several ranks fail, and when a script that does not load ends the job."""

import signal
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpdaemon.policy.blame import RankExit, first_fault
from hpdaemon.policy.generation_state import GenerationState, settle_s
from hpdaemon.policy.node_history import NodeHistory
from hpdaemon.policy.restart import RestartRules, after_fault
from hpdaemon.policy.transitions import Trigger
from hpdaemon.protocol.cluster import Activity, JobRecord, Order, Phase, Report
from tests.policy.test_blame import GLOO, raised, stopped

SYNTAX = "SyntaxError: invalid syntax (train.py, line 3)"
IMPORT = "ModuleNotFoundError: No module named 'tourch'"
NAME = "NameError: name 'modle' is not defined"
BAD = "ValueError: the batch is bad"
STOPPED = None
RUN = Order(Phase.RUN, JobRecord("run", 0))


def ending(rank, how):
    """`how` is an exception's text, an exit code, or STOPPED."""
    if how is STOPPED:
        return stopped(rank, 100.0)
    return raised(rank, rank + 1.0, how) if isinstance(how, str) else RankExit(rank, how, rank + 1.0)


def reports(*nodes, stepped=False):
    ranks = iter(range(1000))
    return [
        Report(
            *(name, "1", name, len(node)),
            activity=Activity.READY,
            ran=0,
            fault=first_fault([ending(next(ranks), how) for how in node]),
            succeeded=all(how == 0 for how in node),
            stepped=stepped,
        )
        for name, node in zip("abcdefgh", nodes, strict=False)
    ]


def judge(*nodes, stepped=False):
    """The root cause, and the nodes that HPD_QUARANTINE_AFTER=1 takes out for it."""
    generation = GenerationState.of(members := reports(*nodes, stepped=stepped))
    for report in members:
        generation.heard(report, RUN, 0.0)
    fault = generation.root_cause(None, someone_leaves=False)
    return fault, "".join(NodeHistory().blame(generation.blamed(fault), fault, 1))


@pytest.mark.parametrize(
    ("nodes", "culprits", "quarantined"),
    [
        # The script's fault
        ([[SYNTAX] * 2], (), ""),
        ([[BAD] * 2] * 3, (), ""),
        ([[2, 2], [2, 2]], (), ""),
        ([[-signal.SIGSEGV], [-signal.SIGSEGV]], (), ""),
        ([[IMPORT, IMPORT], [IMPORT, STOPPED]], (), ""),
        ([[BAD], [BAD], [GLOO]], (), ""),
        ([[IMPORT]], (), ""),
        ([["OutOfMemoryError: CUDA has 2 GiB", "OutOfMemoryError: CUDA has 9 MiB"]], (), ""),
        # The rank is known, but its node did not cause it
        ([[BAD]], (0,), ""),
        ([[STOPPED, IMPORT, STOPPED]], (1,), ""),
        ([[NAME], [GLOO]], (0,), ""),
        ([[1], [1]], (0,), ""),
        # One rank's or one node's fault
        ([[STOPPED, BAD]], (1,), "a"),
        ([[GLOO, GLOO], [GLOO, BAD]], (3,), "b"),
        ([[STOPPED], [IMPORT] * 8], (1,), "b"),
        ([[IMPORT], [IMPORT], [STOPPED], [STOPPED]], (0,), "a"),
        ([[-9, -9]], (0,), "a"),
        ([[-signal.SIGTERM]] * 2, (0,), "a"),
        ([[-9], [BAD], [BAD]], (0,), "a"),
        ([["KeyError: 'x'", BAD, BAD]], (0,), "a"),
        ([[BAD, BAD, 0]], (0,), "a"),
        ([[BAD], [BAD], [0]], (0,), "a"),
        ([["RuntimeError: CUDA error: uncorrectable ECC error encountered"] * 2], (0,), "a"),
    ],
)
def test_ranks_that_fail_alike_clear_their_nodes_and_a_single_culprit_does_not(nodes, culprits, quarantined):
    fault, leaving = judge(*nodes)
    assert (fault.culprits, leaving) == (culprits, quarantined)


def test_exit_code_1_without_a_report_may_follow_from_a_peers_crash_once_training_runs():
    assert judge([1], [1], stepped=True)[1] == "a"


@given(st.lists(st.integers(0, 2**48), min_size=2, max_size=8))
def test_ranks_pids_and_addresses_make_no_difference(numbers):
    fault, _ = judge(
        *([f"OSError: rank {n} on gpu{n % 11}, 10.0.0.{n % 256}: <File at {n:#x}>"] for n in numbers)
    )
    assert fault.summary.startswith(f"Every rank raised OSError: rank {numbers[0]} ")
    assert (fault.culprits, fault.evidence["ranks_alike"]) == ((), len(numbers))


def test_the_summary_counts_only_ranks_that_did_fail():
    assert judge([-11, -11, STOPPED])[0].summary.startswith("2 of 3 ranks were killed by SIGSEGV.")


def test_the_lead_waits_for_the_other_nodes_before_a_step_and_later_only_after_a_typo():
    def stops_at(how, stepped):
        generation = GenerationState.of(members := reports([how], [STOPPED], stepped=stepped))
        if generation.heard(members[0], RUN, 0.0) is Trigger.FAULT:
            return 0
        assert generation.stop_at == settle_s(members[0].fault, stepped=stepped)
        return generation.stop_at

    assert [stops_at(how, False) for how in (IMPORT, NAME, BAD, -9)] == [5, 2, 2, 0]
    assert [stops_at(how, True) for how in (IMPORT, NAME, BAD, -9)] == [5, 2, 0, 0]


def delays(*errors, stepped_first=False, **options):
    """The wait after each generation, up to the one that ends the job."""
    record, found = JobRecord(), []
    for generation, error in enumerate(errors):
        stepped = stepped_first and generation == 0
        fault, record = judge([error] * 2)[0], replace(record, generation=generation)
        decision = after_fault(RestartRules(100), record, fault, stepped=stepped, healthy_s=0, **options)
        record = decision.record
        found.append(decision.delay_s)
    return found


def test_the_same_load_error_twice_in_a_row_ends_a_job_that_has_made_no_step():
    assert delays(SYNTAX, SYNTAX) == delays(IMPORT, IMPORT) == [0, None]
    assert delays(SYNTAX, SYNTAX.replace("3", "9"), IMPORT, BAD, IMPORT, IMPORT) == [0, 0, 0, 8, 0, None]
    assert delays(BAD, BAD, BAD) == [1, 2, 4]


def test_a_job_that_has_made_steps_or_leaves_the_node_out_goes_on_after_load_errors():
    assert delays(BAD, IMPORT, IMPORT, IMPORT, stepped_first=True) == [0, 1, 2, 4]
    assert delays(IMPORT, IMPORT, stepped_first=True) == [0, 1]
    assert delays(IMPORT, IMPORT, quarantined=True) == [1, 2]


def test_a_no_retry_code_holds_when_every_rank_exits_with_it():
    rules, fault = RestartRules(1, no_retry_codes=frozenset({3})), judge([3, 3])[0]
    assert fault.culprits == ()
    assert after_fault(rules, JobRecord(), fault, stepped=True, healthy_s=1).delay_s is None


def test_refused_state_ends_the_job_at_once_and_blames_nobody():
    fault, leaving = judge([STOPPED], ["RefusedStateError: lr was 0.1"])
    assert (fault.culprits, leaving) == ((), "")
    traceback = "hpdaemon.snapshots.errors.RefusedStateError: lr was 0.1\n\nTrainingError: failed"
    for each in (fault, first_fault([raised(0, 1.0, "TrainingError: failed", traceback=traceback)])):
        assert after_fault(RestartRules(9), JobRecord(), each, stepped=True, healthy_s=1).delay_s is None
