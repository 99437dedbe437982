"""Differentiates an op and its reference in the same way, under random output gradients."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from opdb import torch_private
from opdb.builder import NeedsGrad, Operands
from opdb.checks.cotangents import Cotangents, Sent
from opdb.compare import Comparison
from opdb.dtypes import DTYPES, is_inexact
from opdb.op import Accuracy
from opdb.recipes import TensorList
from opdb.renderings import Rendering
from opdb.results import Finding
from opdb.sample import Sample
from opdb.structure import Malformed, leaves, to_plain
from opdb.trial import REFUSALS, Trial


def gradient_plan(sample: Sample) -> NeedsGrad | None:
    """Which tensors need a gradient, or None where the sample has too few operands for its `grad` pick."""
    chosen = sample.differentiated
    if sample.picks.get("grad") == "alternate":
        if not any(isinstance(sample.call.operands[index], TensorList) for index in chosen):
            return None
        return lambda operand, tensor: operand in chosen and (operand + tensor) % 2 == 0
    return (lambda operand, tensor: operand in chosen) if chosen else None


@dataclass
class Differentiation:
    """One sample's backward passes. The slow path has to go first."""

    trial: Trial
    needs_grad: NeedsGrad
    _cotangents: list[Cotangents] = field(default_factory=list)  # for each pass

    def _pick(self, name: str) -> str | None:
        return self.trial.sample.picks.get(name)

    def output_gradients(
        self, result: Any, number: int = 0, rendering: Rendering | None = None, *, again: bool = False
    ) -> Sent:
        outputs = leaves(result)
        if number == len(self._cotangents):
            self._cotangents.append(Cotangents.like(outputs, self.trial.sample, number))
        return self._cotangents[number].send(outputs, rendering, tracked=again)

    def _pass(
        self, number: int, result: Any, inputs: list[Any], rendering: Rendering | None, *, again: bool
    ) -> tuple[list[Any], list[Any]]:
        """One backward pass. Returns the gradients, shaped like `inputs`, and the output gradients that it used."""
        used, live, sent = self.output_gradients(result, number, rendering, again=again)
        return differentiate(used, live, inputs, again=again), sent

    def gradients(self, result: Any, operands: Operands, rendering: Rendering | None = None) -> Any:
        chosen = {"first": slice(0, 1), "last": slice(-1, None)}.get(self._pick("outputs") or "")
        twice = self._pick("order") == "2"
        first, sent = self._pass(0, result[chosen] if chosen else result, operands.leaves, rendering, again=twice)
        if not twice:
            return first
        second, _ = self._pass(1, first, [*operands.leaves, *sent], rendering, again=False)
        count = len(operands.leaves)
        return [*second[:count], leaves(to_plain(second[count:]))]

    def expected(self, rendering: Rendering) -> Any:
        def run() -> Any:
            operands = self.trial.plain(rendering, needs_grad=self.needs_grad)
            return self.gradients(self.trial.call_reference(operands, rendering), operands, rendering)

        return self.trial.attempt(run, REFUSALS).value

    def slow_path(self) -> tuple[Any, Any] | None:
        """The reference's result and gradients, if it has both."""
        trial, rendering = self.trial, self.trial.slow_path
        plain = trial.plain(rendering, needs_grad=self.needs_grad)
        slow, refused = trial.attempt(lambda: trial.call_reference(plain, rendering), REFUSALS)
        if refused or not requires_grad(slow):
            return None
        slow_gradients, refused = trial.attempt(lambda: self.gradients(slow, plain, rendering), REFUSALS)
        return None if refused else (slow, slow_gradients)

    def findings(self, gradients: Any, slow: Any, slow_gradients: Any, result: Any = None) -> list[Finding]:
        op = self.trial.op
        if op.replay is not None:  # the gradient has to follow the random choices of this very call
            op = replace(op, reference=partial(op.replay, to_plain(result)), replay=None)
            replayed = replace(self, trial=replace(self.trial, op=op))
            return replayed.findings(gradients, slow, replayed.expected(self.trial.slow_path))
        try:
            got = to_plain(gradients, ("gradient",))
        except Malformed as malformed:
            return [Finding("wrong-metadata", str(malformed))]
        # Even the gradient of an exact op is a rounded sum, where an operand was broadcast or used twice.
        comparison = Comparison(self.expected, Accuracy.MATMUL, "gradient", ties=self.trial.op.ties)
        comparison.is_gradient, comparison.coarsest = True, _coarsest([DTYPES[self.trial.sample.dtype], *_dtypes(slow)])
        return comparison.findings(got, slow_gradients)


def differentiate(outputs: list[Any], cotangents: list[Any], inputs: list[Any], *, again: bool = False) -> list[Any]:
    """The gradients, shaped like `inputs`, which holds tensors and lists of them."""
    flat_inputs = leaves(inputs)
    gradients: Any = [None] * len(flat_inputs)
    if outputs:
        gradients = torch_private.gradients(outputs, cotangents, flat_inputs, create_graph=again)
    # No gradient and a gradient of zeros say the same.
    with torch_private.plain_attributes():
        is_absent = [each is None or torch_private.is_symbolic_zero(each) for each in gradients]
    filled = (torch.zeros_like(x) if no else g for g, x, no in zip(gradients, flat_inputs, is_absent, strict=True))
    return [[next(filled) for _ in each] if isinstance(each, list) else next(filled) for each in inputs]


def requires_grad(result: Any) -> bool:
    with torch_private.plain_attributes():
        return any(tensor.requires_grad for tensor in leaves(result))


def _dtypes(result: Any) -> set[torch.dtype]:
    return {tensor.dtype for tensor in leaves(result)}


def _coarsest(dtypes: list[torch.dtype]) -> torch.dtype:
    return max(filter(is_inexact, dtypes), key=lambda dtype: torch.finfo(dtype).eps)
