"""The function that the `compile` check gives to `torch.compile`, and the inputs that it takes.

Some samples test operands that are made inside the graph. `taken_apart` splits those into plain tensors beforehand, and
`program` puts them together again while it is traced.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from opdb.checks.compile_samples import like_the_target
from opdb.checks.trial import Trial
from opdb.model.op import Function
from opdb.model.types import Argument, Result
from opdb.runtime import torch_private
from opdb.runtime.torch_private import JaggedParts
from reference_impls.components import Components


class Step(NamedTuple):
    """One call in the graph."""

    function: Function
    args: list[Any]
    kwargs: dict[str, Any]
    builds: bool  # whether the arguments went through `taken_apart`, and have to be rebuilt


class _Stacked(NamedTuple):
    """A dense operand that the graph makes as the view `base[0]`."""

    base: torch.Tensor  # the operand, with one more dim


def program(steps: list[Step]) -> list[torch.Tensor]:
    """Make each call, and return the results. This is the function that is compiled."""
    results = []
    for function, args, kwargs, builds in steps:
        if builds:
            args, kwargs = _rebuilt(args), {name: _rebuilt(value) for name, value in kwargs.items()}
        results.append(function(*args, **kwargs))
    return results


def taken_apart(argument: Any, *, jagged: bool) -> Any:
    """Return `argument` with its tensors replaced by the pieces from which `program` rebuilds them as views.

    A jagged tensor becomes its buffer and index tensors. A dense one gets one more dim, unless `jagged` is set.
    """
    if isinstance(argument, list | tuple):
        return type(argument)([taken_apart(item, jagged=jagged) for item in argument])
    if torch_private.is_jagged(argument):
        parts = torch_private.jagged_parts(argument)
        parts.values.requires_grad_(argument.requires_grad)
        return parts
    return _Stacked(argument.unsqueeze(0)) if isinstance(argument, torch.Tensor) and not jagged else argument


def _rebuilt(argument: Argument) -> Any:
    if isinstance(argument, JaggedParts):
        return torch.nested.nested_tensor_from_jagged(*argument)
    if isinstance(argument, _Stacked):
        return argument.base[0]
    if isinstance(argument, list):
        return [_rebuilt(item) for item in argument]
    return tuple([_rebuilt(item) for item in argument]) if isinstance(argument, tuple) else argument


def _reversed(operand: Any) -> Result:
    """Return a dense tensor, a jagged one or a list of tensors, flipped along the last dim."""
    if isinstance(operand, torch.Tensor) and operand.is_nested:
        jagged: Any = operand
        return torch.nested.nested_tensor_from_jagged(jagged.values().flip(-1), jagged.offsets(), jagged.lengths())
    if isinstance(operand, torch.Tensor):
        return operand.flip(-1)
    flipped = [tensor.flip(-1) for tensor in operand]
    return operand.like(flipped) if isinstance(operand, Components) else flipped


def as_compiled(trial: Trial) -> Trial:
    """Return the trial as the `compile` check runs it.

    For a sample with `operands=from-target`, the op and its reference both replace one operand by their own target,
    reversed, as in `x.add_(x.flip(-1))`. That catches a compiler which overwrites the target while it still reads it.
    """
    position = like_the_target(trial.sample) if trial.sample.check_picks["operands"] == "from-target" else None
    if position is None:
        return trial

    def reading_the_target(function: Function) -> Function:
        def call(*args: Argument, **kwargs: Argument) -> Result:
            return function(*args[:position], _reversed(args[0]), *args[position + 1 :], **kwargs)

        return call

    op = trial.op
    references = {name: getattr(op, name) for name in ("reference", "inplace_reference") if getattr(op, name)}
    wrapped: Any = {name: reading_the_target(each) for name, each in {**references, "inplace": trial.function}.items()}
    return replace(trial, op=op.having(**wrapped))
