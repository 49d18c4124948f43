"""What only an accelerator needs, against stand-ins. None of it shows that a real one behaves so."""

import functools
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from hpdaemon.stress import compute, devices, inject, peers
from hpdaemon.stress.recording import refuse_hidden_state
from hpdaemon.stress.trace import Guard
from hpdaemon.stress.verdict import CannotJudge, detect
from tests.stress.cuda import GIB, MIB, STREAM, Cuda, OnHost
from tests.stress.job import rounds_on, run
from tests.stress.scripts.train import build, train

GPU = torch.device("cuda", 1)


@pytest.fixture
def cuda(monkeypatch):
    module = Cuda()
    monkeypatch.setattr(torch, "get_device_module", lambda device: module)
    return module


def test_the_stand_in_has_only_what_torch_has():
    assert [name for name in vars(Cuda) if name[0] != "_" and not hasattr(torch.cuda, name)] == []
    assert hasattr(torch.cuda.Stream, "cuda_stream") or not torch.backends.cuda.is_built()


def test_a_check_waits_for_the_jobs_stream_on_the_jobs_device(cuda):
    with devices.selected(GPU):
        assert (cuda.current, cuda.calls) == (1, [("synchronize", 1)])
    assert cuda.current == 0


@pytest.mark.parametrize("captured", [0, 1], ids=["the current device", "the job's device"])
def test_no_check_begins_during_a_capture(cuda, captured):
    cuda.capturing = {captured}
    result = detect(lambda: compute.check(GPU, 0.0, GIB))
    assert (result.verdict, "captured" in result.reason, cuda.calls) == ("inconclusive", True, [])


@pytest.mark.parametrize(
    ("current", "reserved", "expected"),
    [(0, {1: MIB}, "cuda:1"), (2, {0: MIB, 2: MIB}, "cuda:2"), (0, {0: MIB}, "cuda:0"), (0, {}, "cpu")],
)
def test_with_parameters_on_the_host_only_a_device_that_the_script_has_used_is_checked(
    cuda, monkeypatch, current, reserved, expected
):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    cuda.current, cuda.reserved = current, reserved
    optimizer = SimpleNamespace(param_groups=[{"params": [torch.ones(1)]}])
    assert str(devices.of_rank(optimizer)) == expected


def segment(*free, device=1, stream=STREAM, pool=(0, 0)):
    blocks = [{"size": size, "state": "inactive"} for size in free]
    blocks.append({"size": 8 * GIB, "state": "active_allocated"})
    return {"device": device, "stream": stream, "segment_pool_id": pool, "blocks": blocks}


