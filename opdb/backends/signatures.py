"""Fits a call to a kernel's signature, where the kernel asks for some arguments by name."""

import inspect
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from opdb.model.op import ByName, Function

Arguments = tuple[Sequence[Any], dict[str, Any]]

NAMES_OFFSETS = re.compile(r"offs|cu_seq|indptr|splits", re.IGNORECASE)
MAX_SEQLEN = "max_seqlen"


def signature_of(function: Function) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):  # a function from an extension module may have none
        return None


def without(signature: inspect.Signature, names: Collection[str]) -> inspect.Signature:
    return signature.replace(parameters=[each for name, each in signature.parameters.items() if name not in names])


def with_offered(
    signature: inspect.Signature, args: Sequence[Any], kwargs: dict[str, Any], offered: Mapping[str, Any]
) -> Arguments:
    """Return the arguments, with each `offered` one added that the signature has a parameter for.

    That parameter may be at any position. Raises TypeError if the other arguments don't fit the other parameters.
    """
    named = {name: value for name, value in offered.items() if name in signature.parameters and name not in kwargs}
    bound = without(signature, named).bind(*args, **kwargs)
    if not named:
        return args, kwargs
    whole = inspect.BoundArguments(signature, {**bound.arguments, **named})  # type: ignore[arg-type]
    return whole.args, whole.kwargs


def required(signature: inspect.Signature) -> list[str]:
    """Return the names of the parameters that have no default."""
    parameters = signature.parameters.items()
    return [
        n
        for n, each in parameters
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]


def as_named(
    signature: inspect.Signature,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    by_name: ByName,
    defaults: Mapping[str, Any],
) -> Arguments:
    """Return the arguments for a kernel of an op such as varlen attention, whose kernels take only what they name.

    The kernel gets each argument of `by_name` that it has a parameter for. Its other required parameters are filled by
    position, and the arguments that are left over are dropped.
    """
    offered = {name: args[position] for name, position in by_name.positions.items() if name in signature.parameters}
    taken = {by_name.positions[name] for name in offered}
    rest = [each for position, each in enumerate(args) if position not in taken]
    if not any(each.kind is each.VAR_POSITIONAL for each in signature.parameters.values()):
        lacking = [name for name in required(signature) if name not in {*offered, *defaults, *by_name.features}]
        rest = rest[: max(len(lacking), min(by_name.positions.values()))]
    # A parameter gets the op's default if it has none of its own, or if it is a flag that is on by default.
    unfit = {*required(signature), *(name for name, each in signature.parameters.items() if each.default is True)}
    needed = {name: value for name, value in defaults.items() if name in unfit}
    return with_offered(signature, rest, needed | kwargs, offered)
