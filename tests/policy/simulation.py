"""A job's daemons, network and etcd in simulated time, around the real policy.

Messages are dropped, delayed, reordered and repeated. Ranks and nodes crash, the network splits, and etcd
loses answers or applies a swap long after its caller has given up. Daemons are killed or reloaded at any
point, while their keepers hold their ranks, their sockets and what they last saved.
"""

import contextlib
import heapq
import itertools
import math
import random
from dataclasses import dataclass, field, replace

from pydantic import TypeAdapter

from hpdaemon.policy.follower import Move, follow, is_stale
from hpdaemon.policy.lead import SETTLE_S, Announce, Lead, LeadState, Save, Tell, WriteRoster
from hpdaemon.policy.membership import MembershipRules, takeover_delay
from hpdaemon.policy.restart import RestartRules
from hpdaemon.protocol.cluster import Activity, Certainty, Fault, Phase, Report, Roster

TIMEOUT_S = 3.0
TICK_S = 0.5
LEASE_S = 4 * TIMEOUT_S
RESTART = RestartRules(max_restarts=10**9, backoff_s=0.1, backoff_max_s=1.0)
PEER_FAILED = Fault("crash", (), "lost contact with a peer", 1, Certainty.SECONDARY)
LEAD_STATE = TypeAdapter(LeadState)


class SplitBrain(AssertionError):
    pass


class Disturbed(AssertionError):
    """The absence of daemons alone caused an incident or a restart."""


class Misreported(AssertionError):
    """A rank's crash did not give exactly one incident that names it and is counted once."""


class Killed(Exception):
    """Ends whatever the daemon was doing."""


@dataclass(eq=False)
class Link:
    node: "Node"
    lead: "Node"
    heard: dict = field(default_factory=dict)  # by the receiving end
    last_order: object = None
    accepted: bool = False  # until then it waits in the backlog


