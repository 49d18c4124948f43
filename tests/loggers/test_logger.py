import io
import json
import logging
import subprocess
import sys

import pytest

import hpdaemon
from hpdaemon.loggers import once, stdlib, structured
from hpdaemon.runtime import global_rank


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(once.once, "_seen", type(once.once._seen)())
    monkeypatch.setattr(structured, "_threshold", logging.INFO)
    monkeypatch.setattr(logging.root, "handlers", [])
    level = logging.root.level
    yield
    logging.root.setLevel(level)


@pytest.fixture
def emitted(capsys):
    return lambda: [json.loads(line) for line in capsys.readouterr().err.splitlines()]


@pytest.mark.parametrize(
    ("rank", "local", "expected"),
    [("7", "1", 7), ("", "1", 1), ("x", " 2 ", 2), ("-1", "", 0), ("1.5", "²", 0), ("9" * 5000, "3", 3)],
)
def test_the_rank_comes_from_the_first_usable_variable(monkeypatch, rank, local, expected):
    monkeypatch.setenv("RANK", rank)
    monkeypatch.setenv("LOCAL_RANK", local)
    assert global_rank() == expected


def test_the_process_group_knows_better_than_the_environment(monkeypatch):
    import torch.distributed as dist

    monkeypatch.setenv("RANK", "5")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert global_rank() == 0
    finally:
        dist.destroy_process_group()
    assert global_rank() == 5


def test_only_the_rank0_methods_are_silent_on_other_ranks(monkeypatch, emitted):
    log = hpdaemon.get_logger("t").bind(phase="eval")
    hpdaemon.init_logger("critical", stream=io.StringIO())
    methods = ["info", "warning", "error", "info_once", "warning_once"]
    for rank, expected in ((7, methods), (0, ["info", "warning", "error", "info_rank0", "warning_rank0"])):
        monkeypatch.setenv("RANK", str(rank))
        for method in ["debug", *methods, "info_rank0", "warning_rank0"]:
            getattr(log, method)(method)
        assert [(e["event"], e["rank"], e["phase"]) for e in emitted()] == [
            (name, rank, "eval") for name in expected
        ]


def test_once_is_keyed_on_the_event_and_keeps_the_exception_and_the_call_site(emitted):
    log = hpdaemon.get_logger("t")
    for value in range(3):
        try:
            raise KeyError(value)
        except KeyError:
            line = sys._getframe().f_lineno + 1
            log.warning_once("skipped %d", value, batch=[value], exc_info=True)
    (event,) = emitted()
    assert (event["event"], event["batch"]) == ("skipped 0", [0])
    assert (event["filename"], event["lineno"]) == ("test_logger.py", line)
    assert "KeyError: 0" in event["exception"]


def test_once_forgets_the_least_recent_rather_than_grow(monkeypatch, emitted):
    monkeypatch.setattr(once, "REMEMBERED", 3)
    log = hpdaemon.get_logger("t")
    for name in "abacadeab":
        log.info_once(name)
    assert "".join(event["event"] for event in emitted()) == "abcdeb"


def test_nothing_that_is_logged_raises_or_overwrites_the_envelope(emitted):
    class Hostile:
        def __repr__(self):
            raise RuntimeError

    hpdaemon.get_logger().info("%d", "x", event="e", level="l", rank=9, thing=Hostile(), loss=float("nan"))
    (event,) = emitted()
    assert (event["event"], event["level"], event["rank"], event["rank_"]) == ("%d", "info", 0, 9)
    assert (event["thing"], event["loss"]) == ("<unprintable Hostile>", "NaN")


def test_init_logger_twice_leaves_one_handler_with_the_last_settings(monkeypatch):
    monkeypatch.setenv("RANK", "3")
    first, second = io.StringIO(), io.StringIO()
    older = logging.getLogger("made.before")
    hpdaemon.init_logger(stream=first)
    hpdaemon.init_logger(logging.INFO, "%(asctime)s %(rank)s %(funcName)s %(message)s", "T", second)
    older.info("plain")
    older.info("own", extra={"rank": "mine"})
    older.info_rank0("hidden")
    older.warning_once("once %s", 1)
    older.warning_once("once %s", 2)
    here = sys._getframe().f_code.co_name
    assert first.getvalue() == ""
    assert second.getvalue().splitlines() == [f"T 3 {here} plain", f"T mine {here} own", f"T 3 {here} once 1"]


def test_once_is_not_used_up_by_a_call_that_was_filtered_out():
    stream = io.StringIO()
    hpdaemon.init_logger(logging.WARNING, "%(message)s", stream=stream)
    log = logging.getLogger("quiet")
    log.info_once("hello")
    log.addFilter(refuse := lambda record: False)
    log.warning_once("careful")
    log.removeFilter(refuse)
    stdlib.init_logger(logging.INFO, "%(message)s", stream=stream)
    for _ in range(2):
        log.info_once("hello")
        log.warning_once("careful")
    assert stream.getvalue() == "hello\ncareful\n"


def test_importing_loads_nothing_heavy_and_patches_nothing():
    check = """
import logging, sys
before = dict(vars(logging.Logger)), list(sys.meta_path), sys.excepthook
import hpdaemon
hpdaemon.report(loss=1); hpdaemon.step(); hpdaemon.get_logger().info("x")
import structlog
assert before == (dict(vars(logging.Logger)), list(sys.meta_path), sys.excepthook)
assert not logging.root.handlers and not structlog.is_configured()
assert not {"torch", "pydantic"} & sys.modules.keys()
"""
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
