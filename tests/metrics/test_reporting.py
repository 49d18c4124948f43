"""What `hpdaemon.report` publishes for a metric, and what a metric of one's own gets from its base."""

import copy
import math
import subprocess
import sys

import pytest
import torch

import hpdaemon
from hpdaemon.integrations.logged import forward
from hpdaemon.metrics import Accuracy, Loss, Metric
from hpdaemon.metrics.mean import MAX_NAMES
from tests.metrics.listener import listening


@pytest.fixture
def reports():
    with listening() as reports:
        yield reports


def series(events, name):
    return [(event["step"], event["values"].get(name)) for event in events if name in event["ratios"]]


class Peak(Metric):
    """Only what the interface asks for, and no call of the base's constructor."""

    def __init__(self):
        self.reset()

    def reset(self):
        self.seen = []

    def update(self, value):
        self.seen.append(torch.tensor(value))

    def get_last_step_value(self):
        return self.seen[-1]

    def get_accumulated_value(self):
        return max(self.seen)

    @staticmethod
    def is_better(a, b):
        return a > b


def test_a_report_carries_the_sum_the_count_and_which_way_is_better(reports):
    loss, accuracy = Loss(), Accuracy()
    loss.update(torch.tensor(0.5), count=6)
    accuracy.update(torch.eye(4), torch.tensor([0, 1, 2, 0]))
    hpdaemon.report(loss=loss, acc=accuracy, lr=0.1)
    assert reports() == [
        {
            "step": 0,
            "values": {"loss": 0.5, "acc": 0.75, "lr": 0.1},
            "ratios": {
                "loss": {"sum": 3, "count": 6, "better": "lower"},
                "acc": {"sum": 3, "count": 4, "better": "higher"},
            },
        }
    ]


def test_a_step_covers_the_updates_since_that_name_was_reported_at_an_earlier_one(reports):
    loss = Loss()
    for micro_batches in ([1.0], [2.0, 4.0], [], [9.0]):
        for value in micro_batches:
            loss.update(value)
        hpdaemon.step()
        hpdaemon.report(loss=loss)
    hpdaemon.report(epoch_loss=loss)
    events = reports()
    assert series(events, "loss") == [(1, 1.0), (2, 3.0), (3, None), (4, 9.0)]
    assert series(events, "epoch_loss") == [(4, 4.0)]
    assert (loss.get_last_step_value(), loss.get_accumulated_value()) == (9.0, 4.0)


def test_the_latest_report_at_a_step_is_the_whole_of_it(reports):
    loss = Loss()
    for value in (1.0, 3.0):
        loss.update(value)
        hpdaemon.report(loss=loss)
    hpdaemon.report(loss=loss)
    loss.reset()
    loss.update(7.0)
    hpdaemon.report(loss=loss)
    assert series(reports(), "loss") == [(0, 1.0), (0, 2.0), (0, 2.0), (0, 7.0)]


def test_a_nan_spoils_only_its_own_step(reports):
    loss = Loss()
    for value in (math.nan, 2.0):
        loss.update(value)
        hpdaemon.step()
        hpdaemon.report(loss=loss)
    assert series(reports(), "loss") == [(1, "NaN"), (2, 2.0)]


def test_a_restored_metric_does_not_publish_its_past_again(reports):
    saved, restored = Loss(), Loss()
    saved.update(100.0)
    hpdaemon.report(loss=saved)
    saved.update(1.0)
    restored.load_state_dict(saved.state_dict())
    restored.update(3.0)
    hpdaemon.step()
    hpdaemon.report(loss=restored)
    assert series(reports(), "loss") == [(0, 100.0), (1, 2.0)]


def test_names_that_are_made_up_on_the_way_do_not_pile_up(reports):
    loss = Loss()
    for step in range(3 * MAX_NAMES):
        loss.update(step)
        hpdaemon.step()
        hpdaemon.report({"loss": loss, f"loss_{step}": loss})
    assert series(reports(), "loss") == [(step + 1, step) for step in range(3 * MAX_NAMES)]
    assert len(loss.state_dict()["unreported"]) == MAX_NAMES


def test_an_epoch_only_metric_is_published_when_its_epoch_is_read(reports):
    loss = Loss(epoch_only=True)
    for epoch in ([1.0, 3.0], [5.0, 7.0]):
        for value in epoch:
            loss.update(value)
            hpdaemon.step()
            hpdaemon.report(loss=loss)
            loss.get_last_step_value()
        assert reports() == []
        mean = loss.get_accumulated_value()
        assert [event["ratios"] for event in reports()] == [
            {"loss": {"sum": mean, "count": 1, "better": "lower", "whole": True}}
        ]
        loss.reset()


