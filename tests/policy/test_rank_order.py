from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from hpdaemon.policy.gathering import missing
from hpdaemon.policy.membership import MembershipRules, order_warning, rank_order
from hpdaemon.protocol.cluster import Report


def nodes(text, last=""):
    """`a=1` has --node-rank 1. `last` lists the survivors of generation 0 at their positions."""
    found = []
    for name, _, rank in (word.partition("=") for word in text.split()):
        report = Report(name, "1", name, 1, int(rank) if rank else None)
        found.append(replace(report, ran=0, position=last.index(name)) if name in last else report)
    return found


def order(text, last="", size=99):
    """The first node leads."""
    candidates = nodes(text, last)
    return " ".join(member.name for member in rank_order(candidates[0].node, candidates, 0, size))


@given(st.permutations(["gpu2", "gpu9-a", "gpu9-b", "gpu10", "gpu010x", "host"]))
def test_nodes_follow_the_lead_by_name_however_they_arrive(names):
    assert order(f"z {' '.join(names)}") == "z gpu2 gpu9-a gpu9-b gpu10 gpu010x host"


@given(st.permutations(["a=3", "b=1", "c=2", "d=4"]))
def test_node_ranks_go_before_names_and_the_highest_are_spares(names):
    assert order(f"z=0 {' '.join(names)}", size=4) == "z b c a"


def test_a_name_moves_no_survivor_but_a_node_gets_its_empty_place_back():
    assert order("a b c d", last="acd") == "a c d b"
    assert order("a b c e", last="acd", size=3) == "a c b"
    assert order("a c b", last="a-c") == "a b c"


def test_a_node_rank_wins_its_place_back_but_displaces_no_survivor():
    assert order("a=0 b=1 c=2", last="ac") == "a b c"
    assert order("a=0 b=1 c=2 d=3", last="acd", size=3) == "a c d"


def test_an_order_that_was_not_asked_for_is_explained_once():
    assert order_warning(nodes("b=0 a=1"), []) is order_warning(nodes("a b"), []) is None
    assert order_warning(nodes("b=1 a=0"), []) == (
        "--node-rank cannot be honoured: b has node rank 0, not 1; a has node rank 1, not 0. "
        "b leads the job, and the lead holds rank 0."
    )
    assert "do not run from 0 to 1" in order_warning(nodes("a=0 b=0"), [])
    assert order_warning(nodes("b a"), []).startswith("a is first by name, but b leads")
    assert order_warning(nodes("b=1 a=0"), ["b", "a"]) is order_warning(nodes("b a"), ["b"]) is None


def test_a_waiting_lead_names_node_ranks_only_where_they_tell_who_is_missing():
    def waiting(text, sizes, names):
        rules = MembershipRules(sizes, waiting_hint=" Hint.")
        return missing(rules, {report.node: report for report in nodes(text)}, names)

    assert waiting("a=0 c=2", (3,), {}) == "Waiting for node rank 1 of 3 nodes. Hint."
    assert waiting("a=0 c=2", (3,), {"a": "a"}) == "Waiting for node rank 1 of 3 nodes."
    assert waiting("a=0 c=0", (3,), {}).startswith("2 nodes are here")
    assert waiting("a=0 c=2", (2, 3), {}).startswith("2 nodes are here")
