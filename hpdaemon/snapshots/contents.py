"""One rank's part of a snapshot: what is in it, apart from the bytes of its tensors."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ..compat import checkpoint
from . import shards, tree
from .buckets import Orders
from .shards import Piece, Shape, Sharding

ALIGNMENT = 64


class Entry(NamedTuple):
    """One tensor. It is stored contiguously."""

    path: tree.Path
    kind: str  # its dtype
    shape: Shape
    strides: Shape | None  # if it was not contiguous
    device: str
    sharding: Sharding | None
    offset: int  # in a slot

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def dtype(self) -> torch.dtype:
        dtype = getattr(torch, self.kind)
        assert isinstance(dtype, torch.dtype)
        return dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def whole(self) -> Shape:
        return self.sharding.whole if self.sharding else self.shape

    @property
    def piece(self) -> Piece:
        return Piece(self.sharding.corner if self.sharding else (0,) * len(self.shape), self.shape)


class Contents(NamedTuple):
    trees: dict[str, Any]  # by object
    entries: list[Entry]
    buckets: Orders

    def encode(self) -> bytes:
        return json.dumps(self).encode()

    @classmethod
    def of(cls, decoded: Any) -> Contents:
        trees, rows, buckets = decoded
        entries = [
            Entry(
                tuple(path),
                kind,
                tuple(shape),
                strides and tuple(strides),
                device,
                sharding and Sharding(tuple(sharding[0]), tuple(sharding[1]), sharding[2]),
                offset,
            )
            for path, kind, shape, strides, device, sharding, offset in rows
        ]
        return cls(trees, entries, buckets)


class Capture(NamedTuple):
    """The objects' state at this moment. The tensors are still the script's own."""

    contents: Contents
    copies: list[tuple[Entry, Tensor]]
    nbytes: int


def capture(objects: Mapping[str, Any], buckets: Orders) -> Capture:
    found: list[tuple[tree.Path, Tensor]] = []
    trees = {name: tree.flatten(each.state_dict(), (name,), found) for name, each in objects.items()}
    entries, copies, end = [], [], 0
    offsets: dict[object, int] = {}  # tied weights are stored once
    for path, tensor in found:
        local, sharding = shards.split(tensor)
        local = local.resolve_conj().resolve_neg()
        shape, strides = tuple(local.shape), None if local.is_contiguous() else _dense_strides(local)
        same = (local.device, local.data_ptr(), local.dtype, shape, strides and local.stride())
        kind = str(local.dtype).removeprefix("torch.")
        entries.append(Entry(path, kind, shape, strides, local.device.type, sharding, offsets.get(same, end)))
        if same not in offsets and local.nbytes:
            offsets[same] = end
            copies.append((entries[-1], local))
            end += local.nbytes + -local.nbytes % ALIGNMENT
    return Capture(Contents(trees, entries, buckets), copies, end)


def initial_states(objects: Mapping[str, Any]) -> dict[str, Any]:
    """The state dicts before a restore, less those of objects that have none until they are used."""
    states = {}
    for name, each in objects.items():
        with contextlib.suppress(Exception):  # if it still fails in `save`, the script hears of it there
            states[name] = each.state_dict()
    return states


def unwrapped(each: Any) -> Any:
    """The model inside DDP and torch.compile, so that its keys are the same with and without them."""
    while isinstance(each, torch.nn.Module):
        if isinstance(each, DistributedDataParallel):
            each = each.module
        elif (inner := checkpoint.inside_compiled(each)) is not None:
            each = inner
        else:
            break
    return each


def _dense_strides(tensor: Tensor) -> Shape:
    return torch.empty_like(tensor, device="meta").stride()
