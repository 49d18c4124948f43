import json
import os
import select

from hypothesis import given
from hypothesis import strategies as st

from hpdaemon.keeper.outlet import atomic_end
from hpdaemon.keeper.relays import Relays
from hpdaemon.protocol.keeper import Relay


@given(st.lists(st.sampled_from([0, 1, 2000, 4095, 4096, 9000]), min_size=1, max_size=8))
def test_a_write_is_whole_lines_that_a_pipe_keeps_together_or_one_longer_line(sizes):
    data, at = b"".join(b"x" * size + b"\n" for size in sizes), 0
    while at < len(data):
        piece = data[at : (at := atomic_end(data, at))]
        assert piece.endswith(b"\n")
        assert len(piece) <= select.PIPE_BUF or piece.count(b"\n") == 1


def test_a_pipes_lines_become_events_and_the_last_needs_no_newline(capfd):
    relays, (read_end, write_end) = Relays(), os.pipe()
    relays.start(Relay(2, "", fields={"rank": 3}), read_end)
    os.write(write_end, b'say "\xff"\nlast')
    os.close(write_end)
    relays.flush()
    events = map(json.loads, capfd.readouterr().err.splitlines())
    assert [(e["event"], e["rank"], e["line"]) for e in events] == [
        ("output", 3, 'say "\ufffd"'),
        ("output", 3, "last"),
    ]


def test_a_file_is_followed_once_however_often_it_is_asked_for_and_its_matches_are_copied(capfd, tmp_path):
    log, copy = tmp_path / "stdout.log", tmp_path / "filtered.log"
    relays = Relays()
    for _ in range(2):
        relays.start(
            Relay(1, "[0]:", path=str(log), filters=("loss",), copy_path=str(copy), copy_prefix=">"), None
        )
    log.write_text("loss 1\nother\n")
    relays.flush()
    assert (capfd.readouterr().out, copy.read_text()) == ("[0]:loss 1\n[0]:other\n", ">loss 1\n")
