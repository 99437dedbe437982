"""Hypothesis strategies that draw samples. Hypothesis is slow to import, so import this module only to use it."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from hypothesis import reject
from hypothesis import strategies as st

from opdb.checks.base import Check
from opdb.engine.planning import families_for, make_sample
from opdb.model.families import LARGE, Axis, Option, label_of
from opdb.model.op import Op
from opdb.model.recipes import Shape
from opdb.model.sample import Sample

T = TypeVar("T")
Draw = Callable[[st.SearchStrategy[Any]], Any]

_BIT = st.booleans()
_SMALL = (1, 2, 3, 0, 4, 5, 6, 7)
# Small sizes are repeated, so that they are drawn more often.
_SIZES = (*_SMALL, *_SMALL, *_SMALL[:4], 8, 9, 15, 16, 17, 31, 32, 33, 63, 65, 127, 129)
_ATTEMPTS = 5


def _choose(draw: Draw, choices: Sequence[T]) -> T:
    """Draw one of `choices`, by drawing its index bit by bit.

    Hypothesis mixes constants from whatever modules are loaded into the integers that it draws. With `st.integers`, the
    same seed would therefore give other samples in another worker.
    """
    index = 0
    for _ in range((len(choices) - 1).bit_length()):
        index = 2 * index + draw(_BIT)
    return choices[index % len(choices)]


@st.composite
def _size(draw: Draw) -> int:
    return _choose(draw, _SIZES)


@st.composite
def _shape(draw: Draw) -> Shape:
    ndim = _choose(draw, (1, 2, 0, 3))
    return tuple(_choose(draw, _SMALL if dim else _SIZES) for dim in range(ndim))


def lengths() -> st.SearchStrategy[tuple[int, ...]]:
    """Return a strategy for a jagged tensor's lengths: mostly short, some empty, some around a power of two."""
    return st.lists(_size(), min_size=1, max_size=8).map(tuple)


def shapes() -> st.SearchStrategy[tuple[Shape, ...]]:
    """Return a strategy for the shapes of the tensors in a list."""
    return st.lists(_shape(), min_size=1, max_size=5).map(tuple)


_FREE: dict[str, st.SearchStrategy[Any]] = {
    "int": _size().map(lambda size: size or 1),
    "ints": lengths(),
    "shapes": shapes(),
}


def _pick(draw: Draw, axis: Axis, dtype: str, without: frozenset[str]) -> Option:
    """Draw an option that has none of the traits `without`. On an axis of sizes, it may be a size that isn't listed."""
    usable = axis.usable(dtype, without | {LARGE})
    if not usable:
        reject()
    if axis.free is not None and draw(_BIT):
        value = draw(_FREE[axis.free])
        return Option(label_of(value), value)
    # Half of the picks are the simplest option. Otherwise nearly every sample would have one that the op refuses.
    return _choose(draw, usable) if len(usable) > 1 and draw(_BIT) else usable[0]


@st.composite
def checked_samples(draw: Draw, op: Op, checks: Sequence[Check], dtype: str, seed: int = 0) -> tuple[Check, Sample]:
    """Draw one of `checks`, and a sample of `op` that this check can run."""
    for _ in range(_ATTEMPTS):
        check = _choose(draw, checks)
        family = _choose(draw, families_for(op, check))
        axes = check.axes(op)
        picked = [_pick(draw, axis, dtype, check.without) for axis in (*family.axes, *axes)]
        sample = make_sample(family, picked, check, axes, dtype, seed)
        if sample is not None and op.takes(sample):
            return check, sample
    reject()
