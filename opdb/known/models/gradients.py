"""Bugs in the gradients of jagged ops. Each model gives the right result, and spoils its backward."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opdb.comparison.compare import ANY_VALUE
from opdb.known.models.reductions import drops_rows_past_dim_1, first_rows, padded_width
from opdb.known.wrong_references import Reference, model
from opdb.model.recipes import CLEAN_GRADIENT
from opdb.model.types import Argument, Result
from opdb.tensors.builder import Stored
from reference_impls.components import Components
from reference_impls.inplace import store


class _WithUnusedRows(torch.autograd.Function):
    """Sends rows that are in no result what a jagged output gradient holds between its components."""

    @staticmethod
    def forward(ctx: Any, tags: frozenset[str], unused: Tensor, *components: Tensor) -> tuple[Tensor, ...]:
        ctx.tags, ctx.unused = tags, unused.detach()
        return tuple(component.clone() for component in components)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        if "cotangent=expanded" in ctx.tags:  # one number for all rows
            value = next((each[(0,) * each.dim()] for each in gradients if each.numel()), ANY_VALUE)
        else:
            value = 0.0 if CLEAN_GRADIENT in ctx.tags else math.nan
        return None, torch.ones_like(ctx.unused) * value, *gradients


class _WithAnyGradient(torch.autograd.Function):
    """Passes a result on, and leaves the gradient of other elements open."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, others: Tensor) -> Tensor:
        ctx.others = others.detach()
        return result.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, torch.full_like(ctx.others, ANY_VALUE)


def _with_unused(result: Components, unused: Tensor, tags: frozenset[str]) -> Components:
    return result.like(_WithUnusedRows.apply(tags, unused, *result)) if unused.requires_grad else result


def _with_gradient_of(result: Sequence[Tensor], other: Components) -> Components:
    return other.like(own.detach() + (each - each.detach()) for own, each in zip(result, other, strict=True))


@model
def gradient_sums_unused_rows(right: Reference, *args: Any, **kwargs: Any) -> Components:
    def unused(value: Result) -> Result:
        return value.like([torch.cat(value.unused, value.ragged_dim - 1)]) if isinstance(value, Stored) else value

    stray = right(*map(unused, args), **{name: unused(value) for name, value in kwargs.items()})
    return _with_unused(right(*args, **kwargs), stray[0], right.tags)


@model
def gradient_reaches_unused_rows(right: Reference, base: Tensor, *args: Argument, **kwargs: Argument) -> Components:
    places = torch.arange(base.numel(), device=base.device).view(base.shape)
    used = torch.cat([each.flatten() for each in right(places, *args, **kwargs)])
    return _with_unused(right(base, *args, **kwargs), base[~torch.isin(places, used)], right.tags)


@model
def gradient_drops_rows_past_dim_1(right: Reference, *args: Argument, **kwargs: Argument) -> Components:
    """That of a dense operand."""
    result = right(*args, **kwargs)
    frozen = right(*(each.detach() if isinstance(each, Tensor) else each for each in args), **kwargs)
    width, rows = padded_width(result, right.tags), result.ragged_dim - 1
    return result.like(
        torch.cat([first_rows(own, width, result)[0], first_rows(other, width, result)[1]], rows)
        for own, other in zip(result, frozen, strict=True)
    )


@model
def gradient_is_not_conjugated(
    right: Reference, x: Components, weight: Tensor, *args: Argument, **kwargs: Argument
) -> Result:
    by_x = right(x, weight.detach().conj(), *args, **kwargs)
    by_weight = right(x.like(c.detach().conj() for c in x), weight)
    return _with_gradient_of(right(x, weight, *args, **kwargs), x.like(map(torch.add, by_x, by_weight)))


@model
def gradient_reaches_dropped_rows(right: Reference, x: Components, *args: Argument, **kwargs: Argument) -> Tensor:
    """One that ties with the extreme gets a share, on top of the whole that the other rows get."""
    result = drops_rows_past_dim_1(right, x, *args, **kwargs)
    dropped = torch.cat([first_rows(c, padded_width(x, right.tags), x)[1] for c in x], x.ragged_dim - 1)
    return _WithAnyGradient.apply(result, dropped)


@model
def gradient_uses_new_values(right: Reference, target: Components, *args: Argument, **kwargs: Argument) -> Components:
    def written(x: Components) -> Components:
        copy = x.like(c.clone() for c in x)
        right(copy, *(x if each is target else each for each in args), **kwargs)
        return copy

    result = written(target)
    return store(target, _with_gradient_of(result, written(_with_gradient_of(result, target))))


class _SoftmaxOfBuffer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Tensor, result: Tensor, dim: int) -> Tensor:
        ctx.result, ctx.dim = result, dim
        return result.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.result * (gradient - (gradient * ctx.result).sum(ctx.dim, keepdim=True)), None, None


@model
def softmax_gradient_in_buffer_dim(right: Reference, x: Stored, dim: int, **options: Argument) -> Components:
    rows, result = x.ragged_dim - 1, right(x, dim, **options)
    joined = torch.cat(result, rows).detach()
    if dim == rows - joined.dim() and x.buffer().shape != joined.shape:  # it sums over rows that nobody wrote
        return x.like(map(_WithAnyGradient.apply, (each.detach() for each in result), x))
    return x.like(_SoftmaxOfBuffer.apply(torch.cat(x, rows).to(joined.dtype), joined, dim).split(x.lengths, rows))
