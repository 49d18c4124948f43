import copy
import gc
import os
import pickle
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from hpdaemon.stress import devices, register_model, votes
from hpdaemon.stress.recording import Recording
from tests.stress.faults import BadMatrixUnit, corrupt
from tests.stress.job import passed, rounds_on, run
from tests.stress.scripts import train as script
from tests.stress.scripts.train import KINDS, WIDTH, build, train
from tests.support import needs_compile

pytestmark = pytest.mark.slow


ALL = {"parameters", "audit_forward", "audit_backward", "same_input_forward", "same_input_backward"}
#: For the kinds to which not every check applies: those that do, and words from the reason for the rest.
PARTLY = {
    "global_state": (ALL - {"audit_forward", "audit_backward"}, "does not restore"),
    "iterator": ({"parameters"}, "iterator"),
    "collective": ({"parameters"}, "communicates"),
    "reentrant": (ALL - {"audit_backward", "same_input_backward"}, "reentrant"),
    "siamese": (ALL - {"audit_backward"}, "ran again"),
    "max_norm": (set(), "writes to its parameters"),
    "fsdp2": (set(), "sharded"),
}


def every_kind(checked):
    if checked:
        rounds_on(3, "all", model=1)
    digests = {}
    for kind in KINDS:
        model = build(kind)
        if kind == "fsdp2":
            register_model(model)
        digests[kind] = train(kind, 3, model=model)
    return digests


@pytest.fixture(scope="module")
def trained():
    return run(3, every_kind, False), run(3, every_kind, True)


@pytest.mark.parametrize("kind", KINDS)
def test_healthy_training_keeps_its_bits_and_is_judged_by_the_checks_that_apply(trained, kind):
    applying, words = PARTLY.get(kind, (ALL, ""))
    for plain, checked in zip(*trained, strict=True):
        assert checked.value[kind] == plain.value[kind]
        first = 3 * KINDS.index(kind)
        events = checked.rounds("model")[first : first + 3]
        assert [event["step"] for event in events] == [first + 1, first + 2, first + 3]
        for event in events:
            assert event["verdict"] == ("pass" if applying else "inconclusive"), event
            assert passed(event) == applying, event
            assert words in str(event["evidence"]["reasons"])


def faulty(fault, kind="dropout", rank=1):
    rounds_on(model=2)

    def during(step, model):
        if step != 4 or dist.get_rank() != rank:
            return None
        if fault == "weight":
            corrupt(model.module[3].weight, 0)
        elif fault == "stuck":
            BadMatrixUnit(22, stuck=1).__enter__()
            BadMatrixUnit(21, stuck=0, place=(1, 1)).__enter__()
            BadMatrixUnit(20, stuck=1, place=(2, 2)).__enter__()
        else:
            return BadMatrixUnit(20, at={"forward": 1, "backward": 3}[fault])
        return None

    train(kind, during=during)


@pytest.mark.parametrize(
    ("fault", "kind", "caught_by"),
    [
        ("weight", "batchnorm", "parameters"),
        ("weight", "iterator", "parameters"),
        ("stuck", "python_state", "same_input_backward"),
        ("forward", "batchnorm", "audit_forward"),
        ("backward", "accumulation", "audit_backward"),
    ],
)
def test_a_fault_is_caught_and_laid_on_its_rank(fault, kind, caught_by):
    ranks = run(3, faulty, fault, kind)
    assert [rank.verdicts() for rank in ranks] == [{2: "pass", 4: v} for v in ("pass", "sdc", "pass")]
    event = ranks[1].rounds()[-1]
    assert (event["culprits"], event["suspect_steps"]) == ([1], [3, 4])
    assert event["evidence"]["checks"][caught_by] == "sdc"
    assert fault != "weight" or "3.weight" in event["reason"]


def test_the_rank_whose_input_is_shared_can_be_outvoted_too():
    assert [rank.verdicts()[4] for rank in run(3, faulty, "stuck", rank=0)] == ["sdc", "pass", "pass"]


@pytest.mark.parametrize("fault", ["weight", "stuck"])
def test_two_replicas_that_differ_are_reported_as_that(fault):
    for rank in run(2, faulty, fault):
        assert rank.verdicts() == {2: "pass", 4: "inconclusive"}
        assert "two replicas differ" in rank.rounds()[-1]["reason"]


def drifts_on_other_hardware():
    if dist.get_rank() == 1:
        devices.model_name = lambda device: "another kind"
    faulty("weight")


def test_a_replica_whose_optimizer_may_round_differently_is_not_accused():
    for rank in run(3, drifts_on_other_hardware):
        assert rank.verdicts() == {2: "pass", 4: "inconclusive"}
        assert "another kind of device" in rank.rounds()[-1]["reason"]


@pytest.mark.parametrize("world", [1, 2])
def test_the_audit_needs_no_third_replica(world):
    assert run(world, faulty, "backward", rank=0)[0].verdicts() == {2: "pass", 4: "sdc"}


class Unrepeatable(nn.Module):
    def forward(self, x):
        return x * (1 + int.from_bytes(os.urandom(2)) / 2**20)


class Favours(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = 2 if dist.get_rank() == 0 else 1

    def forward(self, x):
        return x * self.scale


class HiddenGenerator(nn.Module):
    def forward(self, x):
        return x + torch.rand(x.shape, generator=script.__dict__.setdefault("hidden", torch.Generator()))


def with_middle(middle):
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), middle, nn.Linear(WIDTH, WIDTH))


def odd_but_healthy(middle):
    rounds_on(model=1)
    train(model=DistributedDataParallel(with_middle(middle())), steps=2)


