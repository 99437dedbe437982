"""The constructors of jagged tensors: which dense tensors become the components."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from reference_impls.components import Components
from reference_impls.jagged_padding import spans


def nested_tensor(
    tensors: Sequence[Tensor] | Tensor, layout: torch.layout, dtype: torch.dtype | None = None, device: Any = None
) -> Components:
    if isinstance(tensors, Components):
        return tensors.like(part.to(device, dtype) for part in tensors)
    parts = list(tensors)
    if len({(part.dtype, part.dim()) for part in parts}) != 1 or parts[0].dim() == 0:
        raise ValueError("the components need one dtype, and one number of dims above 0")
    ragged = [dim + 1 for dim in range(parts[0].dim()) if len({part.shape[dim] for part in parts}) > 1]
    if len(ragged) > 1:
        raise ValueError("only one dim can be ragged")
    return Components((part.to(device, dtype) for part in parts), *ragged)


def nested_tensor_from_jagged(
    values: Tensor, offsets: Tensor | None = None, lengths: Tensor | None = None, jagged_dim: int = 1, **hints: int
) -> Components:
    if not 1 <= jagged_dim <= values.dim():
        raise IndexError("the ragged dim is one of the buffer's")
    if offsets is None:
        if lengths is None:
            raise ValueError("the components need offsets or lengths")
        offsets = torch.tensor([0, *lengths.tolist()]).cumsum(0)
    bounds = spans(offsets)
    sizes = [end - start for start, end in bounds] if lengths is None else lengths.tolist()
    return Components(_rows(values, jagged_dim - 1, [start for start, _ in bounds], sizes), jagged_dim)


def _rows(tensor: Tensor, dim: int, starts: Sequence[int], sizes: Sequence[int]) -> Sequence[Tensor]:
    """`tensor.narrow(dim, start, size)` for each start and size.

    The gradient of each `narrow` is as large as the tensor, so runs that are in order are cut out in one step.
    """
    edges = [0, *(edge for start, size in zip(starts, sizes, strict=True) for edge in (start, start + size))]
    steps = [end - start for start, end in pairwise([*edges, tensor.shape[dim]])]
    if min(steps) < 0:
        return [tensor.narrow(dim, start, size) for start, size in zip(starts, sizes, strict=True)]
    return tensor.split_with_sizes(steps, dim)[1::2]


def narrow(tensor: Tensor, dim: int, start: int | Tensor, length: int | Tensor, layout: torch.layout) -> Components:
    if dim == 0:
        raise ValueError("the batch dim can't be ragged")
    starts, lengths = (torch.as_tensor(each).expand(len(tensor)).tolist() for each in (start, length))
    return Components((row.narrow(dim - 1, *span) for row, *span in zip(tensor, starts, lengths, strict=True)), dim)


def masked_select(tensor: Tensor, mask: Tensor) -> Components:
    """Each run along the last dim becomes a component."""
    rows, masks = (each.unsqueeze(0).flatten(0, -2) for each in (tensor, mask.expand(tensor.shape)))
    return Components(row.masked_select(chosen) for row, chosen in zip(rows, masks, strict=True))


def unchanged(x: Components, *how: Any) -> Components:
    return x


def inference_mode(x: Components, made_inside: bool, called_inside: bool, method: str, *args: Any) -> Any:
    results = [getattr(component, method)(*args) for component in x]
    return [x.like(parts) for parts in zip(*results, strict=True)] if isinstance(results[0], tuple) else x.like(results)


def in_shared_memory(x: Components, way: str) -> tuple[Components, bool]:
    return x, True
