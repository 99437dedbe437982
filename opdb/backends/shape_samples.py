"""Builds the sample family of an op from its declared shapes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate, cycle
from operator import add
from typing import Any

import torch

from opdb.backends.dims import size_of
from opdb.backends.placing import Longest, Named, Offsets, Placing, Size
from opdb.backends.shapes import BATCH, Dims, Shapes, lengths_axis_name, ragged_dim
from opdb.backends.size_axes import MOST_ELEMENTS, fits
from opdb.model.families import SPECIAL, Axis, Family, Picks, axis, fragile, option, require
from opdb.model.recipes import ORDINARY, Call, Dense, Jagged, OneSequence, Packing, Ragged, Values, Writes
from opdb.model.tags import operand_tags
from opdb.runtime.dtypes import INEXACT, INTEGRAL
from opdb.samples.jagged import CACHES, LAYOUTS, LENGTHS, MAKES, ragged
from opdb.samples.numbers import VALUES
from opdb.samples.overflowing import has_infinite_gradient, middle_of_batch, middle_of_buffer

Lengths = tuple[int, ...]

# A sum of the largest floats has no one right answer, so "extreme" is left out.
_FINITE_VALUES = replace(VALUES.only("ordinary", "ties", "negative", "zeros", "big", "large", "offset"), key=False)
# NaN and infinity fill whole sequences, and must stay in them. That only holds where sequences are independent.
_VALUES = _FINITE_VALUES.plus(*(fragile(kind, ..., SPECIAL, dtypes=INEXACT) for kind in ("nan", "inf")))
_DENSE_LAYOUTS = axis("layout", "contiguous", *map(fragile, ("unaligned", "strided", "transposed")))
_JAGGED_LAYOUTS = LAYOUTS.only("contiguous", "holes", "lengths", "offset-start", "strided")


def _lengths_axis(name: str, number: int) -> Axis:
    """Return the axis of a second or later ragged dim. Each option computes its lengths from those of the first."""

    def longer(first: Lengths) -> Lengths:
        return tuple(map(add, first, cycle((number, number, 4 * number, 0))))

    def one_empty(first: Lengths) -> Lengths:
        return tuple(0 if index in middle_of_batch(first) else length + number for index, length in enumerate(first))

    return axis(
        lengths_axis_name(name),
        option("longer", longer),
        option("same", lambda first: first),
        option("shorter", lambda first: tuple(max(length // 2, 1) for length in first)),
        option("reversed", lambda first: tuple(max(length, 1) for length in reversed(first))),
        fragile("around-64", lambda first: tuple(n for n, _ in zip(cycle((65, 3, 64, 129, 63)), first))),
        fragile("single-rows", lambda first: (1,) * len(first)),
        fragile("one-empty", one_empty),
    )


def simplest_lengths(shapes: Shapes) -> dict[str, Lengths]:
    """Return each set's lengths in the simplest sample."""
    first = LENGTHS.options[0].value
    return {
        name: _lengths_axis(name, number).options[0].value(first) if number else first
        for number, name in enumerate(shapes.ragged)
    }


def empty_tag(name: str) -> str:
    """Return the tag of the samples with an empty sequence in a second or later ragged dim: "empty-k" for "*k"."""
    return f"empty-{name[1:] or 'other'}"


