import random
import statistics
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpdaemon.aggregator import runs, series
from hpdaemon.aggregator.ingest import seconds
from hpdaemon.aggregator.problems import job_problems, open_problems
from hpdaemon.aggregator.runs import Run
from hpdaemon.aggregator.summary import RunView
from hpdaemon.protocol.events import encode
from tests.aggregator.story import Story, status
from tests.brokers import event


def fold(events):
    run = Run(1, "gpt", "r1", seconds(events[0]["ts"]), 0.0)
    for number, each in enumerate(events):
        run.apply(number, seconds(each["ts"]), each)
    return run


def summary(events):
    return RunView(fold(events)).summary(silent=False)


def ratio(story, rank, step, total, count, better="higher"):
    part = {"sum": total, "count": count, "better": better}
    story.say(
        "metrics", rank=rank, step=step, values={"acc": total / count} if count else {}, ratios={"acc": part}
    )


def crash_and_resume():
    """10 s to start, 100 steps of which 80 are kept, 5 s to restart, 50 steps, 3 s to exit."""
    story = Story().wait(10).start().train(100).incident().wait(5)
    return story.start(resumed_from=80).train(50).wait(3).finish()


def test_goodput_counts_only_the_steps_that_were_kept():
    result = summary(crash_and_resume().events)
    assert result["wall_s"] == pytest.approx(168)
    assert result["goodput"] == pytest.approx(130 / 168)
    assert result["time_lost_s"] == pytest.approx({"crash": 25, "startup": 10, "shutdown": 3})
    assert (result["step"], result["steps_redone"], result["goodput_assumed"]) == (130, 20, False)
    assert (result["state"], result["restarts"], result["incidents"]) == ("finished", 1, 1)


def test_a_script_that_counts_on_from_its_restored_step_gets_the_same_account():
    story = Story().wait(10).start().train(100).incident().wait(5)
    story.start(resumed_from=80, counts_from=80).train(50).wait(3).finish()
    assert summary(story.events) == summary(crash_and_resume().events)


def test_steps_are_assumed_kept_when_the_script_does_not_say_and_the_summary_says_so():
    story = Story().start(resumed_from=None).train(100).incident().wait(5).start(resumed_from=None).train(50)
    result = summary(story.events)
    assert (result["step"], result["steps_redone"], result["goodput_assumed"]) == (150, 0, True)
    assert result["time_lost_s"] == pytest.approx({"crash": 5})


def test_the_wait_for_a_hang_is_lost_to_the_hang_although_metrics_go_on():
    story = Story().start().train(103, every=10)
    story.wait(600).incident("hang").wait(2).start(resumed_from=103).train(10)
    assert summary(story.events)["time_lost_s"] == pytest.approx({"hang": 602})


def test_a_rollback_past_two_generations_undoes_steps_of_both():
    story = Story().start().train(100).incident("oom").start(resumed_from=100).train(20).incident("sdc")
    result = summary(story.start(resumed_from=50).train(10).events)
    assert (result["step"], result["steps_redone"]) == (60, 70)
    assert result["goodput"] == pytest.approx(60 / 130)
    assert result["time_lost_s"] == pytest.approx({"sdc": 70})


def test_stress_rounds_and_a_generation_that_never_stepped_are_lost_time():
    story = Story().start().wait(7).incident("oom").wait(1).start().train(10).stress(seconds=4).train(10)
    result = summary(story.events)
    assert result["time_lost_s"] == pytest.approx({"oom": 8, "stress_rounds": 4}, abs=0.3)
    assert result["stress"] == {"pass": 4, "inconclusive": 0, "sdc": 0}


@given(st.randoms(use_true_random=False))
@settings(max_examples=15)
def test_the_view_does_not_depend_on_which_node_delivers_first(chance):
    story = crash_and_resume()
    queues = [story.of(node) for node in story.nodes]
    mixed = []
    while queues := [queue for queue in queues if queue]:
        queue, size = chance.choice(queues), chance.choice((1, 40, 1000))
        mixed += queue[:size]
        del queue[:size]
    ordered, shuffled = summary(story.events), summary(mixed)
    for result in (ordered, shuffled):
        del result["last_incident"]["id"]
    assert shuffled.pop("metrics")["loss"] == pytest.approx(ordered.pop("metrics")["loss"])
    assert shuffled == ordered


