"""Matrix products with jagged operands: one dense product per component."""

import torch
from torch import Tensor

from reference_impls.components import Components


def linear(x: Components, weight: Tensor, bias: Tensor | None = None) -> Components:
    if x.ragged_dim == x.ndim - 1:
        raise ValueError("the features are ragged")
    if bias is not None and bias.shape != weight.shape[:-1]:
        raise ValueError("the bias needs one element per output feature")
    products = (component @ weight.t() for component in x)
    return x.like(product if bias is None else product + bias for product in products)


def _parts(operand: Components | Tensor, jagged: Components) -> list[Tensor]:
    """What each component meets of an operand."""
    if isinstance(operand, Components):
        if operand.lengths != jagged.lengths:
            raise ValueError("the operands are not ragged alike")
        return operand
    if operand.dim() < jagged.ndim:
        return [operand] * len(jagged)
    return list(operand.expand(len(jagged), *operand.shape[1:]))


def matmul(left: Components | Tensor, right: Components | Tensor) -> Components | Tensor:
    jagged = next(each for each in (left, right) if isinstance(each, Components))
    sums_left = isinstance(left, Components) and left.ragged_dim == left.ndim - 1
    sums_right = isinstance(right, Components) and right.ragged_dim == right.ndim - 2
    if sums_left != sums_right:
        raise ValueError("a ragged dim can be summed only against another")
    products = [a @ b for a, b in zip(_parts(left, jagged), _parts(right, jagged), strict=True)]
    if sums_left:
        return torch.stack(products)
    if isinstance(left, Components) and isinstance(right, Components) and left.ragged_dim != right.ragged_dim:
        raise ValueError("the product would have two ragged dims")
    return Components(products, min(jagged.ragged_dim, products[0].dim()))


def bmm(left: Components | Tensor, right: Components | Tensor) -> Components | Tensor:
    if left.ndim != 3 or right.ndim != 3 or len(left) != len(right):
        raise ValueError("bmm takes two equally long batches of matrices")
    return matmul(left, right)
