"""Computes the right gradients of a watched call, for the output gradients that the program's backward pass sent."""

from dataclasses import dataclass
from operator import methodcaller
from typing import Any

import torch

from opdb.checks.answers import WIDE
from opdb.checks.cotangents import Sent
from opdb.checks.gradient_answers import GradientAnswers
from opdb.comparison.compare import Comparison
from opdb.comparison.structure import leaves, map_tensors
from opdb.model.findings import Finding
from opdb.model.types import Result
from opdb.runtime.dtypes import is_inexact, widest
from opdb.runtime.errors import Unchecked
from opdb.tensors.builder import NeedsGrad, Operands
from opdb.tensors.reference_modes import ReferenceMode
from opdb.watching.copies import Copy, dense_of, tensors_in
from opdb.watching.facts import are_finite
from opdb.watching.recorded import AS_CALLED, RecordedCall
from reference_impls.components import Components

OVERFLOWED = "its gradient has overflowed"


def _as_tracked(operand: int, tensor: int) -> bool:
    """Say yes for every tensor, because a `RecordedCall` has its own list of the operands that need gradients."""
    return True


@dataclass(kw_only=True)
class RecordedGradients(GradientAnswers):
    """The backward check's comparison, with the program's output gradients in place of random ones."""

    trial: RecordedCall
    cotangents: dict[int, Any]  # the output gradients, by output; a jagged one is its components
    needs_grad: NeedsGrad = _as_tracked

    def output_gradients(
        self, result: Result, number: int = 0, mode: ReferenceMode | None = None, *, again: bool = False
    ) -> Sent:
        sent = Sent([], [], [])
        for index, output in enumerate(tensors_in(result)):
            recorded = self.cotangents[index] if index in self.cotangents else map_tensors(torch.zeros_like, output)
            for tensor, cotangent in zip(leaves(output), leaves(recorded), strict=True):
                own = cotangent if mode is None or mode is AS_CALLED else self.trial.converted(cotangent, mode)
                sent.everything.extend([own := own.to(tensor.dtype)] * is_inexact(tensor.dtype))
                if tensor.requires_grad and index in self.cotangents:
                    sent.outputs.append(tensor)
                    sent.cotangents.append(own)
        return sent

    @property
    def operands(self) -> list[Copy]:
        """The copies whose gradients are compared, in the order of those gradients."""
        return [each for each in self.trial.copies if id(each) in self.trial.tracked]

    def gradients(self, result: Result, operands: Operands, mode: ReferenceMode | None = None) -> Any:
        found: Any = super().gradients(result, operands, mode)
        if mode is not AS_CALLED:
            return found
        # Under autocast, the reference's operands are wider than the program's.
        pairs = zip(self.operands, found, strict=True)
        return [map_tensors(methodcaller("to", dense_of(operand)), gradient) for operand, gradient in pairs]

    def coarsest(self, ref: Result) -> torch.dtype:
        return super().coarsest([ref, list(self.cotangents.values()), list(map(dense_of, self.trial.copies))])

    def comparison(self, ref: Result) -> Comparison:
        """Return a comparison with a tolerance for each operand, as a weight's gradient is far larger than a row's."""
        comparison, cotangents = super().comparison(ref), leaves(list(self.cotangents.values()))
        comparison.items_apart, comparison.nan_is_undefined = True, not self.trial.modelled
        squares = sum(float(each.cpu().norm(dtype=widest(each.dtype))) ** 2 for each in cotangents)
        comparison.gradient_scale = (squares / max(sum(each.numel() for each in cotangents), 1)) ** 0.5
        # A dense operand's gradient is a sum over all rows.
        comparison.terms = sum(each.numel() // max((1, *each.shape)[-1], 1) for each in cotangents)
        comparison.summed_items = [index for index, each in enumerate(self.operands) if torch.is_tensor(each)]
        return self.trial.sized(comparison)

    def held_to_reference(self, got: list[Any], result: Any) -> list[Finding]:
        """Return how the program's gradients differ from the reference's. A random op needs its `result`."""
        # A loss scaler raises its scale until something overflows, and then skips the step.
        if not all(are_finite(leaves(list(self.cotangents.values())))):
            raise Unchecked(OVERFLOWED)
        expected = self.run_reference()
        if (ref := expected.gradients) is None:
            raise Unchecked("no reference for its gradient")
        has_overflowed = self.coarsest(None) == torch.float16 and not all(are_finite(leaves(got)))
        if has_overflowed and self._overflows(ref) and not self._overflows_unscaled(expected.result):
            raise Unchecked(OVERFLOWED)
        # A parameter's gradient is a long sum, which the reference may also keep in half precision, and so get wrong.
        # For those operands, the gradient in float64 is used instead.
        long_sums = [index for index, each in enumerate(got) if torch.is_tensor(each) and each.element_size() == 2]
        models_the_dense_op = self.trial.modelled and self.trial.is_reference_unreliable
        if long_sums and not (self.trial.op.pointwise or models_the_dense_op) and (true := self.expected(WIDE)):
            ref = [true[index].to(got[index]) if index in long_sums else each for index, each in enumerate(ref)]
        if self.trial.op.judging.replay is not None:
            # A random op such as dropout is replayed with the elements that it kept. Where the input is 0 the result
            # doesn't show which those are, but the gradient does.
            choices = next(tensors_in(result))
            choices = map_tensors(lambda kept, gradient: (kept != 0) | (gradient != 0), choices, got[0])
            result = choices if isinstance(result, Components) else [choices, *result[1:]]
        return self.findings(got, expected.result, ref, result)

    def _overflows(self, ref: Result) -> bool:
        """Whether the reference's gradients leave float16's range too. Under autocast they were computed in float32."""
        return not self.trial.modelled and not all(are_finite([each.half() for each in leaves(ref)]))

    def _overflows_unscaled(self, result: Result) -> bool:
        """Whether an overflow comes from the operands' squares, with a finite result and no sign of a loss scale."""
        is_unscaled = all(bool((each.abs() <= 1).all()) for each in leaves(list(self.cotangents.values())))
        return self.trial.has_overflowing_squares and is_unscaled and all(are_finite(leaves(result)))
