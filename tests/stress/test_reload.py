"""Real ranks are given new settings as a daemon gives them, each at a step of its own."""

import json
import random
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from hpdaemon import runtime, settings
from hpdaemon.protocol.rank import ROUNDS_ASKED, SETUP_SERIAL, SETUP_SUFFIX
from hpdaemon.rank import reload
from hpdaemon.stress import SilentDataCorruptionError, supervised
from tests.stress.job import rounds_on, run
from tests.stress.scripts.train import build, train

pytestmark = pytest.mark.slow


OFF = {}
EVERY_CHECK = {"interval": 2, "detect_type": "all", "model_interval": 2}
LESS_OFTEN = EVERY_CHECK | {"interval": 3, "model_interval": 3}


def options(given):
    given = {"time_budget": "1ms", "patience": "1m"} | given
    return settings.load({f"HPD_STRESS_{k.upper()}": str(v) for k, v in given.items()}).stress_options()


def job(plans, steps, *, also=lambda step, model: None, make=lambda: build("dropout")):
    """A rank's plan has its settings at the start (0), and those that come in the middle of later steps."""
    process, plan = runtime.current(), plans[dist.get_rank()]
    with tempfile.TemporaryDirectory() as folder:
        process.count_steps()
        reload.follow(process, f"{folder}/page", supervised.start(options(plan.get(0, OFF))))

        def during(step, model):
            if step in plan:
                setup = {"metrics_interval": 1, "stress": options(plan[step])}
                setup["stress"]["op"]["of_a_later_release"] = True
                Path(f"{folder}/page{SETUP_SUFFIX}").write_text(json.dumps(setup))
                process.page[SETUP_SERIAL] += 1
            return also(step, model)

        try:
            return train(steps=steps, model=make(), during=during)
        except SilentDataCorruptionError:
            return "halted"


def rounds(rank):
    return [(event["step"], event["check"], event["verdict"]) for event in rank.rounds()]


def waits_that_ran_out(rank):
    return [event for event in rank.rounds() if "came within" in event.get("reason", "")]


def test_rounds_are_turned_on_changed_and_turned_off_from_the_next_step():
    plan = {2: {"interval": 2, "num_detections": 3}, 6: {"interval": 3, "detect_type": "hccs"}, 10: OFF}
    for rank in run(2, job, [plan] * 2, 13):
        assert rounds(rank) == [(4, "aic", "pass"), (6, "aic", "pass"), (9, "hccs", "pass")]
        assert [event["evidence"]["detections"] for event in rank.rounds()] == [3, 3, 1]


def flips_a_weight_in(flipped, step, model):
    if (step, dist.get_rank()) == (flipped, 1):
        next(model.parameters()).data[0, 0] += 1


def flips_at_the_end(step, model):
    flips_a_weight_in(24, step, model)


@pytest.fixture(scope="module")
def undisturbed():
    return [rank.value for rank in run(3, job, [{}] * 3, 24, also=flips_at_the_end)]


@pytest.mark.parametrize("seed", range(5))
def test_any_order_of_reloads_changes_no_gradient_costs_no_wait_and_ends_in_step(undisturbed, seed):
    draw = random.Random(seed)

    def anything():
        return {
            "interval": draw.choice([0, 1, 2, 3]),
            "model_interval": draw.choice([0, 1, 2]),
            "detect_type": draw.choice(["aic", "hccs", "all"]),
            "num_detections": draw.choice([1, 2]),
            "exit_on_sdc": draw.choice([True, False]),
        }

    first, choices = (EVERY_CHECK, OFF)[seed % 2], [anything(), anything(), EVERY_CHECK, OFF]
    plans = [
        {0: first}
        | {step: draw.choice(choices) for step in draw.sample(range(1, 16), 4)}
        | {draw.randint(16, 19): EVERY_CHECK}
        for _ in range(3)
    ]
    ranks = run(3, job, plans, 24, also=flips_at_the_end)
    assert [rank.value for rank in ranks] == undisturbed
    for number, rank in enumerate(ranks):
        assert not waits_that_ran_out(rank)
        assert [verdict for step, _, verdict in rounds(rank) if step in (20, 22)] == ["pass"] * 6
        # Ranks that had ever met at different steps would excuse the flipped weight.
        assert [each for each in rounds(rank) if "sdc" in each] == [(24, "model", "sdc")] * (number == 1)


