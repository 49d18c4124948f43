"""Find the NaNs and infinities in a rank's state, and tell a fault from values that were always there."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import generators, shards, tree
from .contents import Contents, Entry
from .shards import Shape

#: For each dtype: the bytes of one real number, and the lowest bit patterns of infinity and of NaN.
_BITS = {
    "float64": (8, 0x7FF << 52, (0x7FF << 52) + 1),
    "float32": (4, 0x7F80_0000, 0x7F80_0001),
    "float16": (2, 0x7C00, 0x7C01),
    "bfloat16": (2, 0x7F80, 0x7F81),
    "float8_e5m2": (1, 0x7C, 0x7D),
    "float8_e4m3fn": (1, 0x7F, 0x7F),
}
_BITS |= {"complex128": _BITS["float64"], "complex64": _BITS["float32"], "complex32": _BITS["float16"]}
#: These have no infinity, and one byte that is NaN.
_NAN_BYTE = {"float8_e4m3fnuz": 0x80, "float8_e5m2fnuz": 0x80, "float8_e8m0fnu": 0xFF}
# Neighbouring tensors are scanned as one, up to about this size.
GROUP_BYTES = 2**21


class Level(IntEnum):
    """The worst of a tensor's values."""

    FINITE = 0
    INFINITE = 1
    NAN = 2


class Found(NamedTuple):
    shape: Shape
    level: Level


#: Each floating-point tensor and array, and each float in an optimizer's `param_groups`.
Levels = dict[tree.Path, Found]


class FiniteCheck:
    """Make it before the objects are restored. It remembers what each value may hold.

    Parameters and optimizers may hold only what they have held ever since. Other objects have masks,
    observers and logs, so a tensor of theirs may also hold what it did when it first had its shape, and a
    single number may be anything.
    """

    def __init__(self, objects: Mapping[str, Any], states: Mapping[str, Any]) -> None:
        """`states` are the objects' state dicts, as the script has made them."""
        self._optimizers = {name for name, each in objects.items() if isinstance(each, torch.optim.Optimizer)}
        self._parameters = {
            (name, key)
            for name, each in objects.items()
            if isinstance(each, torch.nn.Module)
            for key, _ in each.named_parameters(remove_duplicate=False)
        }
        self._allowed = self.in_states(states)
        self._first = True  # the first steps may fill a mask in

    def fault(self, levels: Levels) -> str:
        """What has turned non-finite, in words. Empty if nothing has."""
        only_numbers = all(
            math.prod(found.shape) == 1 and not self._is_trained(p) for p, found in levels.items()
        )
        for path, (shape, level) in levels.items():
            if not level:
                continue
            shape_before, allowed = self._allowed.get(path, (None, Level.FINITE))
            if not self._is_trained(path):
                if shape != shape_before or (math.prod(shape) == 1 and not only_numbers):
                    continue
                allowed = max(allowed, Level.INFINITE if self._first else Level.FINITE)
            elif shape_before is None and not shape:  # such as a lowest loss, which begins as infinity
                allowed = Level.INFINITE
            if level > allowed:
                return f"{'.'.join(path)} holds {'NaN' if level is Level.NAN else 'an infinity'}"
        return ""

    def accept(self, levels: Levels) -> None:
        """This state is healthy."""
        self._first = False
        for path, found in levels.items():
            before = self._allowed.get(path, found)
            stays = before.level > found.level and not self._is_trained(path)
            self._allowed[path] = Found(found.shape, before.level) if stays else found

    def in_states(self, states: Mapping[str, Any]) -> Levels:
        levels = {}
        for name, state in states.items():
            for path, value in tree.leaves(state, (name,)):
                if isinstance(value, Tensor) and tree.is_dense(value):
                    if _is_float(kind := str(value.dtype).removeprefix("torch.")):
                        levels[path] = Found(tuple(value.shape), _of_tensor(shards.split(value)[0], kind))
                elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fc":
                    levels[path] = Found(value.shape, _of_array(value))
                elif type(value) is float and name in self._optimizers and path[1] == "param_groups":
                    levels[path] = Found((), _of_number(value))
        return levels

    def in_snapshot(self, contents: Contents, span: Callable[[int, int], memoryview]) -> Levels:
        """It calls nothing of torch's, whose thread pool belongs to the script."""

        def group_of(entry: Entry) -> object:
            allowed = self._allowed.get(entry.path)
            return entry.kind, entry.offset // GROUP_BYTES, allowed and allowed.level

        levels = {}
        floats = (entry for entry in contents.entries if _is_float(entry.kind))
        for _, group in itertools.groupby(floats, group_of):
            entries = list(group)
            start = min(entry.offset for entry in entries)
            end = max(entry.offset + entry.nbytes for entry in entries)
            worst = _of_bytes(span(start, end - start), entries[0].kind)
            for entry in entries:  # the padding between tensors may hold anything
                again = worst and len(entries) > 1
                level = _of_bytes(span(entry.offset, entry.nbytes), entry.kind) if again else worst
                levels[entry.path] = Found(entry.whole, level)

        with_arrays = {entry.path[0] for entry in contents.entries if entry.kind == "uint8"}
        for name in sorted((with_arrays | self._optimizers) - {generators.NAME}):
            for path, node in tree.flattened_leaves(contents.trees[name], (name,)):
                match node:
                    case ["numpy", ["tensor", number], dtype, shape, _] if np.dtype(dtype).kind in "fc":
                        entry = contents.entries[number]
                        array = np.frombuffer(span(entry.offset, entry.nbytes), dtype)
                        levels[entry.path] = Found(tuple(shape), _of_array(array))
                    case float() if name in self._optimizers and path[1] == "param_groups":
                        levels[path] = Found((), _of_number(node))
        return levels

    def _is_trained(self, path: tree.Path) -> bool:
        return path[0] in self._optimizers or path in self._parameters


def _is_float(kind: str) -> bool:
    return kind in _BITS or kind in _NAN_BYTE


def _of_bytes(raw: Any, kind: str) -> Level:
    """As integers, floats of one sign are ordered by size, with infinity and then NaN at the top."""
    if kind in _NAN_BYTE:
        return Level.NAN if (np.frombuffer(raw, np.uint8) == _NAN_BYTE[kind]).any() else Level.FINITE
    size, infinity, nan = _BITS[kind]
    positive = int(np.frombuffer(raw, f"i{size}").max(initial=0))
    negative = int(np.frombuffer(raw, f"u{size}").max(initial=0)) - (1 << 8 * size - 1)
    largest = max(positive, negative)
    return Level.NAN if largest >= nan else Level(largest >= infinity)


def _of_tensor(tensor: Tensor, kind: str) -> Level:
    if not tensor.numel() or (not tensor.is_cpu and tensor.itemsize > 1 and tensor.isfinite().all()):
        return Level.FINITE
    values = tensor.cpu().resolve_conj().resolve_neg().contiguous()
    return _of_bytes(values.as_strided((values.numel(),), (1,)).view(torch.uint8).numpy(), kind)


def _of_array(array: Any) -> Level:
    return (
        Level.FINITE if np.isfinite(array).all() else Level.NAN if np.isnan(array).any() else Level.INFINITE
    )


def _of_number(number: float) -> Level:
    return Level.NAN if math.isnan(number) else Level(math.isinf(number))
