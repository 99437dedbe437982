"""Sample families for the ways to make a jagged tensor: constructors, copies and inference mode."""

from dataclasses import replace
from typing import Any

import torch

from opdb.model.families import ONCE, Family, Option, Picks, axis, family, fragile, invalid, option, require
from opdb.model.recipes import CLEAN_GRADIENT, Call, Dense, Shape, TensorList, Values, call
from opdb.runtime.dtypes import category, widest
from opdb.samples.jagged import CACHES, LAYOUTS, LENGTHS, MAKES, SHAPES, jagged, jagged_axes, ragged
from opdb.samples.jagged_padding import COPIED_VALUES, cached_lengths, indices

_LENGTHS = replace(LENGTHS, options=tuple(o for o in LENGTHS.options if not o.label.startswith(("longest", "huge"))))
_SHAPES = SHAPES.without("coinciding", "very-wide")
_RAGGED_DIMS = axis("ragged_dim", 1, 2, 3)
_SOURCES = axis("source", "contiguous", "transposed", "strided", "expanded")
_CASTS = axis("cast", "absent", "same", fragile("wider"), fragile("float16"))
# What the output gradient holds in the rows that belong to no component. Poison is NaN, which shows if it is read.
_UNUSED_GRADIENTS = axis("unused_gradient", "zero", fragile("poison"))


def _labels(conditions: dict[str, Any]) -> tuple[str, ...]:
    return tuple(name for name, holds in conditions.items() if holds)


def _with_rows(p: Picks, rows: int) -> Shape:
    """Return the picked shape, with `rows` inserted at the picked ragged dim."""
    split = p.ragged_dim - 1
    require(split <= len(p.shape))
    return (*p.shape[:split], rows, *p.shape[split:])


def _cast(p: Picks) -> dict[str, Any]:
    """Return a constructor's keywords: the jagged layout, and the dtype that the `cast` pick asks for."""
    require(p.cast != "float16" or category(p.dtype) != "complex")
    wider = widest(p.dtype) if category(p.dtype) in ("float", "complex") else torch.int64
    dtype = {"same": p.dtype, "wider": wider, "float16": torch.float16}.get(p.cast)
    return {"layout": torch.jagged} | ({} if dtype is None else {"dtype": dtype})


@family("from-list", _LENGTHS, _SHAPES, _RAGGED_DIMS, _SOURCES, COPIED_VALUES, _CASTS)
def from_list(p: Picks) -> Call:
    layouts = (p.source, "contiguous")  # the picked layout goes to every second tensor
    return call(TensorList(tuple(_with_rows(p, length) for length in p.lengths), layouts=layouts), **_cast(p))


def _bad(tensors: object) -> Call:
    return call(tensors, layout=torch.jagged)


BAD_LIST = invalid(
    "invalid",
    {
        "no-tensors": _bad([]),
        "two-ragged-dims": _bad(TensorList(((2, 3), (4, 5)))),
        "other-ndim": _bad(TensorList(((2, 3), (2,)))),
        "no-dims": _bad(TensorList(((), ()))),
        "mixed-dtypes": _bad(TensorList(((2, 3), (4, 3)), dtypes=(None, "float64"))),
    },
)

_BATCHES = axis("batch", 3, 2, 5, fragile("1", 1))
_ROWS = axis("rows", 4, 33, fragile("1", 1), fragile("0", 0))


@family(
    "from-dense",
    _BATCHES.without("1"),
    _ROWS.only("4", "33"),
    _SHAPES,
    _SOURCES.without("contiguous"),
    COPIED_VALUES,
    _CASTS,
)
def from_scattered_dense(p: Picks) -> Call:
    return call(Dense((p.batch, p.rows, *p.shape), layout=p.source), **_cast(p))


@family("from-dense", _BATCHES, _ROWS, _SHAPES, axis("offset", 0, 1), COPIED_VALUES, _CASTS.only("absent", "same"))
def from_contiguous_dense(p: Picks) -> Call:
    return call(Dense((p.batch, p.rows, *p.shape), offset=p.offset), **_cast(p))


@family(
    "from-jagged",
    *jagged_axes(
        lengths=LENGTHS.only("short"),
        shapes=SHAPES.only("3d"),
        layouts=LAYOUTS.only("contiguous", "holes", "transposed"),
    ),
    _CASTS.only("absent", "same"),
)
def from_jagged(p: Picks) -> Call:
    return call(jagged(p), **_cast(p))


