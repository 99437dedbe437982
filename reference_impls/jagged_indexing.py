"""Picking elements of jagged tensors by index or by mask."""

from collections.abc import Sequence

import torch
from torch import Tensor

from reference_impls.components import Components
from reference_impls.jagged_pointwise import broadcast_part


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
    return Components(c.masked_select(broadcast_part(mask, index, x)) for index, c in enumerate(x))
