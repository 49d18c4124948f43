"""What the monitor thread reads of a real process group, and what it does without each part."""

import datetime
import importlib
import itertools
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from hpdaemon.compat import Unavailable, dynamo, recorder, store
from hpdaemon.rank import startup
from hpdaemon.rank.groups import Groups
from hpdaemon.rank.stacks import Stacks

native = torch._C._distributed_c10d


@pytest.fixture
def groups(monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "lo"}.items():
        monkeypatch.setenv(name, value)
    timeout = datetime.timedelta(seconds=77)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    dist.all_reduce(torch.zeros(3))
    yield Groups(torch)
    monkeypatch.undo()
    dist.destroy_process_group()


def test_this_release_shows_its_groups_calls_and_timeouts(groups, features_off):
    before = groups.traffic()
    dist.all_reduce(torch.zeros(5))
    (group,) = groups.describe(None, {})
    last = group.calls[-1]
    assert (group.backend, last.op, last.shape, last.number) == (
        "gloo",
        "all_reduce",
        "5 Float",
        group.entered,
    )
    assert groups.traffic().total != before.total
    assert groups.shortest_timeout_s() == 77
    assert features_off() == []


@pytest.mark.parametrize(
    ("owner", "name", "timeout_s"),
    [
        (native, "_dump_fr_trace_json", 77),
        (native.Backend, "_get_sequence_number_for_group", 77),
        (dist.ProcessGroup, "_get_backend", 0),
        (dist.ProcessGroup, "_device_types", 0),
        (dist.distributed_c10d, "_world", 0),
    ],
)
def test_without_a_part_it_says_so_once_and_goes_on(groups, features_off, owner, name, timeout_s):
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(owner, name)
        for _ in range(2):
            groups.traffic()
            assert groups.shortest_timeout_s() == timeout_s
    assert features_off() == ["hang_diagnosis"]


def test_a_recorder_whose_entries_have_changed_gives_no_groups(groups, features_off, monkeypatch):
    monkeypatch.setattr(native, "_dump_fr_trace_json", lambda *_: b'{"entries": [{"name": "all_reduce"}]}')
    assert groups.describe(None, {}) == ()
    assert features_off() == ["hang_diagnosis"]


def test_a_recorder_that_is_switched_off_is_reported(groups, rank_events, monkeypatch):
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "0")
    groups.check()
    assert "TORCH_FR_BUFFER_SIZE=0" in rank_events("feature_off")[0]["reason"]


def test_a_recorder_that_is_slow_to_read_is_read_only_when_a_diagnosis_needs_it(groups, monkeypatch):
    monkeypatch.setattr(time, "thread_time", itertools.count(step=100).__next__)
    with mock.patch.object(recorder, "counters", wraps=recorder.counters) as counters:
        before = groups.traffic(fresh=False)
        dist.all_reduce(torch.zeros(5))
        assert (groups.traffic(fresh=False).total > before.total, counters.call_count) == (True, 1)
        groups.traffic()
        assert counters.call_count == 2


def test_the_compiler_is_preloaded_only_if_it_is_there(monkeypatch):
    assert dynamo.lazy_imports() == ["torch._dynamo"]
    monkeypatch.setitem(sys.modules, "torch._dynamo", None)
    assert dynamo.lazy_imports() == []


def test_without_timeouts_calls_are_still_described(groups, features_off, monkeypatch):
    monkeypatch.delattr(native.Backend.Options, "_timeout")
    assert groups.shortest_timeout_s() == 0
    assert groups.describe(None, {})[0].calls
    assert features_off() == ["group_timeouts"]


def test_the_function_that_connects_to_the_store_is_patched_if_it_is_there(features_off, monkeypatch):
    module = importlib.import_module("torch.distributed.rendezvous")
    monkeypatch.setattr(module, "_create_c10d_store", original := module._create_c10d_store)
    c10d = importlib.import_module("torch.distributed.distributed_c10d")
    monkeypatch.setattr(c10d, "_update_default_pg", c10d._update_default_pg)
    monkeypatch.setenv(store.PORTS_VARIABLE, "1 2")
    startup._patch_rendezvous()
    assert (module._create_c10d_store.__wrapped__, features_off()) == (original, [])

    monkeypatch.delattr(module, "_create_c10d_store")
    with pytest.raises(Unavailable, match=r"torch \d.* lacks .*_create_c10d_store"):
        store.patch_rendezvous()
    startup._patch_rendezvous()
    assert features_off() == ["fast_connect"]


def test_a_loader_that_has_changed_leaves_its_worker_unnamed(features_off):
    source = "def _next_data(self, look): return look()"
    exec(compile(source, "/torch/utils/data/dataloader.py", "exec"), scope := {})
    with ThreadPoolExecutor(1) as pool:
        assert scope["_next_data"](object(), lambda: pool.submit(lambda: Stacks().worker()).result()) is None
    assert features_off() == ["loader_diagnosis"]
