"""How long a writer is waited for, and how often it is tried. A coroutine stands in for its process."""

import asyncio
from types import SimpleNamespace

import pytest

from hpdaemon.children import Finished
from hpdaemon.daemon.watchers import copy_writer

STALL_S = 0.2


async def stalls(on_line):
    await asyncio.Event().wait()


async def is_killed(on_line):
    return Finished(-9, "", "")


async def is_slow(on_line):
    for _ in range(30):
        on_line("0.0")
        await asyncio.sleep(STALL_S / 10)
    return Finished(0, "", "")


async def syncs_for_long(on_line):
    on_line("60.0")
    await asyncio.sleep(2 * STALL_S)
    return Finished(0, "", "")


async def finds_no_room(on_line):
    for line in ("a library's warning", '"No space left on device"'):
        on_line(line)
    return Finished(0, "", "")


async def raises(on_line):
    return Finished(1, "", "Traceback\nModuleNotFoundError: No module named 'torch'\n")


@pytest.mark.parametrize(
    ("writers", "folder_answers", "problem"),
    [
        ([is_slow], True, None),
        ([syncs_for_long], True, None),
        ([is_killed, is_killed, is_slow], True, None),
        ([stalls, is_slow], True, None),
        ([is_killed] * 3, True, "its writer was killed by SIGKILL"),
        ([stalls, stalls], True, "its writer has made no progress for 0.2 s"),
        ([stalls], False, "the folder has not answered for 0.2 s"),
        ([finds_no_room], True, "No space left on device"),
        ([raises], True, "its writer failed (ModuleNotFoundError: No module named 'torch')"),
    ],
)
def test_only_a_stall_or_a_failure_ends_the_copy(monkeypatch, writers, folder_answers, problem):
    monkeypatch.setattr(copy_writer, "STALL_S", STALL_S)
    monkeypatch.setattr(copy_writer, "POLL_S", STALL_S / 10)
    left = list(writers)
    launcher = SimpleNamespace(run_helper=lambda *_, on_line: left.pop(0)(on_line))
    writer = copy_writer.CopyWriter(SimpleNamespace(launcher=launcher, emit=lambda *_, **__: None))
    assert asyncio.run(writer.write({}, lambda: folder_answers)) == problem
    assert left == []
