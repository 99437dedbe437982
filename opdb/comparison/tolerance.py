"""The tolerance rule: how far each element of a float result may be from its true value.

    allowed = 4 x the reference's own error + a few ulps + what rounding the inputs would do to it

The last term is measured, by running the float64 reference on nudged inputs. It makes room for cancellation in
just the elements that suffer from it, and needs no knowledge of the op.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from opdb.model.op import Accuracy

Mask = NDArray[np.bool_]

# The factors of the rule's first and last terms, and the ulps of its middle one.
REFERENCE_FACTOR = 4
SPREAD_FACTOR = 2
ULPS = {Accuracy.EXACT: 0, Accuracy.ELEMENTWISE: 4, Accuracy.REDUCTION: 8, Accuracy.MATMUL: 8}
# float32 and float64 get this many times more ulps. Their kernels have no wider type to work in, so intermediate steps
# round too, as in a long running sum or a fast exp.
FULL_PRECISION_FACTOR = 4
# How far a result may be from that of NumPy or of another device.
SECOND_OPINION_ULPS = 32
# A sum of millions has to be taken in parts. It gets the room of a running sum of this many terms: 0.1% in float32.
LONGEST_RUNNING_SUM = 1 << 16
_ACCUMULATOR_EPS = torch.finfo(torch.float32).eps


class Precision(NamedTuple):
    """The limits of a float dtype, from `torch.finfo`, and the unit that its tolerances are counted in."""

    eps: float
    tiny: float
    max: float
    step: float  # the relative error that counts as one ulp: `eps`, or a multiple of it in float32 and float64

    @staticmethod
    def of(dtype: torch.dtype) -> "Precision":
        info = torch.finfo(dtype)
        step = info.eps * (FULL_PRECISION_FACTOR if info.eps <= _ACCUMULATOR_EPS else 1)
        return Precision(info.eps, info.tiny, info.max, step)


def nudge_size(accuracy: Accuracy, precision: Precision) -> float:
    """Return the relative amount by which inputs are moved, to measure what rounding them does to the result.

    A reduction has to accumulate half-precision inputs in float32, so its nudge is never coarser than float32's.
    """
    if accuracy is Accuracy.REDUCTION:
        return 8 * FULL_PRECISION_FACTOR * min(precision.eps, _ACCUMULATOR_EPS)
    return precision.step


def identical(a: NDArray, b: NDArray) -> Mask:
    """Return where `a` equals `b` or both are NaN. All complex numbers that aren't finite count as equal."""
    if a.dtype.kind == "c":  # whether an overflow ends as inf or NaN, and in which part, differs between formulas
        return (a == b) | ~(np.isfinite(a) | np.isfinite(b))
    return (a == b) | ((a != a) & (b != b))


def finite_distance(a: NDArray, b: NDArray) -> NDArray:
    """Return `abs(a - b)`, with 0 wherever that is NaN or infinite."""
    distance = np.abs(a - b)
    return np.where(np.isfinite(distance), distance, 0.0)


def typical_size(values: NDArray) -> float:
    """Return the root mean square of the finite `values`, scaled on the way so that no square overflows."""
    sizes = np.abs(values[np.isfinite(values)])
    largest = sizes.max(initial=0.0)
    return float(largest * np.sqrt(np.mean((sizes / largest) ** 2))) if largest else 0.0


def allowance(ref: NDArray, true: NDArray, accuracy: Accuracy, precision: Precision, floor: float = 0.0) -> NDArray:
    """Return each element's allowed error by the first two terms of the rule.

    `ref` is the reference's result in the sample's dtype, and `true` its result in float64. In the MATMUL class, the
    typical size is taken to be at least `floor`, for results whose terms may cancel entirely.
    """
    ref_error = finite_distance(ref, true)
    size = np.abs(np.where(np.isfinite(true), true, np.where(np.isfinite(ref), ref, 0)))
    if accuracy is Accuracy.MATMUL:  # each element is a sum of terms that may be as large as any result
        ref_error = ref_error.max(initial=0.0)
        size = size + max(typical_size(true), floor)
    return REFERENCE_FACTOR * ref_error + ULPS[accuracy] * precision.step * np.maximum(size, precision.tiny)


def float8_allowance(ref: NDArray, accuracy: Accuracy, precision: Precision) -> NDArray:
    """A float8 result is computed in a wider dtype and rounded once, so it is the reference's or the number next to it.

    The usual rule's few ulps would be most of the value. A sum that cancels also gets room for steps in bfloat16.
    """
    size = np.maximum(np.abs(np.where(np.isfinite(ref), ref, 0)), precision.tiny)
    cancelled = torch.finfo(torch.bfloat16).eps * typical_size(ref) if accuracy is Accuracy.MATMUL else 0.0
    return np.exp2(np.floor(np.log2(size))) * precision.eps + cancelled


def running_sum_error(true: NDArray, terms: int, precision: Precision) -> NDArray:
    """Return the further error that is allowed in a running sum of so many `terms`.

    Equal terms round the same way at each step, so the error grows with their number instead of averaging out.
    """
    return np.abs(np.where(np.isfinite(true), true, 0)) * min(precision.eps, _ACCUMULATOR_EPS) * terms / 8


def cancellation_error(precision: Precision) -> float:
    """Return what may be left where terms of about 1 cancel, if a fused multiply-add has rounded only one of them."""
    return min(precision.eps, _ACCUMULATOR_EPS)


def acceptable(got: NDArray, ref: NDArray, true: NDArray, allowed: NDArray, precision: Precision) -> Mask:
    """Return which elements of `got` are within `allowed` of the true value.

    NaN and infinity pass where the reference or the true value has them. Infinity also passes where the true value is
    within `allowed` of overflowing.
    """
    target = np.where(np.isfinite(true), true, ref)
    near = np.isfinite(got) & (np.abs(got - target) <= allowed)
    overflows = np.isfinite(true) & (np.abs(true) + allowed >= precision.max)
    if got.dtype.kind == "c":
        overflowed = overflows & ~np.isfinite(got)
    else:
        overflowed = overflows & np.isinf(got) & (np.sign(got) == np.sign(true))
    return near | overflowed | identical(got, ref) | identical(got, true)


def loose_allowance(opinion: NDArray, precision: Precision) -> NDArray:
    """Return the allowed distance from a result of NumPy or another device, which approximate functions differently."""
    size = np.where(np.isfinite(opinion), np.abs(opinion), 0.0)
    return SECOND_OPINION_ULPS * precision.step * (size + 1)


def loosely_agree(got: NDArray, opinion: NDArray, precision: Precision) -> bool:
    """Return whether every element is within `loose_allowance` of `opinion`, or is the same NaN or infinity."""
    near = np.abs(got - opinion) / (np.abs(opinion) + 1) <= SECOND_OPINION_ULPS * precision.step
    return bool(near.all() or (near | identical(got, opinion)).all())