@dataclass
class _Picked:
    """One choice on each axis, and the call that they describe."""

    shapes: Shapes
    placing: Placing
    p: Picks

    def __post_init__(self) -> None:
        shapes, picks = self.shapes, vars(self.p)
        self.sizes = {name: picks[each.name] for name, each in shapes.sizes.items()}
        self.lengths: dict[str, Lengths] = {
            name: picks[lengths_axis_name(name)](self.p.lengths) if number else self.p.lengths
            for number, name in enumerate(shapes.ragged)
        }
        self.given = [name for name in shapes.operands if name not in shapes.presence or self._is_given(name)]
        self.keys = {role: key for key, role in self.placing.roles.items() if role in self.given}

    def _is_given(self, name: str) -> bool:
        return getattr(self.p, self.shapes.presence[name].name)

    def _rows(self, dims: Dims) -> Lengths | None:
        """Return how many rows of dim 0 each sequence has in a tensor of this shape, or None if they share it."""
        if (name := ragged_dim(dims)) is not None:
            return self.lengths[name]
        return (1,) * self.shapes.shape(dims, self.sizes, self.lengths)[0] if self.shapes.is_batched(dims) else None

    def _is_data(self, dims: Dims) -> bool:
        """Whether an operand gets the sample's values and layout. Weights and states are always ordinary."""
        if self.shapes.ragged:
            return ragged_dim(dims) is not None
        return dims[:1] == ((BATCH,) if self.shapes.per_sequence else next(iter(self.shapes.dims.values()))[:1])

    def _values(self, name: str) -> Values:
        declared = self.shapes.operands[name]
        if declared.low is not None and declared.high is not None:
            high: Any = declared.high
            high = (size_of(high, self.sizes) or 1) - 1 if isinstance(high, str) else high
            return Values("ordinary", (declared.low, high), every_third=declared.ignored)
        if declared.dtype in ("int8", "uint8"):  # quantised data fills its range
            limits = torch.iinfo(getattr(torch, declared.dtype))
            return Values("ordinary", (limits.min, limits.max))
        if declared.dtype in INTEGRAL or not self._is_data(self.shapes.dims[name]):
            return ORDINARY
        return Values(f"{self.p.values}-sequences" if self.p.values in ("nan", "inf") else None)

    def _operand(self, name: str) -> Dense | Jagged:
        declared, dims, p = self.shapes.operands[name], self.shapes.dims[name], self.p
        shape, values = self.shapes.shape(dims, self.sizes, self.lengths), self._values(name)
        if not self._is_data(dims):
            return Dense(shape, declared.dtype, values=values, differentiable=declared.grad)
        rows = self._rows(dims)
        if self.shapes.ragged and not self.shapes.packed:
            # Two sets have their own offsets even where their lengths are equal.
            structure = replace(ragged(p, rows), twin=self.shapes.ragged.index(dims[0]))
            layout = "strided" if p.layout == "strided" else "contiguous"
            return Jagged(structure, shape[1:], 1, layout, declared.dtype, values, p.make == "view", declared.grad)
        if rows is not None:
            values = replace(values, segments=tuple(length * math.prod(shape[1:]) for length in rows))
        layout, offset = ("contiguous", 1) if p.layout == "unaligned" else (p.layout, 0)
        return Dense(shape, declared.dtype, layout, offset, values, differentiable=declared.grad)

    @property
    def _index_dtype(self) -> str:
        return "int32" if self.p.make == "int32-offsets" else "int64"

    def _named(self) -> Named:
        named: Named = {name: self._operand(name) if name in self.given else None for name in self.shapes.operands}
        named |= {name: getattr(self.p, each.name) for name, each in self.shapes.options.items()}
        named |= {Size(name): size for name, size in self.sizes.items()}
        for name, lengths in self.lengths.items():
            offsets = Values(literal=tuple(accumulate(lengths, initial=0)))
            named[Offsets(name)] = Dense((len(lengths) + 1,), self._index_dtype, values=offsets)
            named[Longest(name)] = max(lengths)
        return named

    @property
    def _written(self) -> list[str]:
        """The written operands, with the constants last."""
        written = (name for name in self.shapes.written if name in self.given)
        return sorted(written, key=lambda name: not self.shapes.operands[name].grad)

    def _writes(self) -> Writes | None:
        scratch = tuple(self.keys[name] for name in self.given if self.shapes.operands[name].scratch)
        if not (self._written or scratch):
            return None
        constants = sum(not self.shapes.operands[name].grad for name in self._written)
        compared = tuple(self.keys[name] for name in self._written)
        return Writes(compared, constants, scratch, len(self.shapes.results), self.shapes.is_several)

    def _for_each_tensor(self, describe: Callable[[Dims], Any]) -> tuple[tuple[Any, ...], dict[int | str, Any]]:
        """Apply `describe` to the dims of each compared tensor, and of each argument that is split by sequence."""
        shapes = self.shapes
        compared = [*shapes.results, *(shapes.dims[name] for name in self._written)]
        own = (name for name in self.given if shapes.has_sequences(shapes.dims[name]))
        return tuple(map(describe, compared)), {self.keys[name]: describe(shapes.dims[name]) for name in own}

    def _middle_sequence(self, dims: Dims) -> range:
        rows = self._rows(dims)
        if rows is None:
            return range(0)
        return middle_of_buffer(rows) if self.shapes.packed else middle_of_batch(rows)

    def _labels(self) -> tuple[str, ...]:
        labels = [empty_tag(name) for name in self.shapes.ragged[1:] if 0 in self.lengths[name]]
        if self.shapes.packed:
            labels += operand_tags(Jagged(Ragged(self.p.lengths, index_dtype=self._index_dtype), (2,)))
        return tuple(labels)

    def _is_simplest_in_size(self) -> bool:
        if self.shapes.ragged:
            return self.p.lengths == LENGTHS.options[0].value
        return all(self.sizes[name] == each.options[0].value for name, each in self.shapes.sizes.items() if each.free)

    def call(self) -> Call:
        shapes = self.shapes
        require(fits(shapes.derived, self.sizes))
        args, kwargs = self.placing.filled(self._named())
        names = {key: str(role) for key, role in self.placing.roles.items()}
        made = Call(tuple(args), kwargs, labels=self._labels(), writes=self._writes(), names=names)
        require(made.elements <= MOST_ELEMENTS or self._is_simplest_in_size())
        if shapes.packed or (shapes.per_sequence and not shapes.ragged):
            made = replace(made, packing=Packing(*self._for_each_tensor(self._rows)))
        if has_infinite_gradient(self.p):
            require(shapes.per_sequence)
            made = replace(made, overflowing=OneSequence(*self._for_each_tensor(self._middle_sequence)))
        return made


def family_of(shapes: Shapes, placing: Placing) -> Family:
    """Return the family of calls to a kernel that takes its arguments as `placing` says."""
    further = [_lengths_axis(name, number) for number, name in enumerate(shapes.ragged) if number]
    if not shapes.ragged:
        lengths, layouts = [], [_DENSE_LAYOUTS]
    elif shapes.packed:
        lengths, layouts = [LENGTHS, *further], [_DENSE_LAYOUTS, MAKES.without("view")]
    else:
        lengths, layouts = [LENGTHS, *further], [_JAGGED_LAYOUTS, CACHES, MAKES]
    values = _VALUES if shapes.per_sequence else _FINITE_VALUES
    axes = (*lengths, *shapes.sizes.values(), *layouts, values, *shapes.options.values(), *shapes.presence.values())
    return Family("declared", axes, lambda picks: _Picked(shapes, placing, picks).call())
