"""Compares a result's values with a reference's, as cheaply as the result allows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from opdb import tolerance, torch_private
from opdb.dtypes import as_bits, is_inexact, widest
from opdb.op import Accuracy
from opdb.renderings import LOOPS, Rendering
from opdb.results import Finding
from opdb.structure import Malformed, Pairs, describe, leaves, pair_up
from opdb.tolerance import Mask, Precision

_NUDGES = 12
_LEAST_TIE_BREAK = 1e-10  # a nudge of a few float64 ulps often rounds away
_HOPELESS = 1000  # times the allowance: further nudges won't cover such an error
_GRADIENT_TERMS = 0.25  # output gradients are near 1, even where the true gradient is 0
_MOST_ELEMENTS_IN_LANES = 150_000
_MOST_ELEMENTS_KEPT = 50_000  # of a run of the reference, for the next group; the true values are always kept


def flat(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Their elements end to end, in a plain CPU tensor."""
    joined = torch_private.flatten_all([tensor.detach() if tensor.requires_grad else tensor for tensor in tensors])
    if joined.is_conj() or joined.is_neg():
        joined = joined.resolve_conj().resolve_neg()
    return joined if joined.is_cpu else joined.cpu()


def raw_bytes(tensor: torch.Tensor) -> NDArray[np.uint8]:
    return as_bits(flat([tensor])).ravel().view(np.uint8)


def same_bits(a: NDArray, b: NDArray) -> bool:
    if a.size < 1 << 16:
        return a.tobytes() == b.tobytes()
    return bool(np.array_equal(a.ravel().view(np.uint8), b.ravel().view(np.uint8)))


def same_bytes(a: torch.Tensor, b: torch.Tensor) -> bool:
    return same_bits(raw_bytes(a), raw_bytes(b))


def _array(tensor: torch.Tensor, dtype: torch.dtype) -> NDArray:
    wide = widest(dtype)
    return (tensor if tensor.dtype is wide else tensor.to(dtype=wide)).numpy()


@dataclass(slots=True)
class Group:
    """The tensors of a result that have one dtype and device, end to end."""

    pairs: Pairs
    indices: Sequence[int]
    got: torch.Tensor
    slow: torch.Tensor
    only: Mask | None = None  # the elements that are still in question, if not all

    def _narrowed(self, joined: torch.Tensor) -> NDArray:
        elements = _array(joined, self.got.dtype)
        return elements if self.only is None else elements[self.only]

    def take(self, tensors: list[torch.Tensor], *, lanes: bool = False) -> NDArray:
        """The same elements of another run of the reference, which may have joined all of its tensors already."""
        chosen = tensors if len(self.indices) == len(self.pairs.got) else [tensors[index] for index in self.indices]
        if lanes:
            ranks = [self.pairs.expected[index].dim() for index in self.indices]
            chosen = [each[..., 0] if each.dim() > rank else each for each, rank in zip(chosen, ranks, strict=True)]
        joined, dtype = flat(chosen), self.got.dtype
        return self._narrowed(joined if is_inexact(dtype) else joined.to(dtype=dtype))

    def finding(self, bad: Mask, expected: NDArray, allowed: NDArray | None, remark: str = "") -> Finding:
        got = self._narrowed(self.got)
        excess = np.abs(got.astype(np.complex128) - expected) / (1 if allowed is None else allowed)
        worst = int(np.argmax(np.where(bad, np.nan_to_num(excess, nan=np.inf), -1)))
        ends = list(accumulate(self.pairs.got[index].numel() for index in self.indices))
        place = worst if self.only is None else int(np.flatnonzero(self.only)[worst])
        which = next(index for index, end in enumerate(ends) if place < end)
        tensor, path = self.pairs.got[self.indices[which]], self.pairs.path(self.indices[which])
        index = tuple(map(int, np.unravel_index(place - ends[which] + tensor.numel(), tensor.shape)))
        room = "exactly" if allowed is None else f"allowed error {allowed[worst]:.3g}"
        return Finding(
            "wrong-value",
            f"{describe(path)} at index {index}: got {got[worst].item()!r}, expected {expected[worst].item()!r}"
            f" ({room}); {int(bad.sum())} of {ends[-1]} elements are wrong{remark}",
        )


def groups(pairs: Pairs) -> Iterator[Group]:
    types = pairs.types
    if types and types.count(types[0]) == len(types):
        yield Group(pairs, range(len(types)), flat(pairs.got), flat(pairs.expected))
        return
    for wanted in dict.fromkeys(types):
        indices = [index for index, each in enumerate(types) if each == wanted]
        yield Group(pairs, indices, flat([pairs.got[i] for i in indices]), flat([pairs.expected[i] for i in indices]))


