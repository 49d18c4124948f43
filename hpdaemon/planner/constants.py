"""Every fitted number of the cost model. Each belongs to a chip's architecture or to one mechanism.

`python -m tests.benchmarks.planner` fits them again and prints them.
"""

from dataclasses import dataclass

from .devices import Device

_SUSTAINED_ELSEWHERE = 0.95


@dataclass(frozen=True)
class Constants:
    # Shares of the device's best measured matmul rate. That is a burst: a run sits at the power limit.
    ampere_sustained: float = 1.01
    hopper_sustained: float = 0.994
    blackwell_sustained: float = 0.592
    fp8_efficiency: float = 1.0  # of twice the sustained rate
    tuned_attention_efficiency: float = 0.593
    portable_attention_efficiency: float = 0.368  # times the device's `portable_attention`

    # Shares of the peak bandwidth.
    hbm_efficiency: float = 0.673
    intra_node_efficiency: float = 0.735
    inter_node_efficiency: float = 0.877

    # Of a matmul's reads and writes, the share that its arithmetic does not hide.
    matmul_traffic_exposed: float = 0.585
    # How many times more bytes unfused norms, rotary embeddings and gates move than fused ones.
    eager_traffic: float = 2.72
    # Overlapped communication still takes SMs and bandwidth: this share of its time adds to the step.
    overlap_cost: float = 0.329

    # Microseconds.
    launch_us: float = 42.3  # of host time for one kernel, through Python and autograd
    collective_us: float = 20.4  # the fixed latency of a collective
    hop_us: float = 6.32  # for each step of a collective that leaves the node

    def sustained(self, device: Device) -> float:
        return {
            "ampere": self.ampere_sustained,
            "hopper": self.hopper_sustained,
            "blackwell": self.blackwell_sustained,
        }.get(device.architecture, _SUSTAINED_ELSEWHERE)
