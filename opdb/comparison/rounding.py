"""Finds systematic errors in half precision, which are too small for any one element to fail the tolerance.

Rounding errors average out over a case, and a wrong constant or a truncating conversion doesn't. So each sample notes
its mean errors in a `RoundingErrors`, and `leaning` tests the means of the whole case.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from opdb.comparison.tolerance import Precision
from opdb.model.findings import Finding, describe_argument
from opdb.model.sample import Sample

# Rounding one constant to bfloat16 biases a result by up to 0.39%, and is no bug.
LEAST_BIAS = 0.006
# A larger relative error comes from cancellation. It is clipped to this, so that it can't dominate the mean.
_MAX_ERROR = 0.04
# The relative error that all elements of a sample can share by chance, such as that of a rounded divisor.
_SHARED_ERROR = 0.002
# A bias has to be this many standard errors from zero.
_STANDARD_ERRORS = 4
_LEAST_SAMPLES = 3
_LEAST_FOR_A_SPREAD = 4  # with fewer elements, a result's own variance means little

_LEAST_ULPS_SHORT = 0.3  # the mean shortfall that is reported; truncation gives 0.5
# The share of elements that have to be over half an ulp short. Truncation gives 0.5, and rounding once gives 0.
_LEAST_MISROUNDED = 0.25
_LEAST_ELEMENTS = 64  # a case needs this many inexact elements, and no one sample weighs more
# A larger result is thinned out to about this many elements.
_MOST_ELEMENTS_READ = 4096


def is_half_precision(precision: Precision) -> bool:
    return precision.eps > torch.finfo(torch.float32).eps


class _Errors(NamedTuple):
    """The mean errors of one result's elements, against the true values. A positive error is one away from zero.

    The fields that end in `beyond_reference` have the reference's own error subtracted.
    """

    relative: float
    relative_beyond_reference: float
    variance: float  # of `relative`
    inexact: int  # how many elements had to be rounded; the next three fields are means over those
    ulps: float
    ulps_beyond_reference: float
    misrounded: float


def _error_variance(ours: NDArray, theirs: NDArray) -> float:
    """Return the variance of one element's relative error. `ours` has the op's errors, and `theirs` the reference's.

    A very small result doesn't show its own variance. Its error then counts as chance as far as the reference's is as
    large, as it is for a long product.
    """
    by_chance = min((ours**2).mean(), (theirs**2).mean()) if len(ours) < _LEAST_FOR_A_SPREAD else 0.0
    return float(max(ours.var(), by_chance))


Subject = tuple[str, int | str | None]  # what was measured, such as "result" or "gradient", and of which argument


@dataclass
class RoundingErrors:
    """The mean errors of one sample's results and gradients, for those that differ from the reference's."""

    by_subject: dict[Subject, _Errors] = field(default_factory=dict)

    def add(
        self, name: str, argument: int | str | None, got: NDArray, ref: NDArray, true: NDArray, dtype: torch.dtype
    ) -> None:
        """Note the mean errors of `got`. `ref` is the reference's result in `dtype`, and `true` in float64."""
        info, stride = torch.finfo(dtype), len(got) // _MOST_ELEMENTS_READ + 1
        rows = np.stack([got[::stride], ref[::stride], true[::stride].real])
        rows = rows[:, np.isfinite(rows).all(0) & (np.abs(rows[2]) >= info.tiny)]
        if (rows[0] == rows[1]).all():
            return
        rows = rows[:, np.unique(rows[2], return_index=True)[1]]  # equal values round alike, so count each once
        sizes, errors = np.abs(rows[2]), (rows[:2] - rows[2]) * np.sign(rows[2])
        # Relative errors of small elements are mostly cancellation, so only the larger elements count.
        ours, theirs = np.clip(errors / sizes, -_MAX_ERROR, _MAX_ERROR)[:, sizes >= np.median(sizes) / 2]
        ulp = np.exp2(np.floor(np.log2(sizes))) * info.eps
        is_inexact = (np.abs(sizes / ulp - np.rint(sizes / ulp)) > 1e-3) & is_half_precision(Precision.of(dtype))
        ulps, ref_ulps = np.clip(errors / ulp, -2, 2)[:, is_inexact]
        variance = _SHARED_ERROR**2 + max(_error_variance(ours, theirs), (info.eps / 2) ** 2) / len(ours)
        in_ulps = [each.sum() / max(len(ulps), 1) for each in (ulps, ulps - ref_ulps, ulps < -0.501)]
        self.by_subject[name, argument] = _Errors(ours.mean(), (ours - theirs).mean(), variance, len(ulps), *in_ulps)


