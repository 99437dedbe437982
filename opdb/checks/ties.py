"""Gradients at ties, as of `max` over equal elements. They may share the gradient in any way that adds up to it.

Ties are found without knowing the op. The inputs are moved by tiny steps, and a gradient that jumps belongs to a tie.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from opdb.checks.points import Point, vector
from opdb.comparison.structure import leaves, map_tensors
from opdb.comparison.tolerance import ULPS, Mask, Precision, typical_size
from opdb.model.op import Accuracy
from opdb.model.types import Result
from opdb.tensors.builder import Shift

_TIE_BREAK = 1e-10  # the relative size of the steps; one of a few float64 ulps often rounds away
_MOST_ROUNDS = 24
_JUMP = 1e-6  # a gradient that moves by more under such a step has jumped


def with_fair_shares_settled(
    got: Result, ref: Result, point: Point, true_at: Callable[[Shift], Result], coarsest: torch.dtype
) -> Result:
    """Return the gradients `got`, with the reference's values wherever they only share a tie in another valid way.

    The usual comparison can then judge the rest. `point` has the operands, `true_at` gives the float64 reference's
    gradients at moved operands, and `coarsest` is the least precise dtype of the call.
    """
    ours, theirs = vector(got), vector(ref)
    # Each gradient is rounded to its operand's dtype, which may be less precise than `coarsest`.
    steps_by_tensor = [max(Precision.of(each.dtype).step, Precision.of(coarsest).step) for each in leaves(got)]
    step = np.repeat(steps_by_tensor, [each.numel() for each in leaves(got)])
    room = ULPS[Accuracy.MATMUL] * step * (np.abs(theirs) + max(typical_size(theirs), 0.25))
    differs = ~(np.abs(ours - theirs) <= room) & np.isfinite(theirs)
    if np.iscomplexobj(ours) or not differs.any():
        return got
    tied, runs = _break_ties(differs, point, true_at)
    if not runs:
        return got
    # An element can also tie with a scalar that rounds to it, which takes a step of half an ulp to see.
    if (differs & ~tied).any():
        steps = (differs & ~tied) * np.abs(point.elements) * torch.finfo(coarsest).eps / 2
        runs += [vector(run) for sign in (1, -1) if (run := true_at(point.moved_by(sign * steps))) is not None]
        tied |= _has_jumped(runs)
    # Tied elements are equal, so summing over equal elements sums over whole ties.
    equal = np.unique(point.elements, return_inverse=True)[1]
    sums = np.array([np.bincount(equal, run) for run in runs])
    # An element may tie with a scalar, or with an operand that needs no gradient. The rest of the sum is then unseen,
    # so its share only has to lie between those of the broken ties.
    is_open = (np.ptp(sums, axis=0) > _JUMP)[equal]
    slack = np.sqrt(np.bincount(equal, np.where(ours != theirs, room, 0) ** 2))
    adds_up = (np.abs(np.bincount(equal, ours - theirs)) <= slack)[equal]
    is_a_share = (np.min(runs, axis=0) - room <= ours) & (ours <= np.max(runs, axis=0) + room)
    return _replaced(got, ref, tied & np.where(is_open, is_a_share | ~_has_jumped(runs), adds_up))


def _has_jumped(runs: list[NDArray]) -> Mask:
    """Return which elements' gradients differ between the runs by more than a tiny step can explain."""
    return np.ptp(runs, axis=0) > _JUMP


def _break_ties(doubtful: Mask, point: Point, true_at: Callable[[Shift], Result]) -> tuple[Mask, list[NDArray]]:
    """Return which elements are in a tie, and the gradients with the ties broken in several ways.

    `doubtful` marks the elements whose gradients differ from the reference's. Each round moves those that haven't
    jumped yet, so that one more of each tie wins, until the rounds find nothing new. There are no gradients if the
    reference refuses a moved point.
    """
    random, size = np.random.default_rng(0), _TIE_BREAK * (np.abs(point.elements) + 1)
    runs: list[NDArray] = []
    tied, moving = np.zeros_like(doubtful), np.ones_like(doubtful)
    for number in range(_MOST_ROUNDS):
        steps = size * moving * random.uniform(1, 2, len(size))
        found = [true_at(point.moved_by(sign * steps)) for sign in (1, -1)]
        if any(each is None for each in found):
            return tied, []
        runs += map(vector, found)
        is_stuck, tied = (_has_jumped(runs) == tied).all(), _has_jumped(runs)
        # The gradient of an operand that was broadcast sums many ties, whose extremes take a few random rounds.
        moving = doubtful & ~tied if (doubtful & ~tied).any() else random.random(len(size)) < 0.5
        if is_stuck and number >= 3:
            return tied, runs
    # A tie can have more elements than there are rounds, so those that equal a tied element count as tied too.
    return tied | (doubtful & np.isin(point.elements, point.elements[tied])), runs


def _replaced(got: Result, ref: Result, where: Mask) -> Result:
    """Return `got` with the elements of `ref` wherever the flat mask `where` is true."""
    masks = iter(torch.from_numpy(where).split([each.numel() for each in leaves(got)]))
    return map_tensors(lambda ours, theirs: theirs.where(next(masks).view(ours.shape).to(ours.device), ours), got, ref)
