"""The `hccs` check: does what one rank sends arrive unchanged, and does an all-reduce add exactly?"""

import itertools
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import ascend, devices, links
from .patterns import difference, random_words
from .peers import Peers
from .verdict import CannotJudge, Result, explain

PAYLOAD_WORDS = 2**18
#: A group keeps a connection to each partner that it has had. On the host, one lasts so many turns.
TURNS_PER_GROUP = 16


def check(peers: Peers, device: torch.device, memory_budget_bytes: int) -> Result:
    """One detection, on all ranks at once."""
    turn = peers.turns = max(peers.gather("hccs/turn", peers.turns).values()) + 1
    peers.find_local()
    to, sources = links.partners(peers.rank, peers.world, peers.local, turn - 1)
    # Partners on other nodes change with each turn, and a device has memory only for those of one turn.
    afresh = len(peers.local) < peers.world and (peers.holds_device_memory or turn % TURNS_PER_GROUP == 0)
    peers.connect("hccs", device, partners=max(len(to), len(sources)), afresh=afresh)

    # All that can fail on one rank comes first, so that no other is left waiting in a transfer.
    trouble, transport_device = "", peers.transport_device
    try:
        with devices.selected(transport_device):
            _require_memory(transport_device, len(to) + len(sources), memory_budget_bytes)
            base = _base(turn).to(transport_device)
            send = {peer: _payload(base, peers.rank, peer) for peer in to}
            receive = {peer: torch.zeros_like(base) for peer in sources}
            term = base // (2 * peers.world)  # so that the sum cannot overflow
            total = term + peers.rank % 256
    except Exception as error:
        trouble = explain(error)
    peers.agree("hccs/prepared", trouble)

    seen: dict[str, Any] = {}
    try:
        with devices.selected(transport_device):
            peers.all_reduce(total)
            peers.exchange(send, receive)
            for peer, got in receive.items():
                if not torch.equal(got, expected := _payload(base, peer, peers.rank)):
                    seen.setdefault("from", {})[peer] = difference(got, expected)
            rounds, rest = divmod(peers.world, 256)
            if not torch.equal(total, term * peers.world + rounds * sum(range(256)) + sum(range(rest))):
                seen["wrong_sum"] = True
    except Exception as error:
        seen["error"] = explain(error)

    result = _judge(peers, peers.gather("hccs/seen", seen))
    result.evidence |= {"links_tested": len(to) + len(sources), "partners": sorted({*to, *sources})}
    if device.type == "npu" and result.verdict == "pass" and not result.sdc_elsewhere:
        with devices.selected(device):
            return ascend.add_vendor_check(result, device, "hccs")
    return result


def check_copies(local: Sequence[torch.device]) -> Result:
    """Outside a job: copy between each pair of this process's devices. Their places stand for ranks."""
    if len(local) < 2:
        raise CannotJudge("this node has one device, and so no link")
    base = _base(int.from_bytes(os.urandom(4), "big"))
    pairs = list(itertools.permutations(range(len(local)), 2))
    bad = []
    for sender, receiver in pairs:
        payload = _payload(base, sender, receiver)
        if not torch.equal(payload.to(local[sender]).to(local[receiver], copy=True).cpu(), payload):
            bad.append((sender, receiver))
    evidence: dict[str, Any] = {"links_tested": len(pairs)}
    if not bad:
        return Result("pass", evidence=evidence)
    named = links.culprit(bad)
    reason = "data changed on the way " + ", ".join(f"{local[a]}->{local[b]}" for a, b in bad[:8])
    reason += "" if named is None else f", which points to {local[named]}"
    return Result("sdc", reason, evidence | {"bad_links": bad})


def _judge(peers: Peers, reports: dict[int, dict[str, Any]]) -> Result:
    bad = {
        (int(peer), rank): how for rank, seen in reports.items() for peer, how in seen.get("from", {}).items()
    }
    wrong_sums = [rank for rank, seen in reports.items() if "wrong_sum" in seen]
    errors = [f"rank {rank}: {seen['error']}" for rank, seen in reports.items() if "error" in seen]
    if errors:  # what arrived from a transfer that broke off proves nothing
        return Result("inconclusive", "; ".join(errors[:3]))
    result = links.judge(peers.rank, peers.world, bad, wrong_sums)
    if bad:
        result.evidence |= bad[min(bad)]
    return result


def _require_memory(device: torch.device, payloads: int, budget: int) -> None:
    needed = (payloads + 6) * PAYLOAD_WORDS * 4
    if needed > min(budget, devices.free_bytes(device) // 2):
        raise CannotJudge(f"too little memory: the check needs {needed} bytes")


def _base(seed: int) -> Tensor:
    """The same on every rank, because it is drawn on the CPU. Its second half is the first, inverted."""
    half = random_words(PAYLOAD_WORDS // 2, torch.int32, torch.Generator("cpu").manual_seed(seed))
    return torch.cat([half, ~half])


def _payload(base: Tensor, sender: int, receiver: int) -> Tensor:
    """Different on each link, so that one delivered to the wrong rank shows."""
    return base ^ ((sender * 0x9E3779B1 + receiver * 0x85EBCA77) & 0x7FFFFFFF)
