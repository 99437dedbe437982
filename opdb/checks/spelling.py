"""Other ways to spell the same call, such as by keyword, or with a tensor in place of a number.

Only the op is given the other spelling. Its reference gets the sample's own, and the two have to agree.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from opdb.checks.signatures import Parameter, parameters_of
from opdb.checks.trial import Trial
from opdb.model.op import Function
from opdb.model.raised import Raised
from opdb.model.recipes import Dense, Jagged, by_argument
from opdb.model.types import Result
from opdb.runtime import devices
from opdb.runtime.dtypes import dtype_name
from opdb.tensors.builder import Builder
from reference_impls.components import Components


@dataclass(frozen=True)
class Given:
    """One of the sample's own arguments, by its position or keyword there."""

    key: int | str
    one_dim: bool = False  # it is a 0-dim tensor, and is viewed as one of shape (1,)


# What is passed at each position or keyword: a `Given`, or any other value as it is.
Spelling = Mapping[int | str, Any]
Respell = Callable[[Trial], Spelling]

_HOLDING = {int: torch.int64, float: torch.float64, complex: torch.complex128}  # these round no Python number


def as_given(trial: Trial) -> dict[int | str, Any]:
    """Return the sample's own spelling. The functions below return it too where they have nothing to change."""
    return {key: Given(key) for key, _ in by_argument(trial.sample.call.args, trial.sample.call.kwargs)}


def is_as_given(spelling: Spelling) -> bool:
    return all(isinstance(each, Given) and each == Given(key) for key, each in spelling.items())


def _parameters(trial: Trial) -> list[Parameter]:
    return parameters_of(trial.op.inplace if trial.variant == "inplace" else trial.op.call, trial.sample.call)


def by_keyword(trial: Trial) -> Spelling:
    """Pass each argument by keyword, the last one first."""
    names = {position: each.name for position, each in enumerate(_parameters(trial)) if each.by_keyword}
    moved = {names.get(key, key) if isinstance(key, int) else key: given for key, given in as_given(trial).items()}
    positional: dict[int | str, Any] = {key: given for key, given in moved.items() if isinstance(key, int)}
    return positional | dict(reversed(moved.items()))


def by_position(trial: Trial) -> Spelling:
    """Pass the keywords by position, as far as they follow the positional arguments without a gap."""
    spelling, first = as_given(trial), len(trial.sample.call.args)
    for position, each in enumerate(_parameters(trial)[first:], first):
        if not each.by_position or each.name not in spelling:
            break
        spelling[position] = spelling.pop(each.name)
    return spelling


def none_by_keyword(trial: Trial) -> Spelling:
    """Pass None for each argument that is left out and defaults to None."""
    later = _parameters(trial)[len(trial.sample.call.args) :]
    return {each.name: None for each in later if each.defaults_to_none} | as_given(trial)


def _holds_numbers(argument: object) -> bool:
    return any(type(each) in _HOLDING for each in (argument if isinstance(argument, list | tuple) else [argument]))


def _as_tensors(argument: Any, trial: Trial) -> Any:
    if isinstance(argument, list | tuple):
        return type(argument)(_as_tensors(each, trial) for each in argument)
    if type(argument) not in _HOLDING:
        return argument
    if all(isinstance(each, Dense | Jagged) and each.dtype == "bool" for each in trial.sample.call.operands):
        return torch.tensor(argument, device=trial.device)  # beside a mere mask, the number decides the result's dtype
    dtype = _HOLDING[type(argument)]
    is_held = devices.lacks_dtype(trial.device, dtype_name(dtype)) is None
    return torch.tensor(argument, dtype=dtype, device=trial.device if is_held else "cpu")


def tensor_for_number(index: int, trial: Trial) -> Spelling:
    """Of the arguments that are a number or a list of numbers, pass the one with this index as 0-dim tensors."""
    arguments = by_argument(trial.sample.call.args, trial.sample.call.kwargs)
    numbers = [(key, value) for key, value in arguments if _holds_numbers(value)]
    return as_given(trial) | {key: _as_tensors(value, trial) for key, value in numbers[index : index + 1]}


def with_one_dim(index: int, trial: Trial) -> Spelling:
    """Of the arguments that are a 0-dim tensor, such as a flag or a scale, give the one with this index a dim."""
    arguments = by_argument(trial.sample.call.args, trial.sample.call.kwargs)
    keys = [key for key, each in arguments if isinstance(each, Dense) and each.shape == () and not each.on_cpu]
    return as_given(trial) | {key: Given(key, one_dim=True) for key in keys[index : index + 1]}


def call_as_spelt(spelling: Spelling, function: Function, /, *args: Any, **kwargs: Any) -> Result:
    """Call `function` with the sample's arguments, rearranged as `spelling` says."""
    own = dict(by_argument(args, kwargs))

    def value(each: object) -> object:
        if not isinstance(each, Given):
            return each
        return own[each.key].view(1) if each.one_dim else own[each.key]

    positional = [value(spelling[key]) for key in sorted(key for key in spelling if isinstance(key, int))]
    return function(*positional, **{key: value(each) for key, each in spelling.items() if isinstance(key, str)})


def _as_dense(value: Any) -> Any:
    """Return an argument with a dense batch in place of each jagged tensor. The batch repeats the first component."""
    if isinstance(value, Components):
        return torch.stack([value[0]] * len(value))
    return type(value)(map(_as_dense, value)) if isinstance(value, list | tuple) else value


def is_refused_for_dense_tensors(plain: Trial, spelt: Trial) -> bool:
    """Return whether a jagged op's function refuses the spelling for dense tensors too.

    `plain` makes the sample's own call, and `spelt` the other one. A function that takes no dense tensors raises the
    same error for both, which says nothing about the spelling.
    """

    def error_of(trial: Trial) -> str | None:
        built = Builder(plain.sample, plain.device, for_reference=True, separate=True).build()
        keywords = {name: _as_dense(each) for name, each in built.kwargs.items()}
        error = plain.outcome_of(partial(trial.function, *_as_dense(built.args), **keywords)).error
        return None if error is None else str(Raised.of(error))

    is_jagged = any(isinstance(each, Jagged) for each in plain.sample.call.operands)
    return is_jagged and error_of(spelt) not in (None, error_of(plain))
