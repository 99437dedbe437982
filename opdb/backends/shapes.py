"""The shapes that an author declares, such as "* C", and the sample family that follows from them."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch

from opdb.model.families import (
    ONCE,
    RARE,
    SPECIAL,
    Axis,
    Family,
    Option,
    Picks,
    axis,
    fragile,
    label_of,
    option,
    require,
)
from opdb.model.recipes import ORDINARY, Call, Dense, Jagged, OneSequence, Packing, Ragged, Values, by_argument
from opdb.model.tags import operand_tags
from opdb.runtime.dtypes import INEXACT, dtype_name
from opdb.runtime.errors import UsageError, unknown_name
from opdb.samples.jagged import CACHES, LAYOUTS, LENGTHS, MAKES, ragged
from opdb.samples.numbers import VALUES
from opdb.samples.overflowing import has_infinite_gradient, middle_of_batch, middle_of_buffer

RAGGED, BATCH = "*", "B"
OFFSETS, LONGEST = "<offsets>", "<longest>"  # stand beside the operands' names for what a packed kernel also gets
Arrange = Callable[[dict[str, Any]], tuple[Sequence[Any], dict[str, Any]]]

_USUAL_SIZES = (6, 5, 3, 4, 7, 2)  # no two alike, so that a kernel can't mistake one for another
_MOST_ELEMENTS = 1 << 22
_TAKEN = ("lengths", "layout", "cache", "make", "values", "dtype", "family", "sizes", "shape", "cotangent")
# A sum of the largest floats has no one right answer. NaN and infinity fill whole sequences, and must stay in them.
_VALUES = replace(VALUES.only("ordinary", "ties", "negative", "zeros", "big", "large", "offset"), key=False).plus(
    *(fragile(kind, ..., SPECIAL, dtypes=INEXACT) for kind in ("nan", "inf"))
)


@dataclass(frozen=True)
class Declared:
    """An operand: its shape, and what it may hold."""

    shape: str
    low: float | None = None
    high: float | str | None = None  # a size's name stands for the last index into it
    dtype: str | None = None


def indices(shape: str, below: int | str, dtype: str | torch.dtype = "int64") -> Declared:
    """Declare an operand of `define` that holds integers from 0 up to a bound, such as token ids.

    Args:
        shape: The operand's shape, such as "*" for one integer in each row of a sequence.
        below: The bound, which no value reaches. It is a number, or the name of a dim such as "V".
        dtype: The operand's integer dtype, which stays the same whatever dtype the op is tested in.

    Example:
        >>> operands = {"ids": opdb.indices("*", below="V", dtype="int32"), "table": "V C"}
    """
    if not isinstance(below, str) and not (type(below) is int and below > 0):
        raise UsageError(f"below takes the name of a size or a number above 0, not {below!r}")
    return Declared(shape, 0, below if isinstance(below, str) else below - 1, dtype_name(dtype))


def within(shape: str, low: float, high: float) -> Declared:
    """Declare an operand of `define` whose values stay in a range, as those of a gate or a decay do.

    Args:
        shape: The operand's shape, such as "* C".
        low: The lower end of the range, a finite number.
        high: The upper end of the range, a finite number.

    Example:
        >>> operands = {"x": "* C", "gate": opdb.within("* C", 0, 1)}
    """
    if not all(isinstance(each, int | float) and math.isfinite(each) for each in (low, high)) or low > high:
        raise UsageError(f"within takes two finite numbers, the lower first, not {low!r} and {high!r}")
    return Declared(shape, low, high)


def dims_of(what: str, shape: object) -> tuple[str, ...]:
    if not isinstance(shape, str):
        raise UsageError(f'the shape of {what} is a string, such as "* C", not {shape!r}')
    dims = tuple(shape.replace(",", " ").strip(" []()").split())
    for position, dim in enumerate(dims):
        if not (dim.isidentifier() or dim.isdecimal() or dim == RAGGED):
            raise UsageError(f'{dim!r} in the shape of {what}, {shape!r}, is no name, number or "*"')
        if dim == RAGGED and position:
            raise UsageError(f'the shape of {what}, {shape!r}, has "*" after its first dim; only that can be ragged')
    return dims


def _label(value: object) -> str:
    text = getattr(value, "__name__", None) or label_of(value).removeprefix("torch.")
    return re.sub(r"[^\w.+-]+", "_", text).strip("_")[:24] or "blank"


def option_axes(options: Mapping[str, Iterable[Any]] | None, taken: Iterable[str]) -> dict[str, Axis]:
    """By keyword. An axis is named after it, unless another has that name."""
    axes = {}
    for name, values in _mapping("options", options).items():
        if not isinstance(values, list | tuple | range) or not values:
            raise UsageError(f"the option {name!r} takes a list of the values to try, not {values!r}")
        labels = list(map(_label, values))
        labels = [label if labels.count(label) == 1 else f"{label}.{index}" for index, label in enumerate(labels)]
        axes[name] = axis(f"option_{name}" if name in taken else name, *map(Option, labels, values), key=True)
    return axes


def _mapping(what: str, given: object) -> dict[str, Any]:
    if not isinstance(given, Mapping | None) or not all(str(key).isidentifier() for key in given or ()):
        raise UsageError(f"{what} takes a dict by name, not {given!r}")
    return dict(given or {})


def _size_axis(name: str, number: int, given: object) -> Axis:
    label = f"size_{name}" if name in _TAKEN else name
    if given is None:
        wider = [
            fragile("1", 1),
            option("16", 16),
            option("35", 35),
            option("64", 64, ONCE),
            option("130", 130, ONCE, RARE),
        ]
        return axis(label, _USUAL_SIZES[number % len(_USUAL_SIZES)], *wider, free="int")
    listed = list(given) if isinstance(given, list | tuple | range) else [given]
    if not listed or not all(type(each) is int and 0 < each <= _MOST_ELEMENTS for each in listed):
        raise UsageError(f"the size {name!r} takes whole numbers from 1 to {_MOST_ELEMENTS:,}, not {given!r}")
    return axis(label, *dict.fromkeys(listed))


class Shapes:
    """An op's declaration, checked."""

    def __init__(self, operands: object, result: object, sizes: object, options: Any, *, packed: bool) -> None:
        given = {
            n: each if isinstance(each, Declared) else Declared(each)
            for n, each in _mapping("operands", operands).items()
        }
        self.operands, self.packed, fixed = given, packed, _mapping("sizes", sizes)
        self.dims = {name: dims_of(f"operand {name!r}", each.shape) for name, each in given.items()}
        if not any(dims[:1] == (RAGGED,) for dims in self.dims.values()):
            raise UsageError('operands needs one that is ragged, with a shape such as "* C"')
        self.has_batch = BATCH not in fixed
        self.is_several = isinstance(result, list | tuple)
        shapes = result if isinstance(result, list | tuple) and result else [result]
        self.results = [dims_of("the result", each) for each in shapes]
        self.results = [dims[1:] if self.is_batched(dims) else dims for dims in self.results]
        bounds = [each.high for each in given.values() if isinstance(each.high, str)]
        used = [dim for dims in self.dims.values() for dim in dims[self.is_batched(dims) :] if dim.isidentifier()]
        if self.has_batch and BATCH in used:
            raise UsageError(
                f'"{BATCH}" is the number of sequences, so it comes first; for a size of that name, give sizes'
            )
        in_results = [dim for dims in self.results for dim in dims if dim.isidentifier()]
        for what, names, valid in (
            ("size in the result:", in_results, {*used, *fixed}),
            ("size to stay below:", bounds, {*used, *fixed}),
            ("name in sizes:", fixed, {*used, *bounds, *in_results}),
        ):
            if (unknown := next((name for name in names if name not in valid), None)) is not None:
                raise unknown_name(what, unknown, valid)
        self.sizes = {
            name: _size_axis(name, n, fixed.get(name)) for n, name in enumerate(dict.fromkeys([*used, *fixed]))
        }
        self.options = option_axes(options, [*_TAKEN, *self.sizes])
        # The axes whose options the author listed.
        self.listed = tuple(each.name for each in (*map(self.sizes.__getitem__, fixed), *self.options.values()))
        if twice := sorted(self.options.keys() & given.keys()):
            raise UsageError(f"{twice[0]!r} is both an operand and an option")

    def is_batched(self, dims: Sequence[str]) -> bool:
        """It has one row for each sequence."""
        return self.has_batch and tuple(dims[:1]) == (BATCH,)

    def is_ragged(self, name: str) -> bool:
        return self.dims[name][:1] == (RAGGED,)

    def numbers(self, dims: Sequence[str], picks: Mapping[str, Any]) -> tuple[int, ...]:
        return tuple(int(dim) if dim.isdecimal() else picks[self.sizes[dim].name] for dim in dims)

    def _operand(self, name: str, p: Picks) -> Dense | Jagged:
        declared, dims, picks = self.operands[name], self.dims[name], vars(p)
        values = (
            Values(f"{p.values}-sequences" if p.values in ("nan", "inf") else None)
            if self.is_ragged(name)
            else ORDINARY
        )
        if declared.low is not None and declared.high is not None:
            high = self.numbers([declared.high], picks)[0] - 1 if isinstance(declared.high, str) else declared.high
            values = Values("ordinary", (declared.low, high))
        if not self.is_ragged(name):
            is_batched = self.is_batched(dims)
            return Dense(
                (len(p.lengths),) * is_batched + self.numbers(dims[is_batched:], picks), declared.dtype, values=values
            )
        regular = self.numbers(dims[1:], picks)
        if not self.packed:
            layout = "strided" if p.layout == "strided" else "contiguous"
            return Jagged(ragged(p), regular, 1, layout, declared.dtype, values, view=p.make == "view")
        values = replace(values, segments=tuple(length * math.prod(regular) for length in p.lengths))
        layout, offset = ("contiguous", 1) if p.layout == "unaligned" else (p.layout, 0)
        return Dense((sum(p.lengths), *regular), declared.dtype, layout, offset, values)

    def _by_kind_of_rows(self, arrange: Arrange, in_ragged: Any, in_batch: Any) -> tuple[Any, dict[int | str, Any]]:
        """Return `in_ragged` or `in_batch` for each result, and for each argument that the sequences don't share."""
        named: dict[str, Any] = dict.fromkeys([*self.operands, *self.options, OFFSETS, LONGEST])
        named |= {name: in_batch for name, dims in self.dims.items() if self.is_batched(dims)}
        named |= {name: in_ragged for name in self.dims if self.is_ragged(name)}
        return (
            tuple(in_ragged if dims[:1] == (RAGGED,) else in_batch for dims in self.results),
            {argument: rows for argument, rows in by_argument(*arrange(named)) if rows is not None},
        )

    def _middle_sequence(self, p: Picks, arrange: Arrange) -> OneSequence:
        in_batch = middle_of_batch(p.lengths)
        in_ragged = middle_of_buffer(p.lengths) if self.packed else in_batch
        return OneSequence(*self._by_kind_of_rows(arrange, in_ragged, in_batch))

    def _packing(self, p: Picks, arrange: Arrange) -> Packing | None:
        return Packing(*self._by_kind_of_rows(arrange, p.lengths, (1,) * len(p.lengths))) if self.packed else None

    def family(self, arrange: Arrange) -> Family:
        """`arrange` makes the kernel's arguments of what it is given by name."""

        def make(p: Picks) -> Call:
            named: dict[str, Any] = {name: self._operand(name, p) for name in self.operands}
            named |= {name: getattr(p, each.name) for name, each in self.options.items()}
            structure = Ragged(p.lengths, index_dtype="int32" if p.make == "int32-offsets" else "int64")
            offsets = Values(literal=tuple(accumulate(p.lengths, initial=0)))
            named |= {
                OFFSETS: Dense((len(p.lengths) + 1,), structure.index_dtype, values=offsets),
                LONGEST: max(p.lengths),
            }
            args, kwargs = arrange(named)
            labels = tuple(operand_tags(Jagged(structure, (2,)))) * self.packed
            made = Call(tuple(args), kwargs, labels=labels, packing=self._packing(p, arrange))
            require(made.elements <= _MOST_ELEMENTS or p.lengths == LENGTHS.options[0].value)
            return replace(made, overflowing=self._middle_sequence(p, arrange)) if has_infinite_gradient(p) else made

        if self.packed:
            layouts = [
                axis("layout", "contiguous", *map(fragile, ("unaligned", "strided", "transposed"))),
                MAKES.without("view"),
            ]
        else:
            layouts = [LAYOUTS.only("contiguous", "holes", "lengths", "offset-start", "strided"), CACHES, MAKES]
        return Family("declared", (LENGTHS, *self.sizes.values(), *layouts, _VALUES, *self.options.values()), make)
