"""Differentiates an op and its reference in the same way, under random output gradients."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from opdb.checks import overflow
from opdb.checks.cotangents import Cotangents, Sent
from opdb.checks.points import Point
from opdb.checks.ties import with_fair_shares_settled
from opdb.checks.trial import Trial
from opdb.comparison.compare import Comparison
from opdb.comparison.structure import Malformed, each_result, leaves, to_components
from opdb.model.families import SPECIAL
from opdb.model.findings import Finding
from opdb.model.op import Accuracy, Function
from opdb.model.recipes import Jagged, Operand, TensorList, shapes_of
from opdb.model.sample import Sample
from opdb.model.types import Result
from opdb.runtime import torch_private
from opdb.runtime.dtypes import DTYPES, is_inexact
from opdb.tensors.builder import NeedsGrad, Operands, Shift
from opdb.tensors.reference_modes import ReferenceMode


def gradient_plan(sample: Sample) -> NeedsGrad | None:
    """Which tensors need a gradient, or None where the sample has too few operands for its `grad` pick."""
    chosen = sample.differentiated
    if (pick := sample.check_picks.get("grad")) in ("alternate", "frozen-first"):
        if not any(isinstance(sample.call.operands[index], TensorList) for index in chosen):
            return None
        if pick == "frozen-first":
            return lambda operand, tensor: operand in chosen and tensor > 0
        return lambda operand, tensor: operand in chosen and (operand + tensor) % 2 == 0
    return (lambda operand, tensor: operand in chosen) if chosen else None


def _rows(operand: Operand) -> int:
    """The rows of all of a jagged operand's components, or the longest dim of any other."""
    if isinstance(operand, Jagged):
        return sum(operand.ragged.lengths)
    return max((size for shape in shapes_of(operand) for size in shape), default=1)


OUTPUT_GRADIENT = "output-gradient"  # what a second derivative is also taken by, named as an argument is


class Expected(NamedTuple):
    """How far the reference gets with operands that need gradients."""

    result: Any = None
    gradients: Any = None
    error: Exception | None = None  # what stopped it: in the backward pass if there is a result