class Node:
    def __init__(self, world, name):
        self.world, self.name, self.side = world, name, 0
        self.incidents = []  # its event log, which is on disk
        self.crash()
        self.boot()

    def later(self, delay, action, *arguments):
        """Unless this daemon has ended by then."""
        pid = self.pid
        self.world.after(delay, lambda: self.up and self.pid == pid and action(*arguments))

    def crash(self):
        """The daemon ends, and so do its keeper and its ranks."""
        self.end_daemon()
        self.ranks = self.rank_fault = self.saved_report = self.saved_lead = None
        self.backlog = []

    def end_daemon(self):
        self.up, self.pid = False, next(self.world.counter)
        self.order = self.link = self.lead = self.wanted = self.doubtful = self.doom = None
        self.links, self.term, self.deposed, self.busy = {}, -1, False, False

    # As the keeper

    def kill(self, away_s):
        """End only the daemon. The next one starts after `away_s`."""
        for link in self.links.values():
            if link.node is not self:
                self.world.send(self, link.node, link.node.link_closed, link)
        self.end_daemon()
        self.world.kills += 1
        pid = self.pid
        self.world.after(LEASE_S, lambda: self.pid == pid and self.lease_ends())
        self.world.after(away_s, lambda: self.up or self.boot())

    def lease_ends(self):
        self.world.ended_leases += 1
        self.crash()

    def kill_soon(self, away_s):
        """In the middle of its work: a few steps after it next saves a change."""
        self.doom = {"away_s": away_s, "steps": self.world.random.randint(0, 6), "counting": False}

    def may_die(self, *, changed=False):
        if (doom := self.doom) and (changed or doom["counting"]):
            doom.update(counting=True, steps=doom["steps"] - 1)
            if doom["steps"] < 0:
                self.kill(doom["away_s"])
                raise Killed

    def boot(self):
        self.up, self.pid, self.leadless_since = True, next(self.world.counter), self.world.now
        given = None if self.world.etcd else int(self.name)
        fresh = Report(self.name, str(self.pid), self.name, 1, given, activity=Activity.READY)
        self.report = self.saved_report or fresh
        if self.saved_report:
            self.later(0, self.resume)

    def resume(self):
        self.moved_at = self.world.now
        if self.saved_lead:
            self.term, state = self.saved_lead
            self.become_lead(None, LEAD_STATE.validate_json(state))
        if self.report.activity is Activity.STOPPING:
            self.later(self.world.random.uniform(0, 1.5), self.reaped)
        elif self.report.activity is Activity.RUNNING and not self.ranks:  # killed before it forked them
            self.reaped()
        self.notice_ranks()
        self.find_lead()

    # As the ranks

    def crash_rank(self):
        """Its peers fail on their next collective, or else hang in it."""
        for peer in self.world.nodes:
            if peer is not self and peer.ranks == self.ranks and self.world.random.random() < 0.7:
                self.world.after(self.world.random.uniform(0, 0.1), peer.rank_fails, self.ranks, PEER_FAILED)
        self.rank_fails(self.ranks, Fault("crash", (self.rank,), "a rank crashed", 1, Certainty.ORIGINAL))

    def rank_fails(self, ranks, fault):
        if self.ranks == ranks and self.rank_fault is None:
            self.rank_fault = fault
            self.later(0, self.notice_ranks)

    # As daemon.job

    def save_report(self):
        before, self.saved_report = self.saved_report, self.report
        self.may_die(changed=before is None or replace(before, serial=self.report.serial) != self.report)

    def update(self, **changes):
        self.report = replace(self.report, serial=self.report.serial + 1, **changes)
        self.save_report()
        if (link := self.link) is not None:
            self.world.send(self, link.lead, link.lead.hear, link, self.report)

    def obey(self, link, order):
        if link is not self.link:
            return
        link.heard[self] = self.leadless_since = self.world.now
        self.deposed = False
        if is_stale(order, self.order):
            return
        last, self.order = self.order, order
        self.report, move = follow(self.report, order)
        if move is Move.START:
            if self.ranks:
                raise SplitBrain(f"node {self.name} starts ranks beside those of {self.ranks}")
            self.save_report()
            self.ranks = (order.store_port, order.record.run, order.record.generation, order.record.nodes)
            self.rank, self.moved_at = order.assignment.first_rank, self.world.now
            self.world.check()
        elif move is Move.STOP:
            self.stop()
        if last is None or (last.phase, last.record) != (order.phase, order.record):
            self.update()

    def notice_ranks(self):
        if self.rank_fault is PEER_FAILED and self.report.activity is Activity.RUNNING:
            self.later(SETTLE_S, lambda ranks: self.ranks == ranks and self.stop(), self.ranks)
            self.update(fault=PEER_FAILED)
        elif self.rank_fault:
            self.stop()

    def stop(self, fault=None):
        if self.report.activity is Activity.RUNNING:
            self.update(activity=Activity.STOPPING, fault=fault or self.rank_fault)
            self.later(self.world.random.uniform(0, 1.5), self.reaped)

    def reaped(self):
        fault, self.ranks, self.rank_fault = self.report.fault or self.rank_fault, None, None
        self.update(activity=Activity.READY, fault=fault, stepped=True)

    def find_lead(self):
        if self.world.etcd:
            self.consult_etcd()
        elif not self.link and self.name == "0":
            self.become_lead(None)
        elif not self.link:
            self.dial(self.world.nodes[0])

    def dial(self, lead, term=-1):
        listens = lead.term == term if lead.lead else lead.saved_lead and lead.saved_lead[0] == term
        if listens and self.side == lead.side:
            self.link, self.order = Link(self, lead, {self: self.world.now}), None
            lead.backlog.append(self.link)
            lead.later(0, lead.accept)

    def link_closed(self, link):
        if link is self.link:
            self.link, self.leadless_since = None, self.world.now
            self.find_lead()

    # As daemon.lead_runner

    def become_lead(self, listed, saved=None):
        world = self.world
        run = f"run-{next(world.counter)}"
        self.lead = world.lead_class(self.name, run, RESTART, world.rules, world.now, listed, saved=saved)
        self.dial(self, self.term)

    def accept(self):
        while self.lead and self.backlog:
            link = self.backlog.pop(0)
            if link.node.link is link:
                link.accepted, link.heard[self] = True, self.world.now
                self.links[link.node.name] = link
                link.node.later(0, link.node.update)
                self.lead.relinked(link.node.name)
                self.act()

    def hear(self, link, report):
        if self.links.get(report.node) is link:
            link.heard[self] = self.world.now
            self.lead.heard(report, self.world.now)
            self.act()

    def act(self):
        self.lead.store_port = self.lead.store_port or next(self.world.counter)  # names the generation
        actions, self.lead.actions = self.lead.actions, []
        for action in actions:
            match action:
                case Save():
                    self.saved_lead = self.term, LEAD_STATE.dump_json(self.lead.state(), by_alias=True)
                case Tell(node, order) if node in self.links:
                    link = self.links[node]
                    link.last_order = order
                    self.world.send(self, link.node, link.node.obey, link, order)
                case WriteRoster(members):
                    self.wanted = members
                case Announce(event="incident", fields=fields, repeated=repeated):
                    if not (repeated and self.incidents[-1:] == [fields]):
                        self.incidents.append(fields)
            self.may_die(changed=isinstance(action, Save | Announce))

    def tick(self):
        world, now = self.world, self.world.now
        if self.ranks and self.ranks in world.whole():
            self.moved_at = now
        stalled = not self.ranks or now - self.moved_at >= TIMEOUT_S
        if self.lead:
            for name, link in list(self.links.items()):
                if link.node is not self and now - link.heard[self] >= TIMEOUT_S:
                    del self.links[name]
                    self.lead.lost(name, link.heard[self], now)
                elif link.last_order:  # the heartbeat, which also makes up for a dropped order
                    world.send(self, link.node, link.node.obey, link, link.last_order)
            self.lead.tick(now, stalled=stalled)
            self.act()
        elif self.link and now - self.link.heard[self] >= TIMEOUT_S:
            self.link = None
        linked = self.link and self.link.accepted
        if not linked and self.ranks and stalled and now - self.leadless_since >= TIMEOUT_S:
            self.stop(Fault("node_lost", (), "lost its lead", 1, Certainty.EXIT_CODE_ONLY))
        self.update()
        self.find_lead()

    # As daemon.elastic

    def consult_etcd(self):
        world = self.world
        if self.busy or not world.etcd_up or (self.link and not self.lead):
            return
        roster, revision = world.roster, world.revision
        if self.lead and roster.term != self.term:
            self.lead, self.link, self.links, self.wanted, self.deposed = None, None, {}, None, True
            self.saved_lead, self.backlog = None, []
            self.stop()
        elif self.lead:
            if members := self.wanted:
                self.swap(revision, replace(roster, members=members), lambda: self.recorded(members))
            return
        if roster.term != self.term:
            self.term, self.leadless_since = roster.term, world.now
        in_doubt = self.doubtful == revision
        delay = world.takeover_delay(roster, self.name, deposed=self.deposed, node_timeout_s=TIMEOUT_S)
        if delay is not None and not self.ranks and (in_doubt or world.now - self.leadless_since >= delay):
            claim = replace(
                roster, term=roster.term + 1, lead=self.name, members=roster.members or (self.name,)
            )
            self.doubtful = revision
            self.swap(revision, claim, lambda: self.won(claim))
        elif roster.lead not in ("", self.name) and not in_doubt:
            self.dial(world.nodes[int(roster.lead)], roster.term)

    def won(self, claim):
        self.term = claim.term
        self.become_lead(claim.members)

    def recorded(self, members):
        if self.wanted == members:
            self.wanted = None
        self.lead.recorded(members, self.world.now)
        self.act()

    def swap(self, revision, roster, on_success):
        world = self.world
        answered = not world.faulty or world.random.random() < 0.7

        def apply():
            if world.revision == revision:
                world.roster, world.revision = roster, revision + 1
                if answered and self.pid == pid:
                    self.later(0, on_success)

        pid, self.busy = self.pid, True
        world.after(0.01 if answered else world.random.uniform(0, 20), apply)
        self.later(0.02 if answered else 1.0, lambda: setattr(self, "busy", False))


