"""`State` on a release of torch that lacks one of the private parts in `compat`."""

import os
import sys
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint import filesystem
from torch.distributed.tensor import DTensor

import hpdaemon
from hpdaemon import runtime
from hpdaemon.protocol.saved_state import SETUP_VARIABLE
from hpdaemon.snapshots import StateError
from tests.snapshots.test_ranks import jobs, replicated, run, sharded, start  # noqa: F401
from tests.snapshots.trainer import Trainer, end_process, give_setup
from tests.support import free_port

pytestmark = pytest.mark.slow


def test_without_the_index_a_durable_copy_is_still_restored(tmp_path, features_off, monkeypatch, request):
    renamed = types.ModuleType("filesystem")  # torch's own writer goes on using the class
    vars(renamed).update(vars(filesystem))
    renamed._Renamed = vars(renamed).pop("_StorageInfo")
    request.addfinalizer(lambda: setattr(renamed._Renamed, "__qualname__", "_StorageInfo"))
    renamed._Renamed.__qualname__ = "_Renamed"
    monkeypatch.setitem(sys.modules, filesystem.__name__, renamed)
    give_setup(tmp_path)
    saved = Trainer().restore().train_to(3).weights()
    end_process()
    assert Trainer().restore().weights() == saved
    assert features_off() == ["dcp_index"]
    assert not list(tmp_path.glob("step-*/.metadata"))


def test_a_compiled_model_whose_inner_module_has_another_name_is_still_restored(tmp_path):
    def restored():
        model = torch.nn.Module()
        model._renamed = torch.nn.Linear(2, 2)
        state = hpdaemon.State(model=model)
        return state, state.restore(), model._renamed.weight.tolist()

    give_setup(tmp_path)
    state, _, saved = restored()
    state.save(1)
    end_process()
    assert restored()[1:] == (1, saved)


def start_without(owner, name, setup, wrap, port):
    """The step that it restored and its events, or the error."""
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    with pytest.MonkeyPatch.context() as patch, mock.patch.object(runtime.current(), "emit") as emit:
        patch.delattr(OWNERS[owner], name)
        try:
            return start(setup, wrap, 4)[0], [call.args[0] for call in emit.call_args_list]
        except StateError as error:
            end_process()
            return str(error), []


OWNERS = {"reducer": dist.Reducer, "c10d": dist.distributed_c10d, "dtensor": DTensor}


@pytest.mark.parametrize(
    ("owner", "name", "warnings"),
    [("reducer", "_get_zeros_like_grad_buckets", 1), ("c10d", "_get_default_store", 0)],
)
def test_replicas_still_resume(jobs, tmp_path, owner, name, warnings):  # noqa: F811
    run(jobs[2], replicated, 2, memory=tmp_path)
    setup = os.environ[SETUP_VARIABLE]
    step, events = jobs[2].run(start_without, owner, name, setup, replicated, free_port())[0]
    assert (step, events.count("resume_not_exact")) == (2, warnings)


def test_a_dtensor_whose_piece_cannot_be_told_is_refused_by_name(jobs, tmp_path):  # noqa: F811
    give_setup(memory=tmp_path, world_size=2)
    jobs[2].stop()  # its ranks remember the pieces that they have met
    setup = os.environ[SETUP_VARIABLE]
    for message, _ in jobs[2].run(start_without, "dtensor", "__create_chunk_list__", setup, sharded, 0):
        assert f"torch {torch.__version__} lacks DTensor.__create_chunk_list__" in message
