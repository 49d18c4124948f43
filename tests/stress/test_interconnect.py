import pytest
import torch
import torch.distributed as dist

from hpdaemon import runtime, step
from hpdaemon.protocol.rank import ROUNDS_ASKED
from hpdaemon.stress import interconnect
from tests.stress.faults import BadLink
from tests.stress.job import rounds_on, run
from tests.stress.lacking import rounds_without
from tests.stress.scripts.train import train

pytestmark = pytest.mark.slow


def sends_badly(sender, to, steps=1, **op):
    rounds_on(1, "hccs", **op)
    with BadLink(to if dist.get_rank() == sender else ()) as link:
        for _ in range(steps):
            step()
    return link.sent_to, link.groups


def test_sound_links_pass_on_a_group_of_their_own_as_often_as_asked():
    for rank, result in enumerate(run(3, sends_badly, None, (), num_detections=2)):
        assert [(e["verdict"], e["evidence"]["detections"]) for e in result.rounds()] == [("pass", 2)]
        assert result.value == ([peer for peer in range(3) if peer != rank] * 2, {"hpdaemon_stress"})


def test_a_rank_that_sends_badly_is_named_and_its_peers_pass():
    ranks = run(4, sends_badly, 2, range(4))
    assert [rank.verdicts()[1] for rank in ranks] == ["pass", "pass", "sdc", "pass"]
    assert ranks[2].rounds()[0]["culprits"] == [2]


def test_one_bad_link_is_named_with_no_culprit():
    ranks = run(3, sends_badly, 2, [0])
    assert [rank.verdicts()[1] for rank in ranks] == ["sdc", "pass", "sdc"]
    event = ranks[0].rounds()[0]
    assert (event["culprits"], event["evidence"]["bad_links"], event["evidence"]["first_index"]) == (
        [],
        [[2, 0]],
        5,
    )


def test_between_nodes_partners_rotate_until_a_bad_link_is_met():
    ranks = run(6, sends_badly, 0, [2], interconnect.TURNS_PER_GROUP + 1, nodes=3)
    assert {rank.rounds()[-1]["verdict"] for rank in ranks} <= {"pass", "sdc"}
    assert all(1 in event["evidence"]["partners"] for event in ranks[0].rounds())
    assert max(event["evidence"]["links_tested"] for event in ranks[0].rounds()) <= 6
    assert set(ranks[0].verdicts().values()) == {"pass", "sdc"}
    assert set(ranks[5].verdicts().values()) == {"pass"}


def wait_until_given_up():
    """Until another rank has skipped the round of step 2."""
    dist.distributed_c10d._get_default_store().wait(["hpdaemon/stress/0/step2/result"])


def one_is_late():
    rounds_on(2, "hccs", timeout_s=1.0)
    for number in range(1, 11):
        dist.barrier()
        if number == 2 and dist.get_rank() == 1:
            wait_until_given_up()
        step()


def test_a_late_rank_costs_one_round_and_later_rounds_run():
    for rank in run(3, one_is_late):
        assert (rank.verdicts()[2], rank.verdicts()[10]) == ("inconclusive", "pass")


def one_step_ahead(every):
    if every:
        rounds_on(every, "hccs", model=every, timeout_s=1.0)
    step()  # from here on this is the only clock
    if dist.get_rank() == 0:
        step()
    return train(steps=12, during=lambda *_: step() if every else None)


@pytest.mark.parametrize("every", [1, 3])
def test_ranks_that_stay_a_step_apart_skip_a_round_and_then_find_each_other(every):
    for rank, plain in zip(run(2, one_step_ahead, every), run(2, one_step_ahead, 0), strict=True):
        verdicts = list(rank.verdicts("hccs").values())
        assert "inconclusive" in verdicts
        assert verdicts[-1] == "pass"
        assert "sdc" not in rank.verdicts("model").values()
        assert rank.value == plain.value