def test_plain_values_are_averaged_over_ranks_with_their_range():
    story = Story().start()
    for rank, loss in enumerate([1.0, 2.0, 3.0, 6]):
        story.say("metrics", rank=rank, step=7, values={"loss": loss, "note": "text"})
    story.say("metrics", rank=0, step=6, values={"loss": 99.0})
    shown = summary(story.events)["metrics"]
    assert shown == {"loss": {"value": 3.0, "min": 1.0, "max": 6.0, "reports": 4, "step": 7}}


def test_a_ratio_is_the_sum_of_sums_over_the_sum_of_counts():
    story = Story().start()
    for rank, (total, count) in enumerate([(1, 1), (10, 99), (0, 0), (2**24 + 1, 2**25)]):
        ratio(story, rank, 1, total, count)
    assert summary(story.events)["metrics"]["acc"]["value"] == (2**24 + 12) / (2**25 + 100)


@pytest.mark.parametrize(("better", "best", "step"), [("higher", 0.75, 2), ("lower", 0.25, 1)])
def test_the_best_value_never_comes_from_a_step_that_a_rank_has_yet_to_report(better, best, step):
    story = Story(per_node=1).start()
    for at, parts in enumerate([(1, 1), (4, 2), ("NaN", 1), (2, 2)], 1):
        for rank, total in enumerate(parts):
            story.say(
                "metrics",
                rank=rank,
                step=at,
                values={},
                ratios={"acc": {"sum": total, "count": 4, "better": better}},
            )
    ratio(story, 0, 5, 4 * (better == "higher"), 4, better)
    shown = summary(story.of("n0") + story.of("n1"))["metrics"]["acc"]
    assert (shown["best"], shown["best_step"], shown["value"], shown["step"]) == (best, step, 0.5, 4)


def test_a_figure_that_is_job_wide_already_needs_no_other_rank_to_become_the_best():
    story = Story().start()
    part = {"sum": 3, "count": 4, "better": "higher", "whole": True}
    story.say("metrics", rank=0, step=1, values={"accuracy": 0.75}, ratios={"accuracy": part})
    assert summary(story.events)["metrics"]["accuracy"]["best"] == 0.75


def test_one_rank_reporting_twice_in_a_step_does_not_stand_in_for_another():
    story = Story(per_node=1).start()
    ratio(story, 0, 1, 1, 1)
    ratio(story, 0, 1, 2, 2)
    assert summary(story.events)["metrics"]["acc"]["best"] is None
    ratio(story, 1, 1, 0, 1)
    ratio(story, 1, 1, 1, 2)
    assert summary(story.events)["metrics"]["acc"]["value"] == 0.75


def test_a_nan_on_one_rank_shows_in_the_summary_and_is_a_problem():
    story = Story().start().train(2)
    for rank, loss in enumerate([1.0, "NaN", 1.0, 1.0]):
        story.say("metrics", rank=rank, step=3, values={"loss": loss})
    result = summary(story.events)
    assert '"value":"NaN"' in encode(result["metrics"]["loss"])
    assert [problem.kind for problem in job_problems(result)] == ["non_finite"]


def test_a_job_goes_through_its_states():
    story = Story()
    steps = [
        (lambda: None, "starting"),
        (lambda: story.start().train(1), "running"),
        (story.incident, "restarting"),
        (lambda: story.start().train(1), "running"),
        (lambda: story.say("job_left", "n1", exit_code=143), "running"),
        (lambda: story.say("job_left", "n0", exit_code=143), "stopped"),
        (lambda: story.wait(1).say("job_started", run="r1").start(), "running"),
        (story.finish, "finished"),
        (lambda: story.say("job_finished", "n1", exit_code=86), "failed"),
    ]
    for act, state in steps:
        act()
        assert summary(story.events)["state"] == state


