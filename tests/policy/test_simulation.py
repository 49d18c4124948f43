from dataclasses import replace

import pytest

from hpdaemon.policy.lead import Lead, Save
from tests.policy.simulation import (
    Disturbed,
    Misreported,
    Node,
    SplitBrain,
    play,
    play_crashes,
    play_kills,
    play_late_crash,
)

pytestmark = pytest.mark.slow


both_forms = pytest.mark.parametrize("etcd", [False, True], ids=["static", "etcd"])


def search(failure, game, **options):
    """Play until this kind of failure shows."""
    for seed in range(200):
        try:
            game(seed, **options)
        except failure:
            raise
        except AssertionError:
            continue


@both_forms
@pytest.mark.parametrize("kills", [False, True], ids=["faults", "faults-and-daemon-kills"])
def test_there_is_no_split_brain_and_the_job_resumes_once_the_faults_stop(etcd, kills):
    worlds = [play(seed, etcd=etcd, kills=kills) for seed in range(25)]
    assert sum(len(world.stepped) for world in worlds) > 2 * len(worlds)
    assert {incident["cause"] for world in worlds for incident in world.incidents} == {"crash", "node_lost"}
    assert all(bool(world.kills) == kills for world in worlds)
    assert any(world.ended_leases for world in worlds) == kills


@both_forms
def test_daemon_kills_alone_cause_no_incident_and_no_restart(etcd):
    assert sum(play_kills(seed, etcd=etcd).kills for seed in range(10)) > 50


@both_forms
def test_a_crash_while_daemons_are_away_is_one_incident_that_names_the_rank(etcd):
    assert sum(play_crashes(seed, etcd=etcd).kills for seed in range(10)) > 40


def test_a_crash_on_a_node_whose_daemon_outstays_the_node_timeout_is_one_incident_for_the_lost_node():
    causes = set()
    for seed in range(30):
        rank, (incident,) = play_late_crash(seed, etcd=False)
        assert incident["culprits"] == [rank]
        causes.add(incident["cause"])
    assert causes == {"crash", "node_lost"}


def test_the_simulation_finds_the_split_brain_of_letting_any_node_take_over():
    with pytest.raises(SplitBrain):
        search(SplitBrain, play, etcd=True, takeover_delay=lambda roster, node, **_: 1.0)


def test_the_simulation_finds_the_split_brain_of_a_keeper_that_forgets_before_it_ends_the_ranks(monkeypatch):
    def forget(node):
        node.saved_report = node.saved_lead = None

    monkeypatch.setattr(Node, "lease_ends", forget)
    with pytest.raises(SplitBrain):
        search(SplitBrain, play, etcd=False)


class SavesNothing(Lead):
    def __init__(self, *arguments, saved):
        super().__init__(*arguments)


class WaitsForNobody(Lead):
    def heard(self, report, now):
        absent, self.absent = self.absent - {report.node}, set()
        for node in sorted(absent):
            self.lost(node, now, now)
        super().heard(report, now)


class SavesNoIncident(Lead):
    def state(self):
        return replace(super().state(), incident=None)


class SavesLast(Lead):
    def heard(self, report, now):
        super().heard(report, now)
        self.actions.sort(key=lambda action: action == Save())


@pytest.mark.parametrize(
    ("lead_class", "game", "failure", "text"),
    [
        (SavesNothing, play_kills, Disturbed, "was lost while it led"),
        (WaitsForNobody, play_crashes, Misreported, "node_lost"),
        (SavesNoIncident, play_crashes, Misreported, r"found \(\[\]"),
        (SavesLast, play_crashes, Misreported, r"found \(\[\('crash'.*\('crash'"),
    ],
)
def test_the_simulation_finds_a_lead_that_resumes_wrongly(lead_class, game, failure, text):
    with pytest.raises(failure, match=text):
        search(failure, game, etcd=False, lead_class=lead_class)