def one_ends_early(leaver):
    rounds_on(1, "all", timeout_s=1.0)
    dist.barrier()
    for _ in range(1 if dist.get_rank() == leaver else 5):
        step()


@pytest.mark.parametrize("leaver", [0, 1], ids=["the store's host", "another"])
def test_a_rank_that_has_ended_is_waited_for_once_and_compute_checks_go_on(leaver):
    stayer = run(2, one_ends_early, leaver)[1 - leaver]
    assert list(stayer.verdicts("hccs").values())[1:] == ["inconclusive"] * 4
    assert list(stayer.verdicts("aic").values()) == ["pass"] * 5
    assert sum("came within" in event.get("reason", "") for event in stayer.rounds()) <= 1


def a_transfer_raises():
    rounds_on(1, "hccs")
    isend = dist.isend
    if dist.get_rank() == 1:
        dist.isend = lambda *_: 1 / 0
    step()
    dist.isend = isend
    step()


def test_an_exception_in_one_ranks_transfer_is_inconclusive_on_all_and_the_next_round_runs():
    for rank in run(3, a_transfer_raises):
        assert rank.verdicts() == {1: "inconclusive", 2: "pass"}
        assert "ZeroDivisionError" in rank.rounds()[0]["reason"]


def keys_after_rounds():
    rounds_on(1, "hccs")
    counts = []
    for _ in range(2):
        for _ in range(5):
            step()
        dist.barrier()
        counts.append(dist.distributed_c10d._get_default_store().num_keys())
        dist.barrier()
    return counts


def test_rounds_leave_no_keys_in_the_store():
    earlier, later = run(2, keys_after_rounds)[0].value
    assert earlier == later


def asked_at(steps):
    rounds_on(0, "all", timeout_s=1.0)
    for number in range(1, 8):
        dist.barrier()
        if number == steps[dist.get_rank()]:
            runtime.current().page[ROUNDS_ASKED] += 1
        step()


def test_ranks_that_are_asked_a_step_apart_still_test_their_links():
    for rank in run(2, asked_at, (2, 3)):
        assert [(e["check"], e["verdict"]) for e in rank.rounds()] == [("aic", "pass"), ("hccs", "pass")]


def test_a_rank_that_alone_is_asked_gives_up_on_its_links():
    asked, other = run(2, asked_at, (2, None))
    assert [(e["check"], e["verdict"]) for e in asked.rounds()] == [("aic", "pass"), ("hccs", "inconclusive")]
    assert not other.rounds()


def the_group_is_made_again(path):
    rounds_on(1, "hccs")
    rank = dist.get_rank()
    step()
    dist.barrier()
    dist.destroy_process_group()
    step()
    dist.init_process_group("gloo", f"file://{path}", rank=rank, world_size=2)
    step()


def test_rounds_follow_a_script_that_makes_its_process_group_again(tmp_path):
    for rank in run(2, the_group_is_made_again, tmp_path / "store"):
        assert rank.verdicts() == {1: "pass", 2: "inconclusive", 3: "pass"}


def test_outside_a_job_each_pair_of_devices_is_tested():
    assert interconnect.check_copies([torch.device("cpu")] * 3).evidence == {"links_tested": 6}


def no_default_store():
    del dist.distributed_c10d._get_default_store


def test_without_the_jobs_store_links_and_replicas_are_not_judged():
    for rank in rounds_without(no_default_store, "stress_peers"):
        assert rank.verdicts("hccs") == rank.verdicts("model") == {1: "inconclusive", 2: "inconclusive"}
        assert all("_get_default_store" in event["reason"] for event in rank.rounds("hccs"))


def no_timeouts():
    options = torch._C._distributed_c10d.Backend.Options
    options._timeout = property(fset=vars(options)["_timeout"].fset)  # torch itself goes on setting it
    rounds_on(1, "hccs")
    step()


def test_without_the_groups_timeout_rounds_run():
    assert [rank.verdicts() for rank in run(2, no_timeouts)] == [{1: "pass"}] * 2
