"""Real gloo jobs of 4 and 8 ranks, against one process that has all the data.

A function with no `test_` in front runs on every rank.
"""

import functools
import math
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import hpdaemon
from hpdaemon.metrics import Accuracy, Accuracy2D, Accuracy2p5D, Accuracy3D, Loss, ShardedAccuracy
from hpdaemon.metrics.argmax import argmax
from tests.metrics.listener import listening
from tests.metrics.ranks import Ranks, Traffic

pytestmark = pytest.mark.slow


DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
AWKWARD = [0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan, -math.nan, 1e-45, -1e-45, 1 + 2**-52, 5e-324]


class Layout(NamedTuple):
    axes: dict  # the mesh; `data` holds replicas, and `class` splits the classes
    batch: tuple  # the axes that split the rows, outermost first

    @property
    def size(self):
        return math.prod(self.axes.values())


# The order of the axes differs from the order of the blocks, so that a mix-up cannot pass.
LAYOUTS = {
    "2d": Layout({"data": 1, "class": 2, "col": 2}, ("col",)),
    "2d with replicas": Layout({"col": 2, "data": 2, "class": 2}, ("col",)),
    "2.5d": Layout({"data": 1, "col": 2, "class": 2, "depth": 2}, ("depth", "col")),
    "3d": Layout({"data": 1, "class": 2, "input": 2, "weight": 2}, ("weight", "input")),
    "vocabulary": Layout({"data": 2, "class": 4}, ()),
    "mesh": Layout({"data": 1, "outer": 2, "class": 2, "inner": 2}, ("outer", "inner")),
}


@pytest.fixture(scope="module")
def jobs():
    jobs = {size: Ranks(size) for size in (4, 8)}
    yield jobs
    for job in jobs.values():
        job.stop()


@functools.cache
def mesh_of(**axes):
    return init_device_mesh("cpu", tuple(axes.values()), mesh_dim_names=tuple(axes))


def metric_for(name):
    mesh = mesh_of(**LAYOUTS[name].axes)
    group = mesh.get_group
    match name:
        case "2d":
            return Accuracy2D(row_group=group("class"), col_group=group("col"))
        case "2d with replicas":
            return Accuracy2D(row_group=mesh["class"], col_group=mesh["col"], data_group=mesh["data"])
        case "2.5d":
            return Accuracy2p5D(row_group=group("class"), col_group=group("col"), depth_group=group("depth"))
        case "3d":
            return Accuracy3D(
                input_group=group("input"), weight_group=group("weight"), output_group=group("class")
            )
        case "vocabulary":
            return ShardedAccuracy(group("class"), data_group=group("data"))
    return ShardedAccuracy(mesh["class"], mesh["outer", "inner"])


def cuts(length, pieces):
    """Any split at all, with empty pieces too."""
    inner = st.lists(st.integers(0, length), min_size=pieces - 1, max_size=pieces - 1)
    return inner.map(sorted)


@st.composite
def batches(draw, dtype, ndim=None):
    """Logits full of ties and special values, and labels of which many are right."""
    ndim = ndim or draw(st.integers(2, 3))
    shape = (draw(st.integers(0, 9)), *[draw(st.integers(1, 3))] * (ndim - 2), draw(st.integers(1, 9)))
    pool = draw(st.lists(st.sampled_from(AWKWARD) | st.floats(), min_size=2, max_size=5))
    random = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))
    logits = torch.tensor(pool, dtype=torch.float64)[torch.randint(len(pool), shape, generator=random)].to(
        dtype
    )
    dice = torch.rand(shape[:-1], generator=random)
    labels = torch.where(
        dice < 0.6, logits.argmax(-1), torch.randint(shape[-1], shape[:-1], generator=random)
    )
    return logits, labels.masked_fill(dice < 0.15, -100)


def counts(batches):
    hit = sum(int((logits.argmax(-1) == labels).sum()) for logits, labels, *_ in batches)
    return hit, sum(int((labels != -100).sum()) for _, labels, *_ in batches)


def ratio(total, count):
    return pytest.approx(total / count if count else math.nan, rel=0, abs=0, nan_ok=True)


