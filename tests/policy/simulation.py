"""A job's daemons, network and etcd in simulated time, around the real policy.

Messages are dropped, delayed, reordered and repeated. Ranks and daemons crash, the network splits, and etcd
loses answers or applies a swap long after its caller has given up.
"""

import heapq
import itertools
import math
import random
from dataclasses import dataclass, field, replace

from hpdaemon.policy.follower import Move, follow, is_stale
from hpdaemon.policy.lead import Announce, Lead, Tell, WriteRoster
from hpdaemon.policy.membership import MembershipRules, takeover_delay
from hpdaemon.policy.restart import RestartRules
from hpdaemon.protocol.cluster import Activity, Certainty, Fault, Phase, Report, Roster

TIMEOUT_S = 3.0
TICK_S = 0.5
RESTART = RestartRules(max_restarts=10**9, backoff_s=0.1, backoff_max_s=1.0)


class SplitBrain(AssertionError):
    pass


@dataclass(eq=False)
class Link:
    node: "Node"
    lead: "Node"
    heard: dict = field(default_factory=dict)  # by the receiving end
    last_order: object = None


class Node:
    def __init__(self, world, name):
        self.world, self.name, self.side = world, name, 0
        self.boot()

    def boot(self):
        self.up = True
        given = None if self.world.etcd else int(self.name)
        self.report = Report(
            self.name, str(next(self.world.counter)), self.name, 1, given, activity=Activity.READY
        )
        self.order = self.link = self.lead = self.ranks = self.wanted = self.doubtful = None
        self.links, self.term, self.deposed, self.busy = {}, -1, False, False
        self.leadless_since = self.world.now

    def crash(self):
        self.up, self.ranks, self.lead, self.link, self.links = False, None, None, None, {}

    def later(self, delay, action, *arguments):
        """Unless this daemon has crashed by then."""
        incarnation = self.report.incarnation
        self.world.after(
            delay, lambda: self.up and self.report.incarnation == incarnation and action(*arguments)
        )

    # As daemon.job

    def update(self, **changes):
        self.report = replace(self.report, serial=self.report.serial + 1, **changes)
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
            self.ranks = (order.store_port, order.record.run, order.record.generation, order.record.nodes)
            self.moved_at = self.world.now
            self.world.check()
        elif move is Move.STOP:
            self.stop()
        if last is None or (last.phase, last.record) != (order.phase, order.record):
            self.update()

    def stop(self, fault=None):
        def reaped():
            self.ranks = None
            self.update(activity=Activity.READY, stepped=True)

        if self.report.activity is Activity.RUNNING:
            self.update(activity=Activity.STOPPING, fault=fault)
            self.later(self.world.random.uniform(0, 1.5), reaped)

    # As daemon.leading

    def become_lead(self, listed):
        self.lead = Lead(
            self.name, f"run-{next(self.world.counter)}", RESTART, self.world.rules, self.world.now, listed
        )
        self.join(self)

    def join(self, lead):
        self.link, self.order = Link(self, lead, {self: self.world.now, lead: self.world.now}), None
        lead.links[self.name] = self.link
        lead.lead.relinked(self.name)
        lead.act()
        self.update()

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
                case Tell(node, order) if node in self.links:
                    link = self.links[node]
                    link.last_order = order
                    self.world.send(self, link.node, link.node.obey, link, order)
                case WriteRoster(members):
                    self.wanted = members
                case Announce("incident", _, fields):
                    self.world.incidents.append(fields)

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
        if not self.link and self.ranks and stalled and now - self.leadless_since >= TIMEOUT_S:
            self.stop(Fault("node_lost", (), "lost its lead", 1, Certainty.BARE))
        self.update()
        if world.etcd:
            self.consult_etcd()
        elif not self.link and self.name == "0":
            self.become_lead(None)
        elif not self.link and world.nodes[0].lead and world.connected(self, world.nodes[0]):
            self.join(world.nodes[0])

    # As daemon.elastic

    def consult_etcd(self):
        world = self.world
        if self.busy or not world.etcd_up or (self.link and not self.lead):
            return
        roster, revision = world.roster, world.revision
        if self.lead and roster.term != self.term:
            self.lead, self.link, self.links, self.wanted, self.deposed = None, None, {}, None, True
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
            lead = world.nodes[int(roster.lead)]
            if lead.lead and lead.term == roster.term and world.connected(self, lead):
                self.join(lead)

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
                if answered:
                    self.later(0, lambda: self.report.incarnation == incarnation and on_success())

        incarnation, self.busy = self.report.incarnation, True
        world.after(0.01 if answered else world.random.uniform(0, 20), apply)
        self.later(0.02 if answered else 1.0, lambda: setattr(self, "busy", False))


class World:
    def __init__(self, seed, *, etcd, takeover_delay=takeover_delay):
        self.random = random.Random(seed)
        self.etcd, self.takeover_delay = etcd, takeover_delay
        count = self.random.randint(2, 6)
        low = self.random.randint(1, count) if etcd else count
        sizes = range(low, self.random.randint(low, count) + 1)
        self.rules = MembershipRules(
            sizes, etcd, last_call_s=2.0, join_timeout_s=math.inf, node_timeout_s=TIMEOUT_S
        )
        self.now, self.queue, self.counter = 0.0, [], itertools.count(1)
        self.roster, self.revision, self.etcd_up, self.faulty = Roster(), 0, True, True
        self.incidents, self.stepped = [], {}
        self.nodes = [Node(self, str(index)) for index in range(count)]
        for node in self.nodes:
            self.after(self.random.uniform(0, TICK_S), self.tick, node)

    def after(self, delay, action, *arguments):
        heapq.heappush(self.queue, (self.now + delay, next(self.counter), action, arguments))

    def run(self, seconds):
        end = self.now + seconds
        while self.queue[0][0] <= end:
            self.now, _, action, arguments = heapq.heappop(self.queue)
            action(*arguments)
        self.now = end

    def tick(self, node):
        if node.up:
            node.tick()
        self.after(TICK_S, self.tick, node)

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
        running = [node.ranks for node in self.nodes if node.ranks]
        return {ranks for ranks in running if running.count(ranks) == ranks[3]}

    def check(self):
        if len(whole := self.whole()) > 1:
            raise SplitBrain(f"at {self.now:.1f} s these all make steps: {whole}")
        for store, run, generation, _ in whole:
            self.stepped.setdefault(store, (run, generation))

    def break_something(self):
        node, kind = self.random.choice(self.nodes), self.random.random()
        if kind < 0.25 and node.up:
            node.stop(Fault("crash", (0,), "a rank crashed", 1, Certainty.ORIGINAL))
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
            if not node.up:
                node.boot()


def play(seed, *, faults=25, **options):
    """Break things for a while, then stop. The job must come back whole, and stay so."""
    world = World(seed, **options)
    for _ in range(faults):
        world.run(world.random.expovariate(1 / 3))
        world.break_something()
    world.heal()
    for _ in range(30):
        world.run(10)
        settled = world.whole()
        leads = [node.lead for node in world.nodes if node.lead and node.lead.order.phase is Phase.RUN]
        if leads and [ranks[3] for ranks in settled] == [world.rules.sizes[-1]]:
            world.run(25)
            if world.whole() == settled:
                return world
    raise AssertionError(f"seed {seed}: the job did not come back: {[node.report for node in world.nodes]}")
