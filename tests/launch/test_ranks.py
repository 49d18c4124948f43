"""A real fork server and shell ranks. One keeper that is handed to two launchers stands for a restart."""

import asyncio
import copy
import signal

import pytest

from hpdaemon.daemon.handover import adapter
from hpdaemon.keeper.interface import Keeper
from hpdaemon.launch.launcher import Launcher, LauncherState, LaunchOptions
from hpdaemon.launch.output import Console
from hpdaemon.launch.rank import RanksState
from hpdaemon.launch.ranks import Ranks
from hpdaemon.launch.spec import LaunchSpec, Placement
from hpdaemon.protocol.rank import ReadPosition
from tests.brokers import until
from tests.daemons import alive

PLACE = Placement(0, 0, 1, 4, 6, "127.0.0.1", 1)
OPTIONS = LaunchOptions(Console("job", "node", tagged=False, json=False), None, 60, {}, ())


class Silent:
    def stored_position(self):
        return ReadPosition()


class Side:
    """One daemon's side of the ranks."""

    def __init__(self, script, keeper, launcher_state, ranks_state):
        self.exits, self.last = [], self
        spec = LaunchSpec(("sh", "-c", script), None, 2, "run", shutdown_timeout_s=1)
        hooks = {"emit": lambda *_, **__: None, "save": lambda: None}
        self.launcher = Launcher(spec, OPTIONS, keeper, launcher_state, congested=bool, **hooks)
        self.ranks = Ranks(
            self.launcher,
            PLACE,
            ranks_state,
            receiver_for=lambda rank: Silent(),
            on_exits=lambda ranks: self.exits.extend((rank.rank, rank.code) for rank in ranks),
            save=lambda: None,
        )

    def successor(self, forget_pids=False):
        launcher, state = self.launcher, self.ranks.state
        asyncio.get_running_loop().remove_reader(launcher.server._link)
        launcher.server._link.close()
        saved = adapter(RanksState).validate_python(adapter(RanksState).dump_python(state))
        if forget_pids:
            saved.processes = []
        side = Side(launcher.spec.argv[2], launcher.keeper, copy.copy(launcher.state), saved)
        self.last = side
        side.ranks.attach()
        return side


@pytest.fixture
async def start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sides = []

    async def start(script):
        sides.append(side := Side(script, Keeper(), LauncherState(), RanksState()))
        await side.launcher.prepare()
        await side.ranks.start({}, lambda warm: None)
        return side

    yield start
    for side in sides:
        await side.last.launcher.close()


async def test_exits_between_two_daemons_reach_the_second_in_their_order(start, tmp_path):
    first = await start("until [ -e go-$RANK ]; do sleep 0.01; done; exit $RANK")
    first.launcher.server.on_change = lambda: None
    for count, rank in enumerate((5, 4), 1):
        (tmp_path / f"go-{rank}").touch()
        await until(lambda count=count: len(first.launcher.server.state.exits) == count)
    second = first.successor()
    await second.ranks.ended()
    assert (second.exits, second.ranks.fault().culprits) == ([(5, 5), (4, 4)], (5,))


async def test_a_daemon_that_did_not_learn_the_pids_forks_no_rank_twice(start, tmp_path):
    first = await start("echo $$ >> pids; exec sleep 300")
    second = first.successor(forget_pids=True)
    await second.ranks.start({}, lambda warm: pytest.fail("announced twice"))
    assert [rank.pid for rank in second.ranks.all] == [rank.pid for rank in first.ranks.all]
    await until(lambda: (tmp_path / "pids").exists() and len((tmp_path / "pids").read_text().split()) == 2)
    second.ranks.stop()
    await second.ranks.ended()
    assert (sorted(second.exits), second.ranks.fault()) == (
        [(4, -signal.SIGTERM), (5, -signal.SIGTERM)],
        None,
    )


async def test_what_ignores_sigterm_is_killed_with_all_that_it_started(start, tmp_path):
    side = await start("trap '' TERM; setsid sleep 300 & echo $! > child-$RANK; wait")
    children = [tmp_path / f"child-{rank}" for rank in (4, 5)]
    await until(lambda: all(child.exists() and child.read_text() for child in children))
    side.ranks.stop()
    await side.ranks.ended()
    assert {code for _, code in side.exits} == {-signal.SIGKILL}
    assert not any(alive(int(child.read_text())) for child in children)


async def test_a_daemon_that_died_after_killing_the_fork_server_leaves_ranks_that_can_end(start):
    first = await start("exec sleep 300")
    first.launcher.server.on_change = lambda: None
    state = adapter(RanksState).validate_python(adapter(RanksState).dump_python(first.ranks.state))
    await first.launcher.server.kill()
    second = Side("", first.launcher.keeper, first.launcher.state, state)
    first.last = second
    first.launcher.inbox._stop_reading()
    second.ranks.attach()
    await second.ranks.ended()
    assert (len(second.exits), second.ranks.fault().culprits) == (2, ())


async def test_the_death_of_the_fork_server_blames_no_rank(start):
    side = await start("exec sleep 300")
    side.launcher.server._child.kill()
    await side.ranks.ended()
    assert (side.ranks.fault().culprits, "parent process" in side.ranks.fault().summary) == ((), True)
