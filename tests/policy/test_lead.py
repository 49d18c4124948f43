"""The lead and well-behaved nodes, with no network and no clock."""

from dataclasses import replace

from hpdaemon.policy.follower import Move, follow
from hpdaemon.policy.lead import Announce, Lead, Tell, WriteRoster
from hpdaemon.policy.membership import MembershipRules
from hpdaemon.policy.restart import RestartRules
from hpdaemon.protocol.cluster import Activity, Certainty, Fault, Phase, Report

CRASH = Fault("crash", (0,), "Rank 0 crashed.", 3, Certainty.ORIGINAL)


class Job:
    def __init__(self, sizes, nodes, listed=None):
        rules = MembershipRules(sizes, outlives_lead=listed is not None, last_call_s=10)
        self.lead = Lead("a", "run", RestartRules(5), rules, 0, listed)
        self.now, self.reports, self.events, self.records = 0, {}, [], []
        for node in nodes:
            self.join(node)

    @property
    def members(self):
        return "".join(self.lead.assignments) if self.lead.order.phase is Phase.RUN else None

    def join(self, node):
        self.say(Report(node, f"{node}@{self.now}", node, 1, activity=Activity.READY))

    def lose(self, node):
        del self.reports[node]
        self.lead.lost(node, self.now, self.now)
        self.wait(15, stalled=True)

    def fail(self, node, fault=CRASH):
        self.say(replace(self.reports[node], activity=Activity.READY, fault=fault, stepped=True))

    def wait(self, seconds, stalled=False):
        self.now += seconds
        self.lead.tick(self.now, stalled=stalled)
        self.settle()

    def say(self, report):
        self.reports[report.node] = report
        self.lead.store_port = 1
        self.lead.heard(report, self.now)
        self.settle()

    def settle(self):
        while self.lead.actions:
            match self.lead.actions.pop(0):
                case Tell(node, order) if node in self.reports:
                    report, move = follow(self.reports[node], order)
                    if move is Move.STOP:
                        report = replace(report, activity=Activity.READY, stepped=True)
                    if report != self.reports[node]:
                        self.reports[node], self.lead.store_port = report, 1
                        self.lead.heard(report, self.now)
                case Announce(event, _, fields):
                    self.events.append((event, fields))
                case WriteRoster(members):
                    self.records.append(members)


def test_a_job_starts_at_once_when_full_and_after_a_last_call_when_not():
    assert Job(range(2, 4), "abc").members == "abc"
    job = Job(range(2, 4), "ab")
    job.wait(9)
    assert job.members is None
    job.wait(1)
    assert job.members == "ab"


def test_survivors_keep_their_order_and_go_before_spares():
    job = Job([3], "acbed")
    job.lose("c")
    assert job.members == "abe"


def test_a_node_that_joins_and_dies_before_the_start_is_not_waited_for():
    job = Job([3], "ab")
    job.lose("b")
    job.join("c")
    job.join("d")
    assert job.members == "acd"
    assert [name for name, _ in job.events if name == "incident"] == []


def test_a_node_must_stay_a_while_before_the_job_grows_and_longer_each_time_it_was_lost():
    job = Job(range(1, 3), "ab")
    probations = []
    for _ in range(3):
        job.lose("b")
        job.wait(10)
        assert job.members == "a"
        job.join("b")
        joined = job.now
        job.fail("a")  # not even a restart takes it in early
        while job.members == "a":
            job.wait(1)
        probations.append(job.now - joined)
    assert probations == [10, 20, 40]
    assert job.lead.order.record.restarts_used == 3


def test_a_lost_link_stops_nothing_while_ranks_make_steps():
    job = Job([2], "ab")
    job.lead.lost("b", 0, 0)
    job.wait(1000, stalled=False)
    job.say(job.reports["b"])
    job.wait(1000, stalled=True)
    assert (job.members, job.lead.order.record.generation) == ("ab", 0)


def test_the_same_members_restart_without_etcd_and_a_change_waits_for_it():
    job = Job([2], "abc", listed=("a",))
    job.fail("b")
    assert (job.members, job.records) == ("ab", [("a", "b")])
    job.lose("b")
    assert job.members is None
    job.lead.recorded(("a", "c"), job.now)
    job.settle()
    assert job.members == "ac"


def test_corruption_moves_the_job_to_a_spare_or_ends_it():
    corruption = Fault("sdc", (1,), "Rank 1 is corrupt.", 86, Certainty.PROVEN)
    job = Job([2], "abc")
    job.fail("a", corruption)
    assert job.members == "ac"
    job.fail("a", corruption)
    assert (job.lead.order.phase, job.lead.order.exit_code) == (Phase.FINISH, 86)
    assert "Without c" in job.lead.order.reason
