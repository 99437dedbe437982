"""Sample families for copying, converting, filling and comparing jagged tensors."""

import math
from dataclasses import replace
from typing import Any

import torch

from opdb.model.families import Picks, axis, family, fragile, invalid, once, option, require
from opdb.model.recipes import Call, Dense, Jagged, Same, Values, call
from opdb.runtime.dtypes import DTYPES, is_inexact
from opdb.samples.jagged import jagged, small_jagged
from opdb.samples.jagged_movement import (
    COPIED_VALUES,
    FEW_LENGTHS,
    PARTNERS,
    mismatches,
    moved_axes,
    partners,
    resized,
)
from opdb.samples.numbers import SCALARS

FORMATS = axis(
    "format", option("absent", None), *(option(n, getattr(torch, f"{n}_format")) for n in ("preserve", "contiguous"))
)


def format_argument(p: Picks) -> dict[str, Any]:
    return {} if p.format is None else {"memory_format": p.format}


@family("copy", *moved_axes(), COPIED_VALUES, FORMATS)
def clone(p: Picks) -> Call:
    return call(jagged(p), **format_argument(p))


@family("copy", *moved_axes(), COPIED_VALUES)
def contiguous(p: Picks) -> Call:
    return call(jagged(p))


_OTHER_DTYPES = axis(
    "other_dtype", "float64", "same", "bfloat16", "float16", "int64", "uint8", "bool", once("complex64")
)


def _convertible(p: Picks, source: torch.dtype, target: torch.dtype) -> Values:
    """Return values that can be converted from `source` to `target`.

    What a float becomes in an integer dtype that can't hold it is undefined, so those are kept in range.
    """
    if not is_inexact(source) or is_inexact(target) or target == torch.bool:
        return Values()
    require(p.values in ("ordinary", "zeros"))
    return Values(domain=(0, 120) if target == torch.uint8 else (-120, 120))


def _other_dtype(p: Picks) -> torch.dtype:
    require(DTYPES.get(p.other_dtype) != p.dtype)
    return DTYPES.get(p.other_dtype, p.dtype)


def _conversion_labels(source: torch.dtype, target: torch.dtype) -> tuple[str, ...]:
    """Return the tag "to-complex" if a real dtype is converted to a complex one."""
    return ("to-complex",) * (target.is_complex and not source.is_complex)


@family("convert", *moved_axes(), COPIED_VALUES, _OTHER_DTYPES, FORMATS, axis("target", "dtype", "tensor"))
def to(p: Picks) -> Call:
    dtype = _other_dtype(p)
    operand = jagged(p, values=_convertible(p, p.dtype, dtype))
    like = Dense((2,), None if p.other_dtype == "same" else p.other_dtype, differentiable=False)
    kwargs = format_argument(p) | ({"copy": True} if p.other_dtype == "same" else {})
    return Call((operand, dtype if p.target == "dtype" else like), kwargs, labels=_conversion_labels(p.dtype, dtype))


_SOURCES = PARTNERS.plus(option("itself"), once("unit-dim"), once("dense"))


@family("copy", *moved_axes(), COPIED_VALUES, _SOURCES, _OTHER_DTYPES.only("same", "float64", "float16", "int64"))
def copy(p: Picks) -> Call:
    target = jagged(p)
    dtype = _other_dtype(p)
    if p.partner == "itself":
        require(p.other_dtype == "same")
        return call(target, Same(0))
    source: Jagged | Dense
    if p.partner == "dense":
        source = Dense(target.regular[target.ragged_dim - 1 :])
    elif p.partner == "unit-dim":
        require(target.ragged_dim < target.ndim - 1 and target.regular[-1] > 1)
        source = resized(target, -1, 1)
    else:
        target, source = partners(target, p.partner)
    name = None if p.other_dtype == "same" else p.other_dtype
    source = replace(source, dtype=name, values=_convertible(p, dtype, p.dtype))
    return Call((target, source), labels=_conversion_labels(dtype, p.dtype))


MISMATCHED = invalid("invalid", mismatches(call))

FILLS = SCALARS.only("fitting", "negative", "zero", "beyond-float64", "nan", "inf")


@family("fill", *moved_axes(), FILLS.plus(fragile("zero-dim", lambda dtype: Dense(()))))
def fill(p: Picks) -> Call:
    return call(jagged(p), p.scalar(p.dtype))


BAD_FILL = invalid("invalid", {"several-values": call(small_jagged(), Dense((4,)))})

_DIFFERENCES = axis("difference", "none", "first-element", "last-element", "lengths", "width")


@family("pair", *moved_axes(lengths=FEW_LENGTHS.without("around-256")), PARTNERS, _DIFFERENCES)
def equal(p: Picks) -> Call:
    """Two operands hold the same elements, apart from the one difference that is picked."""
    first = jagged(p)
    count = sum(map(math.prod, first.shapes))
    require(0 < count < 10_000)  # each element is spelt out
    elements = [index % 3 for index in range(count)]
    first, second = partners(replace(first, values=Values(literal=tuple(elements))), p.partner)
    if p.difference == "lengths":
        second = replace(second, ragged=replace(second.ragged, lengths=second.ragged.lengths[::-1]))
    elif p.difference == "width":
        second = replace(second, regular=tuple(size + 1 for size in second.regular))
    elif p.difference != "none":
        index = 0 if p.difference == "first-element" else -1
        elements[index] = int(not elements[index])
        second = replace(second, values=Values(literal=tuple(elements)))
    return call(first, second)
