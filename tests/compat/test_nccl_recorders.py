"""From each rank's recorder dump to the diagnosis. There is no GPU: the dumps and groups are stand-ins."""

import datetime
from math import inf
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hpdaemon.compat import groups
from hpdaemon.policy.diagnosis import diagnose
from hpdaemon.protocol import rank_status
from hpdaemon.rank.groups import Groups
from tests.compat.nccl import Recorder, dump_functions

both = pytest.mark.parametrize("backend", ["nccl", "nccl2"])


class ProcessGroup:
    group_name, group_desc = "0", "default_pg"

    def __init__(self, recorders):
        self._device_types = recorders

    def _get_backend(self, recorder):
        return SimpleNamespace(
            name=lambda: recorder.backend,
            options=SimpleNamespace(_timeout=datetime.timedelta(seconds=recorder.timeout_s)),
            _get_sequence_number_for_group=lambda: recorder.collectives,
        )


def ask(recorders, size, question):
    rank = recorders[0].rank
    dist = SimpleNamespace(is_available=lambda: True, get_rank=lambda: rank, get_world_size=lambda: size)
    group = ProcessGroup(recorders)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RANK", str(rank))
        patch.setenv("WORLD_SIZE", str(size))
        patch.setattr(groups, "members", lambda: {group: list(range(size))})
        for name, function in dump_functions(*recorders).items():
            patch.setattr(torch._C._distributed_c10d, name, function, raising=False)
        return question(Groups(SimpleNamespace(distributed=dist)))


def diagnosis(*ranks, idle_s=60):
    """Each rank is a recorder, or a tuple of one for each backend."""
    told = []
    for number, rank in enumerate(ranks):
        recorders = rank if isinstance(rank, tuple) else (rank,)
        found = ask(recorders, len(ranks), lambda each: each.describe(None, {}))
        told.append(rank_status.RankStatus(number, answered=True, idle_s=idle_s, groups=found, may_wait=True))
    return diagnose(told, len(ranks), 5.0)


def verdict(found):
    return found.findings[0].kind, found.culprits


def ranks(backend, size=3):
    return [Recorder(backend, rank).collective() for rank in range(size)]


@both
def test_the_rank_that_has_not_queued_a_collective_is_named_and_the_timeout_is_known(backend):
    first, late, last = ranks(backend)
    found = diagnosis(first.collective(state="scheduled"), late, last.collective(state="scheduled"))
    assert verdict(found) == ("stuck", (1,))
    assert found.overview.sure_timeout_s == pytest.approx(540, abs=2)


@both
def test_a_collective_that_ends_is_progress(backend):
    before = Recorder(backend, 0).collective().collective(state="scheduled")
    after = Recorder(backend, 0).collective().collective()
    before, after = (ask([each], 2, Groups.traffic) for each in (before, after))
    assert before.total != after.total
    assert (before.unfinished, after.unfinished) == ({backend}, set())


@both
def test_the_peer_of_a_recv_is_named(backend):
    first, second = ranks(backend, 2)
    assert verdict(diagnosis(first.transfer("recv", 1, "scheduled"), second)) == ("stuck", (1,))


@given(
    backend=st.sampled_from(["nccl", "nccl2"]),
    calls=st.lists(st.sampled_from(["batch", "coalesced", "collective", "transfer"]), min_size=1),
    kept=st.integers(1, 40),
    quiet_s=st.sampled_from([60, 599.5, 650, 5000]),
)
def test_a_quiet_pipeline_whose_calls_have_all_ended_waits_for_nothing(backend, calls, kept, quiet_s):
    stages = ranks(backend, 2)
    for stage in stages:
        peer = 1 - stage.rank
        arguments = {
            "batch": [("send", peer), ("recv", peer)],
            "coalesced": ["all_reduce", "all_reduce"],
            "collective": [],
            "transfer": ["send" if peer else "recv", peer],
        }
        for call in calls:
            call = "collective" if (backend, call) == ("nccl2", "coalesced") else call
            getattr(stage, call)(*arguments[call], age_s=quiet_s)
        del stage.entries[:-kept]  # the recorder is a ring
    found = diagnosis(*stages, idle_s=quiet_s)
    assert (found.culprits, found.overview.first_timeout_s) == ((), inf)
    assert not [call for rank in found.ranks.values() for call in rank.groups[0].calls if call.pending]


