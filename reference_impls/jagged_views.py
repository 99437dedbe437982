"""Views of jagged tensors: the dense view of each component, and where that leaves the ragged dim."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from reference_impls.components import Components
from reference_impls.jagged_pointwise import broadcast_part

RAGGED = "ragged"  # in a list of sizes, the operand's ragged size, which only the built tensor knows
Sizes = Sequence[int | str]


def _before_ragged(x: Components, inner: int) -> bool:
    return inner + 1 < x.ragged_dim


def detach(x: Components) -> Components:
    return x.like(c.detach() for c in x)


def select(x: Components, dim: int, index: int) -> Components | Tensor:
    if x.wrap(dim) == 0:
        return x[index]
    selected = [c.select(x.inner(dim), index) for c in x]
    if x.wrap(dim) == x.ragged_dim:
        return torch.stack(selected)
    return Components(selected, x.ragged_dim - _before_ragged(x, x.inner(dim)))


def narrow(x: Components, dim: int, start: int, length: int) -> Components:
    if x.wrap(dim) == 0:
        return x.like(x[index] for index in torch.arange(len(x)).narrow(0, start, length).tolist())
    return x.like(c.narrow(x.inner(dim), start, length) for c in x)


def sliced(x: Components, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Components:
    if x.wrap(dim) == 0:
        return x.like(x[start:end:step])
    return x.like(c[(*[slice(None)] * x.inner(dim), slice(start, end, step))] for c in x)


def squeeze(x: Components, dim: int) -> Components | Tensor:
    if x.wrap(dim) == x.ragged_dim:
        raise ValueError("only some components may have one row")
    return select(x, dim, 0) if x[0].shape[x.inner(dim)] == 1 else x


def unsqueeze(x: Components, dim: int) -> Components:
    inner = x.inner(dim, extra=1)
    return Components((c.unsqueeze(inner) for c in x), x.ragged_dim + (inner < x.ragged_dim))


def permute(x: Components, dims: Sequence[int]) -> Components:
    order = [x.wrap(dim) for dim in dims]
    if order[0] != 0:
        raise ValueError("the batch dim has to stay in front")
    return Components([c.permute([dim - 1 for dim in order[1:]]) for c in x], order.index(x.ragged_dim))


def transpose(x: Components, dim0: int, dim1: int) -> Components:
    order = list(range(x.ndim))
    order[x.wrap(dim0)], order[x.wrap(dim1)] = x.wrap(dim1), x.wrap(dim0)
    return permute(x, order)


def flatten(x: Components, start_dim: int, end_dim: int) -> Components:
    start, end = x.inner(start_dim), x.inner(end_dim)
    merged_away = min(max(x.ragged_dim - 1 - start, 0), end - start)
    return Components([c.flatten(start, end) for c in x], x.ragged_dim - merged_away)


def unflatten(x: Components, dim: int, sizes: Sequence[int]) -> Components:
    inner = x.inner(dim)
    added = (len(sizes) - 1) * _before_ragged(x, inner)
    return Components([c.unflatten(inner, sizes) for c in x], x.ragged_dim + added)


def _component_sizes(x: Components, sizes: Sizes, length: int) -> list[int]:
    if sizes[0] not in (len(x), -1) or len(sizes) <= x.ragged_dim or sizes[x.ragged_dim] not in (RAGGED, -1):
        raise ValueError("the batch and the ragged size have to stay")
    return [length if dim == x.ragged_dim else int(sizes[dim]) for dim in range(1, len(sizes))]


def reshape(x: Components, sizes: Sizes) -> Components:
    """An empty component can't tell what -1 stands for, so a single row settles that."""
    row = [1 if dim == x.ragged_dim - 1 else size for dim, size in enumerate(x[0].shape)]
    settled = [len(x), *torch.empty(row).reshape(_component_sizes(x, sizes, 1)).shape]
    settled[x.ragged_dim] = -1
    return x.like(c.reshape(_component_sizes(x, settled, n)) for c, n in zip(x, x.lengths, strict=True))


def expand(x: Components, sizes: Sizes) -> Components:
    if len(sizes) != x.ndim:
        raise ValueError("nothing can come before the batch dim")
    return x.like(c.expand(_component_sizes(x, sizes, n)) for c, n in zip(x, x.lengths, strict=True))


def expand_as(x: Components | Tensor, other: Components) -> Components:
    return other.like(broadcast_part(x, index, other).expand_as(c) for index, c in enumerate(other))


def broadcast_tensors(*operands: Components | Tensor) -> list[Components]:
    first = next(each for each in operands if isinstance(each, Components))
    rows = [
        torch.broadcast_tensors(*(broadcast_part(x, index, first) for x in operands)) for index in range(len(first))
    ]
    return [first.like(column) for column in zip(*rows, strict=True)]


def size(x: Components) -> tuple[int, int, list[int]]:
    """The number of dims, the number of elements, and every size but the ragged one."""
    regular = [size for dim, size in enumerate(x[0].shape, 1) if dim != x.ragged_dim]
    return x.ndim, sum(x.lengths) * math.prod(regular), [len(x), *regular]


def is_same_size(x: Components, other: Components) -> bool:
    return x.ragged_dim == other.ragged_dim and [c.shape for c in x] == [c.shape for c in other]
