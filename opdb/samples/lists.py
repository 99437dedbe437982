"""The axes of a list of tensors: its sizes, layouts, alignments and dtypes.

CUDA's fast path cuts each tensor into chunks, gives each chunk to a block, and launches a kernel whenever its table of
tensors or of blocks is full. Bugs gather at those limits, so the sizes lie on and around them.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from opdb.model.families import (
    APART,
    HUGE,
    LARGE,
    RARE,
    Axis,
    Option,
    Picks,
    aimed,
    axis,
    fragile,
    once,
    option,
    require,
)
from opdb.model.recipes import Shape, TensorList, Values
from opdb.model.tags import CHUNK
from opdb.runtime.dtypes import DTYPES, dtype_name
from opdb.samples.numbers import other_dtype

# Tensors per kernel launch, by the number of lists that the kernel takes. CUDA 13 builds have seven times the room.
TENSORS_PER_LAUNCH = {1: 110, 2: 64, 3: 48, 4: 36, 5: 30}
WITH_SCALAR_LIST = {1: 96, 2: 64, 3: 48, 4: 36, 5: 30}
WITH_COMPLEX128_SCALAR_LIST = {1: 72, 2: 60}
BLOCKS_PER_LAUNCH = 320
LARGE_LAUNCH_FACTOR = 7


def _flat(*sizes: int) -> tuple[Shape, ...]:
    return tuple((size,) for size in sizes)


def _short(count: int) -> tuple[Shape, ...]:
    """Return the shapes of `count` tiny tensors."""
    return _flat(*(1 + index % 7 for index in range(count)))


def _around(limit: int, *traits: str, dtypes: tuple[str, ...] | None = None) -> Iterator[Option]:
    """Yield lists that end on or near a launch's `limit` of tensors, some with an empty or a long tensor there."""
    for count in (limit - 1, limit, limit + 1, 2 * limit + 1):
        yield option(f"{count}-tensors", _short(count), LARGE, *traits, dtypes=dtypes)
    endings = {
        "then-empty": (*_short(limit), (0,)),
        "with-last-empty": (*_short(limit - 1), (0,), (3,), (0,)),
        "with-last-chunked": (*_short(limit - 1), (CHUNK + 5,), (3,)),
    }
    for ending, shapes in endings.items():
        yield option(f"{limit}-{ending}", shapes, LARGE, *traits, dtypes=dtypes)


def _launch_boundaries(lists: int, scalar_list: bool, in_place: bool) -> Iterator[Option]:
    """Yield lists around each limit of tensors per launch that an op on so many `lists` can meet."""
    limits = WITH_SCALAR_LIST if scalar_list else TENSORS_PER_LAUNCH
    # A functional kernel takes its results as one more list.
    for depth in sorted({min(lists, 5), min(lists + (not in_place), 5)}):
        yield from _around(limits[depth], RARE)
        large = limits[depth] * LARGE_LAUNCH_FACTOR
        yield option(f"{large + 1}-tensors", _short(large + 1), LARGE, RARE)
        yield from (each for each in _around(large, HUGE) if each.label != f"{large + 1}-tensors")
        if scalar_list and depth in WITH_COMPLEX128_SCALAR_LIST:
            limit = WITH_COMPLEX128_SCALAR_LIST[depth]
            for count in (limit, limit + 1, limit * LARGE_LAUNCH_FACTOR + 1):
                yield option(f"{count}-tensors", _short(count), LARGE, dtypes=("complex128",))
            full = limit * LARGE_LAUNCH_FACTOR
            yield option(f"{full}-tensors", _short(full), LARGE, APART, dtypes=("complex128",))


def _beyond_blocks(blocks: int) -> tuple[Shape, ...]:
    """Return the shapes of a list that uses up a launch's `blocks` in the middle of a tensor."""
    return (*_short(20), ((blocks - 19) * CHUNK + 7,), (5,))


