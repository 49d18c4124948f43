"""A verdict that is learnt late, on a real folder. The scenarios have it in real jobs."""

import asyncio
from types import SimpleNamespace

import pytest

from hpdaemon.daemon.spec import Outcome
from hpdaemon.daemon.watchers.copy_marks import Drafts
from hpdaemon.daemon.watchers.taints import Taints
from hpdaemon.protocol.cluster import JobRecord, Report
from hpdaemon.protocol.saved_state import Key, RestoreRecord
from hpdaemon.protocol.taints import Origin, Taint, is_suspect

FINAL, TAINT = Key(2, 4, 12), Taint(1, 9, "aic")


@pytest.mark.parametrize("taint_in", ["memory", "folder"])
@pytest.mark.parametrize("origin_in", ["memory", "folder"])
@pytest.mark.parametrize(("verified", "code"), [((), 86), (("aic",), 0)])
async def test_success_from_suspect_state_is_86_wherever_its_records_are(
    tmp_path, taint_in, origin_in, verified, code
):
    for name in ("memory", "folder"):
        (tmp_path / name).mkdir()
    TAINT.record(tmp_path / taint_in)
    Origin(2, Key(1, 8, 8), verified).record(tmp_path / origin_in)
    job = SimpleNamespace(
        node=SimpleNamespace(settings=None),
        report=Report("a", "1", "a", 1, record=JobRecord(generation=1), ran=1, succeeded=True),
        spec=SimpleNamespace(rendezvous=SimpleNamespace(backend="c10d")),
    )
    folder = tmp_path / "folder"
    watcher = Taints(job, SimpleNamespace(restore=RestoreRecord(2, str(folder)), memory=tmp_path / "memory"))

    assert (await watcher.finish(Outcome(0, "Done.", finished=True))).exit_code == code
    await asyncio.gather(*watcher.tasks)
    assert is_suspect(FINAL, ["aic"], Taint.all_in(folder)) == bool(code)  # for the next run
    assert (Drafts(folder, 2).look(FINAL).taint is not None) == bool(code)  # for the other nodes
