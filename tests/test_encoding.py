from hypothesis import given
from hypothesis import strategies as st

from hpdaemon.encoding import decode_text

TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff"))


@given(TEXT, st.sampled_from(["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]))
def test_a_byte_order_mark_decides_the_encoding(text, encoding):
    assert decode_text(f"\ufeff{text}".encode(encoding)) == text


@given(TEXT)
def test_plain_utf8_is_never_taken_for_anything_else(text):
    assert decode_text(text.encode()) == text
