"""Picking elements of jagged tensors by index or by mask."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from reference_impls.components import Components
from reference_impls.jagged_pointwise import broadcast_part, pointwise
from reference_impls.jagged_views import select, sliced, unsqueeze


def index_put(x: Components, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False) -> Components:
    """Each component takes the entries whose first index names it."""
    columns = [column.cpu().long() for column in torch.broadcast_tensors(*indices)]
    if len(columns) > x.ndim:
        raise IndexError("more indices than dims")
    results = []
    owners = torch.arange(len(x))[columns[0]]
    for index, component in enumerate(x):
        mine = owners == index
        inner = [column[mine] for column in columns[1:]]
        # Checked here, since on a GPU the dense op would answer with a device-side assert.
        if any(
            ((column < -size) | (column >= size)).any() for column, size in zip(inner, component.shape, strict=False)
        ):
            raise IndexError(f"an index is outside component {index}")
        source = values.expand(*owners.shape, *component.shape[len(inner) :])[mine]
        where = [column.to(component.device) for column in (torch.zeros_like(owners[mine]), *inner)]
        results.append(component.unsqueeze(0).index_put(where, source, accumulate)[0])
    return x.like(results)


def masked_select(x: Components, mask: Components | Tensor) -> Components:
    return Components(pointwise(torch.masked_select)(x, mask))


def getitem(x: Components, index: tuple[Any, ...]) -> Any:
    """With integers, slices, None and an ellipsis. Its tensors are views of the components."""
    unnamed = x.ndim - sum(each is not None and each is not ... for each in index)
    steps = [step for each in index for step in ([slice(None)] * unnamed if each is ... else [each])]
    result: Any = x
    dim = 0
    for position, step in enumerate(steps):
        if isinstance(result, Tensor):
            return result[(*[slice(None)] * dim, *steps[position:])]
        if step is None:
            result = unsqueeze(result, dim)
        elif isinstance(step, slice):
            result = sliced(result, dim, step.start, step.stop, step.step or 1)
        else:
            result = select(result, dim, step)
        dim += not isinstance(step, int)
    return result


def setitem(x: Components, index: tuple[Any, ...], value: Any) -> None:
    target = getitem(x, index)
    if isinstance(target, Components):
        for number, component in enumerate(target):
            component[...] = broadcast_part(value, number, target)
    elif isinstance(index[0], int):
        target[...] = value
    else:
        raise ValueError("a row of every component is no view")
