"""Writes the source that makes a call under a sample's condition, such as autocast.

A script doesn't set up other streams or devices.
"""

import textwrap
from dataclasses import dataclass

from opdb.checks.conditions import EXPLICIT_DEFAULTS, Condition, left_to_default
from opdb.checks.spelling import Given
from opdb.checks.trial import Trial
from opdb.model.op import Op
from opdb.model.sample import Sample
from opdb.scripts.inline import Inliner
from opdb.scripts.literals import literal


@dataclass
class ConditionWriter:
    """Wraps the source of a script's operands, call and backward pass in what the condition needs."""

    condition: Condition
    copied: Inliner

    def keywords(self, op: Op, sample: Sample) -> dict[int | str, str]:
        spelt_out = left_to_default(op, sample.call) if self.condition.label == EXPLICIT_DEFAULTS else {}
        return {name: literal(value) for name, value in spelt_out.items()}

    def respelt(self, trial: Trial, arguments: dict[int | str, str]) -> dict[int | str, str]:
        """Return the source of each argument in the condition's spelling, the positional ones first."""
        if self.condition.respell is None:
            return arguments
        sources = {
            key: arguments[each.key] + ".view(1)" * each.one_dim if isinstance(each, Given) else literal(each)
            for key, each in self.condition.respell(trial).items()
        }
        return dict(sorted(sources.items(), key=lambda item: item[0] if isinstance(item[0], int) else len(sources)))

    def function(self, trial: Trial, name: str) -> str:
        """Return source for the function `name` inside the condition's wrapper."""
        if self.condition.wrapper is None:
            return name
        settings = (f", {key}={literal(value)}" for key, value in (self.condition.settings(trial) or {}).items())
        return f"{self.copied.function(self.condition.wrapper)}({name}{''.join(settings)})"

    def operands(self, lines: list[str]) -> list[str]:
        if not self.condition.builds_in_inference_mode:
            return lines
        return ["with torch.inference_mode():", textwrap.indent("\n".join(lines), "    ")]

    def call(self, expression: str, operands: list[str]) -> str:
        if self.condition.mode is None:
            return expression
        mode = self.copied.function(self.condition.mode)
        return f"{mode}(lambda: {expression}, tensors_in([{', '.join(operands)}]))"

    def gradients(self, expression: str) -> str:
        if self.condition.gradients is not None:
            return f"{self.copied.function(self.condition.gradients)}(outputs, inputs, grad_outputs)"
        return self.call(expression, []) if self.condition.backward_in_mode else expression


AS_USUAL = Condition("none")
