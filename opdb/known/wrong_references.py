"""`behaves_like`: a model of a bug takes the place of an op's reference, and gives the known wrong answer."""

import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from opdb.model.op import Function, Op
from opdb.model.sample import Sample
from opdb.model.types import Argument, Result
from opdb.runtime.errors import UsageError, unknown_name
from opdb.tensors.spread import Spread

Model = Callable[..., Any]  # takes a `Reference`, and then the call's arguments as the reference does

_SHIPPED: dict[str, Model] = {}


@dataclass(frozen=True)
class Reference:
    """The right answer, for a model to spoil."""

    function: Function
    tags: frozenset[str]  # the sample's
    spread: Sequence[Sequence[Spread]] = ()  # in a watched call on DTensors: what the ranks hold of each list's tensors

    def __call__(self, *args: Any, **kwargs: Argument) -> Any:
        return self.function(*args, **kwargs)


def model(function: Model) -> Model:
    """Ships a model under its function's name, with hyphens."""
    _SHIPPED[function.__name__.replace("_", "-")] = function
    return function


def model_named(name: str) -> Model:
    if ":" not in name:
        if name not in _SHIPPED:
            raise UsageError(f'{unknown_name("model", name, _SHIPPED)}; name one of your own as "module:function"')
        return _SHIPPED[name]

    # Imported only when a finding needs it, so that reading a file runs no code.
    def imported(*args: Argument, **kwargs: Argument) -> Result:
        return pkgutil.resolve_name(name)(*args, **kwargs)

    return imported


def with_models(op: Op, sample: Sample, models: Sequence[Model], spread: Sequence[Sequence[Spread]] = ()) -> Op:
    """The first model spoils what the others have made of the reference."""

    def spoilt(function: Function | None) -> Function | None:
        for each in reversed(models):
            function = function and partial(each, Reference(function, sample.tags, spread))
        return function

    return replace(op, reference=spoilt(op.reference), inplace_reference=spoilt(op.inplace_reference))
