"""The values to try for a declaration's named sizes, chosen so that derived sizes such as "D/2" are whole."""

from collections.abc import Collection, Mapping, Sequence
from itertools import islice, product
from typing import Any

from opdb.backends.dims import names_in, size_of
from opdb.model.families import FRAGILE, ONCE, RARE, Axis, axis, option
from opdb.runtime.errors import UsageError

MOST_ELEMENTS = 1 << 22

_USUAL = (6, 5, 3, 4, 7, 2)  # each name starts at another of these, so that a mix-up of two sizes shows
# The further values that each size gets, with their traits.
_WIDER = {1: (FRAGILE,), 16: (), 35: (), 64: (ONCE,), 130: (ONCE, RARE)}
_DIVISIBLE = (8, 12, 16, 24, 32, 64, 128, 256, 512, 1024, 1)  # tried where no usual size fits
_MOST_TRIED = 20_000
_FURTHEST_ROUNDED = 1024


def _listed(name: str, given: object) -> list[int]:
    listed: list[Any] = list(given) if isinstance(given, list | tuple | range) else [given]
    if not listed or not all(type(each) is int and 0 < each <= MOST_ELEMENTS for each in listed):
        raise UsageError(f"the size {name!r} takes whole numbers from 1 to {MOST_ELEMENTS:,}, not {given!r}")
    return list(dict.fromkeys(listed))


def fits(derived: Collection[str], sizes: Mapping[str, int]) -> bool:
    """Whether each of these dims is a whole number above 0."""
    return all(size_of(dim, sizes) for dim in derived)


def _first_fitting(candidates: Mapping[str, Sequence[int]], derived: Collection[str]) -> dict[str, int] | None:
    """Return a value for each size, as early among its candidates as the derived dims allow."""
    # Only a quotient or a difference can fail to fit, so the search is over the names in those.
    searched = names_in(dim for dim in derived if "/" in dim or "-" in dim)
    firsts = {name: values[0] for name, values in candidates.items()}
    rows = islice(product(*(candidates[name] for name in searched)), _MOST_TRIED)
    choices = (firsts | dict(zip(searched, row, strict=True)) for row in rows)
    return next((each for each in choices if fits(derived, each)), None)


def size_axes(
    names: Sequence[str], given: Mapping[str, object], derived: Collection[str], taken: Collection[str]
) -> dict[str, Axis]:
    """Return an axis for each named size.

    `given` has the values that the author listed, `derived` the dims such as "D/2", and `taken` the names of other
    axes.
    """
    listed = {name: _listed(name, values) for name, values in given.items()}
    candidates = {
        name: listed.get(name) or [*_USUAL[number % len(_USUAL) :], *_USUAL[: number % len(_USUAL)], *_DIVISIBLE]
        for number, name in enumerate(names)
    }
    needs = f"{', '.join(derived)} a whole number above 0"
    if (simplest := _first_fitting(candidates, derived)) is None:
        raise UsageError(f"no values were found for the sizes that make each of {needs}; list some in sizes")
    for name, values in listed.items():
        for value in values:
            if _first_fitting(candidates | {name: [value]}, derived) is None:
                raise UsageError(f"sizes lists {name}={value}, which can't make each of {needs}")

    def rounded_up(name: str, value: int) -> int:
        larger = range(value, value + _FURTHEST_ROUNDED)
        return next((each for each in larger if fits(derived, simplest | {name: each})), value)

    def one(name: str) -> Axis:
        label = f"size_{name}" if name in taken else name
        if name in listed:
            return axis(label, *dict.fromkeys([simplest[name], *listed[name]]))
        options = {simplest[name]: option(str(simplest[name]), simplest[name])}
        for value, traits in _WIDER.items():
            size = rounded_up(name, value)
            options.setdefault(size, option(str(size), size, *traits))
        return axis(label, *options.values(), free="int")

    return {name: one(name) for name in names}
