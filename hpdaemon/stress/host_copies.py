"""Copies of a step's tensors, kept on the host so that the job never runs out of device memory for them."""

import copy
import dataclasses
import enum
from collections import UserDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from . import devices
from .verdict import CannotJudge

#: Kernels choose their path, and so their rounding, by strides and by alignment up to this.
ALIGNMENT = 256
#: Of the host's free memory, which a node's ranks share.
HOST_SHARE = 1 / 16
IMMUTABLE = (type(None), int, float, complex, str, bytes, enum.Enum, torch.dtype, torch.device, slice, range)


@dataclasses.dataclass(eq=False)
class HostCopy:
    span: Tensor
    size: tuple[int, ...]
    stride: tuple[int, ...]
    misalignment: int
    on_host: bool
    requires_grad: bool

    def restore(self, device: torch.device) -> Tensor:
        """A new tensor with the values, strides and alignment of the original."""
        where = devices.CPU if self.on_host else device
        if self.span.layout != torch.strided:
            return self.span.to(where, copy=True)
        width, length = self.span.element_size(), len(self.span)
        padded = torch.empty(length + ALIGNMENT // width, dtype=self.span.dtype, device=where)
        start = (self.misalignment - padded.data_ptr()) % ALIGNMENT // width
        padded[start : start + length].copy_(self.span)
        return padded.as_strided(self.size, self.stride, start).detach().requires_grad_(self.requires_grad)


class HostCopier:
    """Copies tensors to the host, up to a share of the host's memory."""

    def __init__(self) -> None:
        self._spare_bytes = devices.free_host_bytes() * HOST_SHARE

    def keep(self, tensor: Tensor) -> HostCopy:
        if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.is_nested:
            raise CannotJudge(f"it works on a {type(tensor).__name__} that cannot be copied")
        values, misalignment = tensor.detach(), 0
        stride: tuple[int, ...] = ()
        if tensor.layout == torch.strided:
            stride, misalignment = tensor.stride(), tensor.data_ptr() % ALIGNMENT
            length = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, stride, strict=True))
            values = values.as_strided((length if tensor.numel() else 0,), (1,))
            self._spare_bytes -= values.nbytes
        if self._spare_bytes < 0:
            raise CannotJudge("there is too little free host memory to copy its inputs and state")
        span = values.to(devices.CPU, copy=True)
        return HostCopy(span, tuple(tensor.shape), stride, misalignment, tensor.is_cpu, tensor.requires_grad)


def once_each(change: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """So that one tensor in two places is still one tensor: attention asks whether `query is key`."""
    done: dict[int, tuple[Any, Any]] = {}

    def changed(item: Any) -> Any:
        if id(item) not in done:
            done[id(item)] = item, change(item)
        return done[id(item)][1]

    return changed


def rebuild(tree: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of a call's arguments, with `change` applied to each tensor or HostCopy."""
    if isinstance(tree, Tensor | HostCopy):
        return change(tree)
    if isinstance(tree, IMMUTABLE):
        return tree
    if isinstance(tree, tuple | list):
        items = [rebuild(item, change) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, dict | UserDict):
        mapping = copy.copy(tree)
        for key, item in tree.items():
            mapping[key] = rebuild(item, change)
        return mapping
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        record = copy.copy(tree)
        for field in dataclasses.fields(tree):
            object.__setattr__(record, field.name, rebuild(getattr(tree, field.name), change))
        return record
    raise CannotJudge(f"its forward takes a {type(tree).__name__}, which cannot be copied")


def tensors_in(tree: Any) -> Iterator[Tensor]:
    """Those of a call's result. Other objects in it, such as a cache, are passed over."""
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, tuple | list):
        for item in tree:
            yield from tensors_in(item)
    elif isinstance(tree, dict | UserDict):
        yield from tensors_in(list(tree.values()))
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        yield from tensors_in([getattr(tree, field.name) for field in dataclasses.fields(tree)])
