"""Compares the values of a result with those of a reference, as cheaply as the result allows.

Equal bits need no tolerance. Otherwise the reference is run again in float64, for the "true" values, and each element
has to be within its allowance of those. An element that isn't gets two more chances: it may match another right answer,
or lie within what slightly moved ("nudged") inputs give. `tolerance` has the formulas.

A result that passes is then compared with "opinions", which are independent answers such as NumPy's.

Where the reference itself is likely to be wrong, as in a sum of millions, the true values take its place.
"""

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

# The model of a known bug returns this for an element that may hold anything. It is exact in float16 and bfloat16.
ANY_VALUE = -57_344.0

_NUDGES = 12  # the most runs of the reference on nudged inputs
_LEAST_TIE_BREAK = 1e-10  # the least nudge for breaking ties, since one of a few float64 ulps often rounds away
_HOPELESS_FACTOR = 1000  # further nudges won't excuse an error of this many times the allowance
# The terms that a gradient sums are taken to be at least this share of the output gradient. They have rounding errors
# even where they cancel, and the true gradient is 0.
_GRADIENT_TERMS = 0.25
# Running the reference through each CPU loop repeats every element 64 times, so larger results go without it.
_MOST_ELEMENTS_IN_LANES = 150_000
# A run of the reference is cached for the next `Group` only up to this size. The plain float64 run always is.
_MOST_ELEMENTS_KEPT = 50_000