def test_warnings_last_until_they_are_cleared_or_the_generation_ends():
    def kinds():
        return [problem.kind for problem in job_problems(summary(story.events))]

    story = Story().start().train(1).say("hang_suspected", culprits=[1]).say("straggler", culprits=[2])
    assert kinds() == ["hang_suspected", "straggler"]
    story.say("hang_cleared")
    assert kinds() == ["straggler"]
    story.stress(corrupt=3).incident("sdc", 3).start()
    assert kinds() == ["sdc"]
    story.say("rolled_back").say("state_not_copied").incident().start()
    assert kinds() == ["state_not_copied"]
    story.say("state_copied").stress(corrupt=3)
    assert kinds() == ["sdc"]


def test_the_rank_that_went_nan_first_is_named_until_the_value_is_finite_again():
    story = Story().start().train(1).say("metrics", rank=2, step=2, values={"loss": "NaN"})
    story.say("non_finite", culprits=[2], summary="First on rank 2.")
    assert [(p.node, p.summary) for p in job_problems(summary(story.events))] == [("n1", "First on rank 2.")]
    assert list(job_problems(summary(story.train(2).events))) == []


def test_a_warning_names_the_node_of_its_culprit():
    story = Story().start().train(1).say("straggler", culprits=[2])
    assert [problem.node for problem in job_problems(summary(story.events))] == ["n1"]


async def test_a_fault_outside_any_job_is_a_problem_for_a_day_or_until_the_node_is_released(open_receiver):
    def problems(later=0):
        return {
            (p.kind, p.severity, p.summary) for p in open_problems(receiver.fleet, [], time.time() + later)
        }

    receiver, feed = open_receiver()
    found = {"job": None, "check": "aic", "device": "cuda:3"}
    feed.events(
        [
            event("stress_round", verdict="sdc", reason="A product was wrong.", **found),
            event("stress_round", verdict="pass", **found),
            event("device_fault", level="error", summary="Xid 79.", job=None),
            event("device_fault", level="warning", summary="It is hot.", job=None),
        ]
    )
    receiver.fleet.save(time.time())
    receiver, feed = open_receiver()
    wrong = ("sdc", "error", "Device cuda:3, aic check: A product was wrong.")
    assert problems() == {wrong, ("device_fault", "error", "Xid 79.")}
    assert problems(later=86401) == set()
    feed.events([event("node_released", job=None)], stream="t")
    assert problems() == set()


def test_names_that_a_script_makes_up_are_bounded_and_leave_room_for_step_time():
    story = Story().start().say("metrics", rank=0, step=1, values={f"m{n}": n for n in range(1000)}).train(1)
    result = summary(story.events)
    assert len(result["metrics"]) == runs.MAX_METRICS + 1
    assert "step_time_s" in result["metrics"]
    assert result["metrics_left_out"]


JUNK = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.sampled_from(["", "NaN", "sdc", 10**400, 1e308]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["loss", "sum", "count", "better", "step_time_s"]), inner, max_size=3
        )
    ),
    max_leaves=6,
)
OWN = """run world_size ranks start resumed_from exit_code cause culprits culprit_nodes summary reason verdict
duration_s values ratios check"""
NUMBER = st.none() | st.integers(-2, 3) | st.just(2**53)
ODD_EVENT = st.builds(
    lambda name, own, **envelope: event(name, **own, **envelope),
    st.sampled_from(["metrics", "node_quarantined", "device_fault", *runs.HANDLERS]),
    st.dictionaries(st.sampled_from(OWN.split()), JUNK, max_size=4),
    generation=NUMBER,
    rank=NUMBER,
    step=NUMBER,
    at=st.sampled_from([0, 1e9, 2e11]),
)


