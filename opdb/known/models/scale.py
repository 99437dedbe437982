"""Bugs of long sums, and of norms that leave their dtype's range on the way.

The dense ops have most of them too. So a model takes the dense op's result where the bug shows, and the true one
elsewhere.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opdb.comparison.structure import map_tensors
from opdb.known.wrong_references import Reference, model
from opdb.model.types import Result
from opdb.tensors.reference_modes import ReferenceMode
from reference_impls.components import Components

_VANISHING = 1e-12  # the cube of a smaller number is no normal float32


def _has_left_the_range(result: Tensor) -> Tensor:
    return ~result.isfinite() | (result.abs().double() < _VANISHING)


def _dense_where(is_hit: Callable[[Tensor], Tensor], right: Reference, *args: Any, **kwargs: Any) -> Any:
    """Return the reference's own result where `is_hit` says so of it, and elsewhere what it gives in float64."""
    wide = ReferenceMode(wide=True)

    def widened(value: Any) -> Any:
        return wide.argument(map_tensors(wide.convert, value))

    true = right(*map(widened, args), **{name: widened(value) for name, value in kwargs.items()})
    return map_tensors(lambda own, exact: own.where(is_hit(own), exact.to(own.dtype)), right(*args, **kwargs), true)


@model
def drifts_as_the_dense_op_does(right: Reference, *args: Any, **kwargs: Any) -> Result:
    return _dense_where(lambda result: ~_has_left_the_range(result), right, *args, **kwargs)


@model
def drifts_as_the_norm_does(right: Reference, tensors: list[Tensor], ord: float = 2) -> list[Tensor]:
    """For `powsum`, which has the norm's kernel, while its reference takes an accurate sum."""
    return [torch.linalg.vector_norm(each, ord) ** ord for each in tensors]


@model
def leaves_the_range_as_the_dense_op_does(right: Reference, *args: Any, **kwargs: Any) -> Result:
    return _dense_where(_has_left_the_range, right, *args, **kwargs)


@model
def as_wrong_as_the_dense_ops(right: Reference, *args: Any, **kwargs: Any) -> Result:
    """For a sample that is held to the true value, which the reference itself misses in the same way."""
    return right(*args, **kwargs)


@model
def bag_is_one_running_sum(right: Reference, indices: Components, weight: Tensor, mode: str = "mean") -> Tensor:
    def total(bag: Tensor) -> Tensor:
        rows = weight.detach()[bag].cpu().numpy()  # NumPy's running sum stays in the dtype, and torch's doesn't
        return torch.from_numpy(rows.cumsum(0)[-1:].sum(0)) / (max(len(bag), 1) if mode == "mean" else 1)

    return torch.stack([total(bag) for bag in indices]).to(weight.device)


@model
def divides_by_an_infinite_deviation(right: Reference, x: Components, *args: Any, **kwargs: Any) -> Components:
    """A component whose squared deviations add up to infinity becomes zeros."""
    true = _dense_where(lambda result: torch.zeros_like(result, dtype=torch.bool), right, x, *args, **kwargs)
    return x.like(own * (c - c.mean()).square().sum().isfinite() for own, c in zip(true, x, strict=True))