class World:
    def __init__(self, seed, *, etcd, takeover_delay=takeover_delay, lead_class=Lead):
        self.random = random.Random(seed)
        self.etcd, self.takeover_delay, self.lead_class = etcd, takeover_delay, lead_class
        count = self.random.randint(2, 6)
        low = self.random.randint(1, count) if etcd else count
        sizes = range(low, self.random.randint(low, count) + 1)
        self.rules = MembershipRules(
            sizes, etcd, last_call_s=2.0, join_timeout_s=math.inf, node_timeout_s=TIMEOUT_S
        )
        self.now, self.queue, self.counter = 0.0, [], itertools.count(1)
        self.roster, self.revision, self.etcd_up, self.faulty = Roster(), 0, True, True
        self.stepped, self.kills, self.ended_leases = {}, 0, 0
        self.nodes = [Node(self, str(index)) for index in range(count)]
        for node in self.nodes:
            self.after(self.random.uniform(0, TICK_S), self.tick, node)

    @property
    def incidents(self):
        return [incident for node in self.nodes for incident in node.incidents]

    def after(self, delay, action, *arguments):
        heapq.heappush(self.queue, (self.now + delay, next(self.counter), action, arguments))

    def run(self, seconds):
        end = self.now + seconds
        while self.queue[0][0] <= end:
            self.now, _, action, arguments = heapq.heappop(self.queue)
            with contextlib.suppress(Killed):
                action(*arguments)
        self.now = end

    def tick(self, node):
        self.after(TICK_S, self.tick, node)
        if node.up:
            node.tick()

    def connected(self, one, other):
        return one.up and other.up and one.side == other.side

    def send(self, sender, receiver, deliver, *message):
        if sender is receiver or not self.faulty:
            copies, spread = 1, 0.0
        else:
            copies, spread = (
                self.random.choices((0, 1, 2), (1, 8, 1))[0],
                self.random.choice((0.01, 0.01, 2.0)),
            )
        for _ in range(copies * self.connected(sender, receiver)):
            receiver.later(0.001 + self.random.uniform(0, spread), deliver, *message)

    def whole(self):
        """The generations whose ranks are all alive and can make steps, on a network of their own."""
        running = [node.ranks for node in self.nodes if node.ranks and not node.rank_fault]
        return {ranks for ranks in running if running.count(ranks) == ranks[3]}

    def check(self):
        if len(whole := self.whole()) > 1:
            raise SplitBrain(f"at {self.now:.1f} s these all make steps: {whole}")
        for store, run, generation, _ in whole:
            self.stepped.setdefault(store, (run, generation))

    def break_something(self):
        node, kind = self.random.choice(self.nodes), self.random.random()
        if kind < 0.25 and node.ranks:
            node.crash_rank()
        elif kind < 0.55:
            node.crash() if node.up else node.boot()
            self.mend_soon(lambda: node.up or node.boot())
        elif kind < 0.8:
            split = self.random.random() < 0.6
            for each in self.nodes:
                each.side = split and self.random.randint(0, 1)
            self.mend_soon(self.reunite)
        elif kind < 0.9:
            self.etcd_up = not self.etcd_up
        elif not node.up:
            node.boot()

    def pick_daemon(self):
        """The lead's, half of the time."""
        leads = [node for node in self.nodes if node.lead]
        return self.random.choice(leads if leads and self.random.random() < 0.5 else self.nodes)

    def kill_daemon(self, node, longest_s):
        """A reload is the same to the others: the daemon ends between two pieces of work."""
        away_s = min(self.random.choice((0.5, self.random.uniform(0, longest_s))), longest_s)
        if node.up:
            self.random.choice((node.kill, node.kill_soon))(away_s)

    def mend_soon(self, mend):
        """Most faults pass, at about the timeout: a job that is down all the time would prove little."""
        if self.random.random() < 0.8:
            self.after(self.random.uniform(0, 2 * TIMEOUT_S), mend)

    def reunite(self):
        for node in self.nodes:
            node.side = 0

    def heal(self):
        self.faulty, self.etcd_up = False, True
        self.reunite()
        for node in self.nodes:
            node.doom = None
            if not node.up:
                node.boot()

    def settle(self):
        """The job must come back whole, and stay so. Returns its record."""
        self.heal()
        for _ in range(30):
            self.run(10)
            settled = self.whole()
            leads = [node.lead for node in self.nodes if node.lead and node.lead.order.phase is Phase.RUN]
            if leads and [ranks[3] for ranks in settled] == [self.rules.sizes[-1]]:
                self.run(25)
                if self.whole() == settled:
                    return leads[0].order.record
        raise AssertionError(f"the job did not come back: {[node.report for node in self.nodes]}")


