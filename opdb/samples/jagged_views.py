"""Sample families for views of jagged tensors."""

import math
from dataclasses import replace
from typing import Any

from opdb.model.families import Picks, axis, family, fragile, invalid, once, require
from opdb.model.recipes import CONVENTION, Call, Dense, Jagged, call
from opdb.samples.jagged import SPELLINGS, dim_of, jagged, size_of, small_jagged
from opdb.samples.jagged_movement import (
    PACKED,
    PLACES,
    bad_dims,
    dim_labels,
    mismatches,
    moved_axes,
    new_dim,
    rare,
    resized,
)
from reference_impls.jagged_views import RAGGED

_REGULAR_DIMS = axis("dim", "last", "first", "middle")
_DIMS = rare(_REGULAR_DIMS.plus(fragile("batch"), fragile("ragged")))
_SMALL = small_jagged((6, 4))  # three components, of 3, 1 and 2 rows


def _by_convention(*args: Any) -> Call:
    """Return a call that PyTorch refuses by choice, and that another implementation may answer."""
    return Call(args, labels=(CONVENTION,))


def _along(operand: Jagged, dim: int, *rest: Any) -> Call:
    return Call((operand, dim, *rest), labels=dim_labels(operand, dim))


def _common_size(operand: Jagged, dim: int) -> int:
    """Return the largest size along `dim` that every component has."""
    return min(operand.ragged.lengths) if dim % operand.ndim == operand.ragged_dim else size_of(operand, dim)


@family("whole", *moved_axes())
def whole(p: Picks) -> Call:
    return call(jagged(p))


_SELECTED_DIMS = axis("dim", "batch", "last", "first", "middle", once("ragged"))