@family(
    "from-buffer",
    _LENGTHS,
    _SHAPES,
    replace(LAYOUTS.only("contiguous", "holes", "lengths", "offset-start"), key=True).plus(fragile("only-lengths")),
    CACHES,
    MAKES.without("view"),
    replace(_RAGGED_DIMS, key=True),
    _SOURCES,
    axis("spare_rows", 0, fragile("2", 2)),
    COPIED_VALUES.only("ordinary", "nan"),
    _UNUSED_GRADIENTS,
)
def from_buffer(p: Picks) -> Call:
    structure = ragged(p)
    rows = structure.offsets[-1] + p.spare_rows
    has_unused_rows = rows > sum(p.lengths)
    require(has_unused_rows or p.unused_gradient == "zero")
    kwargs: dict[str, Any] = cached_lengths(p) | ({"jagged_dim": p.ragged_dim} if p.ragged_dim > 1 else {})
    if p.layout != "only-lengths":
        kwargs["offsets"] = indices(structure.offsets, structure.index_dtype)
    if p.layout == "only-lengths" or structure.gaps is not None:
        kwargs["lengths"] = indices(p.lengths, structure.index_dtype)
    labels = _labels({"unused-rows": has_unused_rows, CLEAN_GRADIENT: p.unused_gradient == "zero"})
    return Call((Dense(_with_rows(p, rows), layout=p.source),), kwargs, labels=labels)


_BUFFER, _OFFSETS = Dense((6, 4)), indices((0, 3, 4, 6))
BAD_BUFFER = invalid(
    "invalid",
    {
        "no-structure": call(_BUFFER),
        "batch-dim": call(_BUFFER, _OFFSETS, jagged_dim=0),
        "dim-too-large": call(_BUFFER, _OFFSETS, jagged_dim=3),
        "offsets-as-a-matrix": call(_BUFFER, replace(_OFFSETS, shape=(2, 2))),
        "too-few-lengths": call(_BUFFER, _OFFSETS, indices((2, 1))),
    },
)

_SPANS = ("head", "tail", "middle", "empty", "empty-at-the-end")


def _span(name: str, rows: int) -> tuple[int, int]:
    """Return the start and the length of the part of `rows` rows with this name. Any other name takes them all."""
    spans = [(0, rows - 1), (2, rows - 2), (1, rows - 2), (0, 0), (rows, 0)]
    return dict(zip(_SPANS, spans, strict=True)).get(name, (0, rows))


def _narrow_call(p: Picks, spans: list[tuple[int, int]], start: object, length: object) -> Call:
    """Return a call of `torch.nested.narrow` that keeps `spans`. `start` and `length` are how it spells them."""
    starts, lengths = zip(*spans, strict=True)
    ends_flush = [start + length == p.rows for start, length in spans]
    labels = {
        "unused-rows": sum(lengths) < len(spans) * p.rows,
        # The rows of all components but the last lie end to end.
        "gap-only-before-last": len(spans) > 1 and all(ends_flush[:-1]) and not any(starts[1:-1]) and starts[-1] > 0,
        CLEAN_GRADIENT: p.unused_gradient == "zero",
    }
    dense = Dense((len(spans), p.rows, *p.shape), layout=p.source)
    return Call((dense, 1, start, length), {"layout": torch.jagged}, labels=_labels(labels))


_NARROWED = (
    _BATCHES,
    _ROWS.only("4", "33"),
    _SHAPES.only("3d", "4d", "2d"),
    axis("source", "contiguous", "strided", option("transposed", ..., ONCE)),
    _UNUSED_GRADIENTS.once("poison"),
)


@family(
    "spans",
    *_NARROWED,
    *(axis(name, "whole", *map(fragile, _SPANS)) for name in ("first", "second", "rest", "last")),
    axis("indices", "int64", option("int32", ..., ONCE)),
)
def narrow(p: Picks) -> Call:
    """Each component keeps its own span of rows.

    "whole" is the simplest pick, because PyTorch may leave out the lengths tensor when most components are whole, and
    that decision is what can go wrong.
    """
    require(p.batch > 3 or p.rest == "whole")
    require(p.batch > 2 or p.second == "whole")
    require(p.batch > 1 or p.last == "whole")
    names = [*[p.first, p.second, p.rest, p.rest][: max(p.batch - 1, 1)], p.last][: p.batch]
    spans = [_span(name, p.rows) for name in names]
    return _narrow_call(p, spans, *(indices(column, p.indices) for column in zip(*spans, strict=True)))


