"""One sample of one op on one device: everything that a check needs to call the op and its reference."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch

from opdb.comparison.compare import Comparison
from opdb.comparison.rounding import RoundingErrors
from opdb.comparison.structure import leaves
from opdb.model.families import LARGE, SPECIAL
from opdb.model.op import Accuracy, Function, Op, PerSample
from opdb.model.recipes import Dense, Jagged, TensorList, shapes_of
from opdb.model.sample import Sample
from opdb.model.types import Argument, Result
from opdb.model.verdicts import Verdict
from opdb.runtime import devices, emulation
from opdb.runtime.dtypes import DTYPES, INEXACT, is_inexact, widest
from opdb.runtime.errors import BrokenReference, EmulatorGap
from opdb.tensors.builder import Builder, NeedsGrad, Operands, Shift
from opdb.tensors.reference_modes import ReferenceMode
from reference_impls.inplace import store

# How torch refuses. Anything else from a reference is a mistake in the reference.
REFUSALS = (RuntimeError, ValueError, TypeError, IndexError, ArithmeticError)


class Outcome(NamedTuple):
    value: Any = None
    error: Exception | None = None


def _is_inexact_scalar(argument: Argument) -> bool:
    """A Python number, or a 0-dim tensor that has a dtype of its own."""
    if isinstance(argument, Dense):
        return argument.shape == () and argument.dtype in INEXACT
    return isinstance(argument, float | complex)


_WIDE = ReferenceMode(wide=True)


@dataclass(slots=True)
class Trial:
    op: Op
    sample: Sample
    device: str = "cpu"
    level: str = "default"
    debug: bool = False
    routes: dict[str, int] = field(default_factory=dict)  # the case's tally of the routes that were seen
    rounding: RoundingErrors | None = None  # where the errors of this sample's half-precision results go
    modelled: bool = False  # the op's reference is the model of a known bug, which may read more than the components
    # The conditions that the op, but not its reference, is under.
    building: Callable[[], AbstractContextManager[object]] = nullcontext  # what its operands are made within
    around: Callable[[Callable[[], Result], Operands], Result] | None = None  # makes the call
    gradients: Function | None = None  # takes the place of `torch.autograd.grad`
    elsewhere: str = "cpu"  # where a list that mixes devices has its odd tensors
    stray_reads: list[emulation.StrayRead] = field(default_factory=list)  # those of the op's calls so far
    variant: str = field(init=False)
    written: tuple[int | str, ...] = field(init=False)  # the arguments that the call writes

    def __post_init__(self) -> None:
        self.variant = self.op.variant_of(self.sample)
        self.written = self.op.mutates if self.variant == "inplace" else ("out",) if self.variant == "out" else ()

    @property
    def reference_mode(self) -> ReferenceMode:
        return ReferenceMode(self.device)

    @property
    def function(self) -> Function:
        function = self.op.function(self.variant, self.sample.call.overload)
        return function.for_sample(self.sample) if isinstance(function, PerSample) else function

    def builder(
        self, *, needs_grad: NeedsGrad | None = None, separate: bool = False, shift: Shift | None = None
    ) -> Builder:
        """For the op under test."""
        options: dict[str, Any] = {"needs_grad": needs_grad, "separate": separate, "shift": shift}
        return Builder(self.sample, self.device, written=self.written, elsewhere=self.elsewhere, **options)

    def reference_operands(
        self, mode: ReferenceMode, *, needs_grad: NeedsGrad | None = None, shift: Shift | None = None
    ) -> Operands:
        """For the reference."""
        convert = None if mode.is_unconverted else mode.convert
        builder = Builder(self.sample, mode.device, True, self.written, convert=convert, needs_grad=needs_grad)
        builder.shift, builder.stored = shift, self.modelled and mode.loop is None
        builder.elsewhere = "cpu" if mode.device == "cpu" else self.elsewhere
        # The database's references are known to leave their arguments alone, so they can share tensors.
        may_share = mode.device == "cpu" and self.variant != "inplace" and self.op.original.is_pytorchs
        may_share &= not self.modelled
        if may_share and (needs_grad is None or convert is None):
            builder.read_as = lambda dtype: dtype
        operands = builder.build()
        if mode.wide:
            operands.args = [mode.argument(value) for value in operands.args]
            operands.kwargs = {name: mode.argument(value) for name, value in operands.kwargs.items()}
        return operands

    def targets(self, operands: Operands) -> Result:
        """What an in-place or `out=` call has written, in the shape of a result."""
        targets = [operands.kwargs[key] if isinstance(key, str) else operands.args[key] for key in self.written]
        return targets[0] if len(targets) == 1 else targets

    def call(self, operands: Operands) -> Any:
        call = partial(self.function, *operands.args, **operands.kwargs)
        result = call() if self.around is None else self.around(call, operands)
        return self.targets(operands) if self.written else result

    def call_reference(self, operands: Operands, mode: ReferenceMode) -> Any:
        if not mode.wide:
            return self._reference(operands)
        with devices.default_dtype(torch.float64):  # what integers promote to
            return self._reference(operands)

    def _reference(self, operands: Operands) -> Any:
        op, args, kwargs = self.op, operands.args, operands.kwargs
        if self.variant == "inplace" and op.inplace_reference is not None:
            op.inplace_reference(*args, **kwargs)
            return self.targets(operands)
        assert op.reference is not None
        result = op.reference(*args, **kwargs)
        return store(self.targets(operands), result) if self.variant == "inplace" else result

    def attempt(self, action: Callable[[], Any], catch: Any = Exception) -> Outcome:
        """Whatever the op under test raises is its answer."""
        emulation.take_stray_reads(self.device)  # the earlier ones are not the op's
        outcome = self._outcome(action, catch)
        self.stray_reads += emulation.take_stray_reads(self.device)
        return outcome

    def _outcome(self, action: Callable[[], Any], catch: Any = Exception) -> Outcome:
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
        """A reference may only refuse. Anything else that it raises means that it is broken."""
        outcome = self._outcome(action)
        error = outcome.error
        if error is not None and (not isinstance(error, REFUSALS) or isinstance(error.__context__, ImportError)):
            raise BrokenReference from error
        return outcome

    def observed(self, result: Result, mode: ReferenceMode) -> Result:
        if self.op.judging.observe is None:
            return result
        operands = self.reference_operands(mode)
        return self.op.judging.observe(result, *operands.args, **operands.kwargs)

    def expected(self, mode: ReferenceMode) -> Result:
        """The reference's result, or None where it has none in this mode."""
        result, error = self.attempt_reference(lambda: self.call_reference(self.reference_operands(mode), mode))
        return None if error else self.observed(result, mode)

    def reference_result(self) -> Outcome:
        return self.attempt_reference(
            lambda: self.call_reference(self.reference_operands(self.reference_mode), self.reference_mode)
        )

    @property
    def terms(self) -> int:
        """The most that a sum can have to add up."""
        return max((sum(map(math.prod, shapes_of(each))) for each in self.sample.call.operands), default=0)

    def comparison(self, ref: Result, *, is_by_name: bool = False) -> Comparison:
        op = self.op
        comparison = Comparison(
            self.expected, op.accuracy, pointwise=op.pointwise, ties=op.judging.ties, coarsest=op.judging.coarsest
        )
        comparison.name = {"inplace": "target", "out": "out"}.get(self.variant, "result")
        comparison.rounding, comparison.is_modelled = self.rounding, self.modelled
        comparison.nan_is_undefined = not self.sample.tags.isdisjoint(op.judging.undefined_at)
        comparison.may_overflow = not self.sample.tags.isdisjoint(op.judging.may_overflow_at)
        if self.device != "cpu" and SPECIAL in self.sample.traits:
            others = (replace(op, reference=each, inplace_reference=None) for each in op.judging.other_orders)
            comparison.other_orders = [partial(replace(self, op=each).expected, self.reference_mode) for each in others]
        comparison.items_apart = op.is_declared and op.several_outputs
        if self.sample.call.packing is not None:
            comparison.lengths = self.sample.call.packing.results
        if op.judging.counts is not None and not is_by_name:
            comparison.exact = op.judging.counts(ref)
        if len(self.written) > 1:
            comparison.arguments = self.written
        if op.accuracy is Accuracy.REDUCTION:
            comparison.terms = self.terms
        if self.is_portable and not self.modelled:
            if op.judging.numpy is not None and LARGE not in self.sample.traits and self.variant == "functional":
                comparison.opinions["NumPy"] = lambda: self._numpy_opinion(op.judging.numpy, ref)
            if self.device != "cpu" and SPECIAL not in self.sample.traits:  # the CPU has its own bugs there
                comparison.opinions["the CPU"] = lambda: self.expected(ReferenceMode())
                comparison.opinions_dtype = self._least_precise_dtype()
        return comparison

    def _least_precise_dtype(self) -> torch.dtype | None:
        """Of the operands. A step on a float32 operand rounds differently on each device, even for a float64 result."""
        tensors = (each if isinstance(each, TensorList) else [each] for each in self.sample.call.operands)
        dtypes = {DTYPES[each.dtype or self.sample.dtype] for each in chain.from_iterable(tensors)}
        return max(filter(is_inexact, dtypes), key=lambda dtype: torch.finfo(dtype).eps, default=None)

    @property
    def is_portable(self) -> bool:
        """Whether libraries that round and overflow differently still have to agree on it."""
        sample = self.sample
        if SPECIAL not in sample.traits:
            return True
        # IEEE 754 fixes what real functions make of these.
        is_ieee = sample.values in ("nan", "inf", "zeros") and not DTYPES[sample.dtype].is_complex
        return is_ieee and self.op.pointwise and "special-argument" not in sample.call.labels

    @property
    def _is_elementwise_on_buffers(self) -> bool:
        """Whether the call is pointwise on jagged tensors of one shape, and on scalars."""
        if not self.op.pointwise or self.op.judging.observe is not None:
            return False
        shaped = [each for each in self.sample.call.operands if not (isinstance(each, Dense) and each.shape == ())]
        return all(isinstance(each, Jagged) for each in shaped) and len({shapes_of(each) for each in shaped}) == 1

    def _numpy_opinion(self, numpy_reference: Any, ref: Result) -> Result:
        dtypes = {leaf.dtype for leaf in leaves(ref)}
        if len(dtypes) != 1:
            return None
        # NumPy promotes by rules of its own, so it gets operands that need no promotion.
        whole = torch.float64 if is_inexact(dtypes.pop()) else torch.int64
        if whole == torch.int64 and any(map(_is_inexact_scalar, self.sample.call.args)):
            return None  # torch rounds a scalar to the tensor's dtype before it compares them
        builder = Builder(
            self.sample, for_reference=True, read_as=lambda dtype: widest(dtype) if is_inexact(dtype) else whole
        )
        builder.shared = self.op.original.is_pytorchs
        builder.joined = self._is_elementwise_on_buffers  # one call in place of one per component
        operands = builder.build()
        try:
            result = numpy_reference(*operands.args, **operands.kwargs)
        except (TypeError, ValueError):  # NumPy has no such function for this dtype, or for these arguments
            return None
        if whole == torch.int64 and any(is_inexact(leaf.dtype) for leaf in leaves(result)):
            return None  # a float scalar, which torch truncates for an integer op
        return self.observed(result, _WIDE)

    def report(self, verdict: Verdict, cause: Exception | None = None) -> Verdict:
        """Checks pass their verdicts through here, so that a debugger stops where the tensors are."""
        if verdict.findings and self.debug:
            first = verdict.findings[0]
            raise AssertionError(f"{self.sample.name}: {first.kind}: {first.message}") from cause
        return verdict
