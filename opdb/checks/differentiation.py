"""Differentiates an op and its reference in the same way, under random output gradients."""

from dataclasses import dataclass, field, replace

from opdb.checks import overflow
from opdb.checks.cotangents import Cotangents, Sent
from opdb.checks.gradient_answers import OUTPUT_GRADIENT, Expected, GradientAnswers, requires_grad
from opdb.checks.trial import Trial
from opdb.comparison.compare import Comparison
from opdb.comparison.structure import each_result, leaves
from opdb.model.findings import Finding
from opdb.model.op import Function
from opdb.model.recipes import POSITIVE_GRADIENT, Jagged, Operand, TensorList, shapes_of
from opdb.model.sample import Sample
from opdb.model.types import Result
from opdb.tensors.builder import NeedsGrad
from opdb.tensors.reference_modes import ReferenceMode


def gradient_plan(sample: Sample) -> NeedsGrad | None:
    """Return which tensors need a gradient, or None if the sample has too few operands for its `grad` pick."""
    chosen = sample.differentiated
    if (pick := sample.check_picks.get("grad")) in ("alternate", "frozen-first"):
        if not any(isinstance(sample.call.operands[index], TensorList) for index in chosen):
            return None
        if pick == "frozen-first":
            return lambda operand, tensor: operand in chosen and tensor > 0
        return lambda operand, tensor: operand in chosen and (operand + tensor) % 2 == 0
    return (lambda operand, tensor: operand in chosen) if chosen else None


def _rows(operand: Operand) -> int:
    """Return the rows of all of a jagged operand's components, or the longest dim of any other operand."""
    if isinstance(operand, Jagged):
        return sum(operand.ragged.lengths)
    return max((size for shape in shapes_of(operand) for size in shape), default=1)


@dataclass
class Differentiation(GradientAnswers):
    """One sample's backward passes, through the op and through its reference, with the same random output gradients."""

    trial: Trial
    _cotangents: list[Cotangents] = field(default_factory=list)  # for each pass

    def output_gradients(
        self, result: Result, number: int = 0, mode: ReferenceMode | None = None, *, again: bool = False
    ) -> Sent:
        outputs = leaves(result)
        if number == len(self._cotangents):
            self._cotangents.append(Cotangents.like(outputs, self.trial.sample, number))
            if (sequence := self.trial.sample.call.overflowing) is not None:
                self._cotangents[number].infinite = leaves(overflow.in_results(result, self.used(sequence.results)))
        return self._cotangents[number].send(outputs, mode, tracked=again)

    def run_reference(self) -> Expected:
        expected = super().run_reference()
        if expected.gradients is None and expected.error is None and self._detaches_on_purpose():
            return expected._replace(gradients=self.expected(self.trial.reference_mode))  # which are zeros
        return expected

    def _detaches_on_purpose(self) -> bool:
        """For a user's reference whose result autograd doesn't track: whether it does by way of other operands.

        The reference is then written for autograd, and holds these operands constant, as `x * gate.detach()` does to
        `gate`. Finite differences would see a slope there.
        """
        trial, mode = self.trial, self.trial.reference_mode
        able = replace(trial.sample, check_picks={}).differentiated
        if trial.op.original.is_pytorchs or able == trial.sample.differentiated:
            return False
        operands = trial.reference_operands(mode, needs_grad=lambda operand, tensor: operand in able)
        return requires_grad(trial.attempt_reference(lambda: trial.call_reference(operands, mode)).value)

    def differentiator(self, mode: ReferenceMode | None) -> Function | None:
        return self.trial.gradients if mode is None else None

    def changed_cotangents(self) -> list[Finding]:
        """Return a finding if a backward pass wrote to its output gradient, which autograd may give other nodes too."""
        message = "the backward pass changed the output gradient that it was given"
        is_changed = any(each.were_changed() for each in self._cotangents)
        return [Finding("input-changed", message, aspect=OUTPUT_GRADIENT)] * is_changed

    def _equal_terms(self, ref: Result) -> int:
        """Return how many equal terms a gradient may add up. Each of them rounds a running sum in the same way.

        Only a result that is reduced over the rows sends all of them the same output gradient. Any other gives each
        term a random factor, and then the rounding errors average out.
        """
        rows = max(map(_rows, self.trial.sample.call.operands))
        sizes = (sum(each.numel() for each in leaves(result)) for result in each_result(self.used(ref)))
        return rows if min(sizes, default=rows) < rows else 0

    def comparison(self, ref: Result) -> Comparison:
        comparison = super().comparison(ref)
        comparison.terms = self._equal_terms(ref) if self.pick("cotangent") == "positive" else 0
        if POSITIVE_GRADIENT in self.trial.sample.call.labels:
            comparison.terms = max(map(_rows, self.trial.sample.call.operands))
        return comparison
