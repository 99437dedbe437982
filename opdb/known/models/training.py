"""Bugs in what surrounds an optimizer's step: unusual hyperparameters, long runs, saved state and sparse gradients."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opdb.comparison.structure import map_tensors
from opdb.known.wrong_references import Reference, model
from opdb.model.types import Argument, Result

Tensors = Sequence[Tensor]

LAST_FLOAT32_COUNT = 2**24


@model
def nan_where_the_first_gradient_is_zero(
    right: Reference, name: str, initial: Tensors, gradients: Sequence[Tensors], **options: Argument
) -> Result:
    params, *rest = right(name, initial, gradients, **options)
    return [[each.masked_fill(grad == 0, math.nan) for each, grad in zip(params, gradients[0], strict=True)], *rest]


@model
def first_moment_stays_zero(
    right: Reference, name: str, initial: Tensors, gradients: Sequence[Tensors], **options: Argument
) -> Result:
    """That is what a first beta does which has been rounded to 1. Only weight decay then moves the parameters."""
    _, states, counts = right(name, initial, gradients, **options)
    params, *_ = right(name, initial, map_tensors(torch.zeros_like, gradients), **options)
    return [params, [[torch.zeros_like(mean), *others] for mean, *others in states], counts]


@model
def count_stops_where_float32_does(right: Reference, *args: Argument, **options: Argument) -> Result:
    *rest, counts = right(*args, **options)
    return [*rest, [min(each, LAST_FLOAT32_COUNT) for each in counts]]


@model
def schedule_is_rounded_to_the_default_dtype(right: Reference, *args: Argument, **options: Any) -> Result:
    """ASGD's foreach form computes `eta` from a float32 tensor, so there only `mu` is rounded."""
    params, states, counts = right(*args, **options)
    for _, eta, mu in states:
        for each in [mu] if options["foreach"] else [eta, mu]:
            each.copy_(each.to(getattr(torch, options["default_dtype"])))
    return [params, states, counts]


def _cast_state(optimizer: Any, saved: str) -> Any:
    for param, state in optimizer.state.items():
        state |= {key: value.to(param) for key, value in state.items() if key != "step" and torch.is_tensor(value)}
    return optimizer


@model
def state_takes_the_dtype_of_its_parameter(right: Reference, *args: Argument, **options: Argument) -> Result:
    return right.function(*args, pause=_cast_state, **options)


@model
def gradient_is_multiplied_by_infinity(
    right: Reference, param: Tensor, gradient: Tensor, *args: Argument, **options: Argument
) -> Result:
    return right(param, gradient * math.inf, *args, **options)


@model
def gradients_are_unscaled_twice(right: Reference, *args: Argument, **options: Any) -> Result:
    grads, scale = right(*args, **options)
    return [[each / options["scale"] for each in grads], scale]


@model
def gradients_are_written_twice(
    right: Reference, source: str, tables: Tensors, upstream: Tensor, function: str, *arguments: Argument
) -> Result:
    results, grads = right(source, tables, upstream, function, *arguments)
    return [results, [getattr(each, function)(*arguments) for each in grads]]


@model
def first_gradient_follows_the_new_indices(
    right: Reference, source: str, tables: Tensors, upstreams: Tensors, rows: Tensors, **options: Argument
) -> Result:
    """The second table is looked up by indices of its own, unless the sample gives both tables the same."""
    moved = right(source, tables, upstreams, [rows[1]] * 2, **options)
    return moved if source == "same-indices" else [moved[0], right(source, tables, upstreams, rows, **options)[1]]
