"""The line for a report of a few finite numbers, which most steps send.

It is the same JSON as any other message of a rank. Its fixed shape lets the rank write it without the JSON
encoder, and the daemon stamp it without the parser.
"""

import re
import sys
from collections.abc import Mapping
from typing import Any

MAX_VALUES = 32
MAX_KNOWN_NAMES = 4096

_NAME = r"[ !#-\[\]-~]{1,200}"  # printable ASCII that needs no escape
_NUMBER = r"-?(?:0|[1-9][0-9]{0,19})(?:\.[0-9]{1,24})?(?:e[+-][0-9][0-9])?"  # too short to overflow
_PAIR = f'"{_NAME}":{_NUMBER}'

#: Matches any one line. The groups are the seconds, microseconds, step and values if it has this shape.
#: Otherwise they are empty, and the fifth is the line.
LINE = re.compile(
    r'\{"event":"metrics","level":"info","at":([1-9][0-9]{9})([0-9]{6})[0-9]{3}e-9,'
    r'"step":(0|[1-9][0-9]{0,17}),"fields":\{"values":\{'
    rf"({_PAIR}(?:,{_PAIR}){{0,{MAX_VALUES - 1}}})"
    r"\}\}\}\n|(.*)\n"
)

_keys: dict[str, str] = {}


def write(at_ns: int, step: int, values: Mapping[str, Any]) -> bytes | None:
    """The line, or None unless each value is a finite int, float, or scalar tensor on the host."""
    pairs = ""
    for name, value in values.items():
        kind = type(value)
        if kind is not float and kind is not int:
            if kind is not getattr(sys.modules.get("torch"), "Tensor", None):
                return None
            if not value.is_cpu or value.ndim or type(value := value.item()) is not float:
                return None
        key = _keys.get(name) or _key(name)
        if key is None or not -1e19 < value < 1e19:
            return None
        pairs = f"{pairs},{key}{value!r}" if pairs else f"{key}{value!r}"
    if not 0 < len(values) <= MAX_VALUES:
        return None
    return (
        f'{{"event":"metrics","level":"info","at":{at_ns}e-9,"step":{step},"fields":{{"values":{{{pairs}}}}}}}\n'
    ).encode()


def _key(name: object) -> str | None:
    if type(name) is not str or not re.fullmatch(_NAME, name):
        return None
    if len(_keys) >= MAX_KNOWN_NAMES:
        _keys.clear()
    key = _keys[name] = f'"{name}":'
    return key
