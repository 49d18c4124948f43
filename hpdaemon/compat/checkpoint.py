"""What saved state needs of modules, DTensors and torch.distributed.checkpoint.

Without `_orig_mod`, a compiled model's keys keep their prefix. A state dict without `_metadata` needs none.
A DTensor with unknown offsets is refused by name. Without `_StorageInfo`, a durable copy is still
written and restored, and only lacks the index with which `dcp.load` reads it.
"""

from typing import Any

from . import private


def inside_compiled(module: Any) -> Any:
    """The module that was given to `torch.compile`, if this is what that returned; else None."""
    return dict(module.named_children()).get("_orig_mod")


def layer_versions(state_dict: object) -> Any:
    """The version of each submodule, which a module's state dict keeps in an attribute."""
    return getattr(state_dict, "_metadata", None)


def set_layer_versions(state_dict: Any, versions: object) -> None:
    state_dict._metadata = versions


def shard_offsets(tensor: Any) -> tuple[int, ...]:
    """The global offsets of this rank's shard of a DTensor, as torch.distributed.checkpoint gets them."""
    with private("DTensor.__create_chunk_list__"):
        (chunk,) = tensor.__create_chunk_list__()
        return tuple(chunk.offsets)


def storage_info(path: str, offset: int, length: int) -> Any:
    """A tensor's file, offset and length, as an entry of a checkpoint's index."""
    with private("torch.distributed.checkpoint.filesystem._StorageInfo"):
        from torch.distributed.checkpoint.filesystem import _StorageInfo

        return _StorageInfo(path, offset, length)
