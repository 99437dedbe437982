"""Refuses a function of `define` with a parameter that no sample sets, whose other values would go untested."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from opdb.backends.signatures import Arguments, signature_of
from opdb.model.op import Function
from opdb.runtime.errors import UsageError


def fixed_keywords(function: Function) -> Mapping[str, Any]:
    """Return the arguments to which the author has given one value, with `functools.partial`."""
    return function.keywords if isinstance(function, partial) else {}


def nearest(name: str, names: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(name, list(names), n=1, cutoff=0.0)), None)


def check_every_parameter_is_set(
    what: str, function: Function, calls: Iterable[Arguments], names: Sequence[str] = (), advice: str = ""
) -> None:
    """Raise if one of the function's parameters keeps its default in all of the `calls`.

    The message offers the nearest of `names` and of the calls' keywords, and ends with `advice`.
    """
    if (signature := signature_of(function)) is None:
        return
    unset = {
        name: each.default
        for name, each in signature.parameters.items()
        if each.default is not each.empty and name not in fixed_keywords(function)
    }
    offered = set(names)
    for args, kwargs in calls if unset else ():
        offered.update(kwargs)
        with suppress(TypeError):  # the call doesn't fit, which its case will report
            given = signature.bind(*args, **kwargs).arguments
            unset = {name: default for name, default in unset.items() if name not in given}
        if not unset:
            break
    if not unset:
        return
    first, fixes = next(iter(unset)), ", ".join(f"{name}={default!r}" for name, default in unset.items())
    near = nearest(first, offered)
    renaming = f" The nearest name to {first!r} is {near!r}; if they mean the same, spell them alike." if near else ""
    raise UsageError(
        f"no sample sets the parameter{'s' * (len(unset) > 1)} {', '.join(map(repr, unset))} of {what}.{renaming}"
        f" To fix a value, pass functools.partial(kernel, {fixes}).{advice}"
    )
