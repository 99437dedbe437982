"""Compares a result's values with a reference's, as cheaply as the result allows."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from opdb.comparison import tolerance
from opdb.comparison.rounding import RoundingErrors, is_half_precision
from opdb.comparison.spans import Lengths, wrong_spans
from opdb.comparison.structure import Malformed, Pairs, in_common_dtypes, leaves, pair_up
from opdb.comparison.tolerance import Mask, Precision
from opdb.comparison.windows import windows
from opdb.model.findings import Finding, wrong_element
from opdb.model.op import Accuracy
from opdb.model.types import Result
from opdb.runtime import torch_private
from opdb.runtime.dtypes import as_bits, from_bits, is_float8, is_inexact, widest
from opdb.tensors.reference_modes import LOOPS, ReferenceMode

# In the result of a bug's model: an element that may hold anything. Every float dtype has this number.
ANY_VALUE = -57_344.0

_NUDGES = 12
_LEAST_TIE_BREAK = 1e-10  # a nudge of a few float64 ulps often rounds away
_HOPELESS = 1000  # times the allowance: further nudges won't cover such an error
_GRADIENT_TERMS = 0.25  # they are about as large as the output gradient, even where the true gradient is 0
_MOST_ELEMENTS_IN_LANES = 150_000
_MOST_ELEMENTS_KEPT = 50_000  # of a run of the reference, for the next group; the true values are always kept


def flat(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Their elements end to end, in a dense CPU tensor."""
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
    ref: torch.Tensor
    only: NDArray[np.int64] | None = None  # the positions of the elements that are in question, if not all are
    checked: int = 0  # how many were looked at, if not all

    def narrowed(self, joined: torch.Tensor) -> NDArray:
        """Return the elements in question of a tensor like `got`, in float64 if they are floats."""
        if self.only is None:
            return _array(joined, self.got.dtype)
        return _array(from_bits(as_bits(joined)[self.only], joined.dtype), self.got.dtype)

    def within(self, mask: Mask) -> "Group":
        """Return the group with only those of its elements in question at which `mask` is true."""
        return replace(self, only=np.flatnonzero(mask) if self.only is None else self.only[mask])

    def thinned(self, most: int) -> "Group":
        """Return the group with about `most` elements in question, some from each of its tensors."""
        sizes = [self.pairs.got[index].numel() for index in self.indices]
        starts, share = accumulate(sizes, initial=0), most // len(sizes)
        chosen = [start + windows(size, share) for start, size in zip(starts, sizes, strict=False)]
        return replace(self, only=np.concatenate(chosen), checked=sum(map(len, chosen)))

    def take(self, tensors: list[torch.Tensor], *, lanes: bool = False) -> NDArray:
        """The same elements of another run of the reference, which may have joined all of its tensors already."""
        chosen = tensors if len(self.indices) == len(self.pairs.got) else [tensors[index] for index in self.indices]
        if lanes:
            ranks = [self.pairs.expected[index].dim() for index in self.indices]
            chosen = [each[..., 0] if each.dim() > rank else each for each, rank in zip(chosen, ranks, strict=True)]
        joined, dtype = flat(chosen), self.got.dtype
        return self.narrowed(joined if is_inexact(dtype) else joined.to(dtype=dtype))

    def parts(self) -> dict[int, Mask]:
        """For a result that is a list: which of the elements belong to each of its items."""
        items = [self.pairs.path(index)[1] for index in self.indices]
        sizes = [self.pairs.got[index].numel() for index in self.indices]
        if self.only is not None:
            sizes = np.diff(np.searchsorted(self.only, np.cumsum([0, *sizes]))).tolist()
        owners = np.repeat(items, sizes)
        return {int(item): owners == item for item in set(items)}

    def finding(self, bad: Mask, expected: NDArray, allowed: NDArray | None, remark: str, lengths: Lengths) -> Finding:
        got = self.narrowed(self.got)
        excess = np.abs(got.astype(np.complex128) - expected) / (1 if allowed is None else allowed)
        worst = int(np.argmax(np.where(bad, np.nan_to_num(excess, nan=np.inf), -1)))
        places = np.arange(len(bad)) if self.only is None else self.only
        finding = wrong_element(
            *self.pairs.locate(int(places[worst]), self.indices),
            got[worst].item(),
            expected[worst].item(),
            None if allowed is None else float(allowed[worst]),
            f"{int(bad.sum())} of {self.checked or self.got.numel()} elements are wrong{remark}",
        )
        return replace(finding, spans=wrong_spans(self.pairs, self.indices, places[bad], lengths))


