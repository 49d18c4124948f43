"""One way to run the job, and what it is run on."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from .constants import Constants
from .devices import Device
from .model import Model

DEGREES = ("dp", "tp", "pp", "cp", "ep")
# Each from the most memory to the least.
RECOMPUTE = ("none", "selective", "selective_layer", "selective_op", "full")
SHARDING = ("none", "zero1", "zero2", "zero3")


@dataclass(frozen=True)
class Workload:
    """What stays the same from one strategy to the next."""

    model: Model
    device: Device
    cards_per_node: int
    global_batch_size: int
    constants: Constants = field(default_factory=Constants)

    def used_by(self, strategy: "Strategy") -> "Workload":
        """A strategy that takes part of one node never leaves it."""
        return replace(self, cards_per_node=min(self.cards_per_node, strategy.devices))


class Strategy(NamedTuple):
    """Ranks are numbered with tp fastest, then cp, dp and pp. `ep` is a factor of dp."""

    dp: int = 1
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    micro_batch_size: int = 1
    virtual_stages: int = 1
    recompute: str = "none"
    sharding: str = "none"
    sequence_parallel: bool = True
    flash_attention: bool = True
    attention_kernel: str = "tuned"
    schedule: str = "1f1b"
    cp_algo: str = "ring"
    grad_dtype: str = "fp32"
    tp_overlap: bool = False
    dp_overlap: bool | None = None
    fused_cross_entropy: bool = False
    torch_compile: bool | None = None  # None: fused kernels written by hand
    shard_size: int | None = None
    stage_partition: tuple[int, ...] | None = None

    @property
    def devices(self) -> int:
        return self.dp * self.tp * self.pp * self.cp

    @property
    def sequence_shards(self) -> int:
        """What divides the activations that lie outside the tensor-parallel matmuls."""
        return self.tp if self.sequence_parallel else 1

    @property
    def zero(self) -> int:
        """The ZeRO stage in effect.

        Under a pipeline, FSDP keeps weights and gradients whole until the step ends, since gathering them
        for every micro-batch would cost more than the pipeline saves. That is stage 1.
        """
        stage = SHARDING.index(self.sharding)
        return min(stage, 1) if self.pp > 1 else stage

    @property
    def overlaps_dp(self) -> bool:
        """DDP and FSDP overlap by themselves. For ZeRO-1 it is optional, and follows `tp_overlap`."""
        if self.dp_overlap is None:
            return self.zero != 1 or self.tp_overlap
        return self.dp_overlap

    def replicas(self, *, routed: bool) -> int:
        """How many ranks work with the same weights."""
        return self.dp * self.cp // (self.ep if routed else 1)

    def shards(self, *, routed: bool) -> int:
        """Among how many of those ranks ZeRO divides the state."""
        return 1 if self.sharding == "none" else math.gcd(self.replicas(routed=routed), self.shard_size or 0)

    def micro_batches(self, work: Workload) -> int:
        return -(-work.global_batch_size // (self.dp * self.micro_batch_size))

    def tokens(self, model: Model) -> float:
        """Of one micro-batch, on one rank."""
        return self.micro_batch_size * model.seq_len / self.cp

    def to_dict(self) -> dict[str, Any]:
        given = {key: value for key, value in self._asdict().items() if value is not None}
        return {key: list(value) if isinstance(value, tuple) else value for key, value in given.items()}
