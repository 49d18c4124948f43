from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from hpdaemon.policy import hang_report
from hpdaemon.policy.diagnosis import diagnose
from hpdaemon.protocol import rank_status
from hpdaemon.protocol.rank_status import Call, Condition, Frame, Group, pack_ranks, unpack_ranks

USUAL_S = 5.0
worlds = st.integers(3, 24).flatmap(lambda size: st.tuples(st.just(size), st.integers(0, size - 1)))


def group(members, entered, *calls, name="0"):
    return Group(name, pack_ranks(list(members)), "gloo", entered, calls)


def rank(number, *groups, line=10, **more):
    pending = [call.op for each in groups for call in each.calls if call.pending]
    told = {"answered": True, "idle_s": 60.0, "condition": Condition.ASLEEP} | more
    stack = (Frame("/job/train.py", line, "main"),)
    return rank_status.RankStatus(
        number, stack=stack, groups=groups, blocked_in=next(iter(pending), None), **told
    )


def waiting(number, size, shape="8 float", **more):
    return rank(number, group(range(size), 7, Call("all_reduce", 7, shape)), **more)


def all_waiting_but(size, *others):
    odd = {each.rank: each for each in others}
    return [odd.get(number) or waiting(number, size) for number in range(size)]


@given(
    world=worlds,
    way=st.sampled_from(
        [
            ("stuck", {}),
            ("stuck", {"answered": False, "groups": (), "condition": Condition.HOLDS_GIL}),
            ("stopped", {"answered": False, "groups": (), "condition": Condition.STOPPED}),
            ("left_early", {"answered": False, "groups": (), "exit_code": 0}),
            ("data_loader", {"worker": rank_status.Worker(1, 4242)}),
            ("failed", {"error": "KeyError"}),
        ]
    ),
    order=st.randoms(),
)
def test_the_rank_that_has_not_come_is_named_and_none_that_waits(world, way, order):
    (size, culprit), (kind, changes) = world, way
    ranks = all_waiting_but(size, replace(rank(culprit, group(range(size), 6), line=88), **changes))
    order.shuffle(ranks)

    found = diagnose(ranks, size, USUAL_S)

    assert (found.culprits, found.findings[0].kind) == ((culprit,), kind)


@given(world=worlds, unheard=st.sets(st.integers(0, 23)), mute=st.sets(st.integers(0, 23)))
def test_no_victim_is_named_whichever_answers_are_missing(world, unheard, mute):
    size, culprit = world
    ranks = all_waiting_but(size, rank(culprit, group(range(size), 6)))
    ranks = [rank_status.RankStatus(each.rank, idle_s=60) if each.rank in mute else each for each in ranks]

    found = diagnose([each for each in ranks if each.rank not in unheard], size, USUAL_S)

    assert found.culprits in ((), (culprit,))
    assert found.overview.complete == unheard.isdisjoint(range(size))


@given(world=worlds)
def test_a_call_that_differs_from_the_majority_is_named(world):
    size, culprit = world
    found = diagnose(all_waiting_but(size, waiting(culprit, size, "9 float")), size, USUAL_S)
    assert (found.culprits, found.findings[0].kind) == ((culprit,), "mismatch")


def test_of_two_calls_that_differ_neither_is_named():
    found = diagnose([waiting(0, 2), waiting(1, 2, "9 float")], 2, USUAL_S)
    assert found.culprits == ()
    assert "cannot be told" in found.summary


def test_where_all_wait_in_one_call_nobody_is_named():
    found = diagnose(all_waiting_but(4), 4, USUAL_S)
    assert (found.culprits, found.undetermined) == ((), True)


def test_a_rank_that_is_held_in_a_subgroup_is_a_victim_although_the_world_waits_for_it():
    held = rank(2, group(range(4), 6), group([2, 3], 3, Call("broadcast", 3), name="1"))
    stuck = rank(3, group(range(4), 6), group([2, 3], 2, name="1"))
    assert diagnose(all_waiting_but(4, held, stuck), 4, USUAL_S).culprits == (3,)


@given(ring=st.permutations(range(6)), length=st.integers(2, 6))
def test_a_ring_of_recvs_is_named_and_not_those_who_wait_for_it(ring, length):
    ring = ring[:length]
    stuck = [
        rank(number, group(range(6), 6, Call("recv", peer=peer)))
        for number, peer in zip(ring, [*ring[1:], ring[0]], strict=True)
    ]

    (finding,) = diagnose(all_waiting_but(6, *stuck), 6, USUAL_S).findings

    first = ring.index(min(ring))
    assert (finding.culprits, finding.cycle) == (tuple(sorted(ring)), (*ring[first:], *ring[:first]))


def test_a_short_wait_in_a_moving_job_is_no_finding():
    ranks = [waiting(0, 2, idle_s=0.1), rank(1, group(range(2), 6), idle_s=0.1)]
    assert [finding.kind for finding in diagnose(ranks, 2, USUAL_S).findings] == ["none"]


def test_a_rank_that_works_on_after_the_others_are_done_is_left_alone():
    found = diagnose([rank(0, group(range(2), 7)), rank_status.RankStatus(1, exit_code=0)], 2, USUAL_S)
    assert (found.culprits, found.overview.finishing) == ((), True)


def test_equal_stacks_are_told_once_with_the_culprit_first():
    found = diagnose(all_waiting_but(8, rank(7, group(range(8), 6), line=88)), 8, USUAL_S)
    assert found.summary == "Rank 7 is idle at train.py:88; ranks 0-6 wait for it in all_reduce."
    assert hang_report.report(found.ranks, found.culprits, found.missing).splitlines() == [
        "rank 7 is idle at train.py:88 (step 0)",
        "  /job/train.py:88 in main",
        "ranks 0-6 wait in all_reduce at train.py:10 (step 0)",
        "  /job/train.py:10 in main",
    ]


@given(st.lists(st.integers(0, 64), unique=True) | st.builds(range, st.integers(0, 9), st.just(99)).map(list))
def test_packed_ranks_come_back_as_they_were(ranks):
    assert list(unpack_ranks(pack_ranks(ranks))) == ranks
