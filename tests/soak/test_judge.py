"""The judge passes a sound trial, and each of its checks can fail."""

import json
from dataclasses import replace

import pytest

from tests.soak import judge, plan, report
from tests.soak.log import Log

CLEAN = ["d0", "d1", "d2"]
COPY = "step-00000002-era-1.2", "d2"
SCRIPT, OURS, TORCH = "/x/tests/soak/train.py", "/x/hpdaemon/snapshots/session.py", "/y/torch/autograd.py"


def fault(kind, node="n1", **more):
    return {"note": "fault", "kind": kind, "node": node, "phase": "step"} | more


def incident(cause, ranks, nodes, error="", lead="n0"):
    fields = {"cause": cause, "culprits": ranks, "culprit_nodes": nodes, "evidence": {"error": error}}
    return {"event": "incident", "node": lead, "generation": 0, "summary": f"It failed. {error}"} | fields


def finished(code, reason="A reason."):
    return {"event": "job_finished", "node": "n0", "exit_code": code, "reason": reason}


def ended(code, waiting=()):
    return {"note": "ended", "codes": {"n0": code}, "waiting": waiting}


def quarantined(node):
    return {"event": "node_quarantined", "node": node, "reason": "Corruption."}


def step(digest):
    return {"mark": "step", "node": "n1", "rank": 2, "step": 1, "digest": digest}


def success(digests=("d2",) * 4):
    done = [{"mark": "done", "rank": rank, "step": 2, "digest": each} for rank, each in enumerate(digests)]
    return [*done, finished(0), {"note": "exit", "node": "n0", "code": 0}, ended(0)]


SUBMIT = {"note": "submit"}
NO_ROOM, NO_PART = finished(74, "No space left on device"), finished(74, "no part came from rank 2")
NEXT = {"note": "episode", "index": 1}
BORN = [{"mark": "born", "rank": rank, "node": f"n{rank}"} for rank in (0, 1)]
OUT_OF_REACH = finished(1, "The job ended while this node was out of reach.")
KILL = fault("kill-rank", rank=2)
CORRUPTION = fault("corrupt-compute"), step("wrong")
NAN = fault("nan"), {"mark": "nan"}, step("wrong")
RAISED = incident("crash", [], [], "FloatingPointError: the loss is not finite")


def record(*entries, end=None, copy=COPY, copies=None, output="", **planned):
    entries = [SUBMIT, {"note": "episode", "index": 0}, *entries, *(success() if end is None else end)]
    log = Log(entry | {"at": 10.0 * index} for index, entry in enumerate(entries))
    return judge.Record(
        replace(plan.make(0, 1), **planned),
        log,
        CLEAN,
        copies or [copy] * len(log.find(note="ended")),
        {"n0.out": output},
    )


def verdict(*entries, **options):
    return [text.partition(":")[0] for text in judge.violations(record(*entries, **options))]


def traceback(error, *files):
    frames = "".join(f'  File "{file}", line 1, in f\n    f()\n' for file in files)
    return f"Traceback (most recent call last):\n{frames}{error}\n"


@pytest.mark.parametrize(
    "entries",
    [
        [],
        [KILL, incident("crash", [2], ["n1"])],
        [KILL, incident("crash", [2], ["n1"]), finished(137, "It failed.  No restarts are left"), ended(137)],
        [*CORRUPTION, incident("sdc", [2], ["n1"]), quarantined("n1"), finished(86), ended(86)],
        [*NAN, RAISED],
        [*NAN, RAISED, RAISED | {"node": "n1"}],
        [fault("cut-node"), incident("node_lost", [], []), finished(1, "Gave up."), OUT_OF_REACH],
        [fault("cut-node", "n0"), incident("node_lost", [2, 3], ["n1"])],
        [fault("kill-node"), fault("kill-node", "n2"), incident("node_lost", [1, 2], ["n1", "n2"])],
        [fault("full-snapshots"), NO_ROOM, ended(74)],
        [fault("kill-node"), NO_PART, ended(74)],
        [fault("full-snapshots"), NO_ROOM, finished(74, "the node of rank 0 has given up"), ended(74)],
        [fault("kill-node"), finished(1, "Gave up after 40 s."), ended(1, ["n1"])],
    ],
)
def test_a_sound_trial_passes(entries):
    assert verdict(*entries) == []


