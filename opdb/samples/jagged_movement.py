"""Axes and operands for the jagged ops that move data and compute nothing."""

from collections.abc import Callable
from dataclasses import replace

from opdb.model.families import FRAGILE, RARE, Axis, Picks, axis, fragile, once, require
from opdb.model.recipes import Call, Jagged
from opdb.samples.jagged import CACHES, LAYOUTS, LENGTHS, MAKES, SHAPES, WIDEST, small_jagged
from opdb.samples.numbers import VALUES


def sturdy(source: Axis, *labels: str) -> Axis:
    """Return the axis with these options no longer `FRAGILE`, so that one sample can test several of them at once."""
    options = (replace(o, traits=o.traits - {FRAGILE}) if o.label in labels else o for o in source.options)
    return replace(source, options=tuple(options))


def rare(source: Axis, *, but: tuple[str, ...] = ()) -> Axis:
    """Return the axis with its fragile options, except those in `but`, tried in one dtype below the full level.

    That is enough for ops that only move data, whose indexing is the same in every dtype.
    """
    options = (
        replace(o, traits=o.traits | {RARE}) if FRAGILE in o.traits and o.label not in but else o
        for o in source.options
    )
    return replace(source, options=tuple(options))


_EASY_LENGTHS = ("short", "batch-1", "equal", "empty-first", "empty-last")
_LENGTHS = LENGTHS.only(*_EASY_LENGTHS, "all-empty", "around-256", "large-batch")
FEW_LENGTHS = rare(sturdy(_LENGTHS, *_EASY_LENGTHS)).once("all-empty")
FEW_SHAPES = rare(sturdy(SHAPES.only("4d", "3d", "5d", "coinciding", "2d"), "coinciding")).once("2d").plus(*WIDEST)
_LAYOUTS = rare(sturdy(LAYOUTS, "strided"), but=("holes", "transposed", "holes-transposed"))
PLACEMENTS = _LAYOUTS.once("lengths", "holes-transposed", "ragged-last", "ragged-inner")
PACKED = PLACEMENTS.once("holes", "transposed")  # for the ops that always refuse these two layouts
# The values that a copy could change by accident, such as -0.0, NaN, and integers that no float holds.
COPIED_VALUES = replace(sturdy(VALUES.only("ordinary", "zeros", "nan", "extreme", "big"), "nan", "extreme"), key=False)


def moved_axes(*, lengths: Axis = FEW_LENGTHS, shapes: Axis = FEW_SHAPES, layouts: Axis = PLACEMENTS) -> list[Axis]:
    """Return the axes that `jagged` reads, with fewer sizes than an op that computes would need."""
    return [lengths, shapes, layouts, CACHES.only("none", "both"), sturdy(MAKES, "int32-offsets", "view")]


def dim_labels(operand: Jagged, *dims: int) -> tuple[str, ...]:
    """Return the tag "before-ragged" if any of `dims` lies between the batch dim and the ragged one."""
    return ("before-ragged",) * any(0 < dim % operand.ndim < operand.ragged_dim for dim in dims)


def resized(operand: Jagged, dim: int, size: int) -> Jagged:
    """Return the operand with another size in `dim`, which is neither the batch dim nor the ragged one."""
    dim %= operand.ndim
    index = dim - 1 - (dim > operand.ragged_dim)
    return replace(operand, regular=(*operand.regular[:index], size, *operand.regular[index + 1 :]))


# How a second jagged operand with the same lengths is stored.
PARTNERS = rare(axis("partner", "alike", "other-strides", fragile("shifted"), once("twin"), once("repacked")))


def partners(first: Jagged, kind: str) -> tuple[Jagged, Jagged]:
    """Return two jagged operands with the lengths of `first`, stored as a pick of `PARTNERS` says.

    The first is `first` itself, except that "shifted" may have to add unused rows to it.
    """
    ragged = first.ragged
    no_gaps, unused = (0,) * len(ragged.lengths), ragged.offsets[-1] - sum(ragged.lengths)
    if kind in ("alike", "other-strides"):
        other_layout = "contiguous" if first.layout == "strided" else "strided"
        return first, first if kind == "alike" else replace(first, layout=other_layout)
    if kind == "twin":
        # The same offsets, in a tensor of their own.
        other = replace(ragged, twin=1)
    elif kind == "repacked":  # in a buffer of another size
        other = replace(ragged, gaps=None, start=0) if unused else replace(ragged, gaps=no_gaps, start=2)
    else:  # "shifted": elsewhere in a buffer of the same size, so an op that only pairs buffers raises no error
        require(any(ragged.lengths))
        if not unused:
            ragged, unused = replace(ragged, gaps=(*no_gaps[1:], 2)), 2
        start = 0 if ragged.start == unused else unused
        other = replace(ragged, gaps=(*no_gaps[1:], unused - start), start=start)
    return replace(first, ragged=ragged), replace(first, ragged=other)


def mismatches(make: Callable[[Jagged, Jagged], Call], regular: tuple[int, ...] = (6, 4)) -> dict[str, Call]:
    """Return invalid calls, by label, which `make` builds from two jagged operands that don't go together.

    Several have buffers of equal shape, so an op that looks only at the buffers would accept them.
    """
    first = small_jagged(regular)
    others = {
        "other-lengths": small_jagged(regular, lengths=(1, 2, 3)),
        "other-batch": small_jagged(regular, lengths=(3, 3)),
        "other-rows": small_jagged(regular, lengths=(3, 1, 4)),
    }
    if regular:
        others["other-width"] = resized(first, 2, 5)
        others["other-ragged-dim"] = small_jagged(regular, ragged_dim=2)
    return {label: make(first, other) for label, other in others.items()}


def bad_dims(make: Callable[[Jagged, int], Call], *, added: int = 0) -> dict[str, Call]:
    """Return calls, by label, whose dim is just out of range at either end.

    `added` counts the dims that the op adds.
    """
    operand = small_jagged((6, 4))
    ndim = operand.ndim + added
    return {"dim-too-large": make(operand, ndim), "dim-too-small": make(operand, -ndim - 1)}


PLACES = axis("place", "end", "after-ragged", once("at-ragged"), fragile("front"))


def new_dim(operand: Jagged, p: Picks) -> tuple[int, tuple[str, ...]]:
    """Return the index at which a dim is inserted, by the picks on `PLACES` and `SPELLINGS`, and the call's tags."""
    ragged_dim = operand.ragged_dim
    dim = {"end": operand.ndim, "after-ragged": ragged_dim + 1, "at-ragged": ragged_dim, "front": 1}[p.place]
    labels = ("at-ragged",) * (dim == ragged_dim) + ("before-ragged",) * (dim < ragged_dim)
    return dim - operand.ndim - 1 if p.spelling == "negative" else dim, labels
