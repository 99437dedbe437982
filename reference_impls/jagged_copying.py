"""Copying, converting and comparing jagged tensors, and making tensors like them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from reference_impls.components import Components
from reference_impls.jagged_pointwise import broadcast_part


def each(function: Callable[..., Tensor]) -> Callable[..., Components]:
    """Lifts a dense function of one tensor. Its other arguments are not broadcast, and a component has no layout."""

    def over_components(x: Components, *args: Any, layout: object = None, **kwargs: Any) -> Components:
        return x.like(function(c, *args, **kwargs) for c in x)

    return over_components


def of_first(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Lifts a method that takes only the dtype and device of its tensor."""
    return lambda x, *args, **kwargs: function(x[0], *args, **kwargs)


def contiguous(x: Components) -> Components:
    rows = x.ragged_dim - 1
    return x.like(torch.cat(list(x), rows).contiguous().split(x.lengths, rows))


def with_packing(result: Components, *_: object) -> dict[str, Any]:
    """A result, and whether its components lie end to end in a row-major buffer."""
    packed = contiguous(result.like(c.detach() for c in result))

    def places(x: Components) -> list[tuple[int, list[int]]]:
        filled = [c for c in x if c.numel()]
        steps = [[step for step, size in zip(c.stride(), c.shape, strict=True) if size > 1] for c in filled]
        return [(int(c.storage_offset() - filled[0].storage_offset()), s) for c, s in zip(filled, steps, strict=True)]

    return {"values": result, "is packed": places(result) == places(packed)}


def copy_(target: Components, source: Components | Tensor) -> None:
    if isinstance(source, Components) and source.ragged_dim != target.ragged_dim:
        raise ValueError("the operands are ragged in different dims")
    for index, component in enumerate(target):
        component.copy_(broadcast_part(source, index, target))


def equal(x: Components, other: Components) -> bool:
    return len(x) == len(other) and all(map(torch.equal, x, other))


def metadata_only(*_: object, **__: object) -> None:
    """What is compared of a result whose values are anything."""