async def test_no_field_of_any_shape_breaks_a_view_or_its_checkpoint(open_receiver):
    receiver, feed = open_receiver()

    @given(st.lists(ODD_EVENT, max_size=8), st.uuids())
    @settings(max_examples=120)
    def check(events, job):
        feed.events([each | {"job": str(job)} for each in events])
        receiver.fleet.save(time.time())
        if run := receiver.fleet.run(str(job)):
            view = RunView(run)
            encode([view.ranks(), view.rounds(), view.incidents(), view.generations()])
            encode([view.series(receiver.database, name) for name in run.series])

    check()
    receiver.refresh()
    assert len(open_problems(receiver.fleet, [], time.time())) > 0
    before = encode(
        sorted(
            (job, receiver.fleet.summarise(receiver.fleet.run(job), 0)) for job in receiver.fleet.summaries
        )
    )
    receiver, _ = open_receiver()
    assert (
        encode(
            sorted(
                (job, receiver.fleet.summarise(receiver.fleet.run(job), 0))
                for job in receiver.fleet.summaries
            )
        )
        == before
    )


async def test_after_a_crash_the_views_are_what_they_would_have_been(open_receiver):
    def views(receiver):
        view = RunView(receiver.fleet.run("gpt"))
        return view.summary(silent=False), view.ranks(), view.series(receiver.database, "loss")

    events = crash_and_resume().events
    receiver, feed = open_receiver()
    feed.events(events[:301])
    receiver.fleet.save(time.time())
    feed.events(events[301:])
    expected = views(receiver)
    assert views(open_receiver()[0]) == expected
    points = expected[2]["points"]
    assert [point["step"] for point in points] == [*range(1, 101), *range(81, 131)]


async def test_a_long_run_keeps_a_bounded_chart_with_exact_means_and_its_spike(open_receiver):
    receiver, feed = open_receiver()
    values = [random.Random(step).random() for step in range(6000)]
    values[4321] = 50.0
    for start in range(0, len(values), 1500):
        feed.events(
            [event("metrics", rank=0, step=s, values={"x": values[s]}) for s in range(start, start + 1500)]
        )
        receiver.fleet.save(time.time())
    chart = RunView(receiver.fleet.run("job")).series(receiver.database, "x")
    width = chart["steps_per_point"]
    assert series.MAX_POINTS / 3 < len(chart["points"]) <= series.MAX_POINTS
    expected = [statistics.fmean(values[s : s + width]) for s in range(0, len(values), width)]
    assert [point["value"] for point in chart["points"]] == pytest.approx(expected)
    assert max(point["max"] for point in chart["points"]) == 50.0


async def test_two_runs_of_one_name_on_one_node_stay_apart_and_the_newer_is_shown(open_receiver):
    receiver, feed = open_receiver()
    old, new = Story(run="old").start().train(9), Story(run="new", at=1_800_000_000).start().train(4)
    for cut in (slice(10), slice(10, None)):
        feed.events(new.events[cut], stream="b")
        feed.events(old.events[cut], stream="a")
    receiver.refresh()
    assert receiver.fleet.summaries["gpt"][0]["step"] == 4
    assert receiver.fleet.summarise(receiver.fleet.run("gpt", "old"), 0)["step"] == 9


async def test_what_a_daemon_says_before_a_run_starts_belongs_to_no_run(open_receiver):
    receiver, feed = open_receiver()
    feed.events([event("waiting", job="gpt", at=1), event("metrics", job="gpt", at=1, values={"load": 1})])
    assert receiver.fleet.run("gpt") is None
    feed.events(Story().start().train(1).finish().events)
    feed.events([event("job_finished", job="gpt", node="n0", run="", exit_code=1)])
    states = [
        receiver.fleet.summarise(receiver.fleet.run("gpt", run), 0)["state"]
        for run in receiver.fleet.run_ids("gpt")
    ]
    assert states == ["failed", "finished"]