@family("select", *moved_axes(), _SELECTED_DIMS, SPELLINGS, axis("index", "middle", "first", "last", "negative"))
def select(p: Picks) -> Call:
    operand = jagged(p)
    dim = dim_of(operand, p.dim, p.spelling)
    size = _common_size(operand, dim)
    require(size)
    return _along(operand, dim, {"middle": size // 2, "first": 0, "last": size - 1, "negative": -min(size, 2)}[p.index])


BAD_SELECT = invalid(
    "invalid",
    bad_dims(lambda x, dim: call(x, dim, 0))
    | {
        "past-the-batch": call(_SMALL, 0, 3),
        "before-the-batch": call(_SMALL, 0, -4),
        "past-the-width": call(_SMALL, 3, 4),
        "past-the-shortest": call(_SMALL, 1, 1),
    },
)


@family("window", *moved_axes(), _DIMS, SPELLINGS, axis("window", "tail", "head", "whole", "from-the-end", "empty"))
def narrow(p: Picks) -> Call:
    operand = jagged(p)
    dim = dim_of(operand, p.dim, p.spelling)
    size = _common_size(operand, dim)
    require(size)
    windows = {"tail": (1, size - 1), "head": (0, 1), "whole": (0, size), "from-the-end": (-1, 1), "empty": (size, 0)}
    start, length = windows[p.window]
    require(length or p.dim != "batch")
    return _along(operand, dim, start, length)


BAD_NARROW = invalid(
    "invalid",
    bad_dims(lambda x, dim: call(x, dim, 0, 1))
    | {
        "too-long": call(_SMALL, 3, 2, 3),
        "negative-length": call(_SMALL, 3, 2, -1),
        "start-too-small": call(_SMALL, 3, -5, 1),
        "past-the-shortest": call(_SMALL, 1, 0, 2),
    },
)

_SLICES = {
    "tail": (1, None),
    "head": (None, 2),
    "from-the-end": (-2, -1),
    "stepped": (0, 99, 2),
    "whole": (None, None),
    "empty": (2, 1),
}


@family("window", *moved_axes(), _DIMS, SPELLINGS, axis("window", *_SLICES))
def slices(p: Picks) -> Call:
    operand = jagged(p)
    require(p.dim != "batch" or operand.ragged.lengths[slice(*_SLICES[p.window])])
    return _along(operand, dim_of(operand, p.dim, p.spelling), *_SLICES[p.window])


BAD_SLICE = invalid(
    "invalid", bad_dims(call) | {"zero-step": call(_SMALL, 3, 0, 4, 0), "negative-step": call(_SMALL, 3, 3, 0, -1)}
)


@family("squeeze", *moved_axes(layouts=PACKED), _REGULAR_DIMS, SPELLINGS, axis("size", "one", fragile("several")))
def squeeze(p: Picks) -> Call:
    operand = jagged(p)
    dim = dim_of(operand, p.dim, p.spelling)
    return _along(resized(operand, dim, 1 if p.size == "one" else 3), dim)


@family("unsqueeze", *moved_axes(), PLACES, SPELLINGS)
def unsqueeze(p: Picks) -> Call:
    operand = jagged(p)
    dim, labels = new_dim(operand, p)
    return Call((operand, dim), labels=labels)


BAD_SQUEEZE = invalid("invalid", bad_dims(call) | {"ragged-dim": _by_convention(_SMALL, 1)})
BAD_UNSQUEEZE = invalid("invalid", bad_dims(call, added=1) | {"batch-dim": call(_SMALL, 0)})

_SWAPS = axis("dims", "ragged+last", "last+ragged", "first+ragged", "first+last", "last+last", "ragged+ragged")


@family("swap", *moved_axes(), _SWAPS, SPELLINGS)
def transpose(p: Picks) -> Call:
    operand = jagged(p)
    return call(operand, *(dim_of(operand, role, p.spelling) for role in p.dims.split("+")))


BAD_TRANSPOSE = invalid(
    "invalid",
    bad_dims(lambda x, dim: call(x, 2, dim))
    | {"batch-and-ragged": call(_SMALL, 0, 1), "batch-and-regular": call(_SMALL, 2, 0)},
)


@family("reorder", *moved_axes(), axis("new_order", "rolled", "rolled-back", "reversed", "same"), SPELLINGS)
def permute(p: Picks) -> Call:
    operand = jagged(p)
    dims = list(range(1, operand.ndim))
    orders = {"rolled": dims[1:] + dims[:1], "rolled-back": dims[-1:] + dims[:-1], "reversed": dims[::-1], "same": dims}
    shift = operand.ndim if p.spelling == "negative" else 0
    return call(operand, [dim - shift for dim in (0, *orders[p.new_order])])


BAD_PERMUTE = invalid(
    "invalid",
    bad_dims(lambda x, dim: call(x, [0, 1, 2, dim]))
    | {
        "too-few": call(_SMALL, [0, 2, 1]),
        "repeated": call(_SMALL, [0, 1, 2, -2]),
        "batch-moved": call(_SMALL, [2, 1, 0, 3]),
    },
)

_SPANS = axis("dims", "first+last", "first+middle", "middle+last", "last+last", once("ragged+last"))


@family("merge", *moved_axes(), _SPANS, SPELLINGS)
def flatten(p: Picks) -> Call:
    operand = jagged(p)
    start, end = (dim_of(operand, role, p.spelling) for role in p.dims.split("+"))
    require(start <= end)
    spans_ragged = start % operand.ndim <= operand.ragged_dim <= end % operand.ndim
    return Call((operand, start, end), labels=("spans-ragged",) * spans_ragged)


@family("divide", *moved_axes(), _REGULAR_DIMS, SPELLINGS, axis("sizes", (2, 3), (-1, 2), (1, 6), (3, 1, 2), (6,)))
def unflatten(p: Picks) -> Call:
    operand = jagged(p)
    dim = dim_of(operand, p.dim, p.spelling)
    return _along(resized(operand, dim, 6), dim, p.sizes)


BAD_FLATTEN = invalid("invalid", bad_dims(lambda x, dim: call(x, 2, dim)) | {"end-before-start": call(_SMALL, 3, 2)})
BAD_UNFLATTEN = invalid(
    "invalid",
    bad_dims(lambda x, dim: call(x, dim, (2, 2)))
    | {"other-product": call(_SMALL, 2, (2, 2)), "ragged-dim": call(_SMALL, 1, (2, 3))},
)

# How a new shape spells the sizes that don't change: all given, the ragged one as -1, or all as -1.
_KEPT = axis("kept", "named", "ragged-inferred", "inferred")


def _sizes(operand: Jagged, regular: tuple[int, ...], kept: str) -> list[int | str]:
    """Return the `size` argument for a result with these `regular` dims, spelt as a pick of `_KEPT` says."""
    split = operand.ragged_dim - 1
    batch = -1 if kept == "inferred" else len(operand.ragged.lengths)
    return [batch, *regular[:split], RAGGED if kept == "named" else -1, *regular[split:]]


_RESHAPES = axis("to", "flat", "reversed", "padded", "last-inferred", "same")


@family("reshape", *moved_axes(), _RESHAPES, _KEPT.without("inferred"))
def reshape(p: Picks) -> Call:
    operand = jagged(p)
    split = operand.ragged_dim - 1
    leading, trailing = operand.regular[:split], operand.regular[split:]
    # One size can be inferred, and only from at least one element.
    require(p.to != "last-inferred" or (p.kept == "named" and any(operand.ragged.lengths)))
    shapes = {"flat": (math.prod(trailing),), "reversed": trailing[::-1], "padded": (1, *trailing, 1)}
    new = {**shapes, "last-inferred": (-1,), "same": trailing}[p.to]
    is_same = new == trailing and p.kept == "named"
    return Call((operand, _sizes(operand, leading + new, p.kept)), labels=("same-shape",) * is_same)


BAD_RESHAPE = invalid(
    "invalid",
    {
        "other-product": call(_SMALL, [3, RAGGED, 25]),
        "other-batch": call(_SMALL, [2, RAGGED, 24]),
        "like-the-buffer": call(_SMALL, [6, 6, 4]),
        "like-a-dense-batch": call(_SMALL, [3, 2, 24]),
        "two-inferred": call(_SMALL, [3, RAGGED, -1, -1]),
    },
)

# Which regular dims have size 1 before they are expanded.
_UNITS = axis("units", "last", "first", "all", "none")


def _with_units(full: Jagged, units: str) -> tuple[Jagged, tuple[str, ...]]:
    """Return an operand that expands to `full`, with size 1 in the dims that `units` names, and its tags."""
    regular = [dim for dim in range(1, full.ndim) if dim != full.ragged_dim]
    dims = regular if units == "all" else [] if units == "none" else [dim_of(full, units)]
    dims = [dim for dim in dims if size_of(full, dim) > 1]
    operand = full
    for dim in dims:
        operand = resized(operand, dim, 1)
    return operand, dim_labels(full, *dims) + ("grows",) * bool(dims)


@family("expand", *moved_axes(), _UNITS, _KEPT)
def expand(p: Picks) -> Call:
    full = jagged(p)
    operand, labels = _with_units(full, p.units)
    sizes = zip(operand.regular, full.regular, strict=True)
    regular = tuple(-1 if p.kept == "inferred" and old == new else new for old, new in sizes)
    return Call((operand, _sizes(full, regular, p.kept)), labels=labels)


BAD_EXPAND = invalid(
    "invalid",
    {
        "not-a-unit": call(_SMALL, [3, RAGGED, 12, 4]),
        "other-batch": call(_SMALL, [6, RAGGED, 6, 4]),
        "fixed-length": call(_SMALL, [3, 3, 6, 4]),
        "too-few-sizes": call(_SMALL, [3, RAGGED, 6]),
        "too-many-sizes": call(_SMALL, [3, RAGGED, 6, 4, 2]),
    },
)


def _smaller_and_full(p: Picks) -> tuple[Jagged | Dense, Jagged, tuple[str, ...]]:
    """Return an operand, the jagged one that it broadcasts to, and the call's tags."""
    full = jagged(p)
    if p.units == "dense":
        return Dense(full.regular[full.ragged_dim - 1 :]), full, ()
    operand, labels = _with_units(full, p.units)
    return operand, full, labels


_SMALLER = rare(_UNITS.plus(fragile("dense")))


@family("expand", *moved_axes(), _SMALLER)
def expand_as(p: Picks) -> Call:
    operand, full, labels = _smaller_and_full(p)
    return Call((operand, replace(full, differentiable=False)), labels=labels)


@family("expand", *moved_axes(), _SMALLER, axis("side", "left", "right"))
def broadcast_tensors(p: Picks) -> Call:
    operand, full, labels = _smaller_and_full(p)
    return Call((operand, full) if p.side == "left" else (full, operand), labels=labels)


MISMATCHED = invalid("invalid", mismatches(call))


@family("pair", *moved_axes(), axis("other", "alike", "wider", "other-lengths", "higher-rank"))
def sizes_compared(p: Picks) -> Call:
    first = jagged(p)
    others = {
        "alike": first,
        "wider": replace(first, regular=tuple(size + 1 for size in first.regular)),
        "other-lengths": replace(first, ragged=replace(first.ragged, lengths=first.ragged.lengths[::-1])),
        "higher-rank": replace(first, regular=(*first.regular, 1)),
    }
    return call(first, others[p.other])
