"""The check that a node's folder is rank 0's."""

import threading

import pytest

from hpdaemon.protocol.saved_state import Key
from hpdaemon.snapshots import sharing

KEY = Key(2, 1, 1)


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(sharing, "LOOK_EVERY_S", 0.0)


def test_only_this_restore_s_mark_or_copy_shows_that_it_is_shared(tmp_path):
    sharing.leave_mark(tmp_path, 1)
    assert sharing.is_unshared(tmp_path, 2, KEY, threading.Event())
    sharing.leave_mark(tmp_path, 2)
    assert not sharing.is_unshared(tmp_path, 2, KEY, threading.Event())
    (mark,) = tmp_path.iterdir()
    mark.unlink()  # as if the disk had been full at the restore
    (tmp_path / str(KEY)).mkdir()
    assert not sharing.is_unshared(tmp_path, 2, KEY, threading.Event())


def test_a_listing_that_is_cached_for_a_while_raises_no_alarm(tmp_path, monkeypatch):
    sharing.leave_mark(tmp_path, 2)
    stale, names_in = [[]] * (sharing.LOOKS - 1), sharing.names_in
    monkeypatch.setattr(sharing, "names_in", lambda folder: stale.pop() if stale else names_in(folder))
    assert not sharing.is_unshared(tmp_path, 2, KEY, threading.Event())
