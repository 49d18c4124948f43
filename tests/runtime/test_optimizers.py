"""Ten iterations of a training loop are ten steps, however the loop uses its optimizers."""

import contextlib
import importlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer

from hpdaemon.compat import Unavailable, dynamo
from hpdaemon.runtime import Runtime
from tests.support import needs_compile

hooks = importlib.import_module("torch.optim.optimizer")


@pytest.fixture
def process(monkeypatch):
    monkeypatch.setattr(torch.amp.GradScaler, "step", torch.amp.GradScaler.step)
    tables = [
        (table, dict(table))
        for table in (hooks._global_optimizer_pre_hooks, hooks._global_optimizer_post_hooks)
    ]
    counting = Runtime({})
    counting.count_steps()
    yield counting
    for table, before in tables:
        table.clear()
        table.update(before)


@pytest.fixture
def model():
    return torch.nn.Linear(2, 2)


def train(model, *updates):
    for _ in range(10):
        model(torch.ones(2)).sum().backward()
        for update in updates:
            update()


def sgd(*parameters):
    return torch.optim.SGD(parameters, lr=0.1)


def test_two_optimizers(process, model):
    train(model, sgd(model.weight).step, sgd(model.bias).step)
    assert process.step == 10


def test_a_subclass_that_calls_its_parent(process, model):
    class Clipped(torch.optim.SGD):
        def step(self):
            return super().step()

    sgd(model.bias)  # torch wraps a class's `step` when it is first used
    train(model, Clipped(model.parameters(), lr=0.1).step)
    assert process.step == 10


def test_an_optimizer_that_wraps_another(process, model):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1).step)
    finally:
        dist.destroy_process_group()
    assert process.step == 10


def test_an_optimizer_for_each_parameter_inside_backward(process, model):
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda _, optimizer=sgd(parameter): optimizer.step())  # noqa: B008
    train(model)
    assert process.step == 10


def test_steps_that_the_grad_scaler_skips_count_too(process, model):
    scaler, optimizer = torch.amp.GradScaler("cpu"), sgd(*model.parameters())
    for step in range(10):
        optimizer.zero_grad()
        scaler.scale(model(torch.ones(2)).sum() * (float("inf") if step % 3 == 0 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2**16
    assert process.step == 10


def test_a_step_that_raises_does_not_count_and_later_ones_do(process, model):
    optimizer = sgd(*model.parameters())
    with contextlib.suppress(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    train(model, optimizer.step)
    assert process.step == 10


def test_a_new_optimizer_takes_over_from_one_that_is_gone_or_idle(process, model):
    train(model, sgd(model.weight).step)
    kept = sgd(model.weight)
    train(model, kept.step)
    assert process.step == 20
    later = sgd(model.bias)
    for _ in range(5):
        train(model, later.step)
    before = process.step
    train(model, later.step)
    assert process.step == before + 10


@needs_compile
def test_a_compiled_step_is_counted_and_not_compiled_again(process, model):
    optimizer, graphs = sgd(*model.parameters()), []
    train(
        model, torch.compile(lambda: optimizer.step(), backend=lambda graph, _: graphs.append(graph) or graph)
    )
    assert (process.step, len(graphs)) == (10, 1)


@needs_compile
def test_compiled_and_plain_steps_may_alternate(process, model):
    optimizer, graphs = sgd(*model.parameters()), []
    compiled = torch.compile(lambda: optimizer.step(), backend=lambda graph, _: graphs.append(graph) or graph)
    train(model, optimizer.step, compiled)
    assert (process.step, len(graphs), said_off(process)) == (20, 1, set())


def test_without_the_compilers_callback_steps_count_all_the_same(process, model, monkeypatch):
    monkeypatch.setattr(dynamo, "callback_getter", mock.Mock(side_effect=Unavailable("it")))
    (later := Runtime({})).count_steps()
    train(model, sgd(*model.parameters()).step)
    assert (later.step, said_off(later)) == (10, set())


def test_announcing_steps_beside_an_optimizer_counts_none_twice(process, model):
    train(model, sgd(*model.parameters()).step, process.announce_step)
    assert process.step == 10


def said_off(process):
    return process.attached.get("features_off", set())


def test_a_step_that_is_only_captured_in_a_graph_does_not_count(process, model, monkeypatch):
    step = sgd(*model.parameters()).step
    train(model, step)
    assert said_off(process) == set()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    step()
    assert (process.step, said_off(process)) == (10, {"steps_in_graphs"})


def test_without_the_scalers_step_other_steps_still_count(process, model, monkeypatch):
    monkeypatch.delattr(torch.amp.GradScaler, "step")
    (later := Runtime({})).count_steps()
    train(model, sgd(*model.parameters()).step)
    assert (later.step, said_off(later)) == (10, {"exact_steps"})


def test_hooks_that_are_called_from_an_unknown_wrapper_still_count(process, model):
    optimizer = sgd(*model.parameters())
    for table in (hooks._global_optimizer_pre_hooks, hooks._global_optimizer_post_hooks):
        list(table.values())[-1](optimizer, (), {})
    assert (process.step, said_off(process)) == (1, {"exact_steps"})
