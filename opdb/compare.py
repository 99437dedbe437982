"""Compares a result's values with a reference's, as cheaply as the result allows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from opdb import tolerance, torch_private
from opdb.dtypes import as_bits, is_inexact, widest
from opdb.op import Accuracy
from opdb.renderings import Rendering
from opdb.results import Finding
from opdb.structure import Malformed, Pair, describe, leaves, pair_up
from opdb.tolerance import Mask, Precision

_NUDGES = 12
_LEAST_TIE_BREAK = 1e-10  # a nudge of a few float64 ulps often rounds away
_HOPELESS = 1000  # times the allowance: further nudges won't cover such an error
_GRADIENT_TERMS = 0.25  # output gradients are near 1, even where the true gradient is 0
_MOST_ELEMENTS_IN_LANES = 150_000


def flat(tensors: list[torch.Tensor]) -> torch.Tensor:
    joined = tensors[0].reshape(-1) if len(tensors) == 1 else torch_private.flatten_all(tensors)
    if joined.is_conj() or joined.is_neg():
        joined = joined.resolve_conj().resolve_neg()
    return joined if joined.is_cpu else joined.cpu()


def raw_bytes(tensor: torch.Tensor) -> NDArray[np.uint8]:
    return as_bits(flat([tensor.detach()])).ravel().view(np.uint8)


def same_bits(a: NDArray, b: NDArray) -> bool:
    if a.size < 1 << 16:
        return a.tobytes() == b.tobytes()
    return bool(np.array_equal(a.ravel().view(np.uint8), b.ravel().view(np.uint8)))


def same_bytes(a: torch.Tensor, b: torch.Tensor) -> bool:
    return same_bits(raw_bytes(a), raw_bytes(b))


def _array(tensor: torch.Tensor, dtype: torch.dtype) -> NDArray:
    return tensor.to(widest(dtype)).numpy()


@dataclass
class Group:
    """The tensors of a result that have one dtype and device, end to end."""

    indices: list[int]
    pairs: list[Pair]
    got: torch.Tensor
    slow: torch.Tensor

    def take(self, tensors: list[torch.Tensor]) -> NDArray:
        """The same elements of another run of the reference."""
        chosen = [tensors[index] for index in self.indices]
        chosen = [t[..., 0] if t.dim() > pair.expected.dim() else t for t, pair in zip(chosen, self.pairs, strict=True)]
        joined = flat(chosen)
        return _array(joined if is_inexact(self.got.dtype) else joined.to(self.got.dtype), self.got.dtype)

    def finding(self, bad: Mask, expected: NDArray, allowed: NDArray | None, remark: str = "") -> Finding:
        got = _array(self.got, self.got.dtype)
        excess = np.abs(got.astype(np.complex128) - expected) / (1 if allowed is None else allowed)
        worst = int(np.argmax(np.where(bad, np.nan_to_num(excess, nan=np.inf), -1)))
        ends = list(accumulate(pair.got.numel() for pair in self.pairs))
        which = next(index for index, end in enumerate(ends) if worst < end)
        pair = self.pairs[which]
        index = tuple(map(int, np.unravel_index(worst - ends[which] + pair.got.numel(), pair.got.shape)))
        room = "exactly" if allowed is None else f"allowed error {allowed[worst]:.3g}"
        return Finding(
            "wrong-value",
            f"{describe(pair.path)} at index {index}: got {got[worst].item()!r}, expected {expected[worst].item()!r}"
            f" ({room}); {int(bad.sum())} of {bad.size} elements are wrong{remark}",
        )


def groups(pairs: list[Pair]) -> Iterator[Group]:
    by_type: dict[tuple[torch.dtype, torch.device], list[int]] = {}
    for index, pair in enumerate(pairs):
        by_type.setdefault((pair.got.dtype, pair.got.device), []).append(index)
    for indices in by_type.values():
        members = [pairs[index] for index in indices]
        yield Group(indices, members, flat([pair.got for pair in members]), flat([pair.expected for pair in members]))


@dataclass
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
        with torch.no_grad():
            for group in groups(pairs):
                finding = None if same_bytes(group.got, group.slow) else self._against_slow_path(group)
                finding = finding or self._against_opinions(group)
                if finding is not None:
                    return [finding]
        return []

    def _run(self, group: Group, rendering: Rendering) -> NDArray | None:
        if rendering not in self._runs:
            with torch.enable_grad():
                result = self.evaluate(rendering)
            self._runs[rendering] = None if result is None else leaves(result)
        tensors = self._runs[rendering]
        return None if tensors is None else group.take(tensors)

    def _precision(self, dtype: torch.dtype) -> Precision:
        own = Precision.of(dtype)
        return own if self.coarsest is None else max(own, Precision.of(self.coarsest)._replace(max=own.max))

    def _other_loops(self, group: Group) -> Iterator[NDArray]:
        if self.pointwise and group.pairs[0].got.is_cpu and group.got.numel() <= _MOST_ELEMENTS_IN_LANES:
            runs = (self._run(group, Rendering(loop=loop)) for loop in ("vector", "scalar"))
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
        if (np.abs(got - slow) < 2 * precision.step * np.abs(slow)).all():  # inside the rule, whatever the true value
            return None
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
            unnudged = self._run(group, Rendering(wide=True))
            if nudged is None or unnudged is None:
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
                allowed = tolerance.loose_allowance(opinion, precision)
                if (np.abs(got - opinion) <= allowed).all():
                    continue
                if self.accuracy in (Accuracy.REDUCTION, Accuracy.MATMUL):
                    allowed = allowed + tolerance.loose_allowance(np.array(tolerance.typical_size(opinion)), precision)
                bad = ~tolerance.acceptable(got, opinion, opinion, allowed, precision)
                bad, allowed = self._with_spread(group, got, opinion, opinion, allowed, bad)
            else:
                bad = got != opinion
            if bad.any():
                return group.finding(bad, opinion, allowed, f" according to {who}, and the slow path is wrong as well")
        return None
