import os
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpdaemon.protocol import packets


class Note(NamedTuple):
    text: str
    added: int = 7


@given(st.text(st.characters(), max_size=20), st.sampled_from([1, 2_000, 200_000]), st.integers(0, 2))
def test_a_message_of_any_size_arrives_whole_with_its_descriptors(text, times, count):
    ours, theirs = packets.pair()
    with ours, theirs, open(os.devnull) as file:
        packets.send(ours, Note(text * times), [file.fileno()] * count)
        message, descriptors = packets.receive(theirs, [Note])
        assert message == Note(text * times)
        assert [os.path.sameopenfile(each, file.fileno()) for each in descriptors] == [True] * count
        for descriptor in descriptors:
            os.close(descriptor)


def test_kinds_and_fields_of_other_releases_are_skipped_and_a_dead_writers_messages_still_arrive():
    ours, theirs = packets.pair()
    with theirs:
        with ours:
            packets.send(theirs, Note("never read"))
            packets.send(ours, NamedTuple("Newer", [])())
            packets.send(ours, NamedTuple("Note", [("text", str), ("unknown", int)])("kept", 1))
        received = []
        with pytest.raises(EOFError):  # noqa: PT012
            while True:
                received.append(packets.receive(theirs, [Note])[0])
    assert list(filter(None, received)) == [Note("kept", 7)]
