import os

from hypothesis import given
from hypothesis import strategies as st

from hpdaemon.daemon import reload
from hpdaemon.daemon.reload import Changes, Sources
from hpdaemon.settings import VARIABLES

names = st.sampled_from([*VARIABLES, "NCCL_DEBUG", "PET_NNODES", "PYTHON_EXEC"])
environments = st.dictionaries(names, st.sampled_from(["one value", "another value"]))


@given(environments, environments)
def test_each_variable_that_differs_is_named_once_and_no_value_is(old, new):
    changes = Changes.between(old, new)
    differing = sorted(name for name in {*old, *new} if old.get(name) != new.get(name))
    assert sorted(name for group in vars(changes).values() for name in group) == differing
    assert "value" not in " ".join(changes.sentences())


def test_the_settings_that_must_wait_exist():
    waiting = {*reload._NEXT_GENERATION, *reload._NEXT_JOB, *reload._NEXT_START}
    assert {name for name in waiting if name.startswith("HPD_")} <= VARIABLES.keys()


def test_the_file_beats_the_caller_and_loses_to_what_the_service_was_started_with(tmp_path, monkeypatch):
    (file := tmp_path / "node.env").write_text("HPD_BACKOFF=1\nHPD_JOB=old\nCOLOUR=red\n")
    monkeypatch.setattr(os, "environ", {"PATH": "/bin", "HPD_BACKOFF": "9"})
    sources = Sources.read([], file)
    assert os.environ == {"PATH": "/bin", "HPD_BACKOFF": "9", "HPD_JOB": "old", "COLOUR": "red"}
    file.write_text("HPD_BACKOFF=2\nHPD_JOB=new\n")
    wanted, from_file = sources.reread({"HPD_JOB": "mine", "HPD_LEASE": "1h", "PATH": "/elsewhere"})
    assert wanted == {"PATH": "/bin", "HPD_BACKOFF": "9", "HPD_JOB": "new", "HPD_LEASE": "1h"}
    assert from_file == ["HPD_JOB"]
