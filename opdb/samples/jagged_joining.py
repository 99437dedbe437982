"""Sample families for joining jagged tensors, and for cutting one into pieces."""

from dataclasses import replace
from typing import Any

from opdb.model.families import Picks, axis, family, invalid, once, option, require
from opdb.model.recipes import CONVENTION, MAY_REFUSE, Call, Dense, Jagged, Ragged, call
from opdb.samples.jagged import SPELLINGS, dim_of, jagged, size_of, small_jagged
from opdb.samples.jagged_movement import (
    COPIED_VALUES,
    FEW_SHAPES,
    PACKED,
    PARTNERS,
    PLACEMENTS,
    PLACES,
    bad_dims,
    dim_labels,
    mismatches,
    moved_axes,
    new_dim,
    partners,
    resized,
)
from opdb.samples.numbers import OTHER_DTYPE, other_dtype

DIMS = axis("dim", "last", "first", "middle", once("batch"))
_COUNTS = axis("count", 2, 3, 1)
_DTYPES = OTHER_DTYPE.only("same", "wider", "int32").once("wider", "int32")


def _joined(p: Picks) -> tuple[Jagged, Jagged]:
    """Return the first operand to join, and the one that the others are modelled on."""
    require(p.count > 1 or (p.partner == "alike" and p.other_dtype == "same"))
    first, other = partners(jagged(p), p.partner)
    return first, replace(other, dtype=other_dtype(p.dtype, p.other_dtype))


def _separate_offsets_labels(p: Picks) -> tuple[str, ...]:
    """Return `MAY_REFUSE` if the operands have separate offsets tensors, which PyTorch takes for different sizes."""
    return (MAY_REFUSE,) * (p.partner in ("twin", "shifted", "repacked"))


@family("join", *moved_axes(), COPIED_VALUES, DIMS.plus(once("ragged")), SPELLINGS, _COUNTS, PARTNERS, _DTYPES)
def cat(p: Picks) -> Call:
    first, other = _joined(p)
    dim = dim_of(first, p.dim, p.spelling)
    if p.dim in ("batch", "ragged"):
        others = [other] * (p.count - 1)
    else:
        others = [resized(other, dim, size) for size in (5, 1)[: p.count - 1]]
    return Call(([first, *others], dim), labels=_separate_offsets_labels(p))


@family("with-dense", *moved_axes(shapes=FEW_SHAPES.only("4d", "3d"), layouts=PACKED), axis("side", "right", "left"))
def cat_with_dense(p: Picks) -> Call:
    """A dense operand has the shape of one row, and is joined to every row of the jagged one."""
    first = jagged(p)
    require(first.ragged_dim == 1)
    operands = [first, Dense(first.regular)]
    return call(operands if p.side == "right" else operands[::-1], -1)


BAD_CAT = invalid(
    "invalid",
    mismatches(lambda a, b: call([a, b], 3))
    | bad_dims(lambda x, dim: call([x, x], dim))
    | {"other-rank": call([small_jagged((6, 4)), small_jagged((6,))], 2)},
)


@family("join", *moved_axes(), COPIED_VALUES, PLACES, SPELLINGS, _COUNTS, PARTNERS, _DTYPES)
def stack(p: Picks) -> Call:
    first, other = _joined(p)
    dim, labels = new_dim(first, p)
    return Call(([first, *[other] * (p.count - 1)], dim), labels=labels + _separate_offsets_labels(p))


BAD_STACK = invalid(
    "invalid",
    mismatches(lambda a, b: call([a, b], 3))
    | bad_dims(lambda x, dim: call([x, x], dim), added=1)
    | {"batch-dim": call([small_jagged(), small_jagged()], 0)},
)


def _cut(operand: Jagged, how: object, dim: int) -> Call:
    return Call((operand, how, dim), labels=dim_labels(operand, dim))


def _bad_cuts(fitting: object, **wrong: Any) -> dict[str, Call]:
    """Return invalid calls of an op that cuts.

    `fitting` is a valid way to cut, and `wrong` has invalid ones by name.
    """
    operand = small_jagged((6, 4))
    return {
        **{label.replace("_", "-"): call(operand, how, 2) for label, how in wrong.items()},
        **bad_dims(lambda x, dim: call(x, fitting, dim)),
        "ragged-dim": Call((operand, fitting, 1), labels=(CONVENTION,)),
    }


@family(
    "pieces",
    *moved_axes(layouts=PACKED),
    axis("dim", "last", "first", "middle", "batch"),
    SPELLINGS,
    axis("chunks", 2, 3, 1, 9),
)
def chunk(p: Picks) -> Call:
    operand = jagged(p)
    return _cut(operand, p.chunks, dim_of(operand, p.dim, p.spelling))


@family("pieces", *moved_axes(layouts=PACKED), DIMS, SPELLINGS, axis("size", 2, 3, 1, 9))
def split(p: Picks) -> Call:
    operand = jagged(p)
    dim = dim_of(operand, p.dim, p.spelling)
    made = _cut(operand, p.size, dim)
    return replace(made, labels=made.labels + ("one-piece",) * (p.size >= size_of(operand, dim)))


_PARTITIONS = axis("sizes", "uneven", "ones", "whole", "with-empty")


def _partition(size: int, kind: str) -> list[int]:
    return {"uneven": [1, size - 1], "ones": [1] * size, "whole": [size], "with-empty": [size - 1, 0, 1]}[kind]


@family("pieces", *moved_axes(layouts=PACKED), DIMS, SPELLINGS, _PARTITIONS)
def split_with_sizes(p: Picks) -> Call:
    operand = jagged(p, differentiable=False)
    dim = dim_of(operand, p.dim, p.spelling)
    return _cut(operand, _partition(size_of(operand, dim), p.sizes), dim)


# PyTorch's backward of this op crashes the process, and each restart is costly. So only this small family has
# gradients.
@family("tracked", axis("dim", option("last", dtypes=("bfloat16", "float32")), option("first", dtypes=("float32",))))
def tracked_split_with_sizes(p: Picks) -> Call:
    operand = Jagged(Ragged((5, 0, 2, 3)), (3, 4))
    dim = dim_of(operand, p.dim)
    return call(operand, _partition(size_of(operand, dim), "uneven"), dim)


BAD_CHUNK = invalid("invalid", _bad_cuts(2, no_chunks=0, negative=-1))
BAD_SPLIT = invalid("invalid", _bad_cuts(2, zero=0, negative=-1))
BAD_SPLIT_WITH_SIZES = invalid("invalid", _bad_cuts([2, 4], too_few=[2, 3], too_many=[3, 4], negative=[7, -1]))


@family("components", *moved_axes(), axis("dim", "absent", "batch", once("negative")))
def unbind(p: Picks) -> Call:
    operand = jagged(p)
    return call(operand, *{"absent": [], "batch": [0], "negative": [-operand.ndim]}[p.dim])


BAD_UNBIND = invalid("invalid", bad_dims(call) | {"ragged-dim": call(small_jagged(), 1)})


# The reference sees only the components, so layouts with unused rows in the buffer are left out.
@family("buffer", *moved_axes(layouts=PLACEMENTS.without("holes", "holes-transposed", "offset-start")))
def values(p: Picks) -> Call:
    return call(jagged(p))