@dataclass(slots=True)
class Comparison:
    """Holds a plain result to a reference. A result with the slow path's very bits needs no float64 run."""

    evaluate: Callable[[Rendering], Any]  # runs the reference; None where it has no answer in that rendering
    accuracy: Accuracy
    name: str = "result"
    pointwise: bool = False
    ties: bool = False
    is_gradient: bool = False
    terms: int = 0  # the most that a reduction can have had to add up
    coarsest: torch.dtype | None = None  # a dtype that the computation went through, whatever the result's
    # Independent answers, for when the slow path is wrong too: who gave it -> how to get it.
    opinions: dict[str, Callable[[], Any]] = field(default_factory=dict)
    _runs: dict[Rendering, list[torch.Tensor] | None] = field(default_factory=dict)

    def findings(self, got: Any, slow: Any) -> list[Finding]:
        try:
            pairs = pair_up(got, slow, (self.name,))
        except Malformed as malformed:
            return [Finding("wrong-metadata", str(malformed))]
        for group in groups(pairs):
            finding = None if same_bits(as_bits(group.got), as_bits(group.slow)) else self._against_slow_path(group)
            finding = finding or self._against_opinions(group)
            if finding is not None:
                return [finding]
        return []

    def _run(self, group: Group, rendering: Rendering) -> NDArray | None:
        if rendering in self._runs:
            tensors = self._runs[rendering]
        else:
            result = self.evaluate(rendering)
            tensors = None if result is None else leaves(result)
            if rendering == Rendering(wide=True) or group.got.numel() <= _MOST_ELEMENTS_KEPT:
                self._runs[rendering] = tensors
        return None if tensors is None else group.take(tensors, lanes=rendering.loop is not None)

    def _precision(self, dtype: torch.dtype) -> Precision:
        own = Precision.of(dtype)
        return own if self.coarsest is None else max(own, Precision.of(self.coarsest)._replace(max=own.max))

    def _other_loops(self, group: Group) -> Iterator[NDArray]:
        if self.pointwise and group.pairs.got[group.indices[0]].is_cpu and group.got.numel() <= _MOST_ELEMENTS_IN_LANES:
            runs = (self._run(group, Rendering(loop=loop)) for loop in LOOPS)
            yield from (run for run in runs if run is not None)

    def _against_slow_path(self, group: Group) -> Finding | None:
        dtype = group.got.dtype
        got, slow = _array(group.got, dtype), _array(group.slow, dtype)
        if is_inexact(dtype) and self.accuracy is not Accuracy.EXACT:
            return self._within_tolerance(group, got, slow)
        signs_count = dtype.is_floating_point and not self.ties

        def differs(other: NDArray) -> Mask:
            bad = ~tolerance.identical(got, other)
            return bad | ((got == 0) & (np.signbit(got) != np.signbit(other))) if signs_count else bad

        bad = differs(slow)
        if bad.any():
            for other in self._other_loops(group):
                bad &= differs(other)
        return group.finding(bad, slow, None) if bad.any() else None

    def _within_tolerance(self, group: Group, got: NDArray, slow: NDArray) -> Finding | None:
        precision = self._precision(group.got.dtype)
        # The others are inside the rule, whatever their true values.
        doubtful = ~(np.abs(got - slow) < 2 * precision.step * np.abs(slow)) & (got != slow)
        if not doubtful.any():
            return None
        if self.accuracy is not Accuracy.MATMUL:  # whose elements lend each other room
            group, got, slow = replace(group, only=doubtful), got[doubtful], slow[doubtful]
        true = self._run(group, Rendering(wide=True))
        true = slow if true is None else true
        allowed = tolerance.allowance(slow, true, self.accuracy, precision, _GRADIENT_TERMS * self.is_gradient)
        if self.accuracy is Accuracy.REDUCTION:
            allowed = allowed + tolerance.running_sum_error(true, self.terms, precision)
        bad = ~tolerance.acceptable(got, slow, true, allowed, precision)
        if bad.any():
            for other in self._other_loops(group):
                room = tolerance.allowance(other, true, self.accuracy, precision)
                bad &= ~tolerance.acceptable(got, other, true, room, precision)
        bad, allowed = self._with_spread(group, got, slow, true, allowed, bad)
        return group.finding(bad, true, allowed) if bad.any() else None

    def _with_spread(
        self, group: Group, got: NDArray, slow: NDArray, true: NDArray, allowed: NDArray, bad: Mask
    ) -> tuple[Mask, NDArray]:
        """What is still bad, and what is allowed, once the effect of rounding the inputs is added."""
        precision = self._precision(group.got.dtype)
        unnudged = self._run(group, Rendering(wide=True)) if bad.any() else None
        if unnudged is None:
            return bad, allowed
        widened = allowed
        nudge = tolerance.nudge_size(self.accuracy, precision)
        keep_ties, break_ties = self.is_gradient and not self.ties, self.is_gradient and self.ties
        nudge = max(nudge, _LEAST_TIE_BREAK * break_ties)
        for trial in range(_NUDGES):
            if not bad.any():
                break
            if trial >= 4 and not (np.abs(got - true)[bad] < _HOPELESS * widened[bad]).all():
                break
            nudged = self._run(group, Rendering("cpu", True, nudge, trial, keep_ties, break_ties))
            if nudged is None:
                break
            spread = tolerance.finite_distance(nudged, unnudged)
            widened = np.maximum(widened, allowed + tolerance.SPREAD_FACTOR * spread)
            bad &= ~tolerance.acceptable(got, slow, true, widened, precision)
        return bad, widened

    def _against_opinions(self, group: Group) -> Finding | None:
        dtype = group.got.dtype
        for who, ask in self.opinions.items():
            answer = ask()
            if answer is None:
                continue
            got, opinion = _array(group.got, dtype), group.take(leaves(answer))
            allowed = None
            if is_inexact(dtype):
                precision = self._precision(dtype)
                if tolerance.loosely_agree(got, opinion, precision):
                    continue
                allowed = tolerance.loose_allowance(opinion, precision)
                if self.accuracy in (Accuracy.REDUCTION, Accuracy.MATMUL):
                    allowed = allowed + tolerance.loose_allowance(np.array(tolerance.typical_size(opinion)), precision)
                bad = ~tolerance.acceptable(got, opinion, opinion, allowed, precision)
                bad, allowed = self._with_spread(group, got, opinion, opinion, allowed, bad)
            else:
                bad = got != opinion
            if bad.any():
                return group.finding(bad, opinion, allowed, f" according to {who}, and the slow path is wrong as well")
        return None