def play(seed, *, faults=25, kills=True, **options):
    """Break things for a while, then stop."""
    world = World(seed, **options)
    for _ in range(faults):
        world.run(world.random.expovariate(1 / 3))
        if kills and world.random.random() < 0.6:
            world.kill_daemon(world.pick_daemon(), 1.5 * LEASE_S)
            world.run(world.random.expovariate(1))
        world.break_something()
    world.settle()
    return world


def play_kills(seed, *, kills=20, **options):
    """Kill only daemons, for any time within the lease. The job must not notice."""
    world = World(seed, **options)
    before = world.settle(), world.whole(), world.incidents
    for _ in range(kills):
        world.run(world.random.expovariate(1 / 2))
        world.kill_daemon(world.pick_daemon(), 0.99 * LEASE_S)
    world.run(LEASE_S)
    if (after := (world.settle(), world.whole(), world.incidents)) != before:
        raise Disturbed(f"{before} became {after}")
    return world


def play_crashes(seed, *, crashes=4, **options):
    """Crash a rank while daemons are away or about to be killed, each for less than the node timeout."""
    world = World(seed, **options)
    record = world.settle()
    for _ in range(crashes):
        known = world.incidents
        for node in dict.fromkeys(world.pick_daemon() for _ in range(world.random.randint(1, 3))):
            world.after(world.random.choice((0, 0, 1, 2)), world.kill_daemon, node, TIMEOUT_S - 2 * TICK_S)
        world.run(world.random.uniform(0, 0.5))
        victim = world.random.choice([node for node in world.nodes if node.ranks])
        expected = [("crash", [victim.rank], [victim.name])], record.restarts_used + 1
        victim.crash_rank()
        world.run(10)
        record = world.settle()
        new = [incident for incident in world.incidents if not any(incident is old for old in known)]
        found = (
            [(each["cause"], each["culprits"], each["culprit_nodes"]) for each in new],
            record.restarts_used,
        )
        if found != expected:
            raise Misreported(f"expected {expected}, found {found}")
    return world


def play_late_crash(seed, **options):
    """Crash a rank while one daemon is away for up to the lease. Returns that rank and the incidents."""
    world = World(seed, **options)
    world.settle()
    known = len(world.incidents)
    world.pick_daemon().kill(world.random.uniform(0, 0.99 * LEASE_S))
    victim = world.random.choice([node for node in world.nodes if node.ranks])
    rank = victim.rank
    victim.crash_rank()
    world.run(LEASE_S)
    world.settle()
    return rank, world.incidents[known:]
