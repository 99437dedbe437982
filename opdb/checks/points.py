"""The operands that need gradients as one vector, along which a sample can be moved."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from opdb.comparison.structure import leaves
from opdb.tensors.builder import Shift


def vector(value: Any) -> NDArray:
    """The elements of a result of dense tensors end to end, in float64 or complex128."""
    tensors = leaves(value)
    wide = torch.complex128 if any(each.is_complex() for each in tensors) else torch.float64
    return np.concatenate(
        [np.empty(0), *(each.detach().cpu().to(wide).flatten().numpy(force=True) for each in tensors)]
    )


def _pieces(elements: NDArray) -> Shift:
    """Hands out the elements in turn, each time as a tensor like the one that it is given."""
    start = 0

    def piece(like: torch.Tensor) -> torch.Tensor:
        nonlocal start
        own = elements[start : (start := start + like.numel())]
        return torch.tensor(own if like.is_complex() else own.real).to(like).view(like.shape)

    return piece


class Point:
    def __init__(self, operands: Any) -> None:
        self.operands = operands  # dense, and in the sample's dtypes
        self.elements = vector(operands)

    def moved_by(self, steps: NDArray) -> Shift:
        """For one `Builder`."""
        return _pieces(self.elements + steps)

    def rounded(self, steps: NDArray) -> NDArray:
        """The steps that the operands' own dtypes can take."""
        return vector(list(map(self.moved_by(steps), leaves(self.operands)))) - self.elements
