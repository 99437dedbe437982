"""Reductions, softmax and normalization on jagged tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from opdb.model.families import Family
from opdb.model.op import NO_GRADIENT, Accuracy, Function, JaggedKernel, Op, Torch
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
        numpy=numpy and reference.reduction(with_numpy.reduction(numpy), identity=identity),
        **fields,
    )


def extreme(name: str, family: Family, observe: Function, **fields: Any) -> Op:
    return reduction(name, family, EXACT, identity=False, observe=observe, ties=True, **fields)


def _ragged_sizes(x: torch.Tensor, sizes: Sequence[int]) -> Sequence[Any]:
    return x.shape[-len(sizes) :] if sizes[0] == -1 else sizes


def layer_norm(x: torch.Tensor, normalized_shape: Sequence[int], *args: Any, **kwargs: Any) -> torch.Tensor:
    return torch.nn.functional.layer_norm(x, _ragged_sizes(x, normalized_shape), *args, **kwargs)


def rms_norm(x: torch.Tensor, normalized_shape: Sequence[int], *args: Any, **kwargs: Any) -> torch.Tensor:
    return torch.nn.functional.rms_norm(x, _ragged_sizes(x, normalized_shape), *args, **kwargs)


_SUMS = samples.reduction(SEVERAL_DIMS, SUMMED_VALUES, dtype=True)
_PRODUCTS = samples.reduction(ONE_DIM_OR_NONE, samples.FACTOR_VALUES, samples.FACTORS, dtype=True)
_TRUTHS = samples.reduction(SEVERAL_DIMS)
_EXTREMES = samples.reduction(SEVERAL_DIMS, identity=False)
_INDEXED = samples.reduction(ONE_DIM_OR_NONE, identity=False)

jagged_reduce_db = [
    reduction("sum", _SUMS, REDUCTION, np.sum),
    reduction("mean", _SUMS, REDUCTION, np.mean),
    reduction("prod", _PRODUCTS, REDUCTION),
    reduction("all", _TRUTHS, EXACT, np.all, without_checks=NO_GRADIENT, lead_dtype="bool"),
    reduction("any", _TRUTHS, EXACT, np.any, without_checks=NO_GRADIENT, lead_dtype="bool"),
    extreme("amax", _EXTREMES, reference.defined_part, numpy=np.amax),
    extreme("amin", _EXTREMES, reference.defined_part, numpy=np.amin),
    extreme("max", _INDEXED, reference.extreme_and_index),
    extreme("min", _INDEXED, reference.extreme_and_index),
    extreme("argmax", _INDEXED, reference.indexed_values, without_checks=NO_GRADIENT),
    extreme("argmin", _INDEXED, reference.indexed_values, without_checks=NO_GRADIENT),
    Op("jagged.softmax", Torch("softmax"), reference.softmax, (samples.softmax, samples.BAD_SOFTMAX)),
    Op(
        "jagged.log_softmax",
        Torch("log_softmax"),
        reference.log_softmax,
        (samples.softmax, samples.BAD_SOFTMAX),
        MATMUL,
        needs=(JaggedKernel("_log_softmax.default"),),
    ),
    Op(
        "jagged.layer_norm",
        layer_norm,
        reference.layer_norm,
        (samples.normalization("weight", "bias"), samples.BAD_NORMALIZATION),
        MATMUL,
    ),
    Op(
        "jagged.rms_norm",
        rms_norm,
        reference.rms_norm,
        (samples.normalization("weight"), samples.BAD_NORMALIZATION),
        MATMUL,
    ),
]