def test_a_read_may_come_before_the_report_and_is_published_once(reports):
    loss = Loss(epoch_only=True)
    for name, value in (("validation", 1.0), ("test", 2.0)):
        loss.update(value)
        loss.get_accumulated_value()
        loss.reset()
        hpdaemon.report({name: loss})
    hpdaemon.report(test=loss)
    assert [event["values"] for event in reports()] == [{"validation": 1.0}, {"test": 2.0}]


def test_a_metric_that_was_never_reported_publishes_nothing(reports):
    loss = Loss(epoch_only=True)
    loss.update(1.0)
    loss.get_accumulated_value()
    assert reports() == []


def test_a_metric_of_ones_own_publishes_what_its_getters_return(reports):
    peak = Peak()
    hpdaemon.report(peak=peak)
    peak.update(5.0)
    peak.update(2.0)
    assert reports() == []
    assert [(type(v), v) for v in (peak.get_last_step_value(), peak.get_accumulated_value())] == [
        (float, 2.0),
        (float, 5.0),
    ]
    assert [event["ratios"]["peak"] for event in reports()] == [
        {"sum": value, "count": 1, "better": "higher", "whole": True} for value in (2.0, 5.0)
    ]


def test_reporting_it_again_and_again_with_no_read_warns_once():
    peak = Peak()
    with pytest.warns(
        UserWarning, match=r"report\(peak=...\) publishes nothing until this Peak is read"
    ) as seen:
        [hpdaemon.report(peak=peak) for _ in range(5)]
    assert [warning.filename for warning in seen] == [__file__]


def test_a_getter_built_on_a_loss_publishes_its_own_figure_and_not_the_loss(reports):
    class Perplexity(Loss):
        epoch_only = False

        def get_accumulated_value(self):
            return math.exp(super().get_accumulated_value())

    perplexity = Perplexity()
    perplexity.update(2.0)
    hpdaemon.report(ppl=perplexity)
    perplexity.get_accumulated_value()
    assert [event["values"] for event in reports()] == [{"ppl": math.exp(2)}]


@pytest.mark.parametrize(
    "is_better", [Metric.is_better, lambda a, b: abs(a) < abs(b), lambda a, b: math.log(a) < math.log(b)]
)
def test_an_order_that_is_neither_lower_nor_higher_claims_no_best(reports, is_better):
    peak = type("Odd", (Peak,), {"is_better": staticmethod(is_better)})()
    peak.update(1.0)
    peak.get_accumulated_value()
    hpdaemon.report(odd=peak)
    assert reports()[0]["ratios"]["odd"]["better"] is None


def test_epoch_only_is_off_unless_the_class_or_the_caller_sets_it():
    class Final(Loss):
        epoch_only = True

    assert [metric.epoch_only for metric in (Peak(), Loss(), Loss(True), Final())] == [
        False,
        False,
        True,
        True,
    ]


def test_a_metric_without_its_getters_cannot_be_made():
    with pytest.raises(TypeError, match="get_accumulated_value"):
        type("Bare", (Metric,), {})()


def test_the_default_state_is_a_copy_of_the_attributes():
    saved, restored = Peak(), Peak()
    saved.inner, restored.inner = Loss(), Loss()
    saved.inner.update(4.0)
    saved.update(5.0)
    saved.get_accumulated_value()
    state = saved.state_dict()
    before = copy.deepcopy(state)
    restored.load_state_dict(state)
    saved.update(9.0)
    restored.update(1.0)
    assert (restored.get_accumulated_value(), restored.inner.get_accumulated_value()) == (5.0, 4.0)
    assert state == before
    assert set(state) == {"seen", "inner"}


def test_whatever_a_framework_logs_only_its_numbers_are_forwarded(reports):
    many = {f"class_{index}": index for index in range(1500)}
    forward({"loss": torch.tensor(0.5), "text": "hello", "none": None, "matrix": torch.eye(2), **many})
    first, second = reports()
    assert first["values"] | second["values"] == {"loss": 0.5, **many}


def test_no_framework_is_imported_with_the_metrics():
    code = "import sys, hpdaemon.metrics; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "hpdaemon.metrics.sharded" in loaded
    assert not {"transformers", "lightning", "pytorch_lightning", "pydantic"} & set(loaded)
