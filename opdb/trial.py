"""One sample of one op on one device: everything that a check needs to call the op and its reference."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import torch

from opdb import devices
from opdb.builder import Builder, NeedsGrad, Operands
from opdb.compare import Comparison
from opdb.dtypes import DTYPES, INEXACT, is_inexact, widest
from opdb.families import LARGE, SPECIAL
from opdb.op import Accuracy, Function, Op, PerSample
from opdb.recipes import Dense, Jagged, shapes_of
from opdb.renderings import Rendering
from opdb.results import Finding
from opdb.sample import Sample
from opdb.structure import leaves
from reference_impls.inplace import store

# How torch refuses. Anything else from a reference is a mistake in the reference, and is not caught.
REFUSALS = (RuntimeError, ValueError, TypeError, IndexError, ArithmeticError)

_RAGGED_SIZE = re.compile(r"\bj\d+\b")
_DATA_DEPENDENT_SIZE = re.compile(r"\bu\d+\b")
_ADDRESS = re.compile(r"\b0x[0-9a-f]{9,}\b")


class Outcome(NamedTuple):
    value: Any = None
    error: Exception | None = None


def describe_error(error: BaseException) -> str:
    """The same in every process: torch numbers its symbols by what ran before, so they are numbered anew."""
    text = _ADDRESS.sub("0x...", " ".join(str(error).strip().splitlines()[:3]))
    text = _DATA_DEPENDENT_SIZE.sub("u*", text)  # listed in hash order, so no numbering of these would be stable
    numbers: dict[str, int] = {}
    text = _RAGGED_SIZE.sub(lambda size: f"j{numbers.setdefault(size[0], len(numbers) + 1)}", text)
    return f"{type(error).__name__}: {text[:400]}"


def unexpected(error: Exception, doing: str = "") -> Finding:
    return Finding("unexpected-error", f"{doing}raised {describe_error(error)}")


def is_missing_kernel(error: Exception) -> bool:
    """A dtype that nobody wrote a kernel for, as opposed to a call that has no answer."""
    return "not implemented for" in str(error)


def _is_inexact_scalar(argument: Any) -> bool:
    """A Python number, or a 0-dim tensor that has a dtype of its own."""
    if isinstance(argument, Dense):
        return argument.shape == () and argument.dtype in INEXACT
    return isinstance(argument, float | complex)


_slow_path = cache(Rendering)
_WIDE = Rendering(wide=True)


@dataclass(slots=True)
class Trial:
    op: Op
    sample: Sample
    device: str = "cpu"
    level: str = "default"
    debug: bool = False
    refused: bool = False  # set by a check when the slow path has no answer, so that nothing was compared
    routes: dict[str, int] = field(default_factory=dict)  # the case's tally of the routes that were seen
    variant: str = field(init=False)
    written: tuple[int | str, ...] = field(init=False)  # the arguments that the call writes

    def __post_init__(self) -> None:
        self.variant = self.sample.picks.get("variant") or self.op.variants[0]
        self.written = self.op.mutates if self.variant == "inplace" else ("out",) if self.variant == "out" else ()

    @property
    def slow_path(self) -> Rendering:
        return _slow_path(self.device)

    @property
    def function(self) -> Function:
        function = self.op.function(self.variant, self.sample.call.overload)
        return function.for_sample(self.sample) if isinstance(function, PerSample) else function

    def builder(self, *, needs_grad: NeedsGrad | None = None, separate: bool = False) -> Builder:
        """For the op under test."""
        return Builder(self.sample, self.device, written=self.written, needs_grad=needs_grad, separate=separate)

    def plain(self, rendering: Rendering, *, needs_grad: NeedsGrad | None = None) -> Operands:
        """For the reference."""
        convert = None if rendering.is_slow_path else rendering.convert
        builder = Builder(self.sample, rendering.device, True, self.written, convert=convert, needs_grad=needs_grad)
        if rendering.device == "cpu" and (needs_grad is None or convert is None) and self.variant != "inplace":
            builder.borrow = lambda dtype: dtype
        operands = builder.build()
        if rendering.wide:
            operands.args = [rendering.argument(value) for value in operands.args]
            operands.kwargs = {name: rendering.argument(value) for name, value in operands.kwargs.items()}
        return operands

    def targets(self, operands: Operands) -> Any:
        """What an in-place or `out=` call has written, in the shape of a result."""
        targets = [operands.kwargs[key] if isinstance(key, str) else operands.args[key] for key in self.written]
        return targets[0] if len(targets) == 1 else targets

    def call(self, operands: Operands) -> Any:
        result = self.function(*operands.args, **operands.kwargs)
        return self.targets(operands) if self.written else result

    def call_reference(self, operands: Operands, rendering: Rendering) -> Any:
        if not rendering.wide:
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
        """Whatever the op under test raises is its answer. A reference may only raise `REFUSALS`."""
        try:
            value = action()
            devices.synchronize(self.device)
        except catch as error:
            devices.raise_if_lost(self.device, error)
            return Outcome(error=error)
        return Outcome(value)

    def observed(self, result: Any, rendering: Rendering) -> Any:
        if self.op.observe is None:
            return result
        operands = self.plain(rendering)
        return self.op.observe(result, *operands.args, **operands.kwargs)

    def expected(self, rendering: Rendering) -> Any:
        """The reference's result, or None where it has none in this rendering."""
        result, error = self.attempt(lambda: self.call_reference(self.plain(rendering), rendering), REFUSALS)
        return None if error else self.observed(result, rendering)

    def slow_result(self) -> Outcome:
        return self.attempt(lambda: self.call_reference(self.plain(self.slow_path), self.slow_path), REFUSALS)

    def comparison(self, slow: Any) -> Comparison:
        op = self.op
        comparison = Comparison(self.expected, op.accuracy, pointwise=op.pointwise, ties=op.ties, coarsest=op.coarsest)
        comparison.name = {"inplace": "target", "out": "out"}.get(self.variant, "result")
        if op.accuracy is Accuracy.REDUCTION:
            comparison.terms = max(
                (sum(map(math.prod, shapes_of(each))) for each in self.sample.call.operands), default=0
            )
        if self.is_tame:
            if op.numpy is not None and LARGE not in self.sample.traits and self.variant == "functional":
                comparison.opinions["NumPy"] = lambda: self._numpy_opinion(op.numpy, slow)
            if self.device != "cpu" and SPECIAL not in self.sample.traits:  # the CPU has its own bugs there
                comparison.opinions["the CPU"] = lambda: self.expected(Rendering())
        return comparison

    @property
    def is_tame(self) -> bool:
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
        if not self.op.pointwise or self.op.observe is not None:
            return False
        shaped = [each for each in self.sample.call.operands if not (isinstance(each, Dense) and each.shape == ())]
        return all(isinstance(each, Jagged) for each in shaped) and len({shapes_of(each) for each in shaped}) == 1

    def _numpy_opinion(self, numpy_reference: Any, slow: Any) -> Any:
        dtypes = {leaf.dtype for leaf in leaves(slow)}
        if len(dtypes) != 1:
            return None
        # NumPy promotes by rules of its own, so it gets operands that need no promotion.
        whole = torch.float64 if is_inexact(dtypes.pop()) else torch.int64
        if whole == torch.int64 and any(map(_is_inexact_scalar, self.sample.call.args)):
            return None  # torch rounds a scalar to the tensor's dtype before it compares them
        builder = Builder(self.sample, plain=True, borrow=lambda dtype: widest(dtype) if is_inexact(dtype) else whole)
        builder.joined = self._is_elementwise_on_buffers  # one call in place of one per component
        operands = builder.build()
        try:
            result = numpy_reference(*operands.args, **operands.kwargs)
        except (TypeError, ValueError):  # NumPy has no such function for this dtype, or for these arguments
            return None
        if whole == torch.int64 and any(is_inexact(leaf.dtype) for leaf in leaves(result)):
            return None  # a float scalar, which torch truncates for an integer op
        return self.observed(result, _WIDE)

    def report(self, findings: list[Finding], cause: Exception | None = None) -> list[Finding]:
        """Checks pass their findings through here, so that a debugger stops where the tensors are."""
        if findings and self.debug:
            raise AssertionError(f"{self.sample.name}: {findings[0].kind}: {findings[0].message}") from cause
        return findings