def observe(metric):
    """Both reads, twice, and the part that this rank reports."""
    with listening() as reports:
        hpdaemon.report(metric=metric)
        part = reports()[0]["ratios"]["metric"]
    reads = [[metric.get_last_step_value(), metric.get_accumulated_value()] for _ in range(2)]
    return reads, (part["sum"], part["count"])


def check(observed, last, every):
    """`last` and `every` are the reference's (sum, count) for the last step and for all of them."""
    for reads, _ in observed:
        assert reads == [[ratio(*last), ratio(*every)]] * 2
    assert tuple(map(sum, zip(*(part for _, part in observed), strict=True))) == every


def data_parallel(kind, updates_by_rank):
    metric = kind()
    for update in updates_by_rank[dist.get_rank()]:
        metric.update(*update)
    return observe(metric)


@pytest.mark.parametrize("size", [4, 8])
@settings(max_examples=15)
@given(data=st.data())
def test_accuracy_is_exact_with_unequal_batches_and_step_counts(jobs, size, data):
    by_rank = [data.draw(st.lists(batches(torch.float32), max_size=3)) for _ in range(size)]
    last, every = [steps[-1] for steps in by_rank if steps], [step for steps in by_rank for step in steps]
    check(jobs[size].run(data_parallel, Accuracy, by_rank), counts(last), counts(every))


@pytest.mark.parametrize("size", [4, 8])
@settings(max_examples=15)
@given(data=st.data())
def test_loss_is_the_mean_over_samples_and_not_over_batches(jobs, size, data):
    # Multiples of 60 give whole means, so the sums are exact in any order.
    batch = st.lists(st.integers(-99, 99), max_size=6).map(lambda samples: 60.0 * torch.tensor(samples))
    by_rank = [data.draw(st.lists(batch, max_size=3)) for _ in range(size)]
    updates = [[(batch.mean(), len(batch)) for batch in steps] for steps in by_rank]
    last, every = (
        (sum(float(batch.sum()) for batch in chosen), sum(map(len, chosen)))
        for chosen in (
            [steps[-1] for steps in by_rank if steps],
            [step for steps in by_rank for step in steps],
        )
    )
    check(jobs[size].run(data_parallel, Loss, updates), last, every)


def test_a_rank_with_an_empty_batch_or_none_at_all_changes_nothing(jobs):
    full, empty = (torch.eye(4), torch.tensor([0, 1, 2, 0])), (torch.empty(0, 4), torch.tensor([]))
    check(jobs[4].run(data_parallel, Accuracy, [[full], [empty], [], [full, empty]]), (3, 4), (6, 8))


def shard_of(name, logits, row_cuts, class_cuts):
    layout = LAYOUTS[name]
    mesh, block = mesh_of(**layout.axes), 0
    for axis in layout.batch:
        block = block * layout.axes[axis] + mesh.get_local_rank(axis)
    return logits.tensor_split(row_cuts)[block].tensor_split(class_cuts, -1)[mesh.get_local_rank("class")]


def sharded(name, steps_by_replica):
    metric = metric_for(name)
    for logits, labels, *split in steps_by_replica[mesh_of(**LAYOUTS[name].axes).get_local_rank("data")]:
        metric.update(shard_of(name, logits, *split), labels)
    return observe(metric)


@pytest.mark.parametrize("name", LAYOUTS)
@settings(max_examples=20)
@given(data=st.data())
def test_sharded_accuracy_is_exact_for_any_split(jobs, name, data):
    layout = LAYOUTS[name]
    blocks = math.prod(layout.axes[axis] for axis in layout.batch)

    def step():
        logits, labels = data.draw(batches(data.draw(st.sampled_from(DTYPES))))
        split = data.draw(cuts(len(logits), blocks)), data.draw(cuts(logits.shape[-1], layout.axes["class"]))
        return logits, labels, *split

    by_replica = [[step() for _ in range(data.draw(st.integers(1, 2)))] for _ in range(layout.axes["data"])]
    last, every = [steps[-1] for steps in by_replica], [step for steps in by_replica for step in steps]
    check(jobs[layout.size].run(sharded, name, by_replica), counts(last), counts(every))


