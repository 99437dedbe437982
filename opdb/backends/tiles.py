"""The `tiles=` option: adds sizes around a kernel's block sizes to a family, and checks that some of them run."""

from collections.abc import Iterator, Sequence
from typing import Any

from opdb.checks import FORWARD, INPLACE
from opdb.engine import levels, planning
from opdb.model.families import LARGE, ONCE, Axis, Family, option
from opdb.model.op import Op
from opdb.model.sample import Sample
from opdb.runtime.errors import UsageError

LARGEST_TILE = 1 << 20
_CHEAP = 4096  # beyond this a sample is too costly for the backward check, and too wide to be a width
_MOST_TENSORS = 1024


def _values(axis: Axis, tile: int) -> Iterator[tuple[str, Any, int]]:
    """Yield the label and value of each option that a tile adds to an axis, and the largest size in it.

    The length of a list counts as no size, because a kernel's tiles nearly always divide a tensor's elements.
    """
    around = [size for size in (tile - 1, tile, tile + 1, 2 * tile + 1) if size]
    simplest = axis.options[0].value
    if axis.free == "shapes":
        yield f"tile-{tile}", tuple((size,) for size in around), around[-1]
        if tile <= _MOST_TENSORS:
            yield from ((f"tile-{count}-tensors", tuple((1 + i % 7,) for i in range(count)), 0) for count in around)
    elif axis.free == "ints":
        yield f"tile-{tile}", tuple(around), around[-1]
        yield from ((f"tile-longest-{size}", (min(size, 3), size), size) for size in around)
    elif axis.free == "int":
        yield from ((f"tile-{size}", size, size) for size in around)
    elif axis.name == "shape" and isinstance(simplest, tuple) and tile <= _CHEAP:
        yield from ((f"tile-{size}", (*simplest[:-1], size), size) for size in around)


def with_tiles(axis: Axis, tiles: Sequence[int]) -> Axis:
    """Return the axis with options of N - 1, N, N + 1 and 2N + 1 for each tile N, if it is an axis of sizes.

    Depending on the axis, those are tensor sizes and list lengths, sequence lengths, or widths.
    """
    added = {
        label: option(label, value, ONCE if tile <= _CHEAP and not label.endswith("tensors") else LARGE)
        for tile in tiles
        for label, value, _ in _values(axis, tile)
    }
    return axis.plus(*added.values()) if added else axis


def _picks_larger_than(family: Family, tile: int) -> list[dict[str, str]]:
    """Return each pick of a family that needs a second tile."""
    axes = () if family.invalid else family.axes
    return [{axis.name: label} for axis in axes for label, _, largest in _values(axis, tile) if largest > tile]


def _left_out(op: Op, tile: int) -> Iterator[tuple[Sample, str]]:
    """Yield the simplest samples that need a second tile, each with the restriction that rules it out."""
    check = FORWARD if op.call is not None else INPLACE
    for family in op.families:
        whole = Family(family.name, tuple(with_tiles(axis, [tile]) for axis in family.unrestricted().axes), family.make)
        for picks in _picks_larger_than(family, tile):
            sample = whole.with_labels(picks, op.coverage.lead_dtype, 0, check.axes(op))
            if sample is not None and (restriction := family.restriction_on(sample)):
                yield sample, restriction


def check_are_crossed(op: Op, tiles: Sequence[int]) -> None:
    """Raise a UsageError unless, for each tile, the restricted op runs a sample that is larger than it."""
    if not tiles:
        return
    check = FORWARD if op.call is not None else INPLACE
    run = planning.curated(op, check, op.coverage.lead_dtype, levels.DEFAULT, 0)
    for tile in tiles:
        asked = [picks for family in op.families for picks in _picks_larger_than(family, tile)]
        if not asked:
            raise UsageError(f"{op.name} has no size that tiles={tile} could vary, so leave that tile out")
        if any(picks.items() <= sample.picks.items() for picks in asked for sample in run):
            continue
        left_out = list(_left_out(op, tile))
        restrictions = " and ".join(sorted({restriction for _, restriction in left_out})) or "its restrictions"
        too_large = [sample.call.elements for sample, restriction in left_out if restriction == "max_elements"]
        advice = f"Raise max_elements to {min(too_large)} or more" if too_large else "Let one of them in"
        example = f", such as {left_out[0][0].name}," if left_out else ""
        raise UsageError(
            f"tiles={tile} asks for samples of {op.name} that need a second tile{example} but all of them are left out"
            f" by {restrictions}. {advice}, or leave that tile out."
        )
