"""References under another library's conventions. Each takes the reference, and the value that the convention gives."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from reference_impls.components import Components
from reference_impls.jagged_reductions import Dims, reduces_ragged_only

Function = Callable[..., Any]


def in_dtype(value: float, like: Tensor) -> Any:
    """An integer's infinity is the end of its range."""
    if like.is_floating_point() or like.is_complex() or math.isfinite(value):
        return value
    if like.dtype == torch.bool:
        return value > 0
    return torch.iinfo(like.dtype).max if value > 0 else torch.iinfo(like.dtype).min


def with_empty(reduce: Function, value: float) -> Function:
    """What an empty component reduces to. An index that goes with it stays undefined."""

    def reference(x: Components, dim: Dims = None, *args: Any, **kwargs: Any) -> Any:
        result = reduce(x, dim, *args, **kwargs)
        if not reduces_ragged_only(x, dim):
            return result
        values, *indices = result if isinstance(result, tuple) else (result,)
        is_empty = values.new_tensor(x.lengths, dtype=torch.int64).view(-1, *[1] * (values.dim() - 1)) == 0
        values = values.masked_fill(is_empty, in_dtype(value, values))
        return (values, *indices) if indices else values

    return reference


def with_empty_observed(observe: Function | None) -> Function | None:
    """The rows of the empty components are compared too."""
    if observe is None:
        return None
    return lambda result, *args, **kwargs: [
        observe(result, *args, **kwargs),
        result[0] if isinstance(result, tuple | list) and not isinstance(result, Components) else result,
    ]


def with_masked(softmax: Function, value: float) -> Function:
    """What a slice of nothing but minus infinity gives."""

    def reference(x: Components, dim: int, *args: Any, **kwargs: Any) -> Components:
        masks = [(c == -math.inf).all(x.inner(dim), keepdim=True) for c in x]
        result = softmax(x.like(c.masked_fill(mask, 0) for c, mask in zip(x, masks, strict=True)), dim, *args, **kwargs)
        return x.like(c.masked_fill(mask, value) for c, mask in zip(result, masks, strict=True))

    return reference


def without_infinite_slices(result: Components, x: Components, dim: int, *_: Any, **__: Any) -> Components:
    """A kernel that guards against an infinite maximum has no NaN to spread over a slice with plus infinity in it."""
    pairs = zip(result, x, strict=True)
    return x.like(
        own.masked_fill((c == math.inf).any(x.inner(dim), keepdim=True).to(own.device), 0) for own, c in pairs
    )
