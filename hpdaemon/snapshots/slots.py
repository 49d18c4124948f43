"""The buffers that hold a rank's snapshots.

A slot is a memory file of tensors followed by their `Contents`. It holds a snapshot only while it has a
label. That is removed before the first byte is overwritten, and written after the fingerprint is taken.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import mmap
import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor

from .. import processes, runtime
from ..protocol.saved_state import FORMAT, Key
from ..runtime.devices import mark
from . import memory_limit
from .contents import Capture, Contents, Entry
from .errors import Damaged

# Spare bytes for `Contents` to grow, as step counts and learning rates get more digits.
SLACK_BYTES = 2**16


class Label(NamedTuple):
    key: Key
    rank: int
    world_size: int
    taken_at: float  # by the wall clock, since it is compared across runs
    tensor_bytes: int
    total_bytes: int
    fingerprint: str
    verified: tuple[str, ...] = ()
    non_finite: str = ""  # what has turned non-finite on this rank. Such a snapshot is never verified


class Slot:
    def __init__(self, path: Path | None) -> None:
        """With no path it is private to this process."""
        self.path = path
        self.label: Label | None = None
        #: Whether a label lies beside it that cannot be read.
        self.garbled = False
        self._descriptor: int | None = None
        self._map: mmap.mmap | None = None
        self._pinned_at = 0
        if path is not None:
            try:
                version, key, *fields = json.loads(path.with_suffix(".label").read_bytes())
                label = Label(Key(*key), *fields)
                self.label = label._replace(verified=tuple(label.verified)) if version == FORMAT else None
            except FileNotFoundError:
                return
            except (OSError, ValueError, TypeError):
                pass
            self.garbled = self.label is None

    def relabel(self, label: Label | None) -> None:
        if self.path is not None and label is None:
            self.path.with_suffix(".label").unlink(missing_ok=True)
        elif self.path is not None and label is not None:
            fields = label if label.non_finite else label[:-1]  # an earlier release reads only finite ones
            self.path.with_suffix(".draft").write_text(json.dumps([FORMAT, *fields]))
            self.path.with_suffix(".draft").replace(self.path.with_suffix(".label"))
        self.label, self.garbled = label, False

    @property
    def size(self) -> int:
        return os.fstat(self._opened()).st_size

    def reserve(self, size: int) -> None:
        """Drop the snapshot in it, and allocate memory for one of this size. Raises OSError."""
        self.relabel(None)
        if self._map is not None and len(self._map) >= size:
            return
        self._unmap()
        try:
            if self.size < size:
                memory_limit.allocate(self._opened(), size + SLACK_BYTES)
            self._mapped()
        except OSError:
            os.ftruncate(self._opened(), 0)
            raise

    def fill(self, capture: Capture, text: bytes) -> dict[torch.device, Any]:
        """Copy the state into the slot. The copy is complete once each returned device event has happened."""
        devices = {tensor.device for _, tensor in capture.copies if not tensor.is_cpu}
        if any(device.type == "cuda" for device in devices):
            self._pin()
        for entry, tensor in capture.copies:
            _copy(self.tensor(entry), tensor)
        self.span(capture.nbytes, len(text))[:] = text
        # The copies are on the script's own stream, so its next kernels cannot overtake them.
        return {device: mark(device) for device in devices}

    def fingerprint(self, nbytes: int) -> str:
        return xxhash.xxh3_128_hexdigest(self.span(0, nbytes))

    def check(self) -> Contents:
        """Raises Damaged unless every byte is as it was saved."""
        assert self.label is not None
        try:
            found = self.fingerprint(self.label.total_bytes)
        except (OSError, ValueError) as error:
            raise Damaged(f"its memory is gone ({error})") from None
        if found != self.label.fingerprint:
            raise Damaged("its fingerprint does not match")
        start, end = self.label.tensor_bytes, self.label.total_bytes
        return Contents.of(json.loads(bytes(self.span(start, end - start))))

    def span(self, start: int, length: int) -> memoryview:
        return memoryview(self._mapped())[start : start + length]

    def tensor(self, entry: Entry) -> Tensor:
        """A view, not a copy."""
        if not (nbytes := entry.nbytes):
            return torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
        return torch.frombuffer(self.span(entry.offset, nbytes), dtype=entry.dtype).view(entry.shape)

    def pass_checks(self, checks: Collection[str]) -> None:
        label = self.label
        if label is not None and not label.non_finite and not set(checks) <= set(label.verified):
            self.relabel(label._replace(verified=tuple(sorted({*label.verified, *checks}))))

    def close(self) -> None:
        self._unmap()
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _opened(self) -> int:
        if self._descriptor is None:
            private = self.path is None
            self._descriptor = (
                processes.memory_file("hpdaemon-state") if private else os.open(str(self.path), os.O_RDWR)
            )
        return self._descriptor

    def _mapped(self) -> mmap.mmap:
        if self._map is None:
            self._map = mmap.mmap(self._opened(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        return self._map

    def _unmap(self) -> None:
        if self._pinned_at > 0:
            torch.cuda.cudart().cudaHostUnregister(self._pinned_at)
        self._map, self._pinned_at = None, 0  # it closes when its last view goes

    def _pin(self) -> None:
        """Lock the pages, without which a copy from the device holds the host."""
        if self._pinned_at:
            return
        address = torch.frombuffer(self._mapped(), dtype=torch.uint8).data_ptr()
        code = int(torch.cuda.cudart().cudaHostRegister(address, len(self._mapped()), 0))
        self._pinned_at = -1 if code else address
        if code:
            with contextlib.suppress(RuntimeError):  # clears the error, or the script's next kernel raises it
                torch.zeros(1, device="cuda").add_(1)
            summary = f"Snapshot memory cannot be pinned (CUDA error {code}), so save() waits for its copy."
            runtime.current().emit("state_not_pinned", "warning", summary=summary)


def holding(slots: Iterable[Slot]) -> dict[Key, tuple[str, ...]]:
    """The snapshots in these slots, each with the checks that this rank has passed since."""
    labels = (slot.label for slot in slots)
    return {label.key: label.verified for label in labels if label is not None}


def non_finite_in(slots: Iterable[Slot]) -> dict[Key, str]:
    """The snapshots in these slots that have turned non-finite, each with what has."""
    labels = (slot.label for slot in slots)
    return {label.key: label.non_finite for label in labels if label is not None and label.non_finite}


def slot_with(key: Key, slots: Iterable[Slot]) -> Slot:
    return next(slot for slot in slots if key in holding([slot]))


def _copy(target: Tensor, source: Tensor) -> None:
    # memmove streams past the cache, and is up to twice as fast as one thread of torch's.
    if source.is_cpu and source.is_contiguous() and torch.get_num_threads() == 1:
        ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes)
    else:
        target.copy_(source, non_blocking=True)
