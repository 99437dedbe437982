"""Checks gradients against finite differences, for a reference that autograd can't differentiate, as one in NumPy.

The reference's outputs are weighted by the output gradients and summed, which gives a scalar loss. Moving one element
of an operand a little, in float64, then shows what that element's gradient should be.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from opdb.checks.differentiation import Differentiation
from opdb.checks.points import Point, vector
from opdb.comparison import tolerance
from opdb.comparison.rounding import is_half_precision
from opdb.comparison.structure import Malformed, leaves, map_tensors, pair_up, to_components
from opdb.comparison.tolerance import Precision
from opdb.model.families import SPECIAL
from opdb.model.findings import Finding, wrong_element
from opdb.model.op import Accuracy
from opdb.model.types import Result
from opdb.model.verdicts import Compared, NoReference, Verdict
from opdb.runtime.dtypes import carries_gradients, widest
from opdb.tensors.reference_modes import ReferenceMode

_WIDE = ReferenceMode(wide=True)
_STEP = 1e-6  # how far an element is moved, relative to its size if that is above 1
_ERROR = 1e-6  # the relative error that is expected of a slope
_KINK = 1e-3  # if the left and right slopes differ by more than this share, the function has a kink there
_MOST_PROBED = 48  # how many elements of a sample are probed, besides the worst one, which a search finds


class _NoResult(Exception):
    """The reference gave no float64 result that finite differences could use."""

    pass


class _Slopes(NamedTuple):
    """The one-sided slopes of the loss at each probed element."""

    left: NDArray
    right: NDArray

    @property
    def middle(self) -> NDArray:
        return (self.left + self.right) / 2


def _differentiable_outputs(differentiation: Differentiation, result: Result) -> list[torch.Tensor]:
    return [each for each in leaves(differentiation.used(result)) if carries_gradients(each.dtype)]


@dataclass
class _Loss:
    """The weighted sum of the reference's float64 outputs, as a function of small steps away from the operands.

    Steps, gradients and weights are flat arrays, with the elements of all tensors end to end.
    """

    differentiation: Differentiation
    point: Point
    weights: NDArray
    # Accept a reference that rounds to a narrower dtype. That is enough to see whether there is any slope at all.
    allows_rounding: bool = False

    def __post_init__(self) -> None:
        self._steps = _STEP * np.maximum(np.abs(self.point.elements), 1)
        self._unmoved = self._outputs(0 * self._steps)
        if not self.allows_rounding and self._rounds_to_float32():
            raise _NoResult

    def _rounds_to_float32(self) -> bool:
        """Whether the reference computes in float32 and converts back, so that its slopes are several percent off."""
        moved = self._outputs(self._steps)
        distance = np.abs(moved - self._unmoved)
        nudged = moved[(distance > 0) & (distance < _KINK * (np.abs(moved) + 1))]
        narrow = np.complex64 if np.iscomplexobj(nudged) else np.float32
        return bool(len(nudged) and (nudged.astype(narrow) == nudged).all())

    def _outputs(self, steps: NDArray) -> NDArray:
        """Return the reference's outputs, end to end, with the operands moved by `steps`."""
        trial, needs_grad = self.differentiation.trial, self.differentiation.needs_grad
        with torch.no_grad():
            operands = trial.reference_operands(_WIDE, needs_grad=needs_grad, shift=self.point.moved_by(steps))
        for leaf in leaves(operands.leaves):
            leaf.requires_grad_(False)
        result, error = trial.attempt_reference(lambda: trial.call_reference(operands, _WIDE))
        outputs = [] if error else _differentiable_outputs(self.differentiation, result)
        is_precise = self.allows_rounding or all(each.dtype == widest(each.dtype) for each in outputs)
        if sum(each.numel() for each in outputs) != len(self.weights) or not is_precise:
            raise _NoResult
        return vector(outputs)

    def change(self, steps: NDArray) -> float:
        """Return how much the loss changes when the operands are moved by `steps`."""
        moved = np.where(np.isfinite(self._unmoved), self._outputs(steps) - self._unmoved, 0)
        return float(np.vdot(self.weights, moved).real)

    def slopes(self, places: NDArray) -> _Slopes:
        """Return the slopes at the elements `places`, by moving one at a time."""
        units = (1, 1j) if np.iscomplexobj(self.point.elements) else (1,)

        def slope(place: int, sign: int) -> complex:
            steps = np.where(np.arange(len(self._steps)) == place, sign * self._steps, 0)
            return sum(unit * self.change(unit * steps) for unit in units) / steps[place]

        return _Slopes(*(np.array([slope(place, sign) for place in places]) for sign in (-1, 1)))

    def worst(self, gradient: NDArray) -> int:
        """Return an element at which `gradient` disagrees most with the loss, as far as a bisection can find it."""
        signs = np.random.default_rng(0).choice([-1, 1], len(gradient))
        signs = signs * (1 + 1j) if np.iscomplexobj(gradient) else signs

        def disagreement(places: NDArray) -> float:
            steps = np.zeros_like(gradient)
            steps[places] = (signs * self._steps)[places]
            expected = (self.change(steps) - self.change(-steps)) / 2
            return float(np.nan_to_num(abs(np.vdot(gradient[places], steps[places]).real - expected), nan=np.inf))

        places = np.arange(len(gradient))
        while len(places) > 1:
            places = max(np.array_split(places, 2), key=disagreement)
        return int(places[0])

    def probed(self, gradient: NDArray) -> NDArray:
        """Return the elements to probe: all of a few, or else some ends of tensors, some others, and the worst."""
        if len(gradient) <= _MOST_PROBED:
            return np.arange(len(gradient))
        random = np.random.default_rng(self.differentiation.trial.sample.seed % 2**32)
        ends = list(accumulate(each.numel() for each in leaves(self.point.operands) if each.numel()))
        edges = random.permutation([0, *ends[:-1], *(end - 1 for end in ends)])[: _MOST_PROBED // 2]
        others = random.choice(len(gradient), _MOST_PROBED - len(edges), replace=False)
        return np.unique([*edges, *others, self.worst(gradient)])

    def allowance(self, places: NDArray, slopes: _Slopes, precision: Precision) -> NDArray:
        """Return the allowed error of each probed gradient.

        It is the usual tolerance for gradients, plus the error of the slopes themselves, plus the effect of rounding
        the inputs, which is estimated from the curvature.
        """
        true, bend = slopes.middle, np.abs(slopes.right - slopes.left)
        allowed = tolerance.allowance(true, true, Accuracy.MATMUL, precision, floor=1.0)
        curvature = bend / self._steps[places] * np.abs(self.point.elements[places])
        noise = _ERROR * (np.abs(true) + 1 + tolerance.typical_size(self._unmoved))
        return allowed + tolerance.SPREAD_FACTOR * precision.step * curvature + bend + noise


def _weights(differentiation: Differentiation, ref: Result) -> NDArray:
    """Return the output gradients as one flat array.

    Where one sequence has infinite ones, they count as 0, so that the other sequences still have finite slopes.
    """
    weights = vector(differentiation.output_gradients(differentiation.used(ref)).everything)
    return weights if differentiation.trial.sample.call.overflowing is None else np.where(np.isinf(weights), 0, weights)


def _in_other_sequences(differentiation: Differentiation, gradients: Result) -> NDArray:
    """Return the elements to probe outside the sequence with an infinite output gradient, the non-finite ones first."""
    places = np.flatnonzero(vector(differentiation.undefined(gradients)) == 0)
    return places[np.argsort(np.isfinite(vector(gradients)[places]), kind="stable")[:_MOST_PROBED]]


def verdict(
    differentiation: Differentiation, gradients: Result, ref: Result, *, allows_rounding: bool = False
) -> Verdict:
    """Compare the op's `gradients` with the slopes of the float64 reference, whose result is `ref`.

    Elements at a kink are left out. There is at most one finding for each operand, about its worst element.
    """
    trial, point = differentiation.trial, differentiation.point()
    try:
        components = to_components(gradients, ("gradient",))
        pairs = pair_up(
            components,
            trial.reference_operands(trial.reference_mode, needs_grad=differentiation.needs_grad).leaves,
            ("gradient",),
        )
    except Malformed as malformed:
        return Compared([malformed.finding])
    got = vector(components)
    if not len(got):
        return Compared()
    try:
        loss = _Loss(differentiation, point, _weights(differentiation, ref), allows_rounding)
        is_overflowing = trial.sample.call.overflowing is not None
        places = _in_other_sequences(differentiation, components) if is_overflowing else loss.probed(got)
        slopes = loss.slopes(places)
    except _NoResult:
        return NoReference("the reference can't be differentiated, and gives no float64 result for finite differences")
    is_smooth = np.abs(slopes.right - slopes.left) <= _KINK * (np.abs(slopes.middle) + 1)
    if not is_smooth.any():
        return NoReference("the reference can't be differentiated, and has no slope here for finite differences")
    places, slopes = places[is_smooth], _Slopes(slopes.left[is_smooth], slopes.right[is_smooth])
    # An operand may have a narrower dtype than the sample's, and its gradient then has that too.
    coarsest, true, got = differentiation.coarsest([ref, point.operands]), slopes.middle, got[places]
    allowed = loss.allowance(places, slopes, Precision.of(coarsest))
    bad = ~tolerance.acceptable(got, true, true, allowed, Precision.of(coarsest))

    def findings() -> Iterator[Finding]:
        for at in sorted(np.flatnonzero(bad), key=lambda at: -np.nan_to_num(abs(got[at] - true[at]), nan=np.inf)):
            path, index = pairs.locate(int(places[at]), range(len(pairs.got)))
            remark = f"{int(bad.sum())} of {len(places)} probed elements are wrong by finite differences in float64"
            finding = wrong_element(path, index, got[at].item(), true[at].item(), float(allowed[at]), remark)
            yield replace(finding, argument=differentiation.arguments[int(path[1])])

    if not bad.any() and trial.rounding is not None and is_half_precision(Precision.of(coarsest)):
        trial.rounding.add("gradient", None, got.real, true.real, true.real, coarsest)
    return Compared(list({each.argument: each for each in reversed(list(findings()))}.values()))


def has_slopes(differentiation: Differentiation) -> bool:
    """Whether the reference's result moves with its operands, so that gradients of zero would be wrong."""
    trial = differentiation.trial
    if SPECIAL in trial.sample.traits or differentiation.is_second_order:
        return False
    operands = trial.reference_operands(trial.reference_mode, needs_grad=differentiation.needs_grad)
    zeros = map_tensors(torch.zeros_like, operands.leaves)
    return bool(verdict(differentiation, zeros, trial.reference_result().value, allows_rounding=True).findings)


def follows_own_result(differentiation: Differentiation, findings: list[Finding], ref_gradients: Result) -> bool:
    """Whether the wrong gradients of an op with a wrong result could be the true gradients of that result.

    If so, the two are one bug. This takes a finite difference of the op itself, and sees whether that is nearer to the
    op's gradients or to the reference's. Where it can't tell, it returns true.
    """
    if not findings or any(each.aspect != "gradient" for each in findings):
        return False
    trial, needs_grad, point = differentiation.trial, differentiation.needs_grad, differentiation.point()
    if ref_gradients is None or differentiation.is_second_order or trial.op.judging.replay is not None:
        return True

    def call(steps: NDArray) -> tuple[Any, Any]:
        operands = trial.builder(needs_grad=needs_grad, shift=point.moved_by(steps)).build()
        return trial.call(operands), operands

    def is_nearer_its_own_slope() -> bool:
        ref = trial.reference_result().value
        got, expected = (
            vector(to_components(differentiation.gradients(*call(0 * point.elements)))),
            vector(ref_gradients),
        )
        # The direction in which the two differ most, with a step as long as the op's own dtype needs.
        apart = np.nan_to_num(got - expected, nan=0, posinf=0, neginf=0)
        steps = apart / np.abs(apart).max() * torch.finfo(differentiation.coarsest(ref)).eps ** (1 / 3)
        ahead, behind = point.rounded(steps), point.rounded(-steps)
        ends = [
            vector(_differentiable_outputs(differentiation, to_components(call(each)[0]))) for each in (ahead, behind)
        ]
        own = np.vdot(_weights(differentiation, ref), ends[0] - ends[1]).real
        by_got, by_expected = (np.vdot(each, ahead - behind).real for each in (got, expected))
        return not abs(own - by_got) > abs(by_got - by_expected) / 2  # a NaN decides nothing

    return trial.attempt(is_nearer_its_own_slope).value is not False
