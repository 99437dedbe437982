"""Calls a packed kernel, which takes and returns `values` and `offsets` where torch has jagged tensors."""

import inspect
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from opdb.backends.signatures import NAMES_OFFSETS
from opdb.comparison.structure import leaves
from opdb.model.op import Function
from opdb.model.recipes import Call, Jagged, Same
from opdb.model.types import Argument, Result
from opdb.runtime import torch_private
from reference_impls.components import Components

OFFSETS = object()  # stands for a jagged operand's offsets while a signature is tried


class Buffer(NamedTuple):
    """Describes a jagged result, of which a packed kernel returns only the buffer."""

    offsets: tuple[int, ...]
    ragged_dim: int
    like: int | None  # the position of an argument that has the same lengths, and whose offsets it takes
    rows_first: bool = False  # the kernel's buffer has the ragged dim in front, as its operands have


# Wraps the buffer that a kernel returned in a jagged tensor. Anything of the wrong shape is returned as it is, for the
# comparison to report. Scripts hold a copy of this function.
def as_jagged(returned: Any, offsets: torch.Tensor, rows: int, ragged_dim: int = 1, rows_first: bool = False) -> Result:
    if rows_first and isinstance(returned, torch.Tensor) and returned.dim() >= ragged_dim:
        returned = returned.movedim(0, ragged_dim - 1)
    if isinstance(returned, tuple | list) and len(returned) == 2:  # it came with offsets of its own
        return torch.nested.nested_tensor_from_jagged(returned[0], returned[1], jagged_dim=ragged_dim)
    if isinstance(returned, torch.Tensor) and returned.shape[ragged_dim - 1 : ragged_dim] == (rows,):
        return torch.nested.nested_tensor_from_jagged(returned, offsets, jagged_dim=ragged_dim)
    return returned


def recipes_of(call: Call) -> list[Any]:
    """Return the recipes of a call's positional arguments, with each `Same` replaced by the one that it repeats."""
    return [call.args[each.position] if isinstance(each, Same) else each for each in call.args]


def plan_of(expected: Result, structures: Sequence[tuple[int, ...] | None], rows_first: bool = False) -> Result:
    """Return the nesting of the reference's result, with a `Buffer` for each jagged tensor and None for the rest.

    `structures` has the offsets of each jagged argument, and None for each other one.
    """
    if isinstance(expected, Components):
        lengths = expected.lengths
        for position, offsets in enumerate(structures):
            if offsets is not None and list(accumulate(lengths, initial=offsets[0])) == list(offsets):
                return Buffer(offsets, expected.ragged_dim, position, rows_first)
        return Buffer(tuple(accumulate(lengths, initial=0)), expected.ragged_dim, None)
    if isinstance(expected, list | tuple):
        parts = [plan_of(item, structures) for item in expected]
        return parts if any(parts) else None
    return None


def _spread(args: Sequence[Argument], kwargs: dict[str, Argument], split: Function) -> tuple[list[Any], dict[str, Any]]:
    """Replace each jagged operand with two arguments, `values, offsets`, or with a pair if it is in a list.

    `split` returns those two for a jagged operand, and None for anything else.
    """

    def within(value: Any) -> Result:
        return type(value)([split(item) or item for item in value]) if type(value) in (list, tuple) else value

    positional = [part for value in args for part in split(value) or (within(value),)]
    keywords: dict[str, Any] = {}
    for name, value in kwargs.items():
        pair = split(value)
        keywords |= {name: pair[0], f"{name}_offsets": pair[1]} if pair else {name: within(value)}
    return positional, keywords


def spread_recipes(call: Call, offsets: object = OFFSETS) -> tuple[list[Any], dict[str, Any]]:
    return _spread(recipes_of(call), call.kwargs, lambda each: (each, offsets) if isinstance(each, Jagged) else None)


def offsets_line_up(bound: inspect.BoundArguments) -> bool:
    """Whether the offsets have gone to parameters that are meant for them.

    That a call binds is not enough. `(values, offsets, other, alpha=1)` binds two jagged operands too, with the second
    one's offsets as `alpha`.
    """
    parameters = bound.signature.parameters
    fixed = {name for name, each in parameters.items() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
    given = {name for name in fixed if bound.arguments.get(name) is OFFSETS}
    named = {name for name in fixed if NAMES_OFFSETS.search(name)}
    if named:
        return given == named & bound.arguments.keys()
    first, *_ = bound.args or (None,)
    starts_jagged = not given or isinstance(first, Jagged)
    return starts_jagged and all(parameters[name].default is inspect.Parameter.empty for name in given)


def _split(value: Any) -> tuple[torch.Tensor, torch.Tensor] | None:
    if not torch_private.is_jagged(value):
        return None
    rows = torch_private.jagged_parts(value).ragged_dim - 1
    return value.values().movedim(rows, 0) if rows else value.values(), value.offsets()


def _wrap(returned: Result, plan: Any, args: Sequence[Any]) -> Result:
    """Turn the buffers that a kernel returned into jagged tensors, where `plan` says that they are such."""
    if isinstance(plan, Buffer):
        if plan.like is not None:  # sizes are read from the argument, as Dynamo would guard on the plan's
            like = args[plan.like]
            rows = like.values().shape[plan.ragged_dim - 1 if plan.rows_first else 0]
            return as_jagged(returned, like.offsets(), rows, plan.ragged_dim, plan.rows_first)
        offsets = torch.tensor(plan.offsets, device=getattr(returned, "device", None))
        return as_jagged(returned, offsets, plan.offsets[-1], plan.ragged_dim)
    if plan is not None and isinstance(returned, list | tuple) and len(returned) == len(plan):
        return [_wrap(item, part, args) for item, part in zip(returned, plan, strict=True)]
    return returned


def _longest(args: Sequence[Any]) -> int:
    first = next(each for each in leaves(list(filter(_holds_tensors, args))) if torch_private.is_jagged(each))
    return int(first.offsets().diff().max())  # type: ignore[attr-defined]


def _holds_tensors(value: object) -> bool:
    return isinstance(value, torch.Tensor) or (isinstance(value, list | tuple) and all(map(_holds_tensors, value)))


def with_jagged_arguments(kernel: Function, plan: object, arrange: Function | None = None) -> Function:
    """Wrap a packed kernel in a function that takes and returns jagged tensors.

    `arrange` is `Kernel.arranged`, for a kernel that asks for `max_seqlen` or has renamed or fixed parameters.
    """

    def packed(*args: Argument, **kwargs: Argument) -> Result:
        positional, keywords = _spread(args, kwargs, _split)
        if arrange is not None:
            positional, keywords = arrange(positional, keywords, _longest([*args, *kwargs.values()]))
        return _wrap(kernel(*positional, **keywords), plan, args)

    return packed