def predict(logits, class_cuts):
    return argmax(logits.tensor_split(class_cuts, -1)[dist.get_rank()], [dist.group.WORLD])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("class_cuts", [[1, 2, 3], [0, 2, 2], [0, 0, 1]])
def test_ties_nan_and_signed_zeros_agree_with_argmax_in_every_arrangement(jobs, dtype, class_cuts):
    logits = torch.cartesian_prod(*[torch.tensor(AWKWARD, dtype=torch.float64)] * 3).to(dtype)
    for predicted in jobs[4].run(predict, logits, class_cuts):
        assert torch.equal(predicted, logits.argmax(-1))


def predict_wide(dtype):
    triples = torch.cartesian_prod(*[torch.tensor(AWKWARD, dtype=torch.float64)] * 3).to(dtype)
    logits = torch.full((len(triples), 2500), -1.0, dtype=dtype)
    logits[:, [3, 600, 1900]] = triples
    logits = logits.view(12, -1, 2500)
    return torch.equal(predict(logits, [601, 1300, 1900]), logits.argmax(-1))


@pytest.mark.parametrize("dtype", DTYPES)
def test_wide_shards_which_take_a_faster_path_agree_too(jobs, dtype):
    assert jobs[4].run(predict_wide, dtype) == [True] * 4


def placed(axes, placements, logits, labels, labels_too):
    mesh = mesh_of(**axes)
    if labels_too:
        labels = distribute_tensor(
            labels, mesh, [Shard(0)] + [Replicate()] * (mesh.ndim - 1), src_data_rank=None
        )
    metric = Accuracy()
    metric.update(distribute_tensor(logits, mesh, placements, src_data_rank=None), labels)
    return observe(metric)


@pytest.mark.parametrize("axes", [{"a": 2, "b": 2}, {"a": 2, "b": 2, "c": 2}, {"a": 2, "b": 4}], ids=str)
@settings(max_examples=20)
@given(data=st.data())
def test_a_dtensor_needs_no_groups(jobs, axes, data):
    batch = logits, _ = data.draw(batches(data.draw(st.sampled_from(DTYPES))))
    placement = st.sampled_from([Shard(-1), *map(Shard, range(logits.ndim)), Replicate()])
    placements = [data.draw(placement) for _ in axes]
    observed = jobs[math.prod(axes.values())].run(placed, axes, placements, *batch, data.draw(st.booleans()))
    check(observed, counts([batch]), counts([batch]))


def dtensors_elsewhere():
    mesh = mesh_of(**LAYOUTS["2d"].axes)
    logits, labels = torch.eye(4), torch.tensor([0, 1, 2, 0])
    accuracy, loss = metric_for("2d"), Loss()
    accuracy.update(distribute_tensor(logits, mesh, [Replicate(), Shard(1), Shard(0)]), labels)
    loss.update(DTensor.from_local(torch.tensor(1.5), mesh, [Partial()] * 3))
    with pytest.raises(ValueError, match="splits its classes over ranks"):
        accuracy.update(distribute_tensor(logits, mesh, [Replicate(), Shard(0), Shard(1)]), labels)
    with pytest.raises(ValueError, match="redistribute"):
        Accuracy().update(DTensor.from_local(logits, mesh, [Partial()] * 3), labels)
    return accuracy.get_accumulated_value(), loss.get_accumulated_value()


def test_a_grid_and_a_loss_take_dtensors_but_refuse_what_would_be_wrong(jobs):
    assert jobs[4].run(dtensors_elsewhere) == [(0.75, 6.0)] * 4


