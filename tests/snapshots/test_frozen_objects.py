"""DDP models that `gc.freeze()` hides, on three ranks: with two, the order of summation does not matter."""

import gc
import os
from unittest import mock

import pytest
import torch.distributed as dist
from torch.nn import Linear
from torch.nn.parallel import DistributedDataParallel

from hpdaemon import runtime
from hpdaemon.protocol.saved_state import SETUP_VARIABLE
from hpdaemon.snapshots.buckets import Buckets
from hpdaemon.stress import discovery
from tests.metrics.ranks import Ranks
from tests.snapshots.trainer import Trainer, end_process, give_setup

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks():
    started = Ranks(3)
    yield started
    started.stop()


def train(setup, last):
    os.environ[SETUP_VARIABLE] = setup
    gc.collect()
    trainer = Trainer(wrap=DistributedDataParallel, rank=dist.get_rank())
    gc.freeze()
    result = trainer.restore().step, trainer.train_to(last).weights()
    end_process()
    gc.unfreeze()
    return result


def test_a_resume_is_exact(ranks, tmp_path):
    def run(last, **places):
        give_setup(**places, world_size=3)
        return ranks.run(train, os.environ[SETUP_VARIABLE], last)[0]

    unbroken = run(6)[1]
    run(3, memory=tmp_path / "memory")
    assert run(6, memory=tmp_path / "memory") == (3, unbroken)


def discover():
    model = DistributedDataParallel(Linear(3, 5))
    gc.freeze()
    with discovery.watching(lambda: None, search=True, late=False):
        replicas = discovery.known()[model.module].replicas
    gc.unfreeze()
    return replicas


def test_stress_rounds_find_the_model(ranks):
    assert ranks.run(discover) == [[0, 1, 2]] * 3


def restore_with_one_of_two_models():
    models = [DistributedDataParallel(Linear(2, width)) for width in (3, 4)]
    for model in models:
        model(model.module.weight.detach()).sum().backward()
    gc.collect()
    orders = Buckets().orders()
    del models[1], model
    gc.collect()
    with mock.patch.object(runtime.current(), "emit") as emit:
        Buckets().replay(orders)
    return [call.args[0] for call in emit.call_args_list]


def test_a_restore_says_so_if_one_of_the_models_is_not_found(ranks):
    assert ranks.run(restore_with_one_of_two_models) == [["resume_not_exact"], [], []]