@cache
def sizes(lists: int = 1, *, scalar_list: bool = False, in_place: bool = False) -> Axis:
    """Return the axis of the shapes in a list, for an op that reads so many `lists`.

    The launch limits also depend on whether it takes a list of scalars, and on whether it works only in place.
    """
    boundaries = {each.label: each for each in _launch_boundaries(lists, scalar_list, in_place)}
    return axis(
        "sizes",
        option("small", ((4, 5), (7,), (3, 1, 2), (2, 3, 2, 2))),
        option("vector-tails", _flat(17, 1, 3, 4, 5, 2, 8, 33, 67)),
        option("block", ((7, 73), (512,), (27, 19))),
        option("vector-block", ((23, 89), (32, 64), (2049,))),
        option("one-tensor", ((3, 8),)),
        option("equal-shapes", ((4, 4),) * 4),
        option("empty-first", ((0,), (3, 6), (5,), (4,))),
        option("empty-last", ((3, 6), (5,), (4,), (2, 0))),
        option("empty-doubled", ((3, 6), (0,), (0, 3), (5,), (4,))),
        fragile("zero-dim", ((), (3, 2), (), (1,))),
        fragile("all-empty", ((0,), (2, 0))),
        option("chunks", ((3,), (2 * CHUNK + 1,), (5,)), LARGE),
        option("chunk-edges", ((255, 257), (256, 256), (CHUNK + 1,), (CHUNK + 4,), (3,)), LARGE, RARE),
        option("long-list", (*_short(55), (0,), *_short(57), (0,)), LARGE),
        option("thousand-empty", (*_short(2), *_flat(0) * 1000, *_short(2), (0,)), LARGE, RARE),
        *boundaries.values(),
        option("block-limit", _beyond_blocks(BLOCKS_PER_LAUNCH), LARGE, HUGE),
        option("2240-blocks", _beyond_blocks(BLOCKS_PER_LAUNCH * LARGE_LAUNCH_FACTOR), LARGE, HUGE, APART),
        # A block of 512 threads takes 2,048 elements in each turn of its loop. These end with a turn, or just after
        # one.
        aimed("loop-edges", _flat(2048, 2052, 4096, 2049, 4097)),
        free="shapes",
    )


def _grouped(count: int) -> Option:
    return option(f"{count}-tensors", _short(count), LARGE, APART)


# A reduction's second kernel finishes 400 tensors at a time, and empty ones get no slot in the first.
REDUCED_SIZES = sizes().plus(
    *map(_grouped, (399, 400, 401, 801)),
    option("400-after-empty", ((0,), *_short(399), (CHUNK + 5,), (3,)), LARGE, APART),
)


_COMPLEX = ("complex64", "complex128")
_NEGATABLE = tuple(name for name in DTYPES if name not in ("bool", "uint8"))

# The slow route is a loop over dense calls, so most of what leads there is tried once and not with every size.
LAYOUTS = axis(
    "layout",
    option("contiguous", ("contiguous",)),
    option("transposed", ("transposed",)),
    option("channels-last", ("channels-last",)),
    option("assorted", ("transposed", "contiguous", "channels-last")),
    fragile("strided", ("strided",)),
    once("last-strided", "last-strided"),
    once("expanded", ("expanded",)),
    once("conjugate", ("conjugate",), dtypes=_COMPLEX),
    once("negative", ("negative",), dtypes=_NEGATABLE),
)
# How many elements past an aligned address each tensor starts.
ALIGNMENTS = axis(
    "align", option("aligned", (0,)), *(option(str(n), (n,)) for n in (1, 2, 3)), option("assorted", (0, 1, 0, 3, 2))
)
# How one tensor differs from the rest of its list: in dtype, in device, or by being the first one again.
MIXTURES = axis(
    "mix",
    "none",
    fragile("wider-last"),
    *map(once, ("narrower-last", "int32-last", "float32-last")),
    *(once(label, ..., RARE) for label in ("cpu-last", "first-twice")),
    *map(aimed, ("wider-first", "narrower-first")),
)


