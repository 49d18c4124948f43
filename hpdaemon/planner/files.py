"""Plan files on disk: TOML, YAML or JSON, however an editor encoded them."""

import json
import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from ..encoding import decode_text
from ..errors import UsageError
from .config import SECTIONS, NormalizedConfig
from .fields import MAX_KEYS
from .huggingface import NAMES, is_huggingface

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_BYTES = 256 * 1024
MAX_ALIASES = 24  # each can double the size of what a YAML file stands for

# Common causes of a syntax error: a pattern, and the hint to add to the parser's message.
_HINTS: tuple[tuple[str, str], ...] = (
    ("[\u2018\u2019\u201c\u201d]", "It has curly quotes, where straight ones may be meant."),
    ("^```", "Remove the Markdown fence."),
)
_JSON_HINTS = (
    (r"(^|\s)(//|/\*|#)", "JSON has no comments; TOML and YAML do."),
    (r",\s*[\]}]", "JSON allows no comma before a closing bracket."),
)
_YAML_HINTS = ((r"^ *\t", "YAML is indented with spaces, not tabs."),)


def read_config(path: str | os.PathLike[str]) -> NormalizedConfig:
    """Unchecked. A file that holds only a model, such as a `config.json`, becomes the `model_spec`."""
    path = Path(path)
    document = _document(path)
    if not any(name in document for name in SECTIONS) and (
        is_huggingface(document) or document.keys() & {*NAMES, *NAMES.values()}
    ):
        return NormalizedConfig(model_spec=document)
    spec = document.get("model_spec")
    if isinstance(spec, str):
        spec = {"hf_config": spec}
    if isinstance(spec, Mapping) and isinstance(spec.get("hf_config"), str):
        model = path.parent / os.path.expanduser(spec["hf_config"])
        theirs = _document(model / "config.json" if os.path.isdir(model) else model)
        document["model_spec"] = {**spec, "hf_config": theirs}
    return NormalizedConfig.from_dict(document)


def _document(path: Path) -> dict[Any, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', error)}.") from None
    if len(raw) > MAX_BYTES:
        raise UsageError(f"{path} is larger than {MAX_BYTES // 1024} KiB, which no plan file is.")
    text = _decode(raw)
    if re.search(r"[\x00-\x08]", text):
        raise UsageError(f"{path} is not text. Save it as UTF-8.")
    kind = _format(path, text)
    try:
        document = _PARSERS[kind](text) if text.strip() else None
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply.") from None
    except (ValueError, yaml.YAMLError) as error:
        raise UsageError(f"{path} is not valid {kind}: {_fault(error, text)}") from None
    if not document:
        raise UsageError(f"{path} is empty.")
    if not isinstance(document, dict):
        raise UsageError(f"{path} should hold sections such as model_spec, not a {type(document).__name__}.")
    return document


def _decode(raw: bytes) -> str:
    # Only comments and names can hold anything but ASCII, so a legacy code page changes no value.
    text = decode_text(raw, errors="replace")
    return re.sub(r"\r\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " ")


def _format(path: Path, text: str) -> str:
    by_suffix = {".toml": "TOML", ".yaml": "YAML", ".yml": "YAML", ".json": "JSON"}
    if kind := by_suffix.get(path.suffix.lower()):
        return kind
    if text.lstrip().startswith("{"):
        return "JSON"
    return "TOML" if re.search(r"^[ \t]*(\[\w+\]|[\w.]+[ \t]*=)", text, re.MULTILINE) else "YAML"


def _fault(error: Exception, text: str) -> str:
    hints = _HINTS + (_JSON_HINTS if isinstance(error, json.JSONDecodeError) else ())
    hints += _YAML_HINTS if isinstance(error, yaml.YAMLError) else ()
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        # PyYAML spreads one sentence over both fields when it expected something else.
        context = f"{error.context} " if str(error.problem).startswith("but ") else ""
        fault = f"{context}{error.problem} (at line {error.problem_mark.line + 1})."
    else:
        fault = " ".join(str(error).split()) + "."
    return fault + "".join(f" {hint}" for pattern, hint in hints if re.search(pattern, text, re.MULTILINE))


def _refuse_repeats(keys: Iterable[str]) -> None:
    """Both parsers would keep the last value in silence."""
    for key, count in Counter(keys).items():
        if count > 1:
            raise ValueError(f"the key {key[:80]} is given twice")


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    _refuse_repeats(key for key, _ in pairs)
    return dict(pairs)


class _Yaml(yaml.SafeLoader):
    aliases = 0

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        self.aliases += self.check_event(yaml.AliasEvent)
        if self.aliases > MAX_ALIASES:
            raise ValueError(f"it has more than {MAX_ALIASES} aliases")
        node = super().compose_node(parent, index)
        if isinstance(node, yaml.MappingNode):
            _refuse_repeats(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        return node

    def construct_integer(self, node: yaml.ScalarNode) -> int | str:
        """As YAML 1.2 has it: 032 is not octal, and 1:30 is not ninety."""
        written: str = node.value
        return written if ":" in written else int(written, 0 if re.search("[xb]", written) else 10)


_Yaml.add_constructor("tag:yaml.org,2002:int", _Yaml.construct_integer)
# YAML 1.1 takes 08 and 1e3 for text.
_Yaml.add_implicit_resolver("tag:yaml.org,2002:int", re.compile(r"0\d+$"), ["0"])
_Yaml.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"\d+(\.\d*)?[eE][-+]?\d+$"), list("0123456789")
)


def _yaml(text: str) -> Any:
    try:
        return yaml.load(text, _Yaml)
    except (AttributeError, LookupError, TypeError):
        raise ValueError("a value does not suit its !!tag") from None  # PyYAML lets these escape


def _toml(text: str) -> Any:
    # The parser's time and memory grow with the square of a dotted key's length.
    if any(line.count(".") > MAX_KEYS for line in text.split("\n")):
        raise RecursionError
    return tomllib.loads(text)


_PARSERS: dict[str, Any] = {
    "TOML": _toml,
    "YAML": _yaml,
    "JSON": lambda text: json.loads(text, object_pairs_hook=_json_object),
}
