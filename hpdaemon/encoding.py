"""Decode a small text file that a user saved."""

import json


def decode_text(data: bytes, errors: str = "strict") -> str:
    """UTF-8, -16 or -32, less any byte order mark. Data with no mark and no NUL is always read as UTF-8."""
    return data.decode(json.detect_encoding(data), errors)