async def test_a_run_whose_start_went_to_an_earlier_database_stays_one_run(open_receiver):
    receiver, feed = open_receiver()
    story = Story().start().train(50)
    begun = len(story.events)
    feed.events(story.train(10).events[begun:])
    receiver.fleet.save(time.time())
    begun = len(story.events)
    feed.events(story.incident().start(resumed_from=55).train(10).finish().events[begun:])
    assert list(receiver.fleet.run_ids("gpt")) == ["r1"]
    result = receiver.fleet.summarise(receiver.fleet.run("gpt"), 0)
    assert (result["state"], result["step"], result["steps_redone"]) == ("finished", 65, 5)


async def test_a_script_cannot_fake_an_incident_by_logging_one(open_receiver):
    receiver, feed = open_receiver()
    story = (
        Story()
        .start()
        .train(1)
        .say("incident", logger="train", cause="sdc")
        .say("node_quarantined", logger="t")
    )
    feed.events(story.events)
    assert receiver.fleet.summarise(receiver.fleet.run("gpt"), 0)["incidents"] == 0
    assert receiver.fleet.nodes["n0"].quarantine is None


async def test_a_job_goes_silent_with_its_nodes_but_not_while_the_aggregator_has_no_broker(open_receiver):
    def kinds(at):
        receiver.fleet.refresh(at)
        return sorted(problem.kind for problem in open_problems(receiver.fleet, [], at))

    receiver, feed = open_receiver()
    now = time.time()
    feed.events(Story(nodes=["n0"]).start().train(1).events)
    feed.status("n0", status("running", job="gpt", at=0))  # a node's wrong clock does not count
    assert kinds(now + 25) == []
    assert kinds(now + 40) == ["job_silent", "node_silent"]
    receiver.fleet.set_connected(now + 1, connected=False)
    assert kinds(now + 400) == []
    assert open_receiver()[0].fleet.run("gpt") is not None


async def test_an_old_retained_status_is_not_taken_for_a_heartbeat(open_receiver):
    receiver, feed = open_receiver()
    feed.status("gone", status(at=time.time() - 300), retained=True)
    assert receiver.fleet.nodes["gone"].state(time.time()) == "silent"
    receiver.receive("hpd/v1/nodes/gone/status", b"", False)
    receiver.commit()
    assert receiver.fleet.nodes == {}


async def test_a_reboot_is_no_name_conflict_and_a_late_event_does_not_undo_a_release(open_receiver):
    receiver, feed = open_receiver()
    now = time.time()
    feed.status("n0", status("quarantined", quarantine="bad GPU", at=now - 5))
    assert [problem.summary for problem in open_problems(receiver.fleet, [], now)] == ["bad GPU"]
    for _ in range(2):
        feed.status("n0", status(at=now, daemon="after", home="rebooted"))
    feed.events([event("node_quarantined", node="n0", job=None, reason="bad GPU", at=now - 6)])
    assert open_problems(receiver.fleet, [], now) == []


async def test_a_node_stored_without_versions_opens_and_then_keeps_them(open_receiver):
    receiver, _ = open_receiver()
    now = time.time()
    daemon = {"home": "h", "host": "a", "version": "0.1.0", "state": "idle", "jobs": [], "problems": []}
    daemon |= {"heartbeat_s": 3600.0, "since": now, "heard": now, "deaf_since": now - 4000}
    with receiver.database:
        stored = encode([{"heard": now, "daemons": {"d": daemon}}])
        receiver.database.execute("INSERT INTO nodes VALUES ('n', ?)", (stored,))
    receiver, feed = open_receiver()
    assert receiver.fleet.nodes["n"].state(now) == "idle"
    assert "No acknowledgement" in receiver.fleet.nodes["n"].problems(now)[0]
    versions = {"daemon": "2+b", "keeper": "1+a", "ranks": None}
    feed.status("n", status(at=now, heartbeat_s=3600, versions=versions, acknowledged=False))
    receiver.fleet.save(now)
    node = open_receiver()[0].fleet.nodes["n"]
    assert node.brief("n", now)["versions"] == versions
    assert "No acknowledgement" in node.problems(now)[0]
