"""Bugs of the reductions and normalizations of jagged tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opdb.comparison.compare import ANY_VALUE
from opdb.known.wrong_references import Reference, model
from opdb.model.types import Argument, Result
from opdb.tensors.builder import Stored
from reference_impls.components import Components

_HIGHEST_EXACT_INTEGER = 2**53 - 1  # up to here, a float64 holds every integer


@model
def reduces_unused_rows(right: Reference, x: Stored, *args: Argument, **kwargs: Argument) -> Result:
    return right(x.like([x.buffer()]), *args, **kwargs)


@model
def reduces_every_dim(right: Reference, x: Components, dim: Argument, *args: Argument, **kwargs: Argument) -> Result:
    return right(x, None, *args, **kwargs)


def padded_width(x: Components, tags: frozenset[str]) -> int:
    """What PyTorch pads to: the longest length if that is cached, and else the size of the buffer's first dim."""
    if "cached-max" in tags:
        return max(x.lengths)
    if x.ragged_dim != 1:
        return len(x[0])
    return x.recipe.ragged.offsets[-1] if isinstance(x, Stored) else sum(x.lengths)


def first_rows(component: Tensor, count: int, x: Components) -> tuple[Tensor, Tensor]:
    """Those, and the rest."""
    head, tail = component.tensor_split([count], x.ragged_dim - 1)
    return head, tail


@model
def drops_rows_past_dim_1(right: Reference, x: Components, *args: Argument, **kwargs: Argument) -> Result:
    width = padded_width(x, right.tags)
    return right(x.like(first_rows(c, width, x)[0] for c in x), *args, **kwargs)


@model
def zeroes_rows_past_dim_1(right: Reference, x: Components, *args: Argument, **kwargs: Argument) -> Result:
    parts = (first_rows(c, padded_width(x, right.tags), x) for c in x)
    zeroed = (torch.cat([head, torch.zeros_like(tail)], x.ragged_dim - 1) for head, tail in parts)
    return right(x.like(zeroed), *args, **kwargs)


def _padded_with(value: float, x: Components, tags: frozenset[str]) -> Components:
    rows, width = x.ragged_dim - 1, padded_width(x, tags)
    padding = torch.full_like(x[0].sum(rows, keepdim=True), value, dtype=x[0].dtype)
    return x.like(torch.cat([c, padding], rows) if c.shape[rows] < width else c for c in x)


@model
def pads_with_lowest_float(right: Reference, x: Components, *args: Argument, **kwargs: Argument) -> Result:
    return right(_padded_with(torch.finfo(x[0].dtype).min, x, right.tags), *args, **kwargs)


@model
def pads_with_highest_float(right: Reference, x: Components, *args: Argument, **kwargs: Argument) -> Result:
    return right(_padded_with(torch.finfo(x[0].dtype).max, x, right.tags), *args, **kwargs)


@model
def pads_with_lowest_exact_integer(right: Reference, x: Components, *args: Argument, **kwargs: Argument) -> Result:
    return right(_padded_with(-_HIGHEST_EXACT_INTEGER, x, right.tags), *args, **kwargs)


@model
def pads_with_highest_exact_integer(right: Reference, x: Components, *args: Argument, **kwargs: Argument) -> Result:
    return right(_padded_with(_HIGHEST_EXACT_INTEGER, x, right.tags), *args, **kwargs)


@model
def pads_with_true(right: Reference, x: Components, *args: Argument, **kwargs: Argument) -> Result:
    return right(_padded_with(True, x, right.tags), *args, **kwargs)


@model
def mean_rounds_its_sum(right: Reference, x: Components, *args: Argument, **kwargs: Argument) -> Tensor:
    mean = right(x.like(c.double() for c in x), *args, **kwargs)
    lengths = mean.new_tensor(x.lengths).view(-1, *[1] * (mean.dim() - 1))
    return ((mean * lengths).to(x[0].dtype) / lengths.to(x[0].dtype)).to(x[0].dtype)


@model
def ignores_weight_and_bias(right: Reference, x: Components, shape: Sequence[int], **options: Argument) -> Result:
    return right(x, shape, **{name: value for name, value in options.items() if name not in ("weight", "bias")})


@model
def wrong_where_half_sums_overflow(right: Reference, x: Components, *args: Argument, **kwargs: Argument) -> Components:
    def overflows(c: Tensor) -> Tensor:
        sums = torch.stack([c.sum(), (c - c.mean()).square().sum()])
        return sums.abs().max() > 0.99 * torch.finfo(torch.float16).max  # its terms are rounded too

    results = zip(right(x, *args, **kwargs), x, strict=True)
    return x.like(result.masked_fill(overflows(c.detach().double()), ANY_VALUE) for result, c in results)


@model
def takes_dim_1_for_ragged(right: Reference, x: Stored, shape: Sequence[int], **options: Argument) -> Result:
    """It gives a result only where dim 1 is as long as all components together."""
    pieces = Components(x.buffer().split(x.lengths))
    normalized = ignores_weight_and_bias(right, pieces, [-1, *pieces[0].shape[1:]], **options)
    return x.components_in(torch.cat(normalized))


@model
def gives_the_standard_deviation(right: Reference, x: Components, *args: Argument, **options: Argument) -> Result:
    """And both statistics have three dims, whatever the operand has."""
    normalized, mean, reciprocal = right(x, *args, **options)
    return normalized, mean.view(-1, 1, 1), reciprocal.reciprocal().view(-1, 1, 1)
