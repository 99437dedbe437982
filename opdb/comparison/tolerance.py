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

REFERENCE_FACTOR = 4
SPREAD_FACTOR = 2
ULPS = {Accuracy.EXACT: 0, Accuracy.ELEMENTWISE: 4, Accuracy.REDUCTION: 8, Accuracy.MATMUL: 8}
# A float32 or float64 kernel has no wider type to work in, so its steps round too: a long running sum, a fast exp.
FULL_PRECISION_FACTOR = 4
SECOND_OPINION_ULPS = 32
_ACCUMULATOR_EPS = torch.finfo(torch.float32).eps


class Precision(NamedTuple):
    eps: float
    tiny: float
    max: float
    step: float  # the relative error of one ulp, with room for intermediate steps where those round at this precision

    @staticmethod
    def of(dtype: torch.dtype) -> "Precision":
        info = torch.finfo(dtype)
        step = info.eps * (FULL_PRECISION_FACTOR if info.eps <= _ACCUMULATOR_EPS else 1)
        return Precision(info.eps, info.tiny, info.max, step)


def nudge_size(accuracy: Accuracy, precision: Precision) -> float:
    """Reductions have to accumulate half-precision inputs in float32, so they get no room for rounding to half."""
    if accuracy is Accuracy.REDUCTION:
        return 8 * FULL_PRECISION_FACTOR * min(precision.eps, _ACCUMULATOR_EPS)
    return precision.step


def identical(a: NDArray, b: NDArray) -> Mask:
    if a.dtype.kind == "c":  # whether an overflow ends as inf or NaN, and in which part, differs between formulas
        return (a == b) | ~(np.isfinite(a) | np.isfinite(b))
    return (a == b) | ((a != a) & (b != b))


def finite_distance(a: NDArray, b: NDArray) -> NDArray:
    distance = np.abs(a - b)
    return np.where(np.isfinite(distance), distance, 0.0)


def typical_size(values: NDArray) -> float:
    sizes = np.abs(values[np.isfinite(values)])
    largest = sizes.max(initial=0.0)
    return float(largest * np.sqrt(np.mean((sizes / largest) ** 2))) if largest else 0.0


def allowance(ref: NDArray, true: NDArray, accuracy: Accuracy, precision: Precision, floor: float = 0.0) -> NDArray:
    """The first two terms of the rule. `floor` is the size of the terms behind a result, if they may cancel wholly."""
    ref_error = finite_distance(ref, true)
    size = np.abs(np.where(np.isfinite(true), true, np.where(np.isfinite(ref), ref, 0)))
    if accuracy is Accuracy.MATMUL:  # every element suffers the rounding of terms as large as its neighbours
        ref_error = ref_error.max(initial=0.0)
        size = size + max(typical_size(true), floor)
    return REFERENCE_FACTOR * ref_error + ULPS[accuracy] * precision.step * np.maximum(size, precision.tiny)


def running_sum_error(true: NDArray, terms: int, precision: Precision) -> NDArray:
    """Equal terms round the same way at each step of a running sum, so its error grows with their number."""
    return np.abs(np.where(np.isfinite(true), true, 0)) * min(precision.eps, _ACCUMULATOR_EPS) * terms / 8


def acceptable(got: NDArray, ref: NDArray, true: NDArray, allowed: NDArray, precision: Precision) -> Mask:
    """NaN and infinity have to be where the reference or the true value has them."""
    target = np.where(np.isfinite(true), true, ref)
    near = np.isfinite(got) & (np.abs(got - target) <= allowed)
    overflows = np.isfinite(true) & (np.abs(true) + allowed >= precision.max)
    if got.dtype.kind == "c":
        overflowed = overflows & ~np.isfinite(got)
    else:
        overflowed = overflows & np.isinf(got) & (np.sign(got) == np.sign(true))
    return near | overflowed | identical(got, ref) | identical(got, true)


def loose_allowance(opinion: NDArray, precision: Precision) -> NDArray:
    """For holding a result to NumPy or to another device, whose functions are approximated differently."""
    size = np.where(np.isfinite(opinion), np.abs(opinion), 0.0)
    return SECOND_OPINION_ULPS * precision.step * (size + 1)


def loosely_agree(got: NDArray, opinion: NDArray, precision: Precision) -> bool:
    """A quick way to see that every element is within the loose allowance, or is the same NaN or infinity."""
    near = np.abs(got - opinion) / (np.abs(opinion) + 1) <= SECOND_OPINION_ULPS * precision.step
    return bool(near.all() or (near | identical(got, opinion)).all())
