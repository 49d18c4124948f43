"""A monitor thread that fails says so, and never gets a healthy job ended."""

import os

import pytest

from tests.support import wait_for

SCRIPT = """
    import os, sys, time
    {before}
    import torch
    monitor = sys.modules["_hpdaemon.rank.monitor"]
    {after}
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.step()
    open("stepped", "w").close()
    end = time.monotonic() + 3 * float(os.environ["HPD_HANG_TIMEOUT"])
    while time.monotonic() < end or os.path.exists("wait"):  # an evaluation
        model(torch.ones(2))
        time.sleep(0.02)
    optimizer.step()
"""


def run(daemons, before="", after="", **variables):
    script = daemons.script(SCRIPT.format(before=before, after=after))
    return daemons.run(script, HPD_HANG_TIMEOUT=1.5, HPD_WARM_START="false", **variables)


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ({"after": "monitor.Groups.traffic = lambda *_, **__: 1 / 0"}, "ZeroDivisionError"),
        ({"before": "del os.environ['RANK']"}, "KeyError"),
    ],
    ids=["as it looks", "inside the script's import of torch"],
)
def test_a_monitor_that_cannot_look_is_reported_once_and_an_evaluation_is_no_hang(daemons, fault, error):
    job = run(daemons, **fault).succeeds()
    (event,) = job.events("internal_error")
    assert (event["rank"], error in event["summary"], "monitor.py" in event["traceback"]) == (0, True, True)
    assert job.events("incident") == job.events("hang_suspected") == []


def test_a_monitor_that_cannot_answer_is_reported_once(daemons):
    (daemons.folder / "wait").touch()
    job = run(daemons, after="monitor.Stacks = lambda: 1 / 0")
    wait_for((daemons.folder / "stepped").exists)
    for _ in range(2):
        job.ctl("diagnose")
    (daemons.folder / "wait").unlink()
    (event,) = job.succeeds().events("internal_error")
    assert "ZeroDivisionError" in event["traceback"]


def test_a_monitor_thread_that_cannot_start_is_reported_and_an_evaluation_is_no_hang(daemons):
    daemons.script(
        """
        import _thread, sys, threading

        def refuse(*_):
            raise RuntimeError("can't start new thread")

        if "rank.startup" in sys.argv:
            _thread.start_new_thread = refuse
        """,
        "site/sitecustomize.py",
    )
    path = os.pathsep.join(filter(None, [str(daemons.folder / "site"), os.environ.get("PYTHONPATH")]))
    job = run(daemons, PYTHONPATH=path).succeeds()
    assert "can't start new thread" in job.events("feature_off", feature="hang_detection")[0]["reason"]
    assert job.events("incident") == []


def test_a_script_that_closes_the_monitor_s_socket_is_told(daemons):
    closes = (
        "[os.close(s.fileno()) for s in gc.get_objects() if type(s) is socket.socket and s.getsockname()]"
    )
    job = run(daemons, before=f"import gc, socket; {closes}").succeeds()
    assert "closed" in job.events("feature_off", feature="rank_status")[0]["reason"]
    assert job.events("incident") == job.events("internal_error") == []


def test_a_slow_start_and_a_note_that_cannot_be_filed_lose_nothing(daemons):
    script = daemons.script("""
        import os, time
        from _hpdaemon.protocol import progress, rank

        page = rank.open_page(os.environ["HPDAEMON_PAGE"])
        for _ in range(3):  # the monitor looks while torch is hidden
            looked_at = page[progress.MONITOR_AT]
            while page[progress.MONITOR_AT] == looked_at:
                time.sleep(0.01)
        import torch

        os.symlink("/dev/full", os.environ["HPDAEMON_PAGE"] + rank.FAILURE_SUFFIX)
        raise ValueError("a bad batch " + "é" * 5000)
    """)
    job = daemons.run("--standalone", script)
    assert job.wait() == 1
    assert job.event("incident")["evidence"]["error"].startswith("ValueError: a bad batch é")
    assert job.events("feature_off") == []