@pytest.mark.parametrize(
    ("entries", "violation"),
    [
        ([incident("crash", [], [])], "blame"),
        ([KILL, incident("crash", [3], ["n1"])], "blame"),
        ([KILL, incident("crash", [], [])], "blame"),
        ([KILL, incident("hang", [2], ["n1"])], "blame"),
        ([KILL, NEXT, incident("crash", [2], ["n1"])], "blame"),
        ([fault("freeze-node"), incident("node_lost", [0, 1], ["n0"], lead="n1")], "blame"),
        ([fault("kill-node"), incident("node_lost", [1, 2], ["n1", "n2"])], "blame"),
        ([fault("full-shm"), incident("crash", [2], ["n1"])], "blame"),
        ([*NAN, RAISED, RAISED], "blame"),
        ([*NAN, RAISED, RAISED | {"generation": 1}], "blame"),
        ([*NAN, incident("crash", [1], ["n0"])], "blame"),
        ([*CORRUPTION, incident("crash", [2], ["n1"]), quarantined("n1")], "blame"),
        ([*CORRUPTION], "quarantine"),
        ([*CORRUPTION, quarantined("n1"), quarantined("n0")], "quarantine"),
        ([KILL, quarantined("n1")], "quarantine"),
        ([KILL, finished(86), ended(86)], "ending"),
        ([KILL, NO_PART, ended(74)], "ending"),
        ([fault("full-snapshots"), finished(74, "the node of rank 0 has given up"), ended(74)], "ending"),
        ([fault("kill-node"), NO_ROOM, ended(74)], "ending"),
        ([fault("cut-link"), finished(74), ended(74)], "ending"),
        ([KILL, finished(1, "how the job ended is not known")], "ending"),
        ([fault("hung-snapshots"), incident("crash", [2], ["n1"], "RefusedStateError: no")], "blame"),
        ([*NAN, RAISED | {"culprits": [0], "culprit_nodes": ["n0"]}], "blame"),
        ([KILL, finished(1, "Gave up after 40 s."), ended(1)], "ending"),
        ([KILL, finished(1, "No restarts are left"), ended(1)], "ending"),
        ([{"note": "exit", "node": "n1", "code": 1}], "ending"),
        ([finished(0), {"note": "exit", "node": "n0", "code": 1}], "ending"),
        ([KILL, ended(1, ["n1"])], "ending"),
        ([*BORN, ended(0) | {"codes": {"n0": 0, "n1": 74}}], "ending"),
        ([fault("cut-node"), OUT_OF_REACH], "ending"),
        ([{"note": "left", "commands": ["python"]}], "left running"),
        ([{"note": "stuck", "waiting_for": "the job"}], "stuck"),
        ([{"event": "internal_error", "node": "n0"}], "traceback"),
    ],
)
def test_each_wrong_outcome_is_a_violation(entries, violation):
    assert verdict(*entries) == [violation]


def test_exit_0_needs_the_clean_weights_on_every_rank_and_on_disk():
    assert verdict(end=success(["d2", "d2", "d1", "d2"])) == ["weights"]
    assert verdict(end=success(["d2"] * 3)) == ["weights"]
    assert verdict(copy=("step-00000001-era-1.1", "d1")) == verdict(copy=None) == ["copy"]
    assert verdict(fault("full-snapshots"), end=[NO_ROOM, ended(74)]) == ["unfinished"]


def test_a_second_run_does_not_make_up_for_an_untrue_exit_0():
    first = fault("kill-node"), *BORN, *success()[:-1], ended(0) | {"codes": {"n0": 0, "n1": 74}}, SUBMIT
    assert verdict(*first) == []
    assert verdict(*first, copies=[("step-00000001-era-1.1", "d1"), COPY]) == ["copy"]
    assert verdict(*first, end=success([])) == ["weights"]


def test_a_job_with_a_spare_must_outlive_a_corrupt_node():
    entries = *CORRUPTION, quarantined("n1"), finished(86), ended(86)
    assert verdict(*entries, backend="etcd", spares=1) == ["ending"]
    assert verdict(*entries, backend="etcd", spares=0) == []


def test_a_corruption_counts_only_if_it_changed_the_weights():
    assert record(fault("corrupt-compute"), step("d1")).faults == []
    totals = report.Totals()
    totals.add(record(*CORRUPTION, KILL), ["a violation"])
    assert (totals.faults, totals.failed) == (2, [0])
    assert "in a pair 2" in str(totals)


@pytest.mark.parametrize(
    "wrap",
    [
        str,
        lambda line: line and f"[rank1]: {line}",
        lambda line: json.dumps({"event": "output", "rank": 1, "line": line}),
    ],
)
def test_a_traceback_is_ours_unless_the_script_got_an_error_that_it_must_expect(wrap):
    def is_ours(text):
        return verdict(output="".join(wrap(line) + "\n" for line in text.splitlines())) == ["traceback"]

    lost = traceback("torch.distributed.DistNetworkError: reset", OURS)
    chained = lost + "\nThe above exception was the direct cause of the following exception:\n\n"
    assert is_ours(lost)
    assert is_ours(traceback("KeyError: 3", SCRIPT, OURS))
    assert is_ours(traceback("KeyError: 3", SCRIPT, OURS, "/usr/lib/python3.11/json/decoder.py"))
    assert is_ours(chained + traceback("KeyError: 3", SCRIPT, OURS))
    assert not is_ours(chained + traceback("StateError: the folder is gone", SCRIPT, OURS))
    assert not is_ours(traceback("FloatingPointError: NaN", OURS, SCRIPT))
    assert not is_ours(traceback("RuntimeError: [gloo/pair.cc] closed by peer", SCRIPT, OURS, TORCH))


def test_plans_follow_from_the_seed_and_cover_everything():
    plans = [plan.make(seed, 20) for seed in range(30)]
    assert plans[7] == plan.make(7, 20)
    assert plan.make(7, 3).episodes == (*plans[7].episodes[:3], plans[7].episodes[-1])
    faults = [fault for each in plans for episode in each.episodes for fault in episode]
    assert {fault.kind for fault in faults} == plan.KINDS.keys()
    assert {fault.phase for fault in faults} >= {"step", "round", "copy", "restart", "restore", "shutdown"}
    assert len({(each.backend, each.mode) for each in plans}) == 6
