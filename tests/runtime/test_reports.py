import math
from fractions import Fraction

import numpy as np
import pytest
import torch

from hpdaemon.runtime import Ratio, reports


@pytest.fixture
def published():
    return []


@pytest.fixture
def queue(published):
    return reports.Reports(
        lambda at, step, fields: published.append((step, fields)), lambda *said: published.append(said[0])
    )


class OnDevice(torch.Tensor):
    """Stands in for a tensor on an accelerator."""

    is_cpu = False


class Copy:
    """Stands in for the device's event that marks the end of a copy."""

    done = False

    def query(self):
        return self.done

    def synchronize(self):
        self.done = True


@pytest.fixture
def copies(monkeypatch):
    copies = []
    monkeypatch.setattr(reports, "mark", lambda device: copies.append(Copy()) or copies[-1])
    return copies


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (0.5, 0.5),
        (2**70, 2**70),
        (True, 1),
        (Fraction(1, 4), 0.25),
        (np.float32(0.5), 0.5),
        (np.bool_(True), 1),
        (np.array([[3]]), 3),
        (torch.tensor([0.5], requires_grad=True), 0.5),
        (torch.tensor(0.5, dtype=torch.bfloat16), 0.5),
        (torch.tensor(True), 1),
        (math.inf, math.inf),
    ],
)
def test_any_kind_of_scalar_is_published_as_a_plain_number(queue, published, given, expected):
    queue.add(7, {"x": given})
    assert published == [(7, {"values": {"x": expected}})]
    assert type(published[0][1]["values"]["x"]) is type(expected)
    assert reports.is_scalar(given)


@pytest.mark.parametrize("given", ["0.5", None, [1], 1j, np.ones(2), torch.ones(2), torch.tensor(1j)])
def test_anything_else_is_refused_by_name(queue, published, given):
    with pytest.raises((TypeError, ValueError), match=r"report\(x=...\) needs"):
        queue.add(0, {"fine": 1, "x": given})
    assert published == []
    assert not reports.is_scalar(given)


def test_too_many_names_are_refused(queue):
    with pytest.raises(ValueError, match="at most 1000 values a call, not 1001"):
        queue.add(0, {str(index): index for index in range(1001)})


def test_a_ratio_gives_its_parts_and_a_local_value_if_it_has_a_count(queue, published):
    queue.add(1, {"a": Ratio(torch.tensor(3), 4, "higher"), "b": Ratio(0, 0)})
    ratios = {"a": {"sum": 3, "count": 4, "better": "higher"}, "b": {"sum": 0, "count": 0, "better": None}}
    assert published == [(1, {"values": {"a": 0.75}, "ratios": ratios})]


def test_nothing_to_report_is_no_event(queue, published):
    class Silent:
        def __hpdaemon_report__(self, name):
            return None

    queue.add(0, {})
    queue.add(0, {"x": Silent()})
    assert published == []


def test_reports_wait_in_order_for_their_copies_and_keep_their_step(queue, published, copies):
    queue.add(1, {"x": Ratio(torch.tensor(1.0).as_subclass(OnDevice), torch.tensor(2).as_subclass(OnDevice))})
    queue.add(2, {"x": 2.0})
    queue.publish_ready()
    assert (published, len(copies)) == ([], 1)
    copies[0].done = True
    queue.publish_ready()
    assert [(step, fields["values"]) for step, fields in published] == [(1, {"x": 0.5}), (2, {"x": 2.0})]
    assert not queue.pending


def test_a_device_that_is_too_far_behind_is_waited_for_and_nothing_is_lost(queue, published, copies):
    queue.add(0, {"x": torch.tensor(1.0).as_subclass(OnDevice)})
    for step in range(1, reports.MAX_PENDING):
        queue.add(step, {"x": 1.0})
    assert published == []
    queue.add(reports.MAX_PENDING, {"x": 1.0})
    assert [step for step, _ in published] == list(range(reports.MAX_PENDING + 1))


def test_no_event_is_asked_or_made_while_a_graph_is_captured(queue, published, copies, monkeypatch):
    queue.add(1, {"x": torch.tensor(1.0).as_subclass(OnDevice)})
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        patch.setattr(Copy, "query", lambda _: pytest.fail("that would break the capture"))
        queue.add(2, {"x": torch.tensor(2.0).as_subclass(OnDevice), "rate": 0.5})
        queue.publish_ready()
    assert (published, len(copies)) == (["reports_in_graphs"], 1)
    queue.publish_ready(wait=True)
    assert published[1:] == [(1, {"values": {"x": 1.0}}), (2, {"values": {"rate": 0.5}})]