@family(
    "one-span",
    *_NARROWED,
    axis("span", "middle", "whole", *_SPANS[:2], *_SPANS[3:]),
    axis("given", "ints", "tensors", "mixed"),
)
def narrow_alike(p: Picks) -> Call:
    """Every component keeps the same span of rows, which is given as numbers, as tensors or as one of each."""
    start, length = _span(p.span, p.rows)
    given = {
        "ints": (start, length),
        "tensors": (indices((start,)), indices((length,))),
        "mixed": (start, indices((length,) * p.batch)),
    }
    return _narrow_call(p, [(start, length)] * p.batch, *given[p.given])


def _bad_narrow(starts: tuple[int, ...], lengths: tuple[int, ...], dim: int = 1) -> Call:
    return call(Dense((3, 4, 5)), dim, indices(starts), indices(lengths), layout=torch.jagged)


BAD_NARROW = invalid(
    "invalid",
    {
        "batch-dim": _bad_narrow((0, 0, 0), (1, 2, 3), 0),
        "other-batch": _bad_narrow((0, 0), (1, 2)),
        "into-the-next-component": _bad_narrow((2, 0, 0), (3, 2, 1)),
        "negative-length": _bad_narrow((2, 0, 0), (-1, 2, 1)),
    },
)


@family(
    "select",
    axis("shape", (4, 6), (2, 3, 5), (3, 67), fragile("7", (7,)), fragile("3_0", (3, 0))),
    axis("mask", "random", "all", fragile("none"), "per-column", "per-row", "transposed"),
    _SOURCES,
    COPIED_VALUES,
)
def masked_select(p: Picks) -> Call:
    shape = {"per-column": p.shape[-1:], "per-row": (*p.shape[:-1], 1)}.get(p.mask, p.shape)
    values = Values("ordinary", literal={"all": (True,), "none": (False,)}.get(p.mask))
    mask = Dense(shape, "bool", "transposed" if p.mask == "transposed" else "contiguous", values=values)
    return call(Dense(p.shape, layout=p.source), mask)


BAD_MASK = invalid(
    "invalid",
    {
        "other-width": call(Dense((3, 4)), Dense((3, 5), "bool")),
        "no-booleans": call(Dense((3, 4)), Dense((3, 4), "int32")),
    },
)


def _round_trip(*ways: str | Option) -> Family:
    """Return a family for copying a jagged tensor out and back. Any `ways` become the call's second argument."""
    axes = jagged_axes(
        lengths=_LENGTHS.only("short", "batch-1", "empty-inside", "all-empty"), shapes=SHAPES.only("3d", "4d", "2d")
    )

    @family("round-trip", *axes, COPIED_VALUES, *[axis("way", *ways)] * bool(ways))
    def make(p: Picks) -> Call:
        return call(jagged(p), *([p.way] if ways else []))

    return make


pickle, deepcopy = _round_trip("pickle", "save", fragile("weights-only")), _round_trip()
shared_memory = _round_trip("share", "send")

# Methods and their arguments. Views and composite ops take other code paths when autograd is bypassed.
_METHODS = {
    "neg": (),
    "clone": (),
    "detach": (),
    "contiguous": (),
    "unsqueeze": (-1,),
    "transpose": (-1, -2),
    "flatten": (-2, -1),
    "unflatten": (-1, (2, 2)),
    "select": (-1, 1),
    "narrow": (-1, 1, 2),
    "chunk": (2, -1),
    "softmax": (-1,),
    "sum": (-1,),
}


@family(
    "method",
    *jagged_axes(
        lengths=_LENGTHS.only("short"),
        shapes=None,
        layouts=LAYOUTS.only("contiguous"),
        caches=CACHES.only("none", "both"),
    ),
    axis("method", *_METHODS, key=True),
    axis("mode", "both", "only-the-call", "only-the-operand", key=True),
)
def inference_mode(p: Picks) -> Call:
    """The operand is made in inference mode, or a method is called in it, or both."""
    return call(
        jagged(p, (3, 4)), p.mode != "only-the-call", p.mode != "only-the-operand", p.method, *_METHODS[p.method]
    )
