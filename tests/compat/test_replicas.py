import functools

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from hpdaemon.compat import replicas
from tests.stress.job import passed, run
from tests.stress.lacking import rounds_without


def made_inside_and_outside():
    construct, noted, module = DistributedDataParallel.__init__, [], nn.Linear(1, 1)
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, ["bias"])
    with replicas.on_construction(noted.append):
        model = DistributedDataParallel(module)
    DistributedDataParallel(nn.Linear(1, 1))
    assert noted == [model]
    assert DistributedDataParallel.__init__ is construct
    group, ignored = replicas.group_and_ignored(model)
    return group is dist.group.WORLD, ignored


def test_a_new_model_is_noted_with_its_group_and_the_patch_is_undone():
    assert run(1, made_inside_and_outside)[0].value == (True, {"bias"})


def patched_by_another_library():
    calls = []
    with replicas.on_construction(lambda model: calls.append("ours")):
        ours = DistributedDataParallel.__init__
        DistributedDataParallel.__init__ = lambda *args: calls.append("theirs") or ours(*args)
    DistributedDataParallel(nn.Linear(1, 1))
    return calls


def test_another_librarys_later_patch_is_kept():
    assert run(1, patched_by_another_library)[0].value == ["theirs"]


def no_ignored_names():
    construct = DistributedDataParallel.__init__

    @functools.wraps(construct)
    def construct_without(model, *args, **kwargs):
        construct(model, *args, **kwargs)
        del model.parameters_to_ignore

    DistributedDataParallel.__init__ = construct_without


def test_without_the_ignored_names_a_model_is_audited_and_compared_with_no_replica():
    for rank in rounds_without(no_ignored_names, "stress_replicas"):
        assert rank.verdicts("hccs") == rank.verdicts("model") == {1: "pass", 2: "pass"}
        assert [passed(event) for event in rank.rounds("model")] == [{"audit_forward", "audit_backward"}] * 2
