from hypothesis import given
from hypothesis import strategies as st

from hpdaemon.keeper.lines import MAX_LINE_BYTES, Splitter

pieces = st.sampled_from([b"\n", b"\xff", b"a", b"x" * (MAX_LINE_BYTES - 1), b"y" * (3 * MAX_LINE_BYTES)])


@given(st.lists(st.lists(pieces, min_size=1, max_size=4).map(b"".join), max_size=6))
def test_lines_are_bounded_and_do_not_depend_on_how_the_output_arrives(chunks):
    def split(parts):
        splitter = Splitter()
        return [line for part in [*parts, b""] for line in splitter.feed(part)]

    lines = split(chunks)
    assert lines == split([b"".join(chunks)])
    assert b"".join(lines) == b"".join(chunks).replace(b"\n", b"")
    assert all(len(line) <= MAX_LINE_BYTES for line in lines)
