"""Helpers of a real fork server. The module that they run is put into a copy of the package."""

import asyncio
import dataclasses
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from hpdaemon import bootstrap
from hpdaemon.keeper.interface import Keeper
from hpdaemon.launch.launcher import Launcher, LauncherState, LaunchOptions
from hpdaemon.launch.output import Console
from hpdaemon.launch.spec import LaunchSpec
from hpdaemon.protocol.forkserver import Sweep
from tests.brokers import until
from tests.daemons import alive

MODULE = """
import os, sys, time

def main():
    print(os.getpid(), os.getppid(), "HPD_JOB" in os.environ)
    if sys.argv[1] == "wait":
        time.sleep(300)
    raise ValueError(sys.argv[1])
"""


@pytest.fixture
async def launcher(tmp_path, monkeypatch):
    package = shutil.copytree(Path(bootstrap.__file__).parent, tmp_path / "package")
    (package / "example.py").write_text(MODULE)
    monkeypatch.setattr(bootstrap, "__file__", str(package / "bootstrap.py"))
    monkeypatch.setenv("HPD_JOB", "job")
    monkeypatch.chdir(tmp_path)
    options = LaunchOptions(Console("job", "node", tagged=False, json=False), None, 60, {}, ())
    hooks = {"congested": bool, "emit": lambda *_, **__: None, "save": lambda: None}
    spec = LaunchSpec(("script.py",), sys.executable, 1, "run")
    launcher = Launcher(spec, options, Keeper(), LauncherState(), **hooks)
    await launcher.prepare()
    yield launcher
    await launcher.close()


@pytest.mark.parametrize("server", ["running", "killed", "of another release"])
async def test_a_helper_gives_its_output_and_code_and_is_forked_where_it_can_be(launcher, server):
    process, lines = launcher.server.process, []
    if server == "killed":
        os.kill(process.pid, signal.SIGKILL)
    elif server == "of another release":
        launcher.server.process = dataclasses.replace(process, build="0.0.1+old")
    done = await launcher.run_helper("example", "bad", on_line=lines.append)
    assert (done.code, done.last_error) == (1, "ValueError: bad")
    parent = process.pid if server == "running" else os.getpid()
    assert [line.split()[1:] for line in lines] == [[str(parent), "False"]]


async def test_a_helper_outlives_sigterm_and_a_sweep_and_is_killed_when_cancelled(launcher):
    lines = []
    running = asyncio.create_task(launcher.run_helper("example", "wait", on_line=lines.append))
    await until(lambda: lines)
    pid = int(lines[0].split()[0])
    for target in (pid, launcher.server.process.pid):
        os.kill(target, signal.SIGTERM)
    assert not (await launcher.server.ask(Sweep(signal.SIGKILL))).sweeping
    assert alive(pid)
    running.cancel()
    await until(lambda: not alive(pid))
