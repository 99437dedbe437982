"""Refuses a kernel that has a parameter which no sample sets, because the code behind it would never be tested."""

import difflib
from collections.abc import Collection, Iterator
from dataclasses import replace

from opdb.backends import signatures
from opdb.backends.kernel import Kernel
from opdb.backends.parameters import Parameters, defaults_of, named
from opdb.backends.restriction import covering_samples, restrict
from opdb.model.op import Op
from opdb.runtime.errors import UsageError

_TYPO = 0.85  # two names that are at least this similar are taken to differ by a typo


def check_all_are_set(op: Op, kernel: Kernel) -> None:
    """Raise `UsageError` if no sample sets some parameter. It names each, and gives the options to paste."""
    parameters = kernel.parameters
    if parameters is None:
        return
    names = [name for name in named(parameters.signature) if parameters.own_name(name) not in parameters.preset]
    unset = [name for name in names if not (name == "out" and op.out is not None)]
    takes_any = False
    for given in _set_by_samples(op, kernel):
        takes_any, unset = True, [name for name in unset if name not in given]
        if not unset:
            break
    if kernel.by_name is not None:
        unset = _with_misnamed(op, kernel, unset if takes_any else None)
    elif not takes_any:  # another error shows how it would be called
        return
    if unset:
        raise UsageError(_message(op, kernel, parameters, unset))


def _set_by_samples(op: Op, kernel: Kernel) -> Iterator[Collection[str]]:
    """Yield the parameters that each sample sets. Those that the author has chosen to leave out count too."""
    unlimited = Kernel(
        kernel.function, kernel.variant, kernel.packed, op=op, features=kernel.features, parameters=kernel.parameters
    )
    dtype = op.coverage.lead_dtype
    for family in op.families:
        # A packed kernel gets some families only by naming them.
        own = replace(unlimited, families=(family.name,)) if family.name in (kernel.families or ()) else unlimited
        for sample in covering_samples(restrict(family, (own,), dtype), kernel.variant, dtype):
            bound = kernel.bound(sample.call)
            yield () if bound is None else bound.arguments


def _with_misnamed(op: Op, kernel: Kernel, unset: list[str] | None) -> list[str]:
    """Return `unset` and the parameters that look like misspelt keywords, for an op whose arguments go by name.

    Such a parameter does get set, but by its position, and so with the wrong argument. `unset` is None if the kernel
    takes no sample. Every parameter whose name the op doesn't know is then to blame.
    """
    assert kernel.by_name is not None and kernel.signature is not None
    keywords, names = _keywords(op), named(kernel.signature)
    known = {*names[: min(kernel.by_name.positions.values())], *kernel.by_name.positions, *keywords}
    if unset is None:
        return [name for name in names if name not in known]
    lacking = keywords.difference(names)
    return [name for name in names if name in unset or (name not in known and _alike(name, lacking))]


def _keywords(op: Op) -> set[str]:
    """Return the keywords that the op's samples pass."""
    if op.arguments.by_name is not None and op.arguments.defaults is not None:
        features = op.arguments.by_name.features
        return {*op.arguments.defaults.values, *(name for name, each in features.items() if each.parameters)}
    samples = (s for f in op.families for s in covering_samples(f, op.variants[0], op.coverage.lead_dtype))
    return {name for sample in samples for name in sample.call.kwargs}


def _alike(name: str, others: Collection[str]) -> str | None:
    """Return the one of `others` that a name most likely stands for, as `sm_scale` does for `softmax_scale`."""
    words = {word for word in name.lower().split("_") if len(word) > 2}
    containing = [other for other in others if words and words <= set(other.split("_"))]
    return next(iter(difflib.get_close_matches(name, containing or others, 1, 0 if containing else _TYPO)), None)


def _message(op: Op, kernel: Kernel, parameters: Parameters, unset: list[str]) -> str:
    offered = {*_keywords(op), *(kernel.by_name.positions if kernel.by_name else ())}
    free = offered.difference(parameters.signature.parameters)
    lines, rename, fixed = [], {}, []
    for name in unset:
        is_the_ops = name in offered or name in defaults_of(op)
        own, alike = parameters.own_name(name), None if is_the_ops else _alike(name, free)
        nearest = [alike] if alike else difflib.get_close_matches(name, free or offered, 1, 0)
        if name in offered:
            lines.append(f"  {own}: the samples that set it need another parameter too")
        elif is_the_ops:
            lines.append(f"  {own}: the op has it, but its samples leave it at its default")
        else:
            lines.append(f"  {own}" + "".join(f": the nearest name is {each!r}" for each in nearest))
        if alike:
            rename[own] = alike
            free.remove(alike)
        else:
            fixed.append(own)
    options = [f"rename={rename}"] * bool(rename) + [f"fixed={_fixed_source(parameters, fixed)}"] * bool(fixed)
    return "\n".join(
        [
            f"no sample of {op.name} sets these parameters of {kernel.name}, so they would not be tested:",
            *lines,
            "In opdb.implements, map a parameter to the op's name for it with rename=, or fix its value with fixed=.",
            "If the names mean what they seem to, add:",
            "  " + ", ".join(options).replace("'", '"'),
        ]
    )


def _fixed_source(parameters: Parameters, names: list[str]) -> str:
    """Return the source of `fixed`: a list if all of the parameters have defaults, and otherwise a dict to fill in."""
    required = signatures.required(parameters.own)
    if set(required).isdisjoint(names):
        return repr(names)
    values = {name: "..." if name in required else repr(parameters.own.parameters[name].default) for name in names}
    return "{" + ", ".join(f"{name!r}: {value}" for name, value in values.items()) + "}"
