"""What nodes learn of each other's last copy through the folder."""

import threading

from hpdaemon.daemon.watchers.copy_marks import Drafts, Heartbeat
from hpdaemon.protocol.saved_state import Key
from hpdaemon.protocol.taints import Taint
from tests.support import wait_for

FINAL = Key(10, 7, 300)


def test_a_node_that_knows_nothing_follows_the_copy_from_its_draft_to_its_name(tmp_path):
    assert Drafts.latest_in(tmp_path) is None
    Drafts(tmp_path, 9).mark_final(Key(9, 1, 5))
    Drafts(tmp_path, 10).mark_final(FINAL)
    drafts = Drafts.latest_in(tmp_path)
    (draft := drafts.path / str(FINAL)).mkdir()
    for name in ("rank-1.json", ".rank-0.json.unfinished"):
        (draft / name).touch()
    marks = drafts.look(None)
    assert (marks.begun, marks.final, marks.parts, marks.whole) == (True, FINAL, {1}, False)
    draft.rename(tmp_path / draft.name)
    assert drafts.look(None).whole
    assert not drafts.look(FINAL._replace(serial=8)).whole


def test_neither_a_job_with_nothing_to_save_nor_suspect_state_is_waited_for(tmp_path):
    (drafts := Drafts(tmp_path, 10)).mark_final(None)
    assert (drafts.look(None).begun, drafts.look(None).whole) == (True, True)
    Taint(9, 5, "aic").record(tmp_path)
    assert not drafts.look(FINAL).whole
    Taint(10, 299, "aic").record(tmp_path)
    assert drafts.look(FINAL).whole


def test_a_failure_shows_even_if_the_disk_had_no_room_for_its_reason(tmp_path):
    (drafts := Drafts(tmp_path, 10)).mark_final(FINAL)
    drafts.mark_failed(8, "")
    assert drafts.look(None).failure == "the node of rank 8 has given up"
    drafts.mark_failed(8, "Disk quota exceeded")
    assert drafts.look(None).failure == "Disk quota exceeded"


def test_a_node_shows_that_it_is_writing_until_it_has_ended(tmp_path):
    (drafts := Drafts(tmp_path, 10)).mark_final(FINAL)
    heartbeat = Heartbeat(drafts, 8)
    (thread := threading.Thread(target=heartbeat.run, daemon=True)).start()
    first = wait_for(lambda: drafts.look(None).touched)
    wait_for(lambda: drafts.look(None).touched != first)
    assert heartbeat.folder_answers()
    heartbeat.ended.set()
    thread.join()
    assert drafts.look(None).touched == {}