@pytest.mark.parametrize(
    ("before", "after"),
    [(OFF, EVERY_CHECK), (EVERY_CHECK, LESS_OFTEN)],
)
def test_with_a_node_that_is_never_reloaded_no_rank_waits_and_the_reason_is_given(before, after):
    reloaded, _ = ranks = run(2, job, [{0: before, 3: after}, {0: before}], 8)
    assert not any(map(waits_that_ran_out, ranks))
    later = [event for event in reloaded.rounds() if event["step"] > 3]
    assert {(e["check"], e["verdict"], "different stress" in e.get("reason", "")) for e in later} == {
        ("aic", "pass", False),
        ("hccs", "inconclusive", True),
        ("model", "inconclusive", True),
    }


@pytest.mark.parametrize("other", [OFF, {"interval": 3, "detect_type": "hccs"}])
def test_nodes_that_begin_with_different_settings_wait_once_and_meet_after_a_reload(other):
    quick = {"patience": "2s"}
    plans = [{0: EVERY_CHECK | quick}, {0: other | quick, 7: EVERY_CHECK}]
    for rank in run(2, job, plans, 10):
        assert len({event["step"] for event in waits_that_ran_out(rank)}) <= 1
        assert [verdict for step, _, verdict in rounds(rank) if step > 7] == ["pass"] * 6


def test_ranks_that_meet_run_only_the_checks_and_detections_that_all_have():
    links = {"interval": 1, "detect_type": "hccs"}
    more, fewer = run(2, job, [{0: links | {"num_detections": 3, "model_interval": 1}}, {0: links}], 2)
    assert rounds(fewer) == [(1, "hccs", "pass"), (2, "hccs", "pass")]
    assert [(e["verdict"], e["evidence"]["detections"]) for e in more.rounds("hccs")] == [("pass", 1)] * 2
    assert ["not every rank runs" in event["reason"] for event in more.rounds("model")] == [True] * 2


def flips_in_step_4(step, model):
    flips_a_weight_in(4, step, model)


def test_if_one_node_is_told_to_exit_on_sdc_all_stop_for_what_they_find_together():
    on = {"model_interval": 2}
    ranks = run(3, job, [{0: on, 1: on | {"exit_on_sdc": True}}, {0: on}, {0: on}], 6, also=flips_in_step_4)
    assert [rank.value for rank in ranks] == ["halted"] * 3
    assert (ranks[1].rounds()[-1]["step"], ranks[1].rounds()[-1]["fatal"]) == (4, True)


class Twins(torch.nn.Module):
    """Two models of one layout, after a third that a rank which watches from the start has counted."""

    def __init__(self):
        super().__init__()
        build("plain")
        self.first, self.second = build("plain"), build("plain")
        self.second.module[0].weight.data += 1

    def forward(self, x):
        return self.second(self.first(x))


def test_twin_models_that_a_reload_finds_are_never_compared_with_the_wrong_replica():
    on = {"model_interval": 2}
    for rank in run(3, job, [{0: on}, {0: on}, {1: on}], 4, make=Twins):
        assert rank.verdicts() == {2: "inconclusive", 4: "inconclusive"}
        assert "cannot be told from another" in rank.rounds()[-1]["reason"]


def own_config(step, _):
    if step == 1:
        rounds_on(3)


def test_a_config_of_the_script_s_own_stays():
    for rank in run(2, job, [{2: EVERY_CHECK}] * 2, 6, also=own_config):
        assert rounds(rank) == [(3, "aic", "pass"), (6, "aic", "pass")]


def asks(step, _):
    runtime.current().page[ROUNDS_ASKED] += step == 3


def test_a_round_that_is_asked_for_has_the_new_type():
    for rank in run(2, job, [{1: {"detect_type": "hccs"}}] * 2, 4, also=asks):
        assert rounds(rank) == [(3, "hccs", "pass")]


def raises_the_serial_with_no_file(step, _):
    runtime.current().page[SETUP_SERIAL] += step < 3


def test_settings_that_cannot_be_read_are_reported_once_and_the_old_ones_stay():
    (rank,) = run(1, job, [{0: {"interval": 2}}], 4, also=raises_the_serial_with_no_file)
    assert rank.verdicts() == {2: "pass", 4: "pass"}
    (off,) = [event for event in rank.events if event["event"] == "feature_off"]
    assert (off["feature"], "No such file" in off["reason"]) == ("reload", True)


def one_is_a_step_ahead(step, _):
    """The announced steps are the only clock."""
    for _ in range(2 if (step, dist.get_rank()) == (2, 0) else 1):
        runtime.step()


def test_ranks_that_are_a_step_apart_find_each_other_across_reloads():
    links = {"interval": 2, "detect_type": "hccs", "patience": "1s"}
    other = links | {"interval": 3}
    for rank in run(2, job, [{0: links, 4: other}, {0: links, 7: other}], 24, also=one_is_a_step_ahead):
        assert [verdict for _, _, verdict in rounds(rank)][-2:] == ["pass", "pass"]
