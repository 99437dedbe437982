"""Reductions, softmax and normalization of jagged tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from reference_impls.components import Components

Function = Callable[..., Any]
Dims = int | Sequence[int] | None


def _all_rows(x: Components) -> Tensor:
    """A batch of one component that holds every component's rows."""
    return torch.cat(x, x.ragged_dim - 1).unsqueeze(0)


def _per_output(results: list[Any], join: Callable[[Any], Any]) -> Any:
    if isinstance(results[0], tuple):
        return tuple(join(output) for output in zip(*results, strict=True))
    return join(results)


def reduction(function: Function, *, identity: bool = True) -> Function:
    """Lifts a dense reduction. Without an identity, an empty component's result is undefined, and given as 0."""

    def reduce(x: Components, dim: Dims = None, keepdim: bool = False, **kwargs: Any) -> Any:
        if dim is None:
            whole = function(_all_rows(x), **kwargs)
            return whole.reshape([1] * x.ndim) if keepdim else whole
        dims = [x.wrap(each) for each in ([dim] if isinstance(dim, int) else dim)]
        if 0 in dims:
            if x.ragged_dim not in dims:
                raise ValueError("components of different lengths can't be combined row by row")
            return function(_all_rows(x), dims, keepdim=keepdim, **kwargs)
        inner: Any = dims[0] - 1 if isinstance(dim, int) else [each - 1 for each in dims]
        if x.ragged_dim in dims:
            parts = (
                x if identity else [c if length else _zero_row(c, x) for c, length in zip(x, x.lengths, strict=True)]
            )
            return _per_output([function(c, inner, keepdim=keepdim, **kwargs) for c in parts], torch.stack)
        ragged_dim = x.ragged_dim if keepdim else x.ragged_dim - sum(each < x.ragged_dim for each in dims)
        results = [function(c, inner, keepdim=keepdim, **kwargs) for c in x]
        return _per_output(results, lambda parts: Components(parts, ragged_dim))

    return reduce


def _zero_row(empty: Tensor, x: Components) -> Tensor:
    return empty.sum(x.ragged_dim - 1, keepdim=True).to(empty.dtype)


def reduces_ragged_only(x: Components, dim: Dims) -> bool:
    dims = [] if dim is None else [x.wrap(each) for each in ([dim] if isinstance(dim, int) else dim)]
    return x.ragged_dim in dims and 0 not in dims


def defined_part(result: Any, x: Components, dim: Dims = None, keepdim: bool = False) -> Any:
    """An extreme, without the results for empty components."""
    if not reduces_ragged_only(x, dim) or all(x.lengths):
        return result
    return result[[index for index, length in enumerate(x.lengths) if length]]


def indexed_values(indices: Any, x: Components, dim: int | None = None, keepdim: bool = False) -> Any:
    """The values that an argmax points at, and whether it points into the tensor. Any tied index gives the same."""
    if dim is None:
        return _take(
            _all_rows(x).flatten() if x.ragged_dim == 1 else torch.cat([c.flatten() for c in x]), 0, indices.reshape(1)
        )
    inner = x.inner(dim)
    found = [
        _take(c, inner, index if keepdim else index.unsqueeze(inner))
        for c, index in zip(x, indices, strict=True)
        if c.shape[inner]
    ]
    return found


def _take(tensor: Tensor, dim: int, index: Tensor) -> list[Tensor]:
    in_range = index.clamp(0, tensor.shape[dim] - 1)
    return [tensor.detach().gather(dim, in_range), in_range == index]


def extreme_and_index(result: Any, x: Components, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return result
    return [defined_part(result[0], x, dim), indexed_values(result[1], x, dim, keepdim)]


def extreme_and_first_index(result: Any, x: Components, dim: int | None = None, keepdim: bool = False) -> Any:
    """As `extreme_and_index`, where the index has to be the reference's own: the first of those that tie."""
    return result if dim is None else [defined_part(each, x, dim) for each in result]


def softmax(x: Components, dim: int, dtype: torch.dtype | None = None) -> Components:
    return x.like(c.softmax(x.inner(dim), dtype=dtype) for c in x)


def log_softmax(x: Components, dim: int, dtype: torch.dtype | None = None) -> Components:
    return x.like(c.log_softmax(x.inner(dim), dtype=dtype) for c in x)


def softmin(x: Components, dim: int, dtype: torch.dtype | None = None) -> Components:
    return softmax(x.like(-c for c in x), dim, dtype)


def normalization(function: Function) -> Function:
    """In `shape`, -1 is the ragged size. Weight and bias then cover the dims after it, and repeat over the rows."""

    def normalize(x: Components, shape: Sequence[int], *args: Any, **kwargs: Any) -> Components:
        if len(shape) >= x.ndim - x.ragged_dim and shape[x.ragged_dim - x.ndim] != -1:
            raise ValueError("the ragged dim has no fixed size")
        return x.like(one(c, shape, *args, **kwargs) for c in x)

    def one(component: Tensor, shape: Sequence[int], *args: Any, **kwargs: Any) -> Tensor:
        if shape[0] != -1:
            return function(component, shape, *args, **kwargs)
        sizes = component.shape[-len(shape) :]
        repeated = {name: value.expand(sizes) if isinstance(value, Tensor) else value for name, value in kwargs.items()}
        return function(component, sizes, *args, **repeated)

    return normalize


layer_norm = normalization(F.layer_norm)
rms_norm = normalization(F.rms_norm)


def native_layer_norm(x: Components, shape: Sequence[int], eps: float = 1e-5) -> tuple[Components, Tensor, Tensor]:
    """Also the mean and the reciprocal standard deviation: of each row, or over the ragged dim of each component."""
    parts = [c[None] for c in x] if shape[0] == -1 else x
    variances, means = zip(
        *(torch.var_mean(c, list(range(-len(shape), 0)), correction=0, keepdim=True) for c in parts), strict=True
    )
    return layer_norm(x, shape, eps=eps), torch.cat(means), (torch.cat(variances) + eps).rsqrt()
