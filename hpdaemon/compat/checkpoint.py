"""What saved state needs of modules, DTensors and torch.distributed.checkpoint.

Without `_orig_mod`, a compiled model's keys keep their prefix. A state dict without `_metadata` needs none.
A DTensor whose piece cannot be told is refused by name. Without `_StorageInfo`, a durable copy is still
written and restored, and only lacks the index with which `dcp.load` reads it.
"""

from typing import Any

from . import private


def inside_compiled(module: Any) -> Any:
    """The module that was given to `torch.compile`, if this is what that returned; else None."""
    return dict(module.named_children()).get("_orig_mod")


def layer_versions(state_dict: object) -> Any:
    """A module's state dict carries them in an attribute."""
    return getattr(state_dict, "_metadata", None)


def set_layer_versions(state_dict: Any, versions: object) -> None:
    state_dict._metadata = versions


def shard_offsets(tensor: Any) -> tuple[int, ...]:
    """Where this rank's piece of a DTensor begins, asked as torch.distributed.checkpoint asks."""
    with private("DTensor.__create_chunk_list__"):
        (chunk,) = tensor.__create_chunk_list__()
        return tuple(chunk.offsets)


def storage_info(path: str, offset: int, length: int) -> Any:
    """Where a tensor lies, as the index of a checkpoint holds it."""
    with private("torch.distributed.checkpoint.filesystem._StorageInfo"):
        from torch.distributed.checkpoint.filesystem import _StorageInfo

        return _StorageInfo(path, offset, length)
