"""The gradient buckets of DistributedDataParallel. Without these parts a resume works, and is not exact."""

from typing import Any

import torch

from . import private

_PART = "the methods of DDP's reducer"


def parameters(wrapper: Any) -> list[tuple[torch.Tensor, bool]]:
    """The parameters that DDP reduces, each with whether its gradient is sparse."""
    with private(_PART):
        build = getattr(wrapper, "_build_params_for_reducer", None) or wrapper._build_parameters_for_reducer
        return list(zip(*build(), strict=True))


def has_rebuilt_buckets(wrapper: Any) -> bool:
    """Whether the buckets have their final layout."""
    with private(_PART):
        return bool(wrapper._has_rebuilt_buckets)


def rebuild_buckets(wrapper: Any) -> bool:
    """Rebuild them now, as the next forward pass would. Returns `has_rebuilt_buckets`."""
    with private(_PART):
        wrapper._has_rebuilt_buckets |= wrapper.reducer._rebuild_buckets()
    return has_rebuilt_buckets(wrapper)


def bucket_order(wrapper: Any) -> list[int]:
    """Indices into `parameters(wrapper)`, in the order of the buckets."""
    numbers = {id(parameter): n for n, (parameter, _) in enumerate(parameters(wrapper))}
    with private(_PART):
        buckets = wrapper.reducer._get_zeros_like_grad_buckets()
        return [numbers[id(parameter)] for bucket in buckets for parameter in bucket.parameters()]


def set_bucket_order(wrapper: Any, order: list[int]) -> None:
    """Run one backward pass of zeros, whose gradients come in this order. It is a collective."""

    def touch(parameter: torch.Tensor, sparse: bool) -> torch.Tensor:
        if not sparse:
            return parameter.sum()
        first = torch.zeros(1, dtype=torch.long, device=parameter.device)
        return torch.nn.functional.embedding(first, parameter, sparse=True).sum()

    known = parameters(wrapper)
    with private(_PART):
        reducer = wrapper.reducer
        before_forward, before_backward = reducer.prepare_for_forward, reducer.prepare_for_backward
    ordered = [known[number] for number in order]
    before = [parameter.grad for parameter, _ in ordered]
    with torch.enable_grad():
        before_forward()
        sums = [touch(*each) for each in reversed(ordered)]  # autograd runs the newest node first
        with private(_PART):
            before_backward([])
        torch.autograd.backward(sums, [torch.zeros_like(total) for total in sums])
    for (parameter, _), gradient in zip(ordered, before, strict=True):
        parameter.grad = gradient
    rebuild_buckets(wrapper)
