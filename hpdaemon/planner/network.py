"""Seconds for a collective, on the links that its ranks really share."""

from .strategy import Workload


class Group:
    """`size` ranks, `stride` apart, on nodes that are filled in rank order."""

    def __init__(self, work: Workload, size: int, stride: int = 1) -> None:
        device, constants, cards = work.device, work.constants, work.cards_per_node
        self.size = size
        span = size * stride
        if cards % span == 0:
            self.local = size
        elif span < cards:
            self.local = max(size // 2, 1)  # some group straddles two nodes, and the rest wait for it
        else:
            self.local = max(cards // stride, 1)
        self.nodes = -(-size // self.local)
        self.intra = device.intra_node_gb_s_unidirectional * 1e9 * constants.intra_node_efficiency
        if device.mesh_links:
            self.intra *= min(max(self.local - 1, 1) / device.mesh_links, 1)
        self.inter = device.inter_node_gb_s_per_device * 1e9 * constants.inter_node_efficiency
        self.meet = constants.collective_us * 1e-6
        self.hop = constants.hop_us * 1e-6

    def gather(self, size: float) -> float:
        """An all-gather into `size` bytes, or a reduce-scatter of them."""
        if self.size == 1 or not size:
            return 0.0
        inside = size * (1 - 1 / self.local) / self.intra
        if self.nodes == 1:
            return self.meet + inside
        # Each of a node's ranks brings a network card, and carries its share of the node's traffic.
        between = size * (1 - 1 / self.nodes) / (self.local * self.inter)
        return self.meet + (self.size - 1) * self.hop + inside + between

    def all_reduce(self, size: float) -> float:
        return 2 * self.gather(size)

    def all_to_all(self, size: float) -> float:
        """Each rank sends `size` bytes, split evenly. Both kinds of link work at once."""
        if self.size == 1:
            return 0.0
        near = size * (self.local - 1) / self.size / self.intra
        far = size * (self.size - self.local) / self.size / self.inter
        return self.meet + (self.nodes - 1) * self.hop + max(near, far)

    def send(self, size: float) -> float:
        """Every rank to its neighbour, at the pace of the slowest pair."""
        if self.size == 1:
            return 0.0
        return self.meet + (size / self.intra if self.nodes == 1 else self.hop + size / self.inter)


def exposed(work: Workload, communication: float, overlap: float) -> float:
    """What communication adds to a step when it runs beside `overlap` seconds of computation."""
    hidden = min(communication, overlap)
    return communication - hidden + work.constants.overlap_cost * hidden
