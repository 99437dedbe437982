"""A kernel's parameters, where its author has renamed some to the op's names, or fixed their values."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from opdb.backends import signatures
from opdb.model.op import Function, Op
from opdb.runtime.errors import UsageError, unknown_name

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def defaults_of(op: Op | None) -> dict[str, Any]:
    """Return the op's optional arguments with their defaults, those of its features too."""
    if op is None:
        return {}
    features = op.arguments.by_name.features if op.arguments.by_name else {}
    own = op.arguments.defaults.values if op.arguments.defaults else {}
    return {**own, **{name: each.off for name, each in features.items() if each.off is not ...}}


def named(signature: inspect.Signature) -> list[str]:
    """Return the names of the parameters, without `*args` and `**kwargs`."""
    return [name for name, each in signature.parameters.items() if each.kind not in _VARIADIC]


@dataclass(frozen=True, eq=False)
class Parameters:
    """Translates between the arguments that samples set and those that a kernel's function takes."""

    own: inspect.Signature  # the function's
    renamed: Mapping[str, str]  # the op's name for a parameter of the function
    values: Mapping[str, Any]  # of the fixed parameters that have to be passed
    kept: frozenset[str]  # the fixed parameters that keep their defaults
    preset: frozenset[str]  # those that a `functools.partial` has given values

    @classmethod
    def of(cls, function: Function, op: Op, rename: object, fixed: object) -> "Parameters | None":
        """Check the options `rename` and `fixed` of `implements`. Return None if the function has no signature."""
        own = signatures.signature_of(function)
        if own is None:
            if rename or fixed:
                raise UsageError(f"rename and fixed need the signature of {function!r}, so wrap it in a function")
            return None
        values, kept = _fixed(own, fixed)
        renamed = _renamed(own, op, rename, {*values, *kept})
        _check_fit_the_samples(op, fixed if isinstance(fixed, Mapping) else {})
        preset = frozenset(function.keywords if isinstance(function, partial) else ())
        return cls(own, renamed, values, kept, preset)

    @property
    def are_the_ops(self) -> bool:
        """Whether no parameter is renamed or fixed, so that the function takes the op's arguments as they are."""
        return not (self.renamed or self.values or self.kept)

    @cached_property
    def hidden(self) -> frozenset[str]:
        """The names that a sample may not pass, because the function has them for something else."""
        return frozenset({*self.values, *self.kept, *self.renamed} - set(self.renamed.values()))

    @cached_property
    def signature(self) -> inspect.Signature:
        """The signature that samples are fitted to."""
        free = signatures.without(self.own, {*self.values, *self.kept})
        return free.replace(
            parameters=[each.replace(name=self.renamed.get(name, name)) for name, each in free.parameters.items()]
        )

    def own_name(self, name: str) -> str:
        """Return what the function calls a parameter of `signature`."""
        return next((own for own, ops in self.renamed.items() if ops == name), name)

    def for_function(self, bound: inspect.BoundArguments, spell: Function) -> signatures.Arguments:
        """Return the function's arguments for those that are bound to `signature`, with the fixed ones added."""
        given = {self.own_name(name): value for name, value in bound.arguments.items()}
        values = {name: spell(value) for name, value in self.values.items()}
        whole = inspect.BoundArguments(self.own, given | values)  # type: ignore[arg-type]
        return whole.args, whole.kwargs | {name: values[name] for name in values if name not in self.own.parameters}


def _check_has(own: inspect.Signature, option: str, name: object) -> None:
    if name not in named(own):
        raise unknown_name(f"parameter in {option}:", str(name), named(own))


def _fixed(own: inspect.Signature, fixed: object) -> tuple[dict[str, Any], frozenset[str]]:
    """Return the values to pass, and the names of the parameters that keep their defaults."""
    kinds = {each.kind for each in own.parameters.values()}
    if isinstance(fixed, Mapping):
        for name, value in fixed.items():
            if inspect.Parameter.VAR_KEYWORD not in kinds or not isinstance(name, str):
                _check_has(own, "fixed", name)
            if value is ...:
                raise UsageError(f"fixed needs a value for {name!r} in place of the dots")
        return dict(fixed), frozenset()
    if not isinstance(fixed, Iterable):
        raise UsageError(f'fixed takes names or a dict, such as {{"dropout_p": 0.0}}, not {fixed!r}')
    names = [fixed] if isinstance(fixed, str) else list(fixed)
    for name in names:
        _check_has(own, "fixed", name)
        if name in signatures.required(own):
            raise UsageError(
                f"the parameter {name!r} has no default to keep, so give its value: fixed={{{name!r}: ...}}"
            )
    if not kinds.isdisjoint((inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.VAR_POSITIONAL)):
        return {name: own.parameters[name].default for name in names}, frozenset()  # a later one may go by position
    return {}, frozenset(names)


def _renamed(own: inspect.Signature, op: Op, rename: object, fixed: set[str]) -> dict[str, str]:
    """Return the op's name for each parameter that `rename` lists, or that has another usual name of a feature."""
    rename = {} if rename is None else rename
    if not isinstance(rename, Mapping) or not all(str(each).isidentifier() for each in rename.values()):
        raise UsageError(f'rename takes a dict of names, such as {{"is_causal": "causal"}}, not {rename!r}')
    for name in rename:
        _check_has(own, "rename", name)
        if name in fixed:
            raise UsageError(f"the parameter {name!r} is both renamed and fixed")
    names = {name: str(rename.get(name, name)) for name in own.parameters if name not in fixed}
    for ops in (ops for ops in names.values() if list(names.values()).count(ops) > 1):
        raise UsageError(f"rename leaves the kernel with two parameters named {ops!r}")
    for feature, usual in (op.arguments.by_name.features if op.arguments.by_name else {}).items():
        spelt = [name for name, ops in names.items() if ops in usual.parameters]
        if spelt and feature not in names.values():
            names[spelt[0]] = feature
    return {name: ops for name, ops in names.items() if name != ops}


def _check_fit_the_samples(op: Op, values: Mapping[str, Any]) -> None:
    """Raise `UsageError` if one of the op's own flags or numbers is fixed at another value than its default.

    The reference isn't told of fixed values, so it would compute something else than the kernel.
    """
    for name, default in defaults_of(op).items():
        if isinstance(values.get(name), int | float) and values[name] != default:
            raise UsageError(
                f"{name!r} is an argument of {op.name}, so it can only be fixed at its default, {default!r}."
                f" To test one value of it, choose the samples with tags=, as `pytest-njt show {op.name}` lists them"
            )
