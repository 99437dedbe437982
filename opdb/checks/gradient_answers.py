"""The core of every comparison of gradients: differentiate the reference, and hold an op's gradients to its own.

The output gradients come from a subclass. The `backward` check draws them, and the watch records the program's.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from opdb.checks import overflow
from opdb.checks.answers import WIDE, Answers
from opdb.checks.cotangents import Sent
from opdb.checks.points import Point
from opdb.checks.ties import with_fair_shares_settled
from opdb.comparison.compare import Comparison
from opdb.comparison.structure import Malformed, leaves, to_components
from opdb.model.families import SPECIAL
from opdb.model.findings import Finding
from opdb.model.op import Accuracy, Function
from opdb.model.types import Result
from opdb.runtime import torch_private
from opdb.runtime.dtypes import DTYPES, carries_gradients
from opdb.tensors.builder import NeedsGrad, Operands, Shift
from opdb.tensors.reference_modes import ReferenceMode

OUTPUT_GRADIENT = "output-gradient"  # a second derivative is taken by it too, so it is named as an argument is


class Expected(NamedTuple):
    """How far the reference gets with operands that need gradients."""

    result: Any = None
    gradients: Any = None
    error: Exception | None = None  # what stopped it, which was in the backward pass if there is a result


@dataclass
class GradientAnswers(ABC):
    """The right gradients of one call. `run_reference` has to be called before the other methods."""

    trial: Answers
    needs_grad: NeedsGrad
    arguments: list[int | str] = field(default_factory=list)  # the position or keyword of each differentiated operand

    @abstractmethod
    def output_gradients(
        self, result: Result, number: int = 0, mode: ReferenceMode | None = None, *, again: bool = False
    ) -> Sent:
        """Return the output gradients of backward pass `number`, for the op's result or, in a `mode`, the reference's.

        With `again`, they need gradients themselves.
        """

    def differentiator(self, mode: ReferenceMode | None) -> Function | None:
        """Return what takes the place of `torch.autograd.grad`, if anything does."""
        return None

    def pick(self, axis: str) -> str | None:
        return self.trial.sample.check_picks.get(axis)

    @property
    def is_second_order(self) -> bool:
        return self.pick("order") == "2"

    def used(self, result: Any) -> Any:
        """Return the outputs that get a gradient."""
        if (writes := self.trial.sample.call.writes) is not None and writes.constants:
            result = result[: -writes.constants]
        chosen = {"first": slice(0, 1), "last": slice(-1, None)}.get(self.pick("outputs") or "")
        return result[chosen] if chosen else result

    def gradients(self, result: Result, operands: Operands, mode: ReferenceMode | None = None) -> Result:
        """Differentiate the op's result or, in a `mode`, the reference's. A second order does it twice."""
        twice, through = self.is_second_order, self.differentiator(mode)
        outputs, cotangents, sent = self.output_gradients(self.used(result), 0, mode, again=twice)
        first = differentiate(outputs, cotangents, operands.leaves, again=twice, through=through)
        if not twice:
            return first
        outputs, cotangents, _ = self.output_gradients(first, 1, mode)
        second, count = differentiate(outputs, cotangents, [*operands.leaves, *sent], through=through), len(first)
        return [*second[:count], leaves(to_components(second[count:]))]

    def expected(self, mode: ReferenceMode, shift: Shift | None = None) -> Any:
        """Return the reference's gradients in a mode, or None if it refuses."""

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
        """Return the operands that need gradients, as one vector."""
        return Point(self.trial.reference_operands(ReferenceMode(), needs_grad=self.needs_grad).leaves)

    def undefined(self, gradients: Any) -> Result:
        """Return masks like the gradients, true where one sequence's infinite output gradient may spread to."""
        sequence = self.trial.sample.call.overflowing
        assert sequence is not None
        return overflow.in_gradients(gradients, self.arguments[:-1], sequence)

    def coarsest(self, ref: Result) -> torch.dtype:
        """Return the least precise dtype that the call goes through, which bounds the precision of its gradients."""
        own = DTYPES[self.trial.sample.dtype]
        dtypes = [own, self.trial.op.judging.coarsest or own, *(each.dtype for each in leaves(ref))]
        return max(filter(carries_gradients, dtypes), key=lambda dtype: torch.finfo(dtype).eps)

    def findings(self, gradients: Result, ref: Result, ref_gradients: Result, result: Result = None) -> list[Finding]:
        """Return how the op's `gradients` differ from the reference's. A random op needs its `result` as well."""
        op = self.trial.op
        if op.judging.replay is not None:  # the gradient has to follow the random choices of this very call
            op = op.having(reference=partial(op.judging.replay, to_components(result)), inplace_reference=None)
            replayed = replace(self, trial=replace(self.trial, op=op.having(replay=None)))
            return replayed.findings(gradients, ref, replayed.expected(self.trial.reference_mode))
        try:
            got = to_components(gradients, ("gradient",))
        except Malformed as malformed:
            return [malformed.finding]
        if self.trial.sample.call.overflowing is not None:
            ref_gradients = overflow.as_undefined(ref_gradients, self.undefined(ref_gradients))
        findings = self.comparison(ref).findings(got, ref_gradients)
        may_be_ties = op.judging.ties and not op.judging.fixed_shares and not self.is_second_order
        if findings and may_be_ties and all(each.aspect == "gradient" for each in findings):
            true_at = partial(self.expected, WIDE)
            settled = with_fair_shares_settled(got, ref_gradients, self.point(), true_at, self.coarsest(ref))
            return self.comparison(ref).findings(settled, ref_gradients)
        return findings

    def comparison(self, ref: Result) -> Comparison:
        op, sample = self.trial.op, self.trial.sample
        # Even the gradient of an exact op is a rounded sum, where an operand was broadcast or used twice.
        comparison = Comparison(self.expected, Accuracy.MATMUL, "gradient", is_gradient=True, arguments=self.arguments)
        # A second derivative by the output gradient is a mean of the tied elements' terms: nothing has to add up.
        comparison.ties = op.judging.ties and self.is_second_order
        comparison.gradient_scale = sample.call.gradient_scale
        if sample.call.packing is not None:
            comparison.lengths = [sample.call.packing.arguments.get(argument) for argument in self.arguments]
        if SPECIAL in sample.traits:
            comparison.nan_is_undefined = True
            # At a kink a user's kernel may take any slope between those of the two sides.
            comparison.ties = not op.is_pytorchs
        comparison.nan_is_undefined |= not sample.tags.isdisjoint(op.judging.undefined_at)
        comparison.coarsest, comparison.is_modelled = self.coarsest(ref), self.trial.modelled
        comparison.rounding = None if op.judging.ties and "values=ties" in sample.tags else self.trial.rounding
        if self.trial.is_reference_unreliable or self.pick("cotangent") == "ones":
            self.trial.hold_to_truth(comparison)
        return comparison


def differentiate(
    outputs: list[torch.Tensor],
    cotangents: list[torch.Tensor],
    inputs: list[torch.Tensor],
    *,
    again: bool = False,
    through: Function | None = None,
) -> list[torch.Tensor]:
    """Return the gradients, shaped like `inputs`, which holds tensors and lists of them."""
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