def test_a_batch_that_has_not_ended_waits_for_its_peer_and_will_time_out():
    first, second = ranks("nccl", 2)
    first.batch(("send", 1), ("recv", 1)).batch(("send", 1), ("recv", 1), state="scheduled")
    found = diagnosis(first, second.batch(("recv", 0), ("send", 0)))
    assert verdict(found) == ("stuck", (1,))
    assert found.overview.sure_timeout_s == pytest.approx(540, abs=2)


def test_of_the_two_peers_of_a_batch_only_one_that_alone_is_free_is_named():
    first, middle, last = ranks("nccl")
    middle.batch(("send", 2), ("recv", 0), state="scheduled")
    assert diagnosis(first, middle, last).culprits == ()
    assert diagnosis(first, middle, last.batch(("recv", 1), state="scheduled")).culprits == (0,)


def test_a_batch_with_the_number_of_the_last_collective_will_time_out():
    first, second = ranks("nccl", 2)
    found = diagnosis(first.batch(("send", 1), ("recv", 1), state="scheduled"), second)
    assert (found.culprits, found.overview.sure_timeout_s) == ((1,), pytest.approx(540, abs=2))


def test_on_nccl2_a_rank_that_may_wait_in_a_batch_is_named_only_if_its_peers_wait():
    first, middle, last = ranks("nccl2")
    first.collective(state="scheduled"), middle.batch(("recv", 2))
    assert diagnosis(first, middle, last).culprits == (2,)
    found = diagnosis(first, middle, last.batch(("send", 1)))
    assert (found.culprits, "sends and recvs of ranks 1-2" in found.summary) == ((), True)
    assert diagnosis(first, middle, last.collective(state="scheduled")).culprits == (1,)


def test_a_call_that_never_ran_does_not_hide_a_later_hang():
    first, late, last = (each.captured(age_s=5000).collective() for each in ranks("nccl"))
    found = diagnosis(first.collective(state="scheduled"), late, last.collective(state="scheduled"))
    assert (found.culprits, found.overview.sure_timeout_s) == ((1,), pytest.approx(540, abs=2))


@both
def test_the_two_backends_of_one_group_keep_their_own_numbers(backend):
    on_device, on_host = ranks(backend), ranks("gloo")
    for rank in range(3):
        for _ in range(9):
            on_host[rank].collective("barrier")
        if rank != 2:
            on_device[rank].collective(state="scheduled")
    assert verdict(diagnosis(*zip(on_host, on_device, strict=True))) == ("stuck", (2,))


def test_a_device_that_has_not_reached_a_collective_that_the_others_have_started_is_named():
    states = ["started", "scheduled", "started"]
    found = diagnosis(*(each.collective(state=states[each.rank]) for each in ranks("nccl")))
    assert verdict(found) == ("stuck_device", (1,))


@both
def test_where_starts_are_not_recorded_a_stuck_kernel_is_given_as_a_possible_cause(backend):
    found = diagnosis(*(each.collective(state="scheduled") for each in ranks(backend)))
    assert verdict(found) == ("undetermined", ())
    assert "kernel may be stuck" in found.summary


@both
def test_transfers_that_are_only_queued_accuse_nobody_of_a_deadlock(backend):
    found = diagnosis(*(each.transfer("recv", 1 - each.rank, "scheduled") for each in ranks(backend, 2)))
    assert found.culprits == ()


@both
def test_a_call_that_was_captured_and_never_run_will_not_time_out(backend):
    found = diagnosis(*(each.captured(age_s=599.5) for each in ranks(backend)), idle_s=599.5)
    assert found.overview.first_timeout_s == inf


def test_without_nccls_error_handling_nothing_will_time_out(monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")
    first, second = ranks("nccl", 2)
    found = diagnosis(first.collective(state="scheduled"), second)
    assert (found.culprits, found.overview.first_timeout_s) == ((1,), inf)
