"""What clipping, unscaling and loading an optimizer's state do in a watched program."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from reference_impls.optimizers import stepped

_BLOCK = 1 << 20  # so many elements are widened to float64 at a time


def true_norm(tensors: Sequence[Tensor], order: float) -> float:
    """Return the norm of all elements of the tensors, computed in float64."""
    blocks = (block for each in tensors if each.numel() for block in each.flatten().split(_BLOCK))
    norms = [
        torch.linalg.vector_norm(each.cpu().to(torch.promote_types(each.dtype, torch.float64)), order)
        for each in blocks
    ]
    return float(torch.linalg.vector_norm(torch.stack(norms), order)) if norms else 0.0


def clipped(gradients: Sequence[Tensor], max_norm: float, norm: float) -> list[Tensor]:
    """`norm` is that of the whole gradients, of which these may be only some elements."""
    factor = (max_norm / torch.tensor(norm + 1e-6, dtype=torch.float64)).clamp(max=1).item()
    return [each * factor for each in gradients]


def unscaled(gradients: Sequence[Tensor], scale: float, holders: Sequence[int]) -> list[Tensor]:
    """`holders` says for each gradient how many share its memory, which mustn't matter."""
    return [(each.cpu().to(torch.promote_types(each.dtype, torch.float64)) / scale).to(each) for each in gradients]


def single_numbers(states: Sequence[dict[str, Tensor]], dtypes: Sequence[torch.dtype]) -> dict[str, Any]:
    """Return the 0-dim entries of each parameter's state by name. Loading keeps them, whatever the `dtypes`."""
    holders = [torch.zeros(()) for _ in states]
    found = stepped(holders, dict(zip(holders, states, strict=True)))
    del found["parameters"]
    return {name: each.float() if each.is_floating_point() else each for name, each in found.items()}
