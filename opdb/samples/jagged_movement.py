"""Axes and operands for the jagged ops that move data and compute nothing."""

from collections.abc import Callable
from dataclasses import replace

from opdb.model.families import FRAGILE, RARE, Axis, Picks, axis, fragile, once, require
from opdb.model.recipes import Call, Jagged
from opdb.samples.jagged import CACHES, LAYOUTS, LENGTHS, MAKES, SHAPES, small_jagged
from opdb.samples.numbers import VALUES


def sturdy(source: Axis, *labels: str) -> Axis:
    """The axis for ops to which these options are nothing special, so that one sample can try several of them."""
    options = (replace(o, traits=o.traits - {FRAGILE}) if o.label in labels else o for o in source.options)
    return replace(source, options=tuple(options))


def rare(source: Axis, *, but: tuple[str, ...] = ()) -> Axis:
    """Below the full level, the fragile options are tried in one dtype: an index is the same in all of them."""
    options = (
        replace(o, traits=o.traits | {RARE}) if FRAGILE in o.traits and o.label not in but else o
        for o in source.options
    )
    return replace(source, options=tuple(options))


_EASY_LENGTHS = ("short", "batch-1", "equal", "empty-first", "empty-last")
_LENGTHS = LENGTHS.only(*_EASY_LENGTHS, "all-empty", "around-256", "large-batch")
FEW_LENGTHS = rare(sturdy(_LENGTHS, *_EASY_LENGTHS)).once("all-empty")
FEW_SHAPES = rare(sturdy(SHAPES.only("4d", "3d", "5d", "coinciding", "2d"), "coinciding")).once("2d")
_LAYOUTS = rare(sturdy(LAYOUTS, "strided"), but=("holes", "transposed", "holes-transposed"))
PLACEMENTS = _LAYOUTS.once("lengths", "holes-transposed", "ragged-last", "ragged-inner")
PACKED = PLACEMENTS.once("holes", "transposed")  # for the ops that refuse these, whatever else is picked
# Every bit pattern has to survive a copy.
COPIED_VALUES = replace(sturdy(VALUES.only("ordinary", "zeros", "nan", "extreme", "big"), "nan", "extreme"), key=False)


def moved_axes(*, lengths: Axis = FEW_LENGTHS, shapes: Axis = FEW_SHAPES, layouts: Axis = PLACEMENTS) -> list[Axis]:
    """The axes that `jagged` reads, with fewer sizes than a kernel needs."""
    return [lengths, shapes, layouts, CACHES.only("none", "both"), sturdy(MAKES, "int32-offsets", "view")]


def dim_labels(operand: Jagged, *dims: int) -> tuple[str, ...]:
    return ("before-ragged",) * any(0 < dim % operand.ndim < operand.ragged_dim for dim in dims)


def resized(operand: Jagged, dim: int, size: int) -> Jagged:
    """With another size in a dim that is neither batch nor ragged."""
    dim %= operand.ndim
    index = dim - 1 - (dim > operand.ragged_dim)
    return replace(operand, regular=(*operand.regular[:index], size, *operand.regular[index + 1 :]))


# How a second jagged operand with the same lengths is stored.
PARTNERS = rare(axis("partner", "alike", "other-strides", fragile("shifted"), once("twin"), once("repacked")))


def partners(first: Jagged, kind: str) -> tuple[Jagged, Jagged]:
    """The first operand, which may have had to get holes, and the second."""
    ragged = first.ragged
    no_gaps, unused = (0,) * len(ragged.lengths), ragged.offsets[-1] - sum(ragged.lengths)
    if kind in ("alike", "other-strides"):
        other_layout = "contiguous" if first.layout == "strided" else "strided"
        return first, first if kind == "alike" else replace(first, layout=other_layout)
    if kind == "twin":
        other = replace(ragged, twin=1)
    elif kind == "repacked":  # in a buffer of another size
        other = replace(ragged, gaps=None, start=0) if unused else replace(ragged, gaps=no_gaps, start=2)
    else:  # elsewhere in a buffer of the same size, so that nothing stops an op that looks at the buffers alone
        require(any(ragged.lengths))
        if not unused:
            ragged, unused = replace(ragged, gaps=(*no_gaps[1:], 2)), 2
        start = 0 if ragged.start == unused else unused
        other = replace(ragged, gaps=(*no_gaps[1:], unused - start), start=start)
    return replace(first, ragged=ragged), replace(first, ragged=other)


def mismatches(make: Callable[[Jagged, Jagged], Call], regular: tuple[int, ...] = (6, 4)) -> dict[str, Call]:
    """Calls on two jagged operands that don't go together, though their buffers mostly would."""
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
    """`added` counts the dims that the op adds."""
    operand = small_jagged((6, 4))
    ndim = operand.ndim + added
    return {"dim-too-large": make(operand, ndim), "dim-too-small": make(operand, -ndim - 1)}


PLACES = axis("place", "end", "after-ragged", once("at-ragged"), fragile("front"))


def new_dim(operand: Jagged, p: Picks) -> tuple[int, tuple[str, ...]]:
    """Where a dim is inserted, by the picks on `PLACES` and `SPELLINGS`, and the labels for that."""
    ragged_dim = operand.ragged_dim
    dim = {"end": operand.ndim, "after-ragged": ragged_dim + 1, "at-ragged": ragged_dim, "front": 1}[p.place]
    labels = ("at-ragged",) * (dim == ragged_dim) + ("before-ragged",) * (dim < ragged_dim)
    return dim - operand.ndim - 1 if p.spelling == "negative" else dim, labels
