"""The short cut for plain metrics gives what the encoder and the parser would."""

import json
import math
from datetime import datetime
from types import SimpleNamespace

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from hpdaemon import settings
from hpdaemon.daemon import rank_events
from hpdaemon.daemon.events import Events
from hpdaemon.keeper.interface import Keeper
from hpdaemon.protocol import metrics_line

AT_NS = 1_700_000_000_000_042_000
reports = st.dictionaries(st.text('a_1é"\\/ }\n', max_size=3), st.floats() | st.integers(), max_size=3)


def capturing(**environment):
    """Events, and the list that gets what they publish."""
    events, published = Events(settings.load(environment), Keeper()), []
    events.publisher = SimpleNamespace(publish_all=lambda batch, _: published.extend(batch))
    return events, published


def plain(*all_values):
    text = b"".join(metrics_line.write(AT_NS, 7, values) for values in all_values).decode()
    return [match[:4] for match in metrics_line.LINE.findall(text)]


@pytest.fixture(scope="module")
def sink():
    return capturing(HPD_NODE='a"b')


@example({"train/loss": 1e-05, "n": -3})
@given(values=reports)
def test_both_ways_give_the_same_line(sink, values):
    events, published = sink
    if (line := metrics_line.write(AT_NS, 7, values)) is None:
        assert "train/loss" not in values
        return
    parsed = rank_events.parse(line.decode())
    assert parsed[:4] == ("metrics", "info", {"values": values}, 7)
    if plain(values)[0][0]:
        events.emit("metrics", None, parsed.fields, job="j", generation=1, rank=2, step=7, at=parsed.at)
        events.emit_metrics(plain(values), "j", 1, 2)
        assert published[-1] == published[-2]
    else:
        assert any(0 < abs(value) < 1e-99 for value in values.values())


@given(st.text("0123456789.e+-", min_size=1, max_size=8) | st.sampled_from(["1e+999", "NaN", "9" * 400]))
def test_only_finite_json_numbers_take_the_short_cut(number):
    line = metrics_line.write(AT_NS, 7, {"loss": 0.5}).decode().replace("0.5", number)
    (match,) = metrics_line.LINE.findall(line)
    if match[0]:
        assert math.isfinite(json.loads(number))
    else:
        assert match[4] == line[:-1]


def test_only_a_floating_scalar_on_the_host_takes_the_short_cut():
    assert plain({"x": torch.tensor(0.5, requires_grad=True)})[0][3] == '"x":0.5'
    for value in (torch.ones(1), torch.tensor(True), torch.ones((), device="meta"), True, math.inf, math.nan):
        assert metrics_line.write(AT_NS, 7, {"x": value}) is None


def test_the_latest_values_of_a_batch_are_merged():
    events, published = capturing()
    events.emit_metrics(plain({"a": 1, "b": 2}, {"a": 3}), "j", 0, 0)
    assert published[0].event["values"] == {"a": 3, "b": 2}
    assert [json.loads(line)["values"] for line in published[0].lines] == [{"a": 1, "b": 2}, {"a": 3}]


def test_a_secret_in_a_name_is_masked():
    events, published = capturing(HPD_CLUSTER_SECRET="hunter2")
    events.emit_metrics(plain({"loss": 1}, {"hunter2": 2}), "j", 0, 0)
    lines = [line for stamped in published for line in stamped.lines]
    assert (len(lines), "hunter2" in str(published)) == (2, False)
    assert datetime.fromisoformat(json.loads(lines[1])["ts"]).microsecond == 42
