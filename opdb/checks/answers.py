"""The core of every comparison: run an op's reference on one call's operands, and hold a result to what it gives.

It doesn't know where the operands come from. `Trial` builds them from a sample's recipe, and the watch's `RecordedCall`
takes them from copies of a program's tensors.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch

from opdb.comparison.compare import Comparison, following
from opdb.comparison.rounding import RoundingErrors
from opdb.comparison.state import common_state
from opdb.comparison.structure import Malformed, each_result, in_common_dtypes, leaves, pair_up, to_components
from opdb.comparison.tolerance import LONGEST_RUNNING_SUM
from opdb.model.families import HELD_TO_TRUTH, LARGE, SPECIAL
from opdb.model.findings import Finding
from opdb.model.op import Accuracy, Function, Op
from opdb.model.recipes import Dense, TensorList, shapes_of
from opdb.model.sample import Sample
from opdb.model.types import Argument, Result
from opdb.runtime import devices
from opdb.runtime.dtypes import DTYPES, INEXACT, is_inexact, widest
from opdb.runtime.errors import BrokenReference, EmulatorGap
from opdb.tensors.builder import NeedsGrad, Operands, Shift
from opdb.tensors.reference_modes import ReferenceMode
from reference_impls.inplace import store

# The exceptions with which torch refuses a call. Anything else from a reference is a mistake in the reference.
REFUSALS = (RuntimeError, ValueError, TypeError, IndexError, ArithmeticError)
WIDE = ReferenceMode(wide=True)


class Outcome(NamedTuple):
    """What a call returned, or else what it raised."""

    value: Any = None
    error: Exception | None = None


def _is_inexact_scalar(argument: Argument) -> bool:
    """Whether it is a Python float or complex number, or a 0-dim tensor that has such a dtype of its own."""
    if isinstance(argument, Dense):
        return argument.shape == () and argument.dtype in INEXACT
    return isinstance(argument, float | complex)


def _updates_operands(sample: Sample) -> bool:
    return sample.call.writes is not None and bool(sample.call.writes.compared)


@dataclass
class Answers(ABC):
    """The right answers to one call: in its own dtype, in float64, on nudged inputs, and according to NumPy."""

    op: Op
    sample: Sample  # describes the call's arguments
    device: str = "cpu"
    _: KW_ONLY
    rounding: RoundingErrors | None = None  # collects the errors of half-precision results, to see if they lean
    modelled: bool = False  # the op's reference is the model of a known bug, which may read more than the components
    variant: str = field(init=False)
    written: tuple[int | str, ...] = field(init=False)  # the positions or keywords of the arguments that are written

    def __post_init__(self) -> None:
        if self.op.is_pytorchs and (documented := self.op.judging.documented) is not None:
            self.op = self.op.having(**documented(self.sample), documented=None)
        self.variant = self.op.variant_of(self.sample)
        self.written = self.op.mutates if self.variant == "inplace" else ("out",) if self.variant == "out" else ()

    @abstractmethod
    def reference_operands(
        self, mode: ReferenceMode, *, needs_grad: NeedsGrad | None = None, shift: Shift | None = None
    ) -> Operands:
        """Return operands for one run of the reference. `shift` moves those that need a gradient."""

    @abstractmethod
    def numpy_operands(self, convert: Callable[[torch.dtype], torch.dtype]) -> Operands:
        """Return operands for the op's NumPy reference, on the CPU, with their dtypes mapped by `convert`."""

    @property
    def reference_mode(self) -> ReferenceMode:
        """The mode in which the reference gets the same operands as the op."""
        return ReferenceMode(self.device)

    @property
    def may_change(self) -> tuple[int | str, ...]:
        """The arguments in `written`, and those that a declared op updates or uses as scratch space."""
        writes = self.sample.call.writes
        return self.written if writes is None else (*self.written, *writes.compared, *writes.scratch)

    def with_updates(self, result: Result, operands: Operands) -> Result:
        """Return what a call has returned. If it updates operands too, return a list of its results and of those."""
        writes = self.sample.call.writes
        if writes is None or not writes.compared:
            return result
        updated = [operands.kwargs[key] if isinstance(key, str) else operands.args[key] for key in writes.compared]
        results = each_result(result) if writes.returns_list else [result] * writes.results
        return [*results, *updated]

    def targets(self, operands: Operands) -> Result:
        """Return what an in-place or `out=` call has written, in the shape of a result."""
        targets = [operands.kwargs[key] if isinstance(key, str) else operands.args[key] for key in self.written]
        return targets[0] if len(targets) == 1 else targets

    def call_reference(self, operands: Operands, mode: ReferenceMode) -> Any:
        op, args, kwargs = self.op, operands.args, operands.kwargs
        if self.variant == "inplace" and op.inplace_reference is not None:
            op.inplace_reference(*args, **kwargs)
            return self.targets(operands)
        assert op.reference is not None
        result = op.reference(*args, **kwargs)
        if self.variant == "inplace":
            return store(self.targets(operands), result)
        return self.with_updates(result, operands)

    def outcome_of(self, action: Callable[[], Any], catch: Any = Exception) -> Outcome:
        try:
            value = action()
            devices.synchronize(self.device)
        except EmulatorGap:
            raise
        except catch as error:
            devices.raise_if_lost(self.device, error)
            return Outcome(error=error)
        return Outcome(value)

    def attempt_reference(self, action: Callable[[], Any]) -> Outcome:
        """Run `action`, which calls the reference. It may refuse, but any other error means that it is broken."""
        outcome = self.outcome_of(action)
        error = outcome.error
        if error is not None and (not isinstance(error, REFUSALS) or isinstance(error.__context__, ImportError)):
            raise BrokenReference from error
        return outcome

    def reference_result(self, mode: ReferenceMode | None = None) -> Outcome:
        mode = mode or self.reference_mode
        return self.attempt_reference(lambda: self.call_reference(self.reference_operands(mode), mode))

    def observed(self, result: Result, mode: ReferenceMode) -> Result:
        """Return what has to agree of a result: all of it, unless the op says that a part is a free choice."""
        if self.op.judging.observe is None:
            return result
        operands = self.reference_operands(mode)
        return self.op.judging.observe(result, *operands.args, **operands.kwargs)

    def expected(self, mode: ReferenceMode) -> Result:
        """Return what is observed of the reference's result, or None if it refuses the call in this mode."""
        result, error = self.reference_result(mode)
        return None if error else self.observed(result, mode)

    @property
    def terms(self) -> int:
        """The most terms that a sum can have to add up."""
        return max((sum(map(math.prod, shapes_of(each))) for each in self.sample.call.operands), default=0)

    @property
    def asks_numpy(self) -> bool:
        """Whether NumPy's opinion is worth its cost. An in-place variant computes what the functional one does."""
        return self.variant == "functional" and LARGE not in self.sample.traits

    def compare(self, result: Result, ref: Result, *, opinions: bool = True) -> tuple[Result, list[Finding]]:
        """Return `result` with its jagged tensors as components, and how it differs from the reference's result `ref`.

        A wrong dtype or cached length leaves the values to be compared. After any other flaw in its structure, the
        result that is returned is None. `opinions=False` is for a call that another check has held to second opinions.
        """
        if (cut := common_state(result, ref)) is not None:
            return self._compare_by_name(cut, result, ref)
        flaws: list[Finding] = []
        got = None
        while True:
            try:
                got = to_components(result, check_cache=not flaws) if got is None else got
                if self.op.judging.observe is not None:
                    pair_up(got, ref)
                break
            except Malformed as malformed:
                flaws.append(malformed.finding)
                if malformed.finding.aspect == "dtype":
                    got, ref = in_common_dtypes(got, ref)
                elif malformed.finding.aspect != "cached-length":
                    return None, flaws
        comparison, mode = self.comparison(ref), self.reference_mode
        if not opinions:
            comparison.opinions.clear()
            comparison.rounding = None
        findings = comparison.findings(self.observed(got, mode), self.observed(ref, mode))
        is_alike = all(each.aspect in ("values", "dtype") for each in findings)
        return got if is_alike else None, flaws + following(findings) if flaws else findings

    def _compare_by_name(self, cut: Function, result: Result, ref: Result) -> tuple[Result, list[Finding]]:
        """Compare an optimizer's state. `cut` reduces either side's result to the entries that both have."""
        comparison = self.comparison(ref, is_by_name=True)
        comparison.evaluate = lambda mode: None if (whole := self.expected(mode)) is None else cut(whole)
        comparison.opinions.clear()
        return cut(result), comparison.findings(cut(result), cut(ref))

    def comparison(self, ref: Result, *, is_by_name: bool = False) -> Comparison:
        """Return a `Comparison` that is set up with the op's rules, and can ask for the other answers that it needs."""
        op, rules, sample = self.op, self.op.judging, self.sample
        name = {"inplace": "target", "out": "out"}.get(self.variant, "result")
        comparison = Comparison(self.expected, op.accuracy, name, op.pointwise, rules.ties, coarsest=rules.coarsest)
        comparison.rounding, comparison.is_modelled = self.rounding, self.modelled
        comparison.nan_is_undefined = not sample.tags.isdisjoint(rules.undefined_at)
        comparison.may_overflow = not sample.tags.isdisjoint(rules.may_overflow_at)
        if self.device != "cpu" and SPECIAL in sample.traits:
            others = (replace(op, reference=each, inplace_reference=None) for each in rules.other_orders)
            comparison.other_orders = [partial(replace(self, op=each).expected, self.reference_mode) for each in others]
        comparison.may_cancel = op.is_declared and op.accuracy is Accuracy.MATMUL
        comparison.items_apart = op.is_declared and (op.several_outputs or _updates_operands(sample))
        if sample.call.packing is not None:
            comparison.lengths = sample.call.packing.results
        if rules.counts is not None and not is_by_name:
            comparison.exact = rules.counts(ref)
        if len(self.written) > 1:
            comparison.arguments = self.written
        if op.accuracy is Accuracy.REDUCTION:
            comparison.terms = self.terms
        if self.is_portable and not self.modelled:
            if rules.numpy is not None and self.asks_numpy:
                comparison.opinions["NumPy"] = partial(self._numpy_opinion, rules.numpy, ref)
            if self.device != "cpu" and SPECIAL not in sample.traits:  # the CPU has bugs of its own at special values
                comparison.opinions["the CPU"] = lambda: self.expected(ReferenceMode())
                comparison.opinions_dtype = self._least_precise_dtype()
        if self.is_reference_unreliable and op.accuracy is not Accuracy.EXACT:
            comparison.terms = min(self.terms, LONGEST_RUNNING_SUM)
            self.hold_to_truth(comparison)
        return comparison

    @property
    def is_reference_unreliable(self) -> bool:
        """Whether the dense ops that the reference is made of are likely to drift or overflow on these operands."""
        return HELD_TO_TRUTH in self.sample.traits

    def hold_to_truth(self, comparison: Comparison) -> None:
        """Let only the true value count. Anyone else's kernel may still be as wrong as PyTorch's dense ops are."""
        comparison.held_to_truth = self.op.is_pytorchs
        comparison.rounding = None
        comparison.opinions.clear()

    def _least_precise_dtype(self) -> torch.dtype | None:
        """Return the least precise dtype among the operands, at which two devices may round differently."""
        tensors = (each if isinstance(each, TensorList) else [each] for each in self.sample.call.operands)
        dtypes = {DTYPES.get(each.dtype or self.sample.dtype) for each in chain.from_iterable(tensors)}
        # No step is done in float8, which `DTYPES` lacks.
        return max(filter(is_inexact, filter(None, dtypes)), key=lambda dtype: torch.finfo(dtype).eps, default=None)

    @property
    def is_portable(self) -> bool:
        """Whether libraries that round and overflow in different ways still have to agree on the call."""
        sample = self.sample
        if SPECIAL not in sample.traits:
            return True
        # IEEE 754 fixes what real functions make of these values.
        is_ieee = sample.values in ("nan", "inf", "zeros") and not DTYPES[sample.dtype].is_complex
        return is_ieee and self.op.pointwise and "special-argument" not in sample.call.labels

    def _numpy_opinion(self, numpy_reference: Function, ref: Result) -> Result:
        """Return NumPy's answer, or None where its rules differ from torch's."""
        dtypes = {leaf.dtype for leaf in leaves(ref)}
        if len(dtypes) != 1:
            return None
        # NumPy promotes by rules of its own, so it gets operands that need no promotion.
        whole = torch.float64 if is_inexact(dtypes.pop()) else torch.int64
        if whole == torch.int64 and any(map(_is_inexact_scalar, self.sample.call.args)):
            return None  # torch rounds a scalar to the tensor's dtype before it compares them
        operands = self.numpy_operands(lambda dtype: widest(dtype) if is_inexact(dtype) else whole)
        try:
            result = numpy_reference(*operands.args, **operands.kwargs)
        except (TypeError, ValueError):  # NumPy has no such function for this dtype, or for these arguments
            return None
        if whole == torch.int64 and any(is_inexact(leaf.dtype) for leaf in leaves(result)):
            return None  # a float scalar, which torch truncates for an integer op
        return self.observed(result, WIDE)
