import copy
import pickle
import sys

import pytest
import torch
from torch import nn

from hpdaemon.compat import Unavailable, calls
from tests.stress.job import run
from tests.stress.lacking import only_parameters_are_compared
from tests.support import needs_compile

pytestmark = pytest.mark.slow


def test_a_call_is_intercepted_and_the_plain_call_runs_hooks():
    model, seen = nn.Identity(), []
    model.register_forward_pre_hook(lambda *_: seen.append("hook"))

    def call(x):
        return calls.plain_call(model)(x + 1)

    calls.intercept(model, call)
    assert (model(1), seen, calls.is_intercepted(model)) == (2, ["hook"], True)
    calls.stop_intercepting(model, print)
    assert model(1) == 2
    calls.stop_intercepting(model, call)
    assert (model(1), calls.is_intercepted(model)) == (1, False)


def test_a_copy_of_a_model_is_not_intercepted():
    model = nn.Identity()
    calls.intercept(model, lambda x: None)
    assert [copy.deepcopy(model)(1), pickle.loads(pickle.dumps(model))(1)] == [1, 1]


def test_a_backward_pass_is_known():
    x, seen = torch.ones(1, requires_grad=True), []
    x.register_hook(lambda _: seen.append(calls.in_backward()))
    (2 * x).backward()
    assert (seen, calls.in_backward()) == ([True], False)


def compiles():
    before, model = calls.has_compiled(), nn.Sequential(nn.Linear(1, 1))
    model.compile(backend="eager")
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    return before, calls.has_compiled(), calls.is_intercepted(model)


@needs_compile
def test_compiling_is_known():
    assert run(0, compiles)[0].value == (False, True, True)


def test_a_compiler_under_another_name_is_not_taken_for_one_that_is_unused(monkeypatch):
    monkeypatch.delitem(sys.modules, "torch._dynamo", raising=False)
    assert not calls.has_compiled()
    monkeypatch.setattr(torch, "__path__", [])
    with pytest.raises(Unavailable, match="_dynamo"):
        calls.has_compiled()


def no_compiled_call():
    nn.Module.__call__ = nn.Module._call_impl
    del nn.Module._compiled_call_impl


def no_plain_call():
    nn.Module.__call__ = nn.Module._call_impl
    del nn.Module._call_impl


def no_counters():
    del torch._dynamo.utils.counters


def no_callback_getter():
    del torch._C._dynamo.eval_frame.get_eval_frame_callback


def no_task_id():
    del torch._C._current_graph_task_id


@pytest.mark.parametrize(
    ("remove", "part"),
    [
        (no_compiled_call, "Module._compiled_call_impl"),
        (no_plain_call, "Module._call_impl"),
        (no_counters, "_dynamo.utils.counters"),
        (no_callback_getter, "get_eval_frame_callback"),
        (no_task_id, "_current_graph_task_id"),
    ],
)
def test_without_a_part_model_rounds_only_compare_parameters(remove, part):
    only_parameters_are_compared(remove, part)
