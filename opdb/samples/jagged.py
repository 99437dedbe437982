"""The axes of a jagged tensor, such as its lengths and layout, and the operand that their picks describe.

A regular dim is one that is neither the batch dim nor the ragged one. Holes are rows of the buffer that belong to no
component.
"""

from dataclasses import replace
from typing import Any

from opdb.model.families import LARGE, ONCE, RARE, Axis, Picks, aimed, axis, fragile, option, require
from opdb.model.recipes import Jagged, Ragged, Values

_TILES = (32, 64, 128, 256, 512, 1024)

LENGTHS = axis(
    "lengths",
    option("short", (5, 2, 7, 3, 1)),
    option("rising", (1, 3, 8)),
    option("around-64", (31, 65, 32, 63, 33, 64)),
    fragile("equal", (4, 4, 4)),
    fragile("single-rows", (1, 1, 1)),
    fragile("batch-1", (9,)),
    fragile("empty-first", (0, 5, 2, 3)),
    fragile("empty-inside", (5, 0, 0, 2, 3)),
    fragile("empty-last", (5, 2, 3, 0)),
    fragile("all-empty", (0, 0)),
    option("around-256", (127, 257, 128, 255, 129, 256), ONCE),
    option("around-1024", (513, 2, 1025, 511, 1024), LARGE),
    option("large-batch", tuple(1 + index * 5 % 7 for index in range(67)), ONCE, RARE),
    option("huge-batch", tuple(1 + index % 3 for index in range(1027)), LARGE, RARE),
    # Kernels choose their tile size from the longest length, so try each size and one more.
    *(option(f"longest-{n}", (3, n, n - 1), LARGE, RARE) for tile in _TILES for n in (tile, tile + 1)),
    free="ints",
)

# Rows that are wider than 16 bits can count, and rows of millions. `opdb.ops.scale` asks for them.
WIDEST = tuple(aimed(f"{width}-wide", (width,), LARGE) for width in (65_600, 2_100_001))

# The sizes of the regular dims.
SHAPES = axis(
    "shape",
    option("3d", (6,)),
    option("4d", (3, 4)),
    option("5d", (2, 3, 4)),
    fragile("2d", ()),
    option("wide", (35,)),
    fragile("unit", (1,)),
    fragile("unit-4d", (1, 4)),
    # The batch size, both widths and the longest length are equal, so that a mix-up of dims raises no error.
    fragile("coinciding", "coinciding"),
    option("very-wide", (261,), ONCE, RARE),
    aimed("narrow", (2,)),
    *WIDEST,
)

LAYOUTS = axis(
    "layout",
    "contiguous",
    fragile("holes"),
    fragile("lengths"),  # a lengths tensor, though nothing lies between the components
    fragile("offset-start"),  # no lengths tensor, and the first offset isn't 0
    fragile("transposed"),
    fragile("holes-transposed"),
    fragile("ragged-last"),  # transposed with the last of three or more inner dims
    fragile("ragged-inner"),  # ragged in dim 2 of a contiguous buffer
    fragile("strided"),
)
# Which of the longest and the shortest length the tensor has cached.
CACHES = axis("cache", "none", "both", fragile("max"), fragile("min"))
# How the tensor is made. A "view" comes from the public constructor, as a view of its buffer.
MAKES = axis("make", "plain", fragile("int32-offsets"), fragile("view"))


def jagged_axes(
    *, lengths: Axis = LENGTHS, shapes: Axis | None = SHAPES, layouts: Axis = LAYOUTS, caches: Axis = CACHES
) -> tuple[Axis, ...]:
    """Return the axes that `jagged` reads. With `shapes=None`, the family has to pass it the regular dims."""
    return lengths, *([shapes] if shapes else []), layouts, caches, MAKES


def ragged(p: Picks, lengths: tuple[int, ...] | None = None) -> Ragged:
    """Return where the components lie in the buffer, by the picks. `lengths` overrides the picked lengths."""
    lengths = p.lengths if lengths is None else lengths
    has_holes = p.layout in ("holes", "holes-transposed")
    gaps = ((2, 0, 1, 3) * (len(lengths) // 4 + 1))[: len(lengths)] if has_holes else None
    return Ragged(
        lengths,
        gaps=(0,) * len(lengths) if p.layout == "lengths" else gaps,
        start=2 if p.layout == "offset-start" else len(lengths) % 2 if has_holes else 0,
        index_dtype="int32" if p.make == "int32-offsets" else "int64",
        cache=p.cache,
    )


def jagged(p: Picks, regular: tuple[int, ...] | None = None, values: Values = Values(), **fields: Any) -> Jagged:
    """Return the jagged operand that the picks on `jagged_axes` describe.

    `regular` overrides the picked shape, and `fields` override any other field of the `Jagged`.
    """
    lengths = p.lengths
    if regular is None:
        regular = p.shape
        if p.shape == "coinciding":
            batch = len(lengths)
            require(batch <= 8 and any(lengths))
            lengths = tuple(batch if length == max(p.lengths) else min(length, batch) for length in lengths)
            regular = (batch, batch)
    assert regular is not None
    ragged_dim = {"transposed": 2, "holes-transposed": 2, "ragged-inner": 2, "ragged-last": len(regular) + 1}
    # A layout that moves the ragged dim needs a regular dim to move it past, and "ragged-last" needs two.
    require(len(regular) >= {"ragged-last": 2}.get(p.layout, p.layout in ragged_dim))
    layout = "transposed" if p.layout in ragged_dim and p.layout != "ragged-inner" else "contiguous"
    made = Jagged(
        ragged(p, lengths),
        regular,
        ragged_dim.get(p.layout, 1),
        "strided" if p.layout == "strided" else layout,
        values=values,
        view=p.make == "view",
    )
    return replace(made, **fields) if fields else made


# Whether a dim is counted from the front or from the end.
SPELLINGS = axis("spelling", "positive", "negative")


def dim_of(operand: Jagged, role: str, spelling: str = "positive") -> int:
    """Return the index of the dim with a `role`: "batch", "ragged", or the "first", "middle" or "last" regular one."""
    regular = [dim for dim in range(1, operand.ndim) if dim != operand.ragged_dim]
    if role in ("batch", "ragged"):
        dim = 0 if role == "batch" else operand.ragged_dim
    else:
        require(len(regular) >= {"last": 1, "first": 2, "middle": 3}[role])
        dim = regular[{"first": 0, "middle": 1, "last": -1}[role]]
    return dim - operand.ndim if spelling == "negative" else dim


def size_of(operand: Jagged, dim: int) -> int:
    """Return the size of a dim that isn't the ragged one."""
    return (len(operand.ragged.lengths), *operand.shape_with(-1))[dim]


def small_jagged(regular: tuple[int, ...] = (4,), lengths: tuple[int, ...] = (3, 1, 2), **fields: Any) -> Jagged:
    """Return a small jagged operand that needs no picks, as the families of invalid calls use."""
    return Jagged(Ragged(lengths), regular, **fields)