@pytest.mark.parametrize(
    ("segments", "driver_has", "spare"),
    [
        ([], 32 * GIB, GIB),
        ([segment(GIB)], 4 * GIB, GIB // 2),
        ([segment(8 * GIB)], GIB, GIB // 4),
        ([segment(*[MIB] * 2000)], GIB, 32 * MIB),
        ([segment(GIB, device=0), segment(GIB, stream=STREAM + 1), segment(GIB, pool=(0, 1))], GIB, 32 * MIB),
        ([{"device": 1}], GIB, 32 * MIB),
    ],
    ids=["no cache", "a free block", "a full device", "small blocks", "others' blocks", "another format"],
)
def test_a_check_holds_free_blocks_or_a_small_share_and_never_more_than_the_driver_could_give(
    cuda, segments, driver_has, spare
):
    cuda.segments, cuda.driver_has = segments, driver_has
    assert devices.spare_bytes(GPU) == spare


def test_a_check_does_not_take_the_drivers_last_memory(cuda):
    cuda.segments, cuda.driver_has = [segment(8 * GIB)], 30 * MIB
    with pytest.raises(CannotJudge, match="too little memory"):
        devices.spare_bytes(GPU)


@pytest.mark.parametrize(("in_job", "room"), [(True, 2 * MIB), (False, 32 * MIB)])
def test_aic_leaves_the_cache_alone_also_when_it_has_added_to_it(cuda, monkeypatch, in_job, room):
    rooms, start = [], compute._Run

    def run_and_reserve(generator, room):
        rooms.append(room)
        cuda.reserved[1] = GIB
        return start(generator, room)

    monkeypatch.setattr(compute, "_Run", run_and_reserve)
    monkeypatch.setattr(devices, "full_precision", lambda device: torch.no_grad())
    cuda.driver_has = 64 * MIB
    assert compute.check(OnHost(), 0.0, GIB, in_job=in_job).verdict == "pass"
    assert (rooms, cuda.calls) == ([room], [("synchronize", 1)])


def transient_fault():
    captured, exact = [], []
    devices.is_capturing = lambda device: captured[-1]
    inject.install("transient")
    for now in (True, False, False):
        captured.append(now)
        exact.append(torch.equal(torch.eye(2) @ torch.eye(2), torch.eye(2)))
    return exact


def test_a_transient_fault_is_not_injected_into_a_graph():
    assert run(0, transient_fault)[0].value == [True, False, True]


def test_layers_with_state_in_the_devices_library_are_not_replayed():
    recurrent = nn.Sequential(nn.LSTM(2, 2))
    refuse_hidden_state(recurrent, devices.CPU)
    with pytest.raises(CannotJudge, match="recurrent"):
        refuse_hidden_state(recurrent, GPU)
    graphed = nn.Linear(2, 2)
    graphed.forward = functools.partial(graphed.forward)
    graphed.forward.__module__ = torch.cuda.make_graphed_callables.__module__
    with pytest.raises(CannotJudge, match="CUDA graph"):
        refuse_hidden_state(graphed, GPU)


@pytest.mark.parametrize(
    ("layer", "values", "unordered"),
    [
        (nn.Linear(2, 2), torch.ones(2), ""),
        (nn.Embedding(2, 2), torch.ones(2, dtype=torch.int64), "aten::embedding_dense_backward"),
        (nn.Conv1d(1, 1, 1), torch.ones(1, 2), "aten::convolution_backward"),
    ],
)
def test_backward_passes_that_a_gpu_adds_in_any_order_are_noted(layer, values, unordered):
    guard = Guard([], GPU)
    with guard.watching:
        layer(values).sum().backward()
    assert guard.unordered == unordered


class Transfers(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d" and dist.ProcessGroup.unbox(args[1]).group_desc == "hpdaemon_stress":
            self.names.append(func.name())
        return func(*args, **(kwargs or {}))


def model_round(kind):
    rounds_on(model=1)
    model, groups = build(kind), dist.get_pg_count()
    with Transfers() as transfers:
        train(kind, 1, model=model)
    return transfers.names[:1], dist.get_pg_count() - groups


def test_a_group_is_made_only_to_share_an_input_and_all_ranks_take_part_in_its_first_call():
    assert [rank.value for rank in run(2, model_round, "plain")] == [(["c10d::allreduce_"], 1)] * 2
    assert [rank.value for rank in run(2, model_round, "iterator")] == [([], 0)] * 2


def one_rank_lacks_memory(needed_for):
    def fail(*_, **__):
        raise torch.OutOfMemoryError("too little memory")

    rounds_on(1, "hccs", model=1)
    if dist.get_rank() == 1 and needed_for == "group":
        peers.Peers._lack_of_memory = lambda *_: "too little memory"
    elif dist.get_rank() == 1:
        torch.frombuffer = fail
    train(steps=1)


@pytest.mark.parametrize(("needed_for", "links"), [("group", "inconclusive"), ("input", "pass")])
def test_no_rank_begins_a_transfer_for_which_another_lacks_memory(needed_for, links):
    for rank in run(2, one_rank_lacks_memory, needed_for):
        assert (rank.verdicts("hccs"), rank.verdicts("model")) == ({1: links}, {1: "pass"})
        evidence = rank.rounds("model")[0]["evidence"]
        assert (evidence["checks"]["parameters"], evidence["checks"]["same_input"]) == ("pass", "skipped")
        assert all(words in evidence["reasons"]["same_input"] for words in ("rank 1", "too little memory"))


def captured():
    rounds_on(model=1)
    copies = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            copies.extend([func] * (func is torch.ops.aten._to_copy.default))
            return func(*args, **(kwargs or {}))

    devices.is_capturing = lambda device: True
    train(steps=1, during=lambda *_: Watch())
    return copies


def test_nothing_is_copied_to_the_host_from_a_step_that_is_being_captured():
    (rank,) = run(1, captured)
    assert (rank.value, rank.verdicts()) == ([], {1: "inconclusive"})
    assert "captured into a graph" in rank.rounds()[0]["reason"]
