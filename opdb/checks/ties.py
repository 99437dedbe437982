"""Gradients at ties: the tied elements may share a gradient in any way, but their shares have to add up to it."""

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

_TIE_BREAK = 1e-10  # relative; a step of a few float64 ulps often rounds away
_MOST_ROUNDS = 24
_JUMP = 1e-6  # a gradient that moves by more under such a step has jumped


def with_fair_shares_settled(
    got: Result, ref: Result, point: Point, true_at: Callable[[Shift], Result], coarsest: torch.dtype
) -> Result:
    """`got`, with the reference's numbers wherever it has only shared a tie differently.

    `true_at` gives the float64 reference's gradients at moved operands.
    """
    ours, theirs = vector(got), vector(ref)
    # A narrower operand's share is rounded to its own dtype.
    steps_by_tensor = [max(Precision.of(each.dtype).step, Precision.of(coarsest).step) for each in leaves(got)]
    step = np.repeat(steps_by_tensor, [each.numel() for each in leaves(got)])
    room = ULPS[Accuracy.MATMUL] * step * (np.abs(theirs) + max(typical_size(theirs), 0.25))
    differs = ~(np.abs(ours - theirs) <= room) & np.isfinite(theirs)
    if np.iscomplexobj(ours) or not differs.any():
        return got
    tied, runs = _break_ties(differs, point, true_at)
    if not runs:
        return got
    if (differs & ~tied).any():  # an element also ties with a scalar that rounds to it
        steps = (differs & ~tied) * np.abs(point.elements) * torch.finfo(coarsest).eps / 2
        runs += [vector(run) for sign in (1, -1) if (run := true_at(point.moved_by(sign * steps))) is not None]
        tied |= _has_jumped(runs)
    # Tied elements are equal, so summing over equal elements sums over whole ties.
    equal = np.unique(point.elements, return_inverse=True)[1]
    sums = np.array([np.bincount(equal, run) for run in runs])
    # Where an element ties with a scalar, or with an operand that needs no gradient, the rest of the sum is unseen.
    is_open = (np.ptp(sums, axis=0) > _JUMP)[equal]
    slack = np.sqrt(np.bincount(equal, np.where(ours != theirs, room, 0) ** 2))
    adds_up = (np.abs(np.bincount(equal, ours - theirs)) <= slack)[equal]
    is_a_share = (np.min(runs, axis=0) - room <= ours) & (ours <= np.max(runs, axis=0) + room)
    return _replaced(got, ref, tied & np.where(is_open, is_a_share | ~_has_jumped(runs), adds_up))


def _has_jumped(runs: list[NDArray]) -> Mask:
    return np.ptp(runs, axis=0) > _JUMP


def _break_ties(doubtful: Mask, point: Point, true_at: Callable[[Shift], Result]) -> tuple[Mask, list[NDArray]]:
    """Which elements are in a tie, and the gradients with the ties broken in several ways.

    Each round lets one more of a tie's doubtful elements win, until none is left or none of the rest can.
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
    # Ties among more elements than there are rounds.
    return tied | (doubtful & np.isin(point.elements, point.elements[tied])), runs


def _replaced(got: Result, ref: Result, where: Mask) -> Result:
    masks = iter(torch.from_numpy(where).split([each.numel() for each in leaves(got)]))
    return map_tensors(lambda ours, theirs: theirs.where(next(masks).view(ours.shape).to(ours.device), ours), got, ref)