def following(findings: Sequence[Finding]) -> list[Finding]:
    """For what is found by looking past wrong metadata."""
    return [replace(each, follows=True) for each in findings]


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
    """Holds a result of dense tensors to a reference. A result with the reference's very bits needs no float64 run."""

    evaluate: Callable[[ReferenceMode], Any]  # runs the reference; None where it has no answer in that mode
    accuracy: Accuracy
    name: str = "result"
    pointwise: bool = False
    ties: bool = False
    is_gradient: bool = False
    gradient_scale: float = 1.0  # the typical size of the output gradient
    terms: int = 0  # the most that a reduction can have had to add up
    summed_items: Collection[int] | None = None  # with `items_apart`: the only items that are such sums
    coarsest: torch.dtype | None = None  # a dtype that the computation went through, whatever the result's
    # Independent answers, for when the reference is wrong too: who gave it -> how to get it.
    opinions: dict[str, Callable[[], Any]] = field(default_factory=dict)
    opinions_dtype: torch.dtype | None = None  # the dtype to whose precision they agree, if not the result's
    opinions_terms: int = 0  # they get room for the error of a running sum of so many terms
    # Each runs the reference with its steps in another order, which overflows elsewhere. The result may agree with any.
    other_orders: Sequence[Callable[[], Any]] = ()
    # Where the result has an item for each of some arguments, such as their gradients: the position or keyword of each.
    arguments: Sequence[int | str] = ()
    rounding: RoundingErrors | None = None  # gets the errors of half-precision results, for the case to judge
    exact: Sequence[torch.Tensor] = ()  # the reference's flags and counts, which are never rounded
    # Where the reference has NaN any value will do, and where it has an infinity any that isn't finite.
    nan_is_undefined: bool = False
    may_overflow: bool = False  # an element that isn't finite, or is zero, will do too
    may_cancel: bool = False  # a result that is 0 throughout may be the difference of equal terms
    is_modelled: bool = False  # the reference is the model of a bug
    # The result's items are unrelated, so a large one makes no room for errors in a small one.
    items_apart: bool = False
    lengths: Lengths = ()  # of the sequences in a packed result, to say where its wrong elements lie
    most_elements: int | None = None  # of more than so many, only windows are held to the tolerance
    outliers: float = 0.0  # with `items_apart`: the share of an item's elements that may be wrong
    # Gives a further allowance for each element, in the shape of the result, such as for errors that steps pile up.
    further_room: Callable[[], Result] | None = None
    _runs: dict[ReferenceMode, list[torch.Tensor] | None] = field(default_factory=dict)

    def findings(self, got: Result, ref: Result) -> list[Finding]:
        """At most one about the values: for gradients, one for each operand."""
        try:
            pairs = pair_up(got, ref, (self.name,))
        except Malformed as malformed:
            if malformed.finding.aspect != "dtype":
                return [malformed.finding]
            self.rounding = None
            return [malformed.finding, *following(self.findings(*in_common_dtypes(got, ref)))]
        findings = self._wrong_counts(pairs) if self.exact else []
        for group in () if findings else groups(pairs):
            if self.is_modelled and (group.got.element_size() > 2 or is_inexact(group.got.dtype)):
                group.got = group.got.where(group.ref != ANY_VALUE, group.ref)
            if self.nan_is_undefined:
                ours, theirs = (each.float() if is_float8(each.dtype) else each for each in (group.got, group.ref))
                is_free = theirs.isnan() | (theirs.isinf() & ~ours.isfinite())
                group.got = group.got.where(~is_free, group.ref)
            if self.may_overflow and is_inexact(group.got.dtype):
                ours = group.got.float() if is_float8(group.got.dtype) else group.got
                group.got = group.got.where(ours.isfinite() & (ours != 0), group.ref)
            is_same = same_bits(as_bits(group.got), as_bits(group.ref))
            if self.most_elements is not None and group.got.numel() > self.most_elements:
                group = group.thinned(self.most_elements)
            found = [] if is_same else self._against_reference(group)
            findings += found or self._against_opinions(group)
            if findings and not self.is_gradient:
                break
        return findings

    def _wrong_counts(self, pairs: Pairs) -> list[Finding]:
        exact = set(map(id, self.exact))
        for index in (index for index, tensor in enumerate(pairs.expected) if id(tensor) in exact):
            group = Group(pairs, [index], flat([pairs.got[index]]), flat([pairs.expected[index]]))
            got, ref = (_array(each, each.dtype) for each in (group.got, group.ref))
            if findings := self._wrong(group, got != ref, ref, None):
                return findings
        return []

    def _wrong(
        self, group: Group, bad: Mask, expected: NDArray, allowed: NDArray | None, remark: str = ""
    ) -> list[Finding]:
        for own in group.parts().values() if self.outliers else ():
            bad = bad & ~own if bad[own].sum() <= self.outliers * own.sum() else bad
        if not bad.any():
            return []
        if not self.is_gradient:
            return [group.finding(bad, expected, allowed, remark, self.lengths)]
        return [
            replace(group.finding(bad & own, expected, allowed, remark, self.lengths), argument=self.arguments[item])
            for item, own in sorted(group.parts().items())
            if (bad & own).any()
        ]

    def _run(self, group: Group, mode: ReferenceMode) -> NDArray | None:
        if mode in self._runs:
            tensors = self._runs[mode]
        else:
            result = self.evaluate(mode)
            tensors = None if result is None else leaves(result)
            if mode == ReferenceMode(wide=True) or group.got.numel() <= _MOST_ELEMENTS_KEPT:
                self._runs[mode] = tensors
        return None if tensors is None else group.take(tensors, lanes=mode.loop is not None)

    def _precision(self, dtype: torch.dtype) -> Precision:
        own = Precision.of(dtype)
        return own if self.coarsest is None else max(own, Precision.of(self.coarsest)._replace(max=own.max))

    def _other_right_answers(self, group: Group) -> Iterator[NDArray]:
        if self.pointwise and group.pairs.got[group.indices[0]].is_cpu and group.got.numel() <= _MOST_ELEMENTS_IN_LANES:
            runs = (self._run(group, ReferenceMode(loop=loop)) for loop in LOOPS)
            yield from (run for run in runs if run is not None)
        yield from (group.take(leaves(result)) for run in self.other_orders if (result := run()) is not None)

    def _against_reference(self, group: Group) -> list[Finding]:
        dtype = group.got.dtype
        got, ref = group.narrowed(group.got), group.narrowed(group.ref)
        if is_float8(dtype) and self.accuracy is not Accuracy.EXACT:
            allowed = tolerance.float8_allowance(ref, self.accuracy, Precision.of(dtype))
            return self._wrong(group, ~tolerance.acceptable(got, ref, ref, allowed, Precision.of(dtype)), ref, allowed)
        if is_inexact(dtype) and self.accuracy is not Accuracy.EXACT:
            findings = self._within_tolerance(group, got, ref)
            if not findings:
                self._note_rounding(group, got, ref)
            return findings
        signs_count = dtype.is_floating_point and not self.ties

        def differs(other: NDArray) -> Mask:
            bad = ~tolerance.identical(got, other)
            return bad | ((got == 0) & (np.signbit(got) != np.signbit(other))) if signs_count else bad

        bad = differs(ref)
        if bad.any():
            for other in self._other_right_answers(group):
                bad &= differs(other)
        return self._wrong(group, bad, ref, None)

    def _note_rounding(self, group: Group, got: NDArray, ref: NDArray) -> None:
        dtype = group.got.dtype
        if self.rounding is None or dtype.is_complex or not is_half_precision(self._precision(dtype)):
            return
        true = self._run(group, ReferenceMode(wide=True))
        if true is None:
            return
        parts = {self.arguments[item]: own for item, own in group.parts().items()} if self.arguments else {}
        for argument, own in parts.items() or [(None, slice(None))]:
            self.rounding.add(self.name, argument, got[own], ref[own], true[own], dtype)

    def _within_tolerance(self, group: Group, got: NDArray, ref: NDArray) -> list[Finding]:
        precision = self._precision(group.got.dtype)
        # The others are inside the rule, whatever their true values.
        doubtful = ~(np.abs(got - ref) < 2 * precision.step * np.abs(ref)) & (got != ref)
        if not doubtful.any():
            return []
        if self.accuracy is not Accuracy.MATMUL:  # whose elements share their allowance
            group, got, ref = group.within(doubtful), got[doubtful], ref[doubtful]
        true = self._run(group, ReferenceMode(wide=True))
        true = ref if true is None else true
        floor = _GRADIENT_TERMS * self.gradient_scale * self.is_gradient
        allowed = np.empty(len(ref))
        for item, own in group.parts().items() if self.items_apart else [(0, slice(None))]:
            allowed[own] = tolerance.allowance(ref[own], true[own], self.accuracy, precision, floor)
            if self.may_cancel and not true[own].any():
                allowed[own] += tolerance.cancellation_error(precision)
            if self.terms and (self.summed_items is None or item in self.summed_items):
                allowed[own] += tolerance.running_sum_error(true[own], self.terms, precision)
        if self.further_room is not None:
            allowed += np.abs(group.take(leaves(self.further_room())))
        bad = ~tolerance.acceptable(got, ref, true, allowed, precision)
        if bad.any():
            for other in self._other_right_answers(group):
                room = tolerance.allowance(other, true, self.accuracy, precision)
                bad &= ~tolerance.acceptable(got, other, true, room, precision)
                if not bad.any():
                    break
        bad, allowed = self._with_spread(group, got, ref, true, allowed, bad)
        return self._wrong(group, bad, true, allowed)

    def _with_spread(
        self, group: Group, got: NDArray, ref: NDArray, true: NDArray, allowed: NDArray, bad: Mask
    ) -> tuple[Mask, NDArray]:
        """What is still bad, and what is allowed, once the effect of rounding the inputs is added."""
        precision = self._precision(group.got.dtype)
        unnudged = self._run(group, ReferenceMode(wide=True)) if bad.any() else None
        if unnudged is None:
            return bad, allowed
        widened = allowed
        nudge = tolerance.nudge_size(self.accuracy, precision)
        keep_ties, break_ties = self.is_gradient and not self.ties, self.is_gradient and self.ties
        nudge = max(nudge, _LEAST_TIE_BREAK * break_ties)
        for trial in range(_NUDGES):
            if not bad.any():
                break
            hopeful = np.abs(got - true)[bad] < _HOPELESS * widened[bad]
            # One hopeless element settles a result, but another operand's gradient may still be right.
            if trial >= 4 and not (hopeful.any() if self.is_gradient else hopeful.all()):
                break
            nudged = self._run(group, ReferenceMode("cpu", True, nudge, trial, keep_ties, break_ties))
            if nudged is None:
                break
            spread = tolerance.finite_distance(nudged, unnudged)
            widened = np.maximum(widened, allowed + tolerance.SPREAD_FACTOR * spread)
            bad &= ~tolerance.acceptable(got, ref, true, widened, precision)
        return bad, widened

    def _against_opinions(self, group: Group) -> list[Finding]:
        dtype = group.got.dtype
        for who, ask in self.opinions.items():
            answer = ask()
            if answer is None:
                continue
            got, opinion = group.narrowed(group.got), group.take(leaves(answer))
            allowed = None
            if is_inexact(dtype):
                precision = max(self._precision(dtype), Precision.of(self.opinions_dtype or dtype))
                if tolerance.loosely_agree(got, opinion, precision):
                    continue
                allowed = tolerance.loose_allowance(opinion, precision)
                if self.accuracy in (Accuracy.REDUCTION, Accuracy.MATMUL):
                    allowed = allowed + tolerance.loose_allowance(np.array(tolerance.typical_size(opinion)), precision)
                allowed = allowed + tolerance.running_sum_error(opinion, self.opinions_terms, precision)
                bad = ~tolerance.acceptable(got, opinion, opinion, allowed, precision)
                bad, allowed = self._with_spread(group, got, opinion, opinion, allowed, bad)
            else:
                bad = got != opinion
            if bad.any():
                return self._wrong(
                    group, bad, opinion, allowed, f" according to {who}, and the reference is wrong as well"
                )
        return []