@dataclass
class Differentiation:
    """One sample's backward passes. The reference has to go first."""

    trial: Trial
    needs_grad: NeedsGrad
    _cotangents: list[Cotangents] = field(default_factory=list)  # for each pass
    arguments: list[int | str] = field(default_factory=list)  # the position or keyword of each differentiated operand

    def _pick(self, name: str) -> str | None:
        return self.trial.sample.check_picks.get(name)

    def output_gradients(
        self, result: Result, number: int = 0, mode: ReferenceMode | None = None, *, again: bool = False
    ) -> Sent:
        outputs = leaves(result)
        if number == len(self._cotangents):
            self._cotangents.append(Cotangents.like(outputs, self.trial.sample, number))
            if (sequence := self.trial.sample.call.overflowing) is not None:
                self._cotangents[number].infinite = leaves(overflow.in_results(result, self.used(sequence.results)))
        return self._cotangents[number].send(outputs, mode, tracked=again)

    def _pass(
        self, number: int, result: Result, inputs: list[torch.Tensor], mode: ReferenceMode | None, *, again: bool
    ) -> tuple[list[Any], list[Any]]:
        """One backward pass. Returns the gradients, shaped like `inputs`, and the output gradients that it used."""
        used, live, sent = self.output_gradients(result, number, mode, again=again)
        through = self.trial.gradients if mode is None else None
        return differentiate(used, live, inputs, again=again, through=through), sent

    def changed_cotangents(self) -> list[Finding]:
        """Autograd may hand the same output gradient to other nodes too."""
        message = "the backward pass changed the output gradient that it was given"
        is_changed = any(each.were_changed() for each in self._cotangents)
        return [Finding("input-changed", message, aspect=OUTPUT_GRADIENT)] * is_changed

    @property
    def is_second_order(self) -> bool:
        return self._pick("order") == "2"

    def used(self, result: Any) -> Any:
        """The outputs that get a gradient."""
        chosen = {"first": slice(0, 1), "last": slice(-1, None)}.get(self._pick("outputs") or "")
        return result[chosen] if chosen else result

    def gradients(self, result: Result, operands: Operands, mode: ReferenceMode | None = None) -> Result:
        twice = self.is_second_order
        first, sent = self._pass(0, self.used(result), operands.leaves, mode, again=twice)
        if not twice:
            return first
        second, _ = self._pass(1, first, [*operands.leaves, *sent], mode, again=False)
        count = len(operands.leaves)
        return [*second[:count], leaves(to_components(second[count:]))]

    def expected(self, mode: ReferenceMode, shift: Shift | None = None) -> Result:
        def run() -> Result:
            operands = self.trial.reference_operands(mode, needs_grad=self.needs_grad, shift=shift)
            return self.gradients(self.trial.call_reference(operands, mode), operands, mode)

        return self.trial.attempt_reference(run).value

    def run_reference(self) -> Expected:
        trial, mode = self.trial, self.trial.reference_mode
        operands = trial.reference_operands(mode, needs_grad=self.needs_grad)
        self.arguments = [*operands.leaf_arguments, OUTPUT_GRADIENT]
        ref, error = trial.attempt_reference(lambda: trial.call_reference(operands, mode))
        if error or not requires_grad(ref):
            return Expected(ref, error=error)
        return Expected(ref, *trial.attempt_reference(lambda: self.gradients(ref, operands, mode)))

    def point(self) -> Point:
        """The operands that need gradients."""
        return Point(self.trial.reference_operands(ReferenceMode(), needs_grad=self.needs_grad).leaves)

    def undefined(self, gradients: Any) -> Result:
        """Masks like the gradients, true where one sequence's infinite output gradient may spread to."""
        sequence = self.trial.sample.call.overflowing
        assert sequence is not None
        return overflow.in_gradients(gradients, self.arguments[:-1], sequence)

    def coarsest(self, ref: Result) -> torch.dtype:
        own = DTYPES[self.trial.sample.dtype]
        dtypes = filter(is_inexact, [own, self.trial.op.judging.coarsest or own, *(each.dtype for each in leaves(ref))])
        return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)

    def findings(self, gradients: Result, ref: Result, ref_gradients: Result, result: Result = None) -> list[Finding]:
        op = self.trial.op
        if op.judging.replay is not None:  # the gradient has to follow the random choices of this very call
            op = op.having(reference=partial(op.judging.replay, to_components(result)), replay=None)
            replayed = replace(self, trial=replace(self.trial, op=op))
            return replayed.findings(gradients, ref, replayed.expected(self.trial.reference_mode))
        try:
            got = to_components(gradients, ("gradient",))
        except Malformed as malformed:
            return [malformed.finding]
        if self.trial.sample.call.overflowing is not None:
            ref_gradients = overflow.as_undefined(ref_gradients, self.undefined(ref_gradients))
        findings = self._comparison(ref).findings(got, ref_gradients)
        if (
            findings
            and op.judging.ties
            and not self.is_second_order
            and all(each.aspect == "gradient" for each in findings)
        ):
            true_at = partial(self.expected, ReferenceMode(wide=True))
            settled = with_fair_shares_settled(got, ref_gradients, self.point(), true_at, self.coarsest(ref))
            return self._comparison(ref).findings(settled, ref_gradients)
        return findings

    def _equal_terms(self, ref: Result) -> int:
        """How many equal terms a gradient may have to add up, each of which rounds a running sum in the same way.

        Only a result that is reduced over the rows sends all of them the same output gradient. Any other gives each
        term a random factor, and then the rounding errors average out.
        """
        rows = max(map(_rows, self.trial.sample.call.operands))
        sizes = (sum(each.numel() for each in leaves(result)) for result in each_result(self.used(ref)))
        return rows if min(sizes, default=rows) < rows else 0

    def _comparison(self, ref: Result) -> Comparison:
        # Even the gradient of an exact op is a rounded sum, where an operand was broadcast or used twice.
        comparison = Comparison(self.expected, Accuracy.MATMUL, "gradient", is_gradient=True, arguments=self.arguments)
        # A second derivative by the output gradient is a mean of the tied elements' terms: nothing has to add up.
        comparison.ties = self.trial.op.judging.ties and self.is_second_order
        if (packing := self.trial.sample.call.packing) is not None:
            comparison.lengths = [packing.arguments.get(argument) for argument in self.arguments]
        if self._pick("cotangent") == "positive":
            comparison.terms = self._equal_terms(ref)
        if SPECIAL in self.trial.sample.traits:
            comparison.nan_is_undefined = True
            # At a kink a user's kernel may take any slope between those of the two sides.
            comparison.ties = not self.trial.op.is_pytorchs
        comparison.nan_is_undefined |= not self.trial.sample.tags.isdisjoint(self.trial.op.judging.undefined_at)
        comparison.coarsest, comparison.is_modelled = self.coarsest(ref), self.trial.modelled
        comparison.rounding = (
            None if self.trial.op.judging.ties and "values=ties" in self.trial.sample.tags else self.trial.rounding
        )
        return comparison


def differentiate(
    outputs: list[torch.Tensor],
    cotangents: list[torch.Tensor],
    inputs: list[torch.Tensor],
    *,
    again: bool = False,
    through: Function | None = None,
) -> list[torch.Tensor]:
    """The gradients, shaped like `inputs`, which holds tensors and lists of them."""
    flat_inputs = leaves(inputs)
    gradients: Any = [None] * len(flat_inputs)
    if outputs and through is not None:
        gradients = through(outputs, flat_inputs, cotangents)
    elif outputs:
        gradients = torch_private.gradients(outputs, cotangents, flat_inputs, create_graph=again)
    # No gradient and a gradient of zeros say the same.
    with torch_private.without_torch_function():
        is_absent = [each is None or torch_private.is_symbolic_zero(each) for each in gradients]
    filled = (torch.zeros_like(x) if no else g for g, x, no in zip(gradients, flat_inputs, is_absent, strict=True))
    return [[next(filled) for _ in each] if isinstance(each, list) else next(filled) for each in inputs]


def requires_grad(result: Result) -> bool:
    with torch_private.without_torch_function():
        return any(tensor.requires_grad for tensor in leaves(result))
