"""Treats the operands that need gradients as one vector, so that a sample can be evaluated at nearby points.

Finite differences and the breaking of ties both need that.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from opdb.comparison.structure import leaves
from opdb.tensors.builder import Shift


def vector(value: Any) -> NDArray:
    """Return the elements of all dense tensors in `value` end to end, in float64 or complex128."""
    tensors = leaves(value)
    wide = torch.complex128 if any(each.is_complex() for each in tensors) else torch.float64
    return np.concatenate(
        [np.empty(0), *(each.detach().cpu().to(wide).flatten().numpy(force=True) for each in tensors)]
    )


def _pieces(elements: NDArray) -> Shift:
    """Return a function that takes a tensor, and gives the next unused `elements` in its shape and dtype."""
    start = 0

    def piece(like: torch.Tensor) -> torch.Tensor:
        nonlocal start
        own = elements[start : (start := start + like.numel())]
        return torch.tensor(own if like.is_complex() else own.real).to(like).view(like.shape)

    return piece


class Point:
    """The values of the operands that need gradients, as tensors and as one vector."""

    def __init__(self, operands: Any) -> None:
        self.operands = operands  # dense, and in the sample's dtypes
        self.elements = vector(operands)

    def moved_by(self, steps: NDArray) -> Shift:
        """Return the `shift` with which a `Builder` makes the operands plus `steps`. It can be used only once."""
        return _pieces(self.elements + steps)

    def rounded(self, steps: NDArray) -> NDArray:
        """Return the steps that are really taken, once the moved operands are rounded to their own dtypes."""
        return vector(list(map(self.moved_by(steps), leaves(self.operands)))) - self.elements