def traffic(classes, dtype):
    metric = metric_for("2d")
    with Traffic() as update:
        metric.update(torch.zeros(16, classes // 2, dtype=dtype), torch.zeros(32, dtype=torch.int64))
    with listening() as reports, Traffic() as report:
        hpdaemon.report(accuracy=metric, loss=Loss(), later=Accuracy(epoch_only=True))
        assert len(reports()) == 1
    return update.collectives, report.collectives


@pytest.mark.parametrize("classes", [4, 32_000])
def test_an_update_reduces_one_int64_a_row_and_a_report_nothing(jobs, classes):
    sizes, rows, rows_and_widths = (("allreduce_", 8 * numbers) for numbers in (2, 16, 16 + 2))
    assert jobs[4].run(traffic, classes, torch.bfloat16) == [([sizes, rows_and_widths], [])] * 4
    assert jobs[4].run(traffic, classes, torch.float64) == [([sizes, rows, rows_and_widths], [])] * 4


def on_meta_device(name, dtype):
    with Traffic() as update:
        metric_for(name).update(torch.empty(2, 3, 5, dtype=dtype, device="meta"), torch.zeros(8, 3).long())
    return len(update.collectives)


@pytest.mark.parametrize(("dtype", "collectives"), [(torch.float32, 3), (torch.float64, 4)])
def test_a_sharded_update_reads_nothing_from_the_device(jobs, dtype, collectives):
    assert (
        jobs[8].run(on_meta_device, "3d", dtype) == [collectives] * 8
    )  # a meta tensor raises when it is read


def refusal(name, logits, labels):
    metric = metric_for(name)
    with pytest.raises(ValueError, match="do not fit") as error:
        metric.update(torch.zeros(logits), torch.zeros(labels, dtype=torch.int64))
    assert math.isnan(metric.get_accumulated_value())
    return str(error.value)


@pytest.mark.parametrize(
    ("name", "logits", "labels"),
    [("2d", [4, 3], [4]), ("2d", [4, 3], [9]), ("2d", [4, 3], [8, 2]), ("2d", [4, 5, 3], [8]),
     ("2d", [4, 3], []), ("3d", [2, 3], [4]), ("vocabulary", [4, 3], [8])],
)  # fmt: skip
def test_shards_that_do_not_fit_the_labels_are_refused_on_every_rank(jobs, name, logits, labels):
    for message in jobs[LAYOUTS[name].size].run(refusal, name, logits, labels):
        assert f"logits of shape {logits} do not fit labels of shape {labels}" in message


class OnDevice(torch.Tensor):
    """Stands in for a tensor on an accelerator."""

    is_cpu = False


def late_refusal():
    metric = metric_for("2d")

    def update(labels):
        metric.update(torch.zeros(4, 3).as_subclass(OnDevice), torch.zeros(labels, 1, dtype=torch.int64))

    for labels in (8, 4, 8):
        update(labels)
    with pytest.raises(
        ValueError, match=r"logits of shape \[8, ...\] did not fit labels of shape \[4, ...\]"
    ):
        metric.get_accumulated_value()
    spoiled = metric.state_dict()["accumulated"][0]
    metric.reset()
    update(8)
    return math.isnan(spoiled), metric.get_accumulated_value()


def test_on_a_device_a_wrong_number_of_rows_spoils_the_figure_and_is_raised_by_the_read(jobs):
    assert jobs[4].run(late_refusal) == [(True, 1.0)] * 4


def wrong_groups():
    mesh = mesh_of(**LAYOUTS["2d"].axes)
    with pytest.raises(ValueError, match="not two axes of one grid"):
        Accuracy2D(mesh["class"], mesh["col"], data_group=dist.group.WORLD)
    try:
        Loss(group=dist.new_group([0, 1]))
    except ValueError as error:
        return str(error)


def test_groups_that_form_no_grid_are_refused(jobs):
    outsiders = [f"rank {rank} was given a process group of which it is no member" for rank in (2, 3)]
    assert jobs[4].run(wrong_groups) == [None, None, *outsiders]


def within_a_group():
    loss = Loss(group=mesh_of(**LAYOUTS["2d"].axes)["col"])
    loss.update(dist.get_rank())
    return loss.get_accumulated_value()


def test_a_group_limits_whose_data_a_read_covers(jobs):
    assert jobs[4].run(within_a_group) == [0.5, 0.5, 2.5, 2.5]


def epoch_of_unequal_length():
    loss = Loss(epoch_only=True)
    with listening() as reports:
        hpdaemon.report(loss=loss)
        for _ in range(dist.get_rank()):
            loss.update(dist.get_rank())
            hpdaemon.step()
        loss.get_accumulated_value()
        return [event["values"] for event in reports()]


def test_an_epoch_is_published_right_by_ranks_that_are_at_different_steps(jobs):
    assert jobs[4].run(epoch_of_unequal_length) == [[{"loss": (1 + 4 + 9) / 6}]] * 4
