"""Bugs in the results of jagged ops other than reductions."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from opdb.comparison.compare import ANY_VALUE
from opdb.known.models.reductions import padded_width
from opdb.known.wrong_references import Reference, model
from opdb.model.types import Argument, Result
from opdb.tensors.builder import Stored
from reference_impls.components import Components


@model
def operand_of_ones_has_no_dims(right: Reference, *args: Argument, **kwargs: Argument) -> Result:
    return right(*(each.squeeze() if isinstance(each, Tensor) else each for each in args), **kwargs)


@model
def operand_without_dims_promotes(right: Reference, *args: Argument) -> Result:
    return right(*(torch.atleast_1d(each) if isinstance(each, Tensor) else each for each in args))


@model
def leaves_the_target_alone(right: Reference, target: Tensor, *args: Argument, **kwargs: Argument) -> Tensor:
    return target.clone()


@model
def pads_to_the_buffer_size(right: Reference, x: Components, padding: float) -> Tensor:
    return ignores_regular_sizes(right, x, padding, [padded_width(x, right.tags)] * x.ndim)


@model
def ignores_regular_sizes(right: Reference, x: Components, padding: float, output_size: Sequence[int]) -> Tensor:
    size = [len(x), *x[0].shape]
    size[x.ragged_dim] = output_size[x.ragged_dim]
    return right(x, padding, size)


@model
def joins_buffers(right: Reference, tensors: Sequence[Stored], *args: Argument, **kwargs: Argument) -> Result:
    return right([tensors[0].components_in(each.buffer()) for each in tensors], *args, **kwargs)


@model
def copies_the_buffer(right: Reference, target: Stored, source: Stored) -> Result:
    return right(target, target.components_in(source.buffer().expand_as(target.buffer())))


@model
def indexes_the_buffer(
    right: Reference, x: Stored, indices: Sequence[Tensor], *args: Argument, **kwargs: Argument
) -> Result:
    batch, *inner = indices
    inner[x.ragged_dim - 1] = inner[x.ragged_dim - 1] + batch.new_tensor(x.recipe.ragged.offsets)[batch]
    [buffer] = right(x.like([x.buffer()]), [torch.zeros_like(batch), *inner], *args, **kwargs)
    return x.components_in(buffer)


def _with_holes(value: Any) -> Result:
    if not isinstance(value, Stored):
        return value
    return value.like(torch.cat(pair) for pair in zip(value, value.unused[1:], strict=True))


@model
def ignores_lengths(right: Reference, *args: Argument, **kwargs: Argument) -> Result:
    return right(*map(_with_holes, args), **{name: _with_holes(value) for name, value in kwargs.items()})


def _from_row_zero(value: Argument) -> Argument:
    return value.like([torch.cat([value.unused[0], value[0]]), *value[1:]]) if isinstance(value, Stored) else value


@model
def first_component_starts_at_row_zero(right: Reference, *args: Argument, **kwargs: Argument) -> Result:
    return right(*map(_from_row_zero, args), **{name: _from_row_zero(value) for name, value in kwargs.items()})


@model
def closes_the_gap(
    right: Reference, tensor: Tensor, dim: int, start: object, length: object, **options: Argument
) -> Components:
    starts = torch.as_tensor(start).cpu() + tensor.shape[1] * torch.arange(len(tensor))
    bounds = [*starts.tolist(), int(starts[-1]) + len(right(tensor, dim, start, length, **options)[-1])]
    return Components(tensor.flatten(0, 1)[first:end] for first, end in pairwise(bounds))


@model
def counts_unused_rows(right: Reference, x: Stored) -> Result:
    return right(x.like([torch.cat([x.unused[0], x[0]], x.ragged_dim - 1), *x[1:]]))


@model
def any_element_count(right: Reference, x: Components) -> Result:
    dims, _, sizes = right(x)
    return dims, int(ANY_VALUE), sizes


@model
def wrong_where_scores_are_nan(
    right: Reference, query: Components, key: Components, value: Any, **options: Argument
) -> Result:
    # With values of 0, only a NaN among a row's scores leaves a trace.
    traces = right(query, key, value.like(map(torch.zeros_like, value)), **options)
    results = zip(right(query, key, value, **options), traces, strict=True)
    return query.like(result.masked_fill(trace.isnan(), ANY_VALUE) for result, trace in results)


@model
def masks_from_the_end(right: Reference, query: Components, key: Components, *args: Any, **options: Any) -> Result:
    def last(rows: Tensor, like: Tensor) -> Tensor:
        """As many as `like` has, with zeros in front if need be."""
        return torch.nn.functional.pad(rows, (0, 0, like.shape[-2] - rows.shape[-2], 0))

    return query.like(map(last, right(key.like(map(last, query, key)), key, *args, **options), query))


@model
def window_ends_after_the_longest_keys(
    right: Reference, *args: Any, window_size: tuple[int, int] = (-1, -1), **options: Argument
) -> Result:
    """A side as long as the longest keys counts as no limit. If the other side has one, it counts as that length."""
    longest = args[6]
    before, after = (-1 if side >= longest else side for side in window_size)
    return right(*args, window_size=(before, longest if before >= 0 > after else after), **options)
