"""Sample families for ops that pick elements of jagged tensors by index or by mask."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from opdb.model.families import ONCE, RARE, Picks, aimed, axis, family, fragile, invalid, once, option, require
from opdb.model.recipes import ORDINARY, Call, Dense, Jagged, Shape, Values, call
from opdb.runtime.dtypes import DTYPES
from opdb.samples.jagged import CACHES, LAYOUTS, LENGTHS, MAKES, SHAPES, jagged, small_jagged
from opdb.samples.jagged_movement import COPIED_VALUES, mismatches, moved_axes, rare, sturdy
from opdb.samples.jagged_pointwise import other_operand
from opdb.samples.numbers import OTHER_DTYPE, fitting_scalar, other_dtype

Position = tuple[int, int]  # (component, row)

_POSITIONS = axis(
    "positions",
    "last-rows",  # of each component in turn
    "one",
    "repeated",
    fragile("none"),
    fragile("every-row"),
    fragile("negative-batch"),
    fragile("negative-row"),
    # PyTorch's bounds check wrongly rejects this option, and on a GPU that ends the process, so it is tried sparingly.
    option("reversed", ..., ONCE, RARE),
    aimed("colliding"),
)
_COLLIDING = 40_000  # enough positions for torch to split them among threads


def _positions(lengths: tuple[int, ...], kind: str) -> list[Position]:
    """Return the rows to write, for a pick of `_POSITIONS`."""
    last_rows = [(index, length - 1) for index, length in enumerate(lengths) if length]
    require(last_rows or kind == "none")
    if kind in ("one", "repeated"):
        return [(last_rows[-1][0], 0)] * (1 if kind == "one" else max(len(lengths), 2))
    if kind == "colliding":
        index, last = last_rows[-1]
        return [(index, number % min(last + 1, 3)) for number in range(_COLLIDING)]
    return {
        "last-rows": last_rows,
        "none": [],
        "every-row": [(index, row) for index, length in enumerate(lengths) for row in range(length)],
        "negative-batch": [(index - len(lengths), row) for index, row in last_rows],
        "negative-row": [(index, -1) for index, _ in last_rows],
        "reversed": last_rows[::-1],
    }[kind]


def _index(entries: Sequence[int], dtype: str = "int64") -> Dense:
    return Dense((len(entries),), dtype, values=Values(literal=tuple(entries) or (0,)))


def _passes_elementwise_bounds_check(rows: list[int], lengths: tuple[int, ...]) -> bool:
    """Return whether `rows < lengths` holds element by element, with broadcasting.

    That is how PyTorch checks the bounds. It ignores the batch index, so it rejects valid calls for which this is
    false.
    """
    count = max(len(rows), len(lengths)) if rows else 0
    if {len(rows), len(lengths)} - {1, count}:
        return False
    return all(rows[index % len(rows)] < lengths[index % len(lengths)] for index in range(count))


_INDEXED_LENGTHS = rare(
    sturdy(LENGTHS.only("short", "rising", "equal", "batch-1", "empty-inside", "large-batch"), "equal", "batch-1")
).once("empty-inside")


@family(
    "put",
    *moved_axes(lengths=_INDEXED_LENGTHS),
    rare(_POSITIONS).once("none", "every-row", "negative-batch"),
    axis("depth", "rows", "elements", fragile("components")),
    axis("source", "full", "broadcast", "zero-dim"),
    axis("accumulate", False, True),
    axis("index_dtype", "int64", "int32"),
)
def index_put(p: Picks) -> Call:
    """The `depth` pick says whether the indices choose whole components, rows or single elements."""
    operand = jagged(p)
    require(p.accumulate or p.positions not in ("repeated", "colliding"))  # otherwise any of the writes may win
    positions = _positions(operand.ragged.lengths, p.positions)
    require(p.depth != "components" or p.positions not in ("every-row", "negative-row"))
    component = operand.shape_with(1)
    depth = {"components": 0, "rows": operand.ragged_dim, "elements": len(component)}[p.depth]
    columns = [[index for index, _ in positions]]
    for dim, size in enumerate(component[:depth], 1):
        # Every second index is negative. A repeated position still names the same element each time.
        regular = [(index + row + dim) % size - size * (number % 2) for number, (index, row) in enumerate(positions)]
        columns.append([row for _, row in positions] if dim == operand.ragged_dim else regular)
    rest = component[depth:]
    shape = {"full": (len(positions), *rest), "broadcast": rest or (1,), "zero-dim": ()}[p.source]
    indices = tuple(_index(column, p.index_dtype) for column in columns)
    is_crossed = depth > 0 and not _passes_elementwise_bounds_check(
        [row for _, row in positions], operand.ragged.lengths
    )
    # Threads add in any order. Sums of halves are exact, so every order gives the same result.
    if p.positions == "colliding":
        operand, source = replace(operand, values=Values("ties")), Dense(shape, values=Values("ties", (0.5, 4)))
    else:
        source = Dense(shape)
    return Call((operand, indices, source, p.accumulate), labels=("rows-out-of-line",) * is_crossed)


def _bad_put(*columns: Sequence[int], source: Shape = ()) -> Call:
    return call(small_jagged(), tuple(map(_index, columns)), Dense(source))  # of 3, 1 and 2 rows, 4 wide


BAD_INDEX_PUT = invalid(
    "invalid",
    {
        "past-the-component": _bad_put([0, 1, 2], [0, 1, 0]),
        "past-a-shorter-component": _bad_put([1, 0, 2], [2, 0, 0]),
        "before-the-component": _bad_put([0, 1, 2], [0, -2, 0]),
        "past-the-batch": _bad_put([3], [0]),
        "too-many-indices": _bad_put([0], [0], [0], [0]),
        "indices-of-two-sizes": _bad_put([0, 1], [0, 0, 0]),
        "source-other-width": _bad_put([0], [0], source=(5,)),
    },
)

_MASKS = axis(
    "mask",
    option("random", ORDINARY),
    option("all", Values(literal=(True,))),
    option("none", Values(literal=(False,))),
    option("sparse", Values(literal=(False,) * 6 + (True,))),
)


@family(
    "masked",
    rare(sturdy(LENGTHS, "equal", "single-rows", "batch-1", "empty-first", "empty-inside", "empty-last")),
    sturdy(SHAPES.only("2d"), "2d").plus(fragile("3d", (6,))),
    LAYOUTS.only("contiguous", "holes", "lengths", "offset-start", "strided"),
    CACHES,
    sturdy(MAKES, "int32-offsets", "view"),
    COPIED_VALUES,
    _MASKS,
)
def masked_select(p: Picks) -> Call:
    operand = jagged(p)
    return call(operand, replace(operand, dtype="bool", values=p.mask))


BAD_MASKED_SELECT = invalid(
    "invalid",
    mismatches(lambda x, mask: call(x, replace(mask, dtype="bool")), ())
    | {
        "integer-mask": call(small_jagged(()), small_jagged((), dtype="int64")),
        "mask-like-the-buffer": call(small_jagged(()), Dense((6,), "bool")),
    },
)

_BRANCHES = ("jagged", "scalar", "zero-dim", "trailing", "jagged-unit-dim", once("per-batch"))


def _branch(p: Picks, full: Jagged, kind: str, dtype: str | None = None) -> Any:
    """Return the `input` or `other` argument of `where`: a scalar, or a tensor that broadcasts with `full`."""
    if kind == "scalar":
        require(dtype is None)
        return fitting_scalar(p.dtype)
    return other_operand(full, kind, dtype=dtype)


def _zero_dim_is_wider(p: Picks) -> bool:
    """Return whether the result's dtype is narrower than it would be if both branches of `where` had dims.

    A 0-dim tensor doesn't promote a tensor with dims of its own category.
    """
    dtypes = p.dtype, DTYPES.get(other_dtype(p.dtype, p.other_dtype) or "", p.dtype)
    pairs = zip((p.input, p.other), dtypes, strict=True)
    branches = [torch.empty(() if kind in ("scalar", "zero-dim") else 1, dtype=dtype) for kind, dtype in pairs]
    return torch.result_type(*branches) != torch.promote_types(*dtypes)


@family(
    "choose",
    *moved_axes(),
    COPIED_VALUES,
    axis("condition", "jagged", fragile("jagged-unit-dim"), once("trailing")),
    axis("input", *_BRANCHES[:4]),
    axis("other", *_BRANCHES),
    OTHER_DTYPE.only("same", "wider", "int32").once("int32"),
)
def where(p: Picks) -> Call:
    full = jagged(p)
    require(p.condition == "jagged" or "jagged" in (p.input, p.other))
    condition = other_operand(full, p.condition, ORDINARY, "bool")
    other = _branch(p, full, p.other, other_dtype(p.dtype, p.other_dtype))
    return Call((condition, _branch(p, full, p.input), other), labels=("zero-dim-is-wider",) * _zero_dim_is_wider(p))


BAD_WHERE = invalid(
    "invalid",
    mismatches(lambda x, other: call(replace(x, dtype="bool"), x, other))
    | {
        "float-condition": call(small_jagged(dtype="float32"), small_jagged(), small_jagged()),
        "dense-like-the-buffer": call(small_jagged(dtype="bool"), small_jagged(), Dense((6, 4))),
    },
)
