"""Shrinks a failing sample, so that its script is short.

It tries simpler options and smaller sizes. An operand that has to stay large gets repeating values, which take little
source.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from opdb.comparison.structure import leaves
from opdb.model.families import Axis, Family, label_of
from opdb.model.recipes import Dense, Jagged, TensorList, Values, shapes_of
from opdb.model.sample import Sample
from opdb.tensors.builder import Builder

Fails = Callable[[Sample], bool]

MOST_LITERALS = 600  # elements of one operand that a script still spells out


def _smaller_ints(size: int) -> Iterator[int]:
    """Yield smaller sizes to try. Powers of two and one more come early, since many bugs are at such a boundary."""
    boundaries = [2**bits + past for bits in range(2, size.bit_length()) for past in (0, 1)]
    bisection = [size - 2**bits for bits in reversed(range(size.bit_length() - 1))]
    yield from dict.fromkeys(each for each in (1, 2, 3, *boundaries, *bisection) if 0 < each < size)


def _shorter(items: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    """Yield the tuple with items left out: single items first, and then without ever smaller chunks."""
    count = len(items)
    if 1 < count <= 16:
        yield from ((item,) for item in items)
    chunk = count // 2
    while chunk:
        starts = range(0, count, chunk)
        yield from (items[:start] + items[start + chunk :] for start in (starts if len(starts) <= 16 else starts[-2:]))
        chunk //= 2


def _smaller(value: Any) -> Iterator[Any]:
    """Yield smaller forms of an int, a tuple of ints, or a tuple of shapes."""
    if isinstance(value, int):
        yield from _smaller_ints(value)
        return
    yield from _shorter(value)
    unit = (1,) if value and isinstance(value[0], tuple) else 1
    if len(value) > 16 and set(value) != {unit}:
        yield (unit,) * len(value)
    for index, item in enumerate(value[:16]):
        flat = [(math.prod(item),)] if isinstance(item, tuple) and len(item) > 1 else []
        yield from ((*value[:index], each, *value[index + 1 :]) for each in (*flat, *_smaller(item)))


def _labels(axis: Axis, label: str) -> Iterator[str]:
    if axis.free is not None:
        picked = axis.find(label)
        assert picked is not None
        yield from (label_of(value) for value in _smaller(picked.value))
    elif label != axis.options[0].label:
        yield axis.options[0].label


def shrink_picks(sample: Sample, family: Family, check_axes: Sequence[Axis], fails: Fails) -> Sample:
    """Return the simplest sample that still `fails`, by simplifying one axis at a time."""

    def with_pick(name: str, label: str) -> Sample | None:
        return family.with_labels({**sample.picks, name: label}, sample.dtype, sample.seed, check_axes)

    def first_failing(name: str, axis: Axis) -> Sample | None:
        candidates = (with_pick(name, label) for label in _labels(axis, sample.picks[name]))
        return next((each for each in candidates if each is not None and fails(each)), None)

    named = zip(family.axis_names(check_axes), (*family.axes, *check_axes), strict=True)
    axes = sorted(named, key=lambda pair: pair[1].free is None)
    for name, axis in (*axes, *axes):  # a simpler layout can allow a smaller shape, and the other way round
        while (smaller := first_failing(name, axis)) is not None:
            sample = smaller
    # The simplest option for a shape isn't always the smallest, as with a jagged tensor's regular dims.
    for axis in (each for each in family.axes if each.free is None):
        others = filter(None, (with_pick(axis.name, each.label) for each in axis.options))
        lighter = [each for each in others if axis.name == "shape" and each.call.elements < sample.call.elements]
        sample = next(filter(fails, sorted(lighter, key=lambda each: each.call.elements)), sample)
    return sample


def _repeating(sample: Sample, period: int) -> Sample:
    """Return the sample with each large operand made of its first `period` values, over and over."""
    built = iter(Builder(sample, for_reference=True).build().tensors)

    def shrunk(recipe: object) -> Any:
        if isinstance(recipe, list | tuple):
            return type(recipe)(map(shrunk, recipe))
        if not isinstance(recipe, Dense | TensorList | Jagged):
            return recipe
        tensors, shapes = leaves(next(built)), shapes_of(recipe)
        is_large = sum(map(math.prod, shapes)) > MOST_LITERALS or len(shapes) > 16
        if not is_large or recipe.values.literal is not None or len({each.dtype for each in tensors}) > 1:
            return recipe
        first = [number for each in tensors[:64] for number in each.flatten()[:period].tolist()][:period]
        return replace(recipe, values=Values(literal=tuple(first))) if first else recipe

    args = tuple(map(shrunk, sample.call.args))
    kwargs = {name: shrunk(value) for name, value in sample.call.kwargs.items()}
    if (args, kwargs) == (sample.call.args, sample.call.kwargs):
        return sample
    return replace(sample, call=replace(sample.call, args=args, kwargs=kwargs))


def shrink_values(sample: Sample, fails: Fails) -> Sample:
    """Return the sample with repeating values in its large operands if it still `fails`, and else as it is."""
    is_long_list = any(isinstance(each, TensorList) and len(each.shapes) > 16 for each in sample.call.operands)
    candidates = (_repeating(sample, period) for period in ((1, 7) if is_long_list else (7,)))
    return next((each for each in candidates if each is not sample and fails(each)), sample)
