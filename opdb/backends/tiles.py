"""Adds options at the boundaries of a kernel's tiles to a family's axes."""

from collections.abc import Iterator, Sequence
from typing import Any

from opdb.model.families import LARGE, ONCE, Axis, option

LARGEST_TILE = 1 << 20
_CHEAP = 4096  # beyond this a sample is too costly for the backward check, and too wide to be a width
_MOST_TENSORS = 1024


def _values(axis: Axis, tile: int) -> Iterator[tuple[str, Any]]:
    around = [size for size in (tile - 1, tile, tile + 1, 2 * tile + 1) if size]
    simplest = axis.options[0].value
    if axis.free == "shapes":
        yield f"tile-{tile}", tuple((size,) for size in around)
        if tile <= _MOST_TENSORS:
            yield from ((f"tile-{count}-tensors", tuple((1 + i % 7,) for i in range(count))) for count in around)
    elif axis.free == "ints":
        yield f"tile-{tile}", tuple(around)
        yield from ((f"tile-longest-{size}", (min(size, 3), size)) for size in around)
    elif axis.free == "int":
        yield from ((f"tile-{size}", size) for size in around)
    elif axis.name == "shape" and isinstance(simplest, tuple) and tile <= _CHEAP:
        yield from ((f"tile-{size}", (*simplest[:-1], size)) for size in around)


def with_tiles(axis: Axis, tiles: Sequence[int]) -> Axis:
    """N - 1, N, N + 1 and 2N + 1, as whatever the axis measures: sizes and list lengths, lengths, or widths."""
    added = {
        label: option(label, value, ONCE if tile <= _CHEAP and not label.endswith("tensors") else LARGE)
        for tile in tiles
        for label, value in _values(axis, tile)
    }
    return axis.plus(*added.values()) if added else axis
