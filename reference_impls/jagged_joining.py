"""Joining jagged tensors, and cutting one into pieces."""

from collections.abc import Sequence

import torch
from torch import Tensor

from reference_impls.components import Components


def _rows(operands: Sequence[Components]) -> list[tuple[Tensor, ...]]:
    """The first component of each operand, then the second of each, and so on."""
    if len({(operand.ndim, operand.ragged_dim) for operand in operands}) > 1:
        raise ValueError("the operands are ragged in different dims")
    return list(zip(*operands, strict=True))


def cat(tensors: Sequence[Components | Tensor], dim: int = 0) -> Components:
    first = next(each for each in tensors if isinstance(each, Components))
    operands = [x if isinstance(x, Components) else first.like(x.expand_as(c) for c in first) for x in tensors]
    if first.wrap(dim) == 0:
        components = [component for operand in operands for component in operand]
        lengths = [length for operand in operands for length in operand.lengths]
        return first.like(torch.cat(components, first.ragged_dim - 1).split(lengths, first.ragged_dim - 1))
    return first.like(torch.cat(row, first.inner(dim)) for row in _rows(operands))


def stack(tensors: Sequence[Components], dim: int = 0) -> Components:
    first = tensors[0]
    inner = first.inner(dim, extra=1)
    ragged_dim = first.ragged_dim + (inner < first.ragged_dim)
    return Components((torch.stack(row, inner) for row in _rows(tensors)), ragged_dim)


def split(x: Components, sizes: int | list[int], dim: int = 0) -> list[Components]:
    if x.wrap(dim) == x.ragged_dim:
        raise ValueError("the components would give different pieces")
    if x.wrap(dim) == 0:
        return [x.like(x[index] for index in piece.tolist()) for piece in torch.arange(len(x)).split(sizes)]
    return [x.like(piece) for piece in zip(*(c.split(sizes, x.inner(dim)) for c in x), strict=True)]


def chunk(x: Components, chunks: int, dim: int = 0) -> list[Components]:
    if chunks < 1:
        raise ValueError("there has to be a chunk")
    size = len(x) if x.wrap(dim) == 0 else x[0].shape[x.inner(dim)]
    return split(x, -(-size // chunks), dim)


def unbind(x: Components, dim: int = 0) -> list[Tensor]:
    if x.wrap(dim) != 0:
        raise ValueError("only the batch dim is taken apart")
    return list(x)


def values(x: Components) -> Tensor:
    return torch.cat(list(x), x.ragged_dim - 1)