@pytest.mark.parametrize(
    ("middle", "words"), [(Unrepeatable, "not deterministic"), (Favours, ""), (HiddenGenerator, "generator")]
)
def test_a_model_that_rightly_differs_is_not_accused(middle, words):
    for rank in run(3, odd_but_healthy, middle):
        assert rank.verdicts() == {1: "pass", 2: "pass"}
        assert words in str(rank.rounds()[0]["evidence"]["reasons"])


def autocast_never_ends():
    rounds_on(model=1)
    model = build("plain")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with torch.autocast("cpu"):
        for _ in range(2):
            model(torch.ones(WIDTH)).sum().backward()
            optimizer.step()


def test_a_lone_rank_that_trains_on_stale_casts_is_not_accused():
    assert run(1, autocast_never_ends)[0].verdicts() == {1: "pass", 2: "inconclusive"}


def own_parameters():
    model = with_middle(nn.Linear(WIDTH, WIDTH))
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["1.weight", "1.bias"])
    pairs = [dist.new_group([0, 1]), dist.new_group([2, 3])]
    model = DistributedDataParallel(model, process_group=pairs[dist.get_rank() // 2])
    rounds_on(model=2)
    train(model=model, steps=2)


def one_slow_pair():
    model = with_middle(nn.Linear(WIDTH, WIDTH))
    model.register_forward_pre_hook(lambda *_: time.sleep(0.3 * (dist.get_rank() // 2)))
    pairs = [dist.new_group([0, 1]), dist.new_group([2, 3])]
    model = DistributedDataParallel(model, process_group=pairs[dist.get_rank() // 2])
    rounds_on(model=1)
    train(model=model, steps=1)


def test_a_round_in_the_last_step_is_finished_by_replicas_that_are_slower_than_the_stores_host():
    for rank in run(4, one_slow_pair):
        assert {"parameters", "same_input_forward"} <= passed(rank.rounds()[0])


def test_only_what_ddp_keeps_alike_is_compared_and_a_model_made_earlier_is_found():
    for rank in run(4, own_parameters):
        assert passed(rank.rounds()[0]) == {"parameters", "audit_forward", "audit_backward"}


def without_ddp(registered):
    rounds_on(model=2)
    torch.manual_seed(0)
    model = with_middle(nn.Dropout())
    if registered:
        register_model(model, replicas=dist.group.WORLD if registered == "replicas" else None)
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda p: dist.all_reduce(p.grad))
    train(model=model, steps=2)


def test_a_model_that_is_not_under_ddp_must_be_registered():
    assert "register_model" in run(2, without_ddp, None)[0].rounds()[0]["reason"]
    assert passed(run(2, without_ddp, "alone")[0].rounds()[0]) == {"audit_forward", "audit_backward"}
    assert passed(run(2, without_ddp, "replicas")[0].rounds()[0]) == ALL


def copied_while_watched():
    rounds_on(model=1)
    pickles = []

    def during(_, model):
        pickles.append(pickle.dumps(copy.deepcopy(model.module)))
        with torch.no_grad():
            model.module(torch.ones(1, WIDTH))

    train(steps=2, during=during)
    return pickles


def test_a_script_may_copy_save_and_evaluate_the_model_while_it_is_watched():
    (rank,) = run(1, copied_while_watched)
    assert rank.verdicts() == {1: "pass", 2: "pass"}
    assert not any(b"hpdaemon" in data for data in rank.value)


def compiled(checked):
    if checked:
        rounds_on(model=1)
    return train(model=torch.compile(build("plain"), backend="eager"), steps=3)


def compiled_to_nothing():
    """The compiler makes no graph of torch's own layers under DDP."""
    graphs = []
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(2, 2)))
    wrapped = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    wrapped(torch.ones(2)).sum().backward()
    before, recording = len(graphs), Recording(model.module)
    wrapped(torch.ones(2)).sum().backward()
    return len(graphs) - before, recording.why_unusable


@needs_compile
def test_a_recording_is_never_compiled():
    new_graphs, obstacle = run(1, compiled_to_nothing)[0].value
    assert (new_graphs, "compiles" in obstacle) == (0, True)


def test_a_replica_that_was_compared_with_nobody_has_not_passed():
    values, setups = {0: "odd", 1: "even", 2: "even"}, {0: "H200", 1: "H100", 2: "H100"}
    finding = votes.same_input("forward", values, setups, dict.fromkeys(values, "matches"))
    assert [votes.unless_alone(finding, values, rank).state for rank in values] == ["skipped", "pass", "pass"]


@needs_compile
def test_a_compiled_model_is_left_as_it_is_and_its_parameters_are_put_to_the_vote():
    plain, checked = run(2, compiled, False)[0], run(2, compiled, True)[0]
    assert checked.value == plain.value
    assert [passed(event) for event in checked.rounds()] == [{"parameters"}] * 3
    assert "compiles" in str(checked.rounds()[-1]["evidence"]["reasons"])


def discards_a_model():
    rounds_on(model=1)
    first = build("plain")
    train(model=first, steps=1)
    kept_by_one = first if dist.get_rank() == 0 else None
    first = weakref.ref(first.module)
    train(steps=2)
    gc.collect()
    return first() is None or kept_by_one is not None


def test_a_discarded_model_is_freed_and_never_paired_with_its_successor():
    for rank in run(3, discards_a_model):
        assert rank.value
        assert [passed(event) for event in rank.rounds()] == [ALL] * 3


def two_models():
    rounds_on(model=1)
    maker, critic = build("dropout"), build("batchnorm")
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (maker, critic)]
    made = maker(torch.randn(8, WIDTH))
    critic(made).square().mean().backward()
    for optimizer in optimizers:
        optimizer.step()


def test_each_of_two_chained_models_is_checked():
    for rank in run(2, two_models):
        assert passed(rank.rounds()[0]) == {
            f"Sequential[{number}].{name}" for number in (0, 1) for name in ALL
        }