def _bias(errors: Sequence[_Errors]) -> float | None:
    """Return the samples' mean relative error if it is a bias, or None.

    It is a bias if it is large, is unlikely to be chance, and is mostly absent from the reference. Each sample is
    weighted by the inverse of its variance.
    """
    means, weights = np.array([each.relative for each in errors]), 1 / np.array([each.variance for each in errors])
    bias = np.average(means, weights=weights)
    beyond = np.average([each.relative_beyond_reference for each in errors], weights=weights)
    # Take the larger of two estimates: one from each sample's own variance, and one from how the samples differ.
    standard_error = max(weights.sum() ** -0.5, np.linalg.norm(weights * (means - bias)) / weights.sum())
    is_biased = abs(bias) >= max(LEAST_BIAS, _STANDARD_ERRORS * standard_error) and beyond / bias > 0.5
    return float(bias) if is_biased else None


def _truncation(errors: Sequence[_Errors]) -> float | None:
    """Return the samples' mean error in ulps if it looks like truncation towards zero, or None."""
    weights = np.array([min(each.inexact, _LEAST_ELEMENTS) for each in errors])
    if weights.sum() < _LEAST_ELEMENTS:
        return None
    ulps, beyond, misrounded = np.average([each[-3:] for each in errors], axis=0, weights=weights)
    most_samples = np.average([each.ulps < -_LEAST_ULPS_SHORT / 2 for each in errors], weights=weights) >= 0.8
    truncates = max(ulps, beyond) <= -_LEAST_ULPS_SHORT and misrounded >= _LEAST_MISROUNDED and most_samples
    return float(ulps) if truncates else None


def leaning(noted: dict[Sample, RoundingErrors]) -> Iterator[Finding]:
    """Yield a finding for each result or gradient that is biased or truncated over a family of samples.

    `noted` has the errors of all samples of one case that passed their own comparison.
    """
    groups: dict[tuple[str, Subject], dict[Sample, _Errors]] = {}
    for sample, errors in noted.items():
        for subject, own in errors.by_subject.items():
            groups.setdefault((sample.family, subject), {})[sample] = own
    for (family, (name, argument)), by_sample in groups.items():
        if len(by_sample) < min(_LEAST_SAMPLES, len(noted)):
            continue
        operand = "" if argument is None else next(iter(by_sample)).call.names.get(argument, "")
        what = f"the {name}" + ("" if argument is None else f" of {operand or describe_argument(argument)}")
        extent = f"over {len(by_sample)} samples such as {min((s.name for s in by_sample), key=len)}"
        tags = tuple(sorted(frozenset.intersection(*(sample.tags for sample in by_sample))))
        if (mean := _bias(list(by_sample.values()))) is not None:
            aspect, problem = "bias", f"is biased: {abs(mean):.2%} too {'large' if mean > 0 else 'small'} on average"
        elif (mean := _truncation(list(by_sample.values()))) is not None:
            aspect, problem = "truncation", f"is truncated, not rounded: {-mean:.2f} ulps too small on average"
        else:
            continue
        message = f"{what} {problem}, {extent}; in family {family}, rounding errors would average out"
        yield Finding(
            "wrong-value",
            message,
            tags=tags,
            aspect=aspect,
            argument=argument,
            operand=operand,
            path=(name,),
            got=mean,
            expected=0.0,
        )
