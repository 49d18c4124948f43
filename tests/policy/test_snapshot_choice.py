from hypothesis import given
from hypothesis import strategies as st

from hpdaemon.policy.snapshot_choice import Plan, RankSnapshots, in_common, plan, to_keep, usable
from hpdaemon.protocol.saved_state import SLOTS, Key, job_folder
from hpdaemon.protocol.taints import Taint


def key(step, restore_id=1):
    return Key(restore_id, step, step)


def test_a_snapshot_counts_only_if_every_rank_has_it_and_a_check_only_if_every_rank_passed_it():
    ranks = [{key(1): ["aic", "model"], key(2): []}, {key(1): ["aic"], key(3): []}]
    assert in_common(ranks) == {key(1): {"aic"}}


def test_after_corruption_only_what_the_finding_check_has_verified_is_usable():
    saved = {key(1): ["aic", "model"], key(2): ["aic"], key(3): [], key(2, restore_id=2): []}
    assert usable(saved, []) == [key(2, restore_id=2), key(3), key(2), key(1)]
    assert usable(saved, [Taint(1, 4, "aic")]) == [key(2, restore_id=2), key(2), key(1)]
    assert usable(saved, [Taint(1, 4, "any")]) == [key(2, restore_id=2), key(2), key(1)]
    assert usable(saved, [Taint(2, 4, "model")]) == [key(1)]


def test_pruning_spares_the_newest_verified_copy_of_each_check_and_one_suspect_copy():
    copies = {key(1): ["aic", "model"], key(2): ["aic"], key(3): ["aic"], key(4): [], key(5): [], key(6): []}
    assert to_keep(copies, [], 2) == {key(1), key(3), key(5), key(6)}
    assert to_keep(copies, [Taint(1, 7, "model")], 2) == {key(1), key(6)}


def test_pruning_spares_the_newest_verified_copy_from_before_the_latest_restore():
    copies = {key(1): ["aic"], key(2): ["aic"], key(3): [], key(4, 2): ["aic"], key(5, 2): ["aic"]}
    assert to_keep(copies, [], 1) == {key(2), key(5, 2)}


def test_a_verified_snapshot_goes_to_disk_before_it_gives_up_its_slot():
    held = {key(1): ["aic"], key(8): [], key(9): []}
    assert plan([RankSnapshots(held)]) == Plan([key(1), key(9)])
    assert plan([RankSnapshots(held, due=True)]) == Plan([key(1), key(9)], key(1))
    assert plan([RankSnapshots(held, [key(1)], due=True), RankSnapshots(held, due=True)]).copy == key(1)
    assert plan([RankSnapshots(held, [key(1)], due=True)]) == Plan([key(1), key(9)], key(9))
    later = {key(1): ["aic"], key(9): [], key(10): []}
    assert plan([RankSnapshots(later, [key(1)], key(9), due=True)]) == Plan([key(9), key(10)])


def test_with_room_for_two_snapshots_the_verified_one_goes():
    held = {key(1): ["aic"], key(9): []}
    assert plan([RankSnapshots(held), RankSnapshots(held, slots=2)]) == Plan([key(9)])


@given(st.lists(st.tuples(st.sampled_from(["", "aic", "model"]), st.booleans(), st.booleans()), max_size=40))
def test_three_slots_always_hold_the_newest_snapshot_and_a_verified_one_is_never_lost(script):
    held, disk, copying, keep, passed = {}, {}, None, [], set()
    for step, (check, due, finishes) in enumerate(script, 1):
        if check and held:
            passed.add(check)
            for checks in (*held.values(), *disk.values()):
                checks.add(check)
        if copying and finishes:
            disk[copying], copying = set(held[copying]), None
        assert len(keep) < SLOTS
        if len(held) == SLOTS:
            del held[min(held.keys() - keep)]
        held[key(step)] = set()
        keep, copy = plan([RankSnapshots(held, disk, copying, due)])
        assert not (copy and copying)
        copying = copy or copying
        assert {key(step), copying} - {None} <= set(keep)
        assert passed <= set().union(*(held[each] for each in keep), *disk.values())


def test_jobs_differ_by_command_line_and_working_folder_unless_they_are_named():
    one = job_folder(None, ["train.py", "--lr", "1"], "/a")
    assert one == job_folder(None, ["/a/./train.py", "--lr", "1"], "/a")
    others = [
        (["train.py", "--lr", "2"], "/a"),
        (["train.py", "--lr", "1"], "/b"),
        (["train.py", "--lr 1"], "/a"),
    ]
    assert one not in {job_folder(None, argv, cwd) for argv, cwd in others}
    assert job_folder("x", ["a.py"], "/a") == job_folder("x", ["-m", "b"], "/b")
    assert job_folder("../x", ["a.py"], "/a") != job_folder("x", ["a.py"], "/a")
    assert "/" not in job_folder("../x", ["a.py"], "/a")


@given(st.builds(Key, *[st.integers(0, 2**62)] * 3))
def test_a_key_is_read_back_from_its_name(each):
    assert Key.parse(str(each)) == each
