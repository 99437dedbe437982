"""Reductions, softmax and normalization on jagged tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from opdb.model.families import Family
from opdb.model.op import NO_GRADIENT, Accuracy, Function, JaggedKernel, Op, Torch, after
from opdb.samples import jagged_reductions as samples
from opdb.samples.jagged_reductions import ONE_DIM_OR_NONE, SEVERAL_DIMS
from opdb.samples.numbers import SUMMED_VALUES
from reference_impls import jagged_reductions as reference
from reference_impls import with_numpy

EXACT, REDUCTION, MATMUL = Accuracy.EXACT, Accuracy.REDUCTION, Accuracy.MATMUL


def reduction(
    name: str, family: Family, accuracy: Accuracy, numpy: Function | None = None, identity: bool = True, **fields: Any
) -> Op:
    return Op(
        f"jagged.{name}",
        Torch(name),
        reference.reduction(getattr(torch, name), identity=identity),
        (family, samples.BAD_DIMS),
        accuracy,
    ).having(
        numpy=numpy and reference.reduction(with_numpy.reduction(numpy), identity=identity),
        conventions=() if name.startswith("arg") else ("empty",),
        **fields,
    )


def extreme(name: str, family: Family, observe: Function, **fields: Any) -> Op:
    """PyTorch documents that the first of tied indices comes back, and how tied elements share a gradient."""
    strict = reference.extreme_and_first_index if observe is reference.extreme_and_index else reference.defined_part
    fields["documented"] = lambda sample: {"observe": strict, "fixed_shares": True}
    return reduction(name, family, EXACT, identity=False, observe=observe, ties=True, **fields)


def _ragged_sizes(x: torch.Tensor, sizes: Sequence[int]) -> Sequence[Any]:
    return x.shape[-len(sizes) :] if sizes[0] == -1 else sizes


def layer_norm(x: torch.Tensor, normalized_shape: Sequence[int], *args: Any, **kwargs: Any) -> torch.Tensor:
    return torch.nn.functional.layer_norm(x, _ragged_sizes(x, normalized_shape), *args, **kwargs)


def native_layer_norm(x: torch.Tensor, normalized_shape: Sequence[int], eps: float = 1e-5) -> tuple[torch.Tensor, ...]:
    return torch.native_layer_norm(x, _ragged_sizes(x, normalized_shape), None, None, eps)


def rms_norm(x: torch.Tensor, normalized_shape: Sequence[int], *args: Any, **kwargs: Any) -> torch.Tensor:
    return torch.nn.functional.rms_norm(x, _ragged_sizes(x, normalized_shape), *args, **kwargs)


_SUMS = samples.reduction(SEVERAL_DIMS, SUMMED_VALUES, dtype=True)
_PRODUCTS = samples.reduction(ONE_DIM_OR_NONE, samples.FACTOR_VALUES, samples.FACTORS, dtype=True)
_TRUTHS = samples.reduction(SEVERAL_DIMS)
_EXTREMES = samples.reduction(SEVERAL_DIMS, identity=False)
_INDEXED = samples.reduction(ONE_DIM_OR_NONE, identity=False)
_ANY_DIMS, _LISTED_DIMS = after(1, dim=None, keepdim=False), after(1, dim=(), keepdim=False)
_ANY_DIMS_AND_DTYPE = after(1, dim=None, keepdim=False, dtype=None)

jagged_reduce_db = [
    reduction("sum", _SUMS, REDUCTION, np.sum, defaults=_ANY_DIMS_AND_DTYPE),
    reduction("mean", _SUMS, REDUCTION, np.mean, defaults=_ANY_DIMS_AND_DTYPE),
    reduction("prod", _PRODUCTS, REDUCTION, defaults=after(1, dtype=None)),
    reduction("all", _TRUTHS, EXACT, np.all, without_checks=NO_GRADIENT, lead_dtype="bool", defaults=_ANY_DIMS),
    reduction("any", _TRUTHS, EXACT, np.any, without_checks=NO_GRADIENT, lead_dtype="bool", defaults=_ANY_DIMS),
    extreme("amax", _EXTREMES, reference.defined_part, numpy=np.amax, defaults=_LISTED_DIMS),
    extreme("amin", _EXTREMES, reference.defined_part, numpy=np.amin, defaults=_LISTED_DIMS),
    extreme("max", _INDEXED, reference.extreme_and_index),
    extreme("min", _INDEXED, reference.extreme_and_index),
    extreme("argmax", _INDEXED, reference.indexed_values, without_checks=NO_GRADIENT, defaults=_ANY_DIMS),
    extreme("argmin", _INDEXED, reference.indexed_values, without_checks=NO_GRADIENT, defaults=_ANY_DIMS),
    Op("jagged.softmax", Torch("softmax"), reference.softmax, (samples.softmax, samples.BAD_SOFTMAX)).having(
        defaults=after(2, dtype=None),
        conventions=("masked",),
    ),
    Op(
        "jagged.log_softmax",
        Torch("log_softmax"),
        reference.log_softmax,
        (samples.softmax, samples.BAD_SOFTMAX),
        MATMUL,
    ).having(
        needs=(JaggedKernel("_log_softmax.default"),),
        defaults=after(2, dtype=None),
        conventions=("masked",),
    ),
    Op(
        "jagged.layer_norm",
        layer_norm,
        reference.layer_norm,
        (samples.normalization("weight", "bias"), samples.BAD_NORMALIZATION),
        MATMUL,
    ).having(
        defaults=after(2, weight=None, bias=None, eps=1e-5),
    ),
    Op(
        "jagged.native_layer_norm", native_layer_norm, reference.native_layer_norm, (samples.with_statistics,), MATMUL
    ).having(
        dtypes=("float32",),
        light=True,
        without_checks=("backward", "meta", "compile", "conditions"),  # `layer_norm` calls it, and has those
    ),
    Op(
        "jagged.rms_norm",
        rms_norm,
        reference.rms_norm,
        (samples.normalization("weight"), samples.BAD_NORMALIZATION),
        MATMUL,
    ).having(
        defaults=after(2, weight=None, eps=None),
    ),
]