def list_axes(lists: int = 1, *, scalar_list: bool = False) -> tuple[Axis, ...]:
    return sizes(lists, scalar_list=scalar_list), LAYOUTS, ALIGNMENTS, MIXTURES


def _only_last(count: int, usual: object, last: object) -> tuple:
    """Return `count` items, of which the last is `last` and all others are `usual`."""
    require(count > 1)
    return (*[usual] * (count - 1), last)


def tensor_list(p: Picks, values: Values = Values()) -> TensorList:
    """Return the list that the picks on `list_axes` describe."""
    shapes, count = p.sizes, len(p.sizes)
    layouts = _only_last(count, "contiguous", "strided") if p.layout == "last-strided" else p.layout
    fewest_dims = {"transposed": 2, "channels-last": 3}.get(layouts[0], 0)
    require(max(map(len, shapes), default=-1) >= fewest_dims)
    made = TensorList(shapes, layouts=layouts, offsets=p.align, values=values)
    if p.mix == "first-twice":
        require(count > 1)
        return replace(made, shapes=(*shapes[:-1], shapes[0]), first_twice=True)
    if p.mix == "cpu-last":
        return replace(made, on_cpu=_only_last(count, False, True))
    if p.mix != "none":
        relation, _, place = p.mix.partition("-")
        odd = other_dtype(p.dtype, relation)
        require(odd not in (None, dtype_name(p.dtype)))
        return replace(made, dtypes=_only_last(count, None, odd)[:: 1 if place == "last" else -1])
    return made


# How a second or third list differs from the first.
RELATIONS = axis(
    "other",
    "alike",
    option("unaligned"),
    *map(fragile, ("same-list", "transposed", "broadcast")),
    *map(once, ("last-transposed", "strided", "zero-dim", "wider", "narrower", "float32", "int32", "bool")),
    *(once(label, ..., RARE) for label in ("expanded", "larger", "cpu-zero-dim")),
    once("conjugate", dtypes=_COMPLEX),
    once("negative", dtypes=_NEGATABLE),
)


def related_list(p: Picks, first: TensorList, values: Values = Values()) -> TensorList:
    """Return a list that differs from `first` as the pick on `RELATIONS` says.

    For "same-list" it is merely alike. A caller that wants the same object has to pass `Same` instead.
    """
    other, shapes = replace(first, values=values, first_twice=False), first.shapes
    if p.other in ("alike", "same-list"):
        return other
    if p.other == "unaligned":
        return replace(other, offsets=tuple((offset + 1) % 4 for offset in first.offsets))
    if p.other in ("transposed", "last-transposed"):
        candidates = [index for index, shape in enumerate(shapes) if sum(size > 1 for size in shape) > 1]
        require(candidates)
        changed = candidates if p.other == "transposed" else candidates[-1:]
        flipped = {True: "contiguous", False: "transposed"}
        layouts = (
            flipped[item.layout == "transposed"] if i in changed else item.layout for i, item in enumerate(first)
        )
        return replace(other, layouts=tuple(layouts))
    if p.other in ("strided", "expanded", "conjugate", "negative"):
        return replace(other, layouts=(p.other,))
    if p.other == "broadcast":
        return replace(other, shapes=tuple(shape[1:] if len(shape) > 1 else (1,) * len(shape) for shape in shapes))
    if p.other == "larger":
        return replace(other, shapes=tuple((2, *shape) for shape in shapes))
    if p.other.endswith("zero-dim"):
        return replace(other, shapes=((),) * len(shapes), on_cpu=(True,) if "cpu" in p.other else first.on_cpu)
    dtype = other_dtype(p.dtype, p.other)
    require(dtype is not None and "negative" not in first.layouts)
    return replace(other, dtypes=(dtype,))