def flat(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Return the elements of all `tensors`, end to end, in one dense CPU tensor."""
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
    """Those tensors of a result that have one dtype and device, joined into one flat tensor to compare them at once."""

    pairs: Pairs
    indices: Sequence[int]  # which tensors of `pairs` are in the group
    got: torch.Tensor
    ref: torch.Tensor
    # The positions of the elements that are still in question, or None for all of them.
    only: NDArray[np.int64] | None = None
    checked: int = 0  # how many elements `thinned` has left, or 0 if all are compared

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
        """Return the elements in question from the `tensors` of another run of the reference.

        That run may have joined all of its tensors already. `lanes` says that it repeated each element along a new last
        dim, to reach one of the CPU's `LOOPS`.
        """
        chosen = tensors if len(self.indices) == len(self.pairs.got) else [tensors[index] for index in self.indices]
        if lanes:
            ranks = [self.pairs.expected[index].dim() for index in self.indices]
            chosen = [each[..., 0] if each.dim() > rank else each for each, rank in zip(chosen, ranks, strict=True)]
        joined, dtype = flat(chosen), self.got.dtype
        return self.narrowed(joined if is_inexact(dtype) else joined.to(dtype=dtype))

    def parts(self) -> dict[int, Mask]:
        """Return, for each item of a result that is a list, a mask of its elements among those in question."""
        items = [self.pairs.path(index)[1] for index in self.indices]
        sizes = [self.pairs.got[index].numel() for index in self.indices]
        if self.only is not None:
            sizes = np.diff(np.searchsorted(self.only, np.cumsum([0, *sizes]))).tolist()
        owners = np.repeat(items, sizes)
        return {int(item): owners == item for item in set(items)}

    def finding(self, bad: Mask, expected: NDArray, allowed: NDArray | None, remark: str, lengths: Lengths) -> Finding:
        """Return a finding about the worst of the `bad` elements, which also says where all of them lie."""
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
    """Return the findings marked as possible effects of wrong metadata, such as a wrong dtype, in the same sample."""
    return [replace(each, follows=True) for each in findings]


def groups(pairs: Pairs) -> Iterator[Group]:
    """Yield a `Group` for each dtype and device in the result."""
    types = pairs.types
    if types and types.count(types[0]) == len(types):
        yield Group(pairs, range(len(types)), flat(pairs.got), flat(pairs.expected))
        return
    for wanted in dict.fromkeys(types):
        indices = [index for index, each in enumerate(types) if each == wanted]
        yield Group(pairs, indices, flat([pairs.got[i] for i in indices]), flat([pairs.expected[i] for i in indices]))


@dataclass(slots=True)
class Comparison:
    """The rules for comparing one result of dense tensors with its reference. Call `findings` to compare them."""

    evaluate: Callable[[ReferenceMode], Any]  # runs the reference, and returns None if it has no answer in that mode
    accuracy: Accuracy
    name: str = "result"
    pointwise: bool = False
    ties: bool = False  # the op chooses among equal values, as `max` does, so a zero may have either sign
    is_gradient: bool = False
    gradient_scale: float = 1.0  # the typical size of the output gradient
    terms: int = 0  # the most terms that a reduction may have added up for one element
    summed_items: Collection[int] | None = None  # with `items_apart`, only these items are such sums; None means all
    coarsest: torch.dtype | None = None  # a dtype that the computation went through, whatever the result's
    # Independent answers, in case the reference is wrong too. Each key names a source, and its value gets the answer.
    opinions: dict[str, Callable[[], Any]] = field(default_factory=dict)
    opinions_dtype: torch.dtype | None = None  # the dtype to whose precision they agree, if not the result's
    opinions_terms: int = 0  # an opinion may have the error of a running sum of this many terms
    # Each runs the reference with its steps in another order, which overflows elsewhere. The result may agree with any.
    other_orders: Sequence[Callable[[], Any]] = ()
    # Where the result has an item for each of some arguments, such as their gradients: the position or keyword of each.
    arguments: Sequence[int | str] = ()
    # Collects the errors of half-precision results, so that the case can look for a bias over all of its samples.
    rounding: RoundingErrors | None = None
    exact: Sequence[torch.Tensor] = ()  # the reference's flags and counts, which are never rounded
    # If set, any value passes where the reference has NaN, and any non-finite one where it has an infinity.
    nan_is_undefined: bool = False
    may_overflow: bool = False  # if set, an element that is infinite, NaN or zero passes too
    may_cancel: bool = False  # if set, a result that is 0 throughout may be the difference of equal terms
    is_modelled: bool = False  # the reference imitates a known bug, and may return `ANY_VALUE`
    # The reference's result in the sample's dtype counts for nothing: neither its bits nor its error excuse the op's.
    # With `is_modelled` it is the other way round, since a model of such a bug comes out right in float64.
    held_to_truth: bool = False
    # Each item of the result gets its own allowance, so that a large item makes no room for errors in a small one.
    items_apart: bool = False
    lengths: Lengths = ()  # of the sequences in a packed result, to say where its wrong elements lie
    most_elements: int | None = None  # in a larger result, only about this many elements are compared
    outliers: float = 0.0  # with `items_apart`: the share of an item's elements that may be wrong
    # Gives a further allowance for each element, in the shape of the result, such as for errors that steps pile up.
    further_room: Callable[[], Result] | None = None
    _runs: dict[ReferenceMode, list[torch.Tensor] | None] = field(default_factory=dict)

    def findings(self, got: Result, ref: Result) -> list[Finding]:
        """Return how `got` differs from `ref`. There is at most one finding about values, or one for each gradient."""
        try:
            pairs = pair_up(got, ref, (self.name,))
        except Malformed as malformed:
            if malformed.finding.aspect != "dtype":
                return [malformed.finding]
            self.rounding = None
            return [malformed.finding, *following(self.findings(*in_common_dtypes(got, ref)))]
        findings = self._wrong_counts(pairs) if self.exact else []
        for group in () if findings else groups(pairs):
            if self.held_to_truth and (true := self._run(group, ReferenceMode(wide=True))) is not None:
                group.ref = torch.from_numpy(true).to(group.ref.dtype)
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
        """Return a finding if a tensor that is listed in `exact` differs at all."""
        exact = set(map(id, self.exact))
        for index in (index for index, tensor in enumerate(pairs.expected) if id(tensor) in exact):
            group = Group(pairs, [index], flat([pairs.got[index]]), flat([pairs.expected[index]]))
            got, ref = (_array(each, each.dtype) for each in (group.got, group.ref))
            if findings := self._findings_at(group, got != ref, ref, None):
                return findings
        return []

    def _findings_at(
        self, group: Group, bad: Mask, expected: NDArray, allowed: NDArray | None, remark: str = ""
    ) -> list[Finding]:
        """Return the findings for the `bad` elements: one for a result, or one for each operand's gradient."""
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
        """Run the reference in `mode`, and return the group's elements of its result, or None if it has none."""
        if self.held_to_truth and self.is_modelled and mode.wide:
            return None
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
        """Yield what the reference gives through the CPU's other loops, and with its steps in other orders."""
        if self.pointwise and group.pairs.got[group.indices[0]].is_cpu and group.got.numel() <= _MOST_ELEMENTS_IN_LANES:
            runs = (self._run(group, ReferenceMode(loop=loop)) for loop in LOOPS)
            yield from (run for run in runs if run is not None)
        yield from (group.take(leaves(result)) for run in self.other_orders if (result := run()) is not None)

    def _against_reference(self, group: Group) -> list[Finding]:
        dtype = group.got.dtype
        got, ref = group.narrowed(group.got), group.narrowed(group.ref)
        if is_float8(dtype) and self.accuracy is not Accuracy.EXACT:
            allowed = tolerance.float8_allowance(ref, self.accuracy, Precision.of(dtype))
            return self._findings_at(
                group, ~tolerance.acceptable(got, ref, ref, allowed, Precision.of(dtype)), ref, allowed
            )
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
        return self._findings_at(group, bad, ref, None)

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
        # An element that is this near to the reference passes whatever its true value is, so it needs no float64 run.
        doubtful = ~(np.abs(got - ref) < 2 * precision.step * np.abs(ref)) & (got != ref)
        if not doubtful.any():
            return []
        # In the MATMUL class each allowance depends on all elements, so none of them can be dropped.
        if self.accuracy is not Accuracy.MATMUL:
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
            if self.terms and self.accuracy is Accuracy.MATMUL and not self.is_gradient:
                # The error of a mean that is subtracted reaches small elements too.
                typical = np.array(tolerance.typical_size(true[own]))
                allowed[own] += tolerance.running_sum_error(typical, self.terms, precision)
        if self.further_room is not None:
            allowed += np.abs(group.take(leaves(self.further_room())))
        bad = ~tolerance.acceptable(got, ref, true, allowed, precision)
        if bad.any():
            for other in self._other_right_answers(group):
                room = tolerance.allowance(other, true, self.accuracy, precision)
                bad &= ~tolerance.acceptable(got, other, true, room, precision)
                if not bad.any():
                    break
        bad, allowed = self._allow_for_input_rounding(group, got, ref, true, allowed, bad)
        return self._findings_at(group, bad, true, allowed)

    def _allow_for_input_rounding(
        self, group: Group, got: NDArray, ref: NDArray, true: NDArray, allowed: NDArray, bad: Mask
    ) -> tuple[Mask, NDArray]:
        """Widen the allowance by how far the result moves when the inputs are nudged, as rounding would move them.

        Return the elements that are still bad, and the new allowance.
        """
        if self.held_to_truth and not self.is_gradient:  # such operands are chosen so that little cancels
            return bad, allowed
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
            may_yet_pass = np.abs(got - true)[bad] < _HOPELESS_FACTOR * widened[bad]
            # One hopeless element settles a result, but another operand's gradient may still be right.
            if trial >= 4 and not (may_yet_pass.any() if self.is_gradient else may_yet_pass.all()):
                break
            nudged = self._run(group, ReferenceMode("cpu", True, nudge, trial, keep_ties, break_ties))
            if nudged is None:
                break
            spread = tolerance.finite_distance(nudged, unnudged)
            widened = np.maximum(widened, allowed + tolerance.SPREAD_FACTOR * spread)
            bad &= ~tolerance.acceptable(got, ref, true, widened, precision)
        return bad, widened

    def _against_opinions(self, group: Group) -> list[Finding]:
        """Compare a result that agrees with the reference with each independent answer, under a looser tolerance."""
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
                bad, allowed = self._allow_for_input_rounding(group, got, opinion, opinion, allowed, bad)
            else:
                bad = got != opinion
            if bad.any():
                return self._findings_at(
                    group, bad, opinion, allowed, f" according to {who}, and the reference is wrong as well"
                )
        return []
