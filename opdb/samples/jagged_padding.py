"""Sample families for the conversions between jagged and padded tensors."""

import math
from dataclasses import replace
from typing import Any

from opdb.model.families import APART, LARGE, ONCE, SPECIAL, Picks, axis, family, fragile, invalid, option, require
from opdb.model.recipes import MAY_REFUSE, Call, Dense, Ragged, Shape, TensorList, Values, call
from opdb.runtime.dtypes import DTYPES, FLOATS, INEXACT
from opdb.samples.jagged import CACHES, LAYOUTS, LENGTHS, SHAPES, jagged, jagged_axes, small_jagged
from opdb.samples.numbers import VALUES

# Nothing is computed, so what matters is that every bit arrives.
COPIED_VALUES = replace(VALUES.only("ordinary", "zeros", "nan", "extreme", "big"), key=False)
_UNSIGNED = ("bool", "uint8")
_PADDINGS = axis(
    "padding",
    option("one", 1.0),
    option("zero", 0.0),
    option("negative", -7.0, dtypes=[name for name in DTYPES if name not in _UNSIGNED]),
    option("fraction", 0.1, dtypes=INEXACT),
    option("beyond-float32", 2.0**24 + 1, SPECIAL, dtypes=("int32", "int64", "float64")),
    fragile("-inf", -math.inf, SPECIAL, dtypes=FLOATS),
    fragile("nan", math.nan, SPECIAL, dtypes=FLOATS),
    key=True,
)
_WIDTHS = axis("width", "longest", "longer", fragile("shorter"), key=True)


def _width(choice: str, lengths: tuple[int, ...]) -> int:
    """Return the padded length for a pick of `_WIDTHS`: the longest of `lengths`, or more, or less."""
    require(choice != "shorter" or max(lengths) > 1)
    return {"longer": max(lengths) + 3, "shorter": max(lengths) // 2}.get(choice, max(lengths))


def indices(numbers: tuple[int, ...], dtype: str = "int64", **fields: Any) -> Dense:
    """Return a 1-dim integer tensor that holds `numbers`, such as offsets."""
    return Dense((len(numbers),), dtype, values=Values(literal=numbers), differentiable=False, **fields)


@family(
    "pad",
    *jagged_axes(
        lengths=LENGTHS.once("single-rows", "empty-first", "empty-last"),
        shapes=SHAPES.once("5d", "unit-4d", "wide"),
        layouts=LAYOUTS.once("holes", "lengths", "holes-transposed"),
        caches=axis("cache", "both", "max", fragile("none"), fragile("min")),
    ),
    COPIED_VALUES,
    replace(_PADDINGS, key=False),
    axis(
        "output_size",
        "absent",
        *_WIDTHS.options,
        option("wider", ..., ONCE),
        option("larger-batch", ..., ONCE),
        key=True,
    ),
)
def to_padded_tensor(p: Picks) -> Call:
    operand = jagged(p)
    if p.output_size == "absent":
        return call(operand, p.padding)
    lengths = operand.ragged.lengths
    require(operand.regular or p.output_size != "wider")
    grown = replace(operand, regular=tuple(size + (p.output_size == "wider") for size in operand.regular))
    size = [len(lengths) + (p.output_size == "larger-batch"), *grown.shape_with(_width(p.output_size, lengths))]
    # PyTorch's manual requires room for every row, yet the op cuts off those that don't fit. Either is accepted.
    return Call((operand, p.padding, size), labels=(MAY_REFUSE,) * (p.output_size == "shorter"))


_CACHED = replace(small_jagged(), ragged=Ragged((3, 1, 2), cache="both"))
BAD_TO_PADDED = invalid(
    "invalid",
    {
        "negative-length": call(_CACHED, 0.0, [3, -2, 4]),
        "too-few-dims": call(_CACHED, 0.0, [3, 3]),
        "too-narrow": call(_CACHED, 0.0, [3, 3, 2]),
        "too-small-a-batch": call(_CACHED, 0.0, [2, 3, 4]),
    },
)

# The kernels take (rows, features). Half precision has a vector loop on CUDA, for multiples of 8.
_FEATURES = axis("features", 6, 8, 35, 64, fragile("1", 1), free="int")
_BUFFERS = axis("buffer", "contiguous", "transposed", "strided", "unaligned")
_OFFSET_DTYPES = axis("offsets", "int64", fragile("int32"))
_KERNEL_AXES = (LENGTHS, _BUFFERS, _OFFSET_DTYPES, COPIED_VALUES, _WIDTHS)
# CUDA's float16 kernel keeps the offsets in shared memory. From this batch size on, they need more of it than a kernel
# gets by default.
_MANY_OFFSETS = 6144
_UNPADDED_LENGTHS = LENGTHS.plus(
    *(
        option(f"batch-{batch}", tuple(1 + index % 3 for index in range(batch)), LARGE, APART, dtypes=("float16",))
        for batch in (_MANY_OFFSETS - 1, _MANY_OFFSETS)
    )
)


def _buffer(p: Picks, shape: Shape) -> Dense:
    return Dense(shape, offset=1) if p.buffer == "unaligned" else Dense(shape, layout=p.buffer)


def _kernel_call(p: Picks, *args: Any, **kwargs: Any) -> Call:
    """Return a call on a plain buffer and offsets, with the tags that a jagged operand would have given it."""
    labels = {"empty-component": 0 in p.lengths, "all-empty": not any(p.lengths)}
    return Call(args, kwargs, labels=tuple(name for name, on in labels.items() if on))


def _offsets(p: Picks) -> Dense:
    return indices(Ragged(p.lengths).offsets, p.offsets)


@family("pad", *_KERNEL_AXES, _FEATURES, _PADDINGS.plus(option("absent", None)))
def jagged_to_padded_dense(p: Picks) -> Call:
    values = _buffer(p, (sum(p.lengths), p.features))
    return _kernel_call(p, values, [_offsets(p)], [_width(p.width, p.lengths)], *[p.padding] * (p.padding is not None))


@family("unpad", _UNPADDED_LENGTHS, *_KERNEL_AXES[1:], _FEATURES, axis("total", "given", "absent", key=True))
def padded_dense_to_jagged(p: Picks) -> Call:
    # The huge batches are for CUDA's float16 kernel, which runs only if the features are a multiple of 8.
    features = -(-p.features // 8) * 8 if len(p.lengths) >= _MANY_OFFSETS - 1 else p.features
    padded = _buffer(p, (len(p.lengths), _width(p.width, p.lengths), features))
    return _kernel_call(p, padded, [_offsets(p)], *[sum(p.lengths)] * (p.total == "given"))


@family(
    "unpad",
    *_KERNEL_AXES[:-1],
    _WIDTHS.without("shorter"),
    SHAPES.without("coinciding"),
    axis("ragged_idx", 1, 2, 3, key=True),
    CACHES,
    axis("total", "given", fragile("absent")),
)
def nested_from_padded(p: Picks) -> Call:
    split = p.ragged_idx - 1
    require(split <= len(p.shape))
    padded = _buffer(p, (len(p.lengths), *p.shape[:split], _width(p.width, p.lengths), *p.shape[split:]))
    total = {"sum_S": sum(p.lengths)} if p.total == "given" else {}
    return _kernel_call(p, padded, _offsets(p), p.ragged_idx, **cached_lengths(p), **total)


def cached_lengths(p: Picks) -> dict[str, int]:
    """Return the keywords that tell a constructor the shortest and longest length, as the `cache` pick asks."""
    extremes = {"min": min(p.lengths), "max": max(p.lengths)}
    return {f"{name}_seqlen": length for name, length in extremes.items() if p.cache in (name, "both")}


_OFFSETS = indices((0, 3, 4, 6))
BAD_JAGGED_TO_PADDED = invalid(
    "invalid",
    {
        "no-offsets": call(Dense((6, 4)), [], [3]),
        "no-max-length": call(Dense((6, 4)), [_OFFSETS], []),
        "negative-max-length": call(Dense((6, 4)), [_OFFSETS], [-2]),
        "offsets-as-a-matrix": call(Dense((6, 4)), [replace(_OFFSETS, shape=(2, 2))], [3]),
    },
)
BAD_PADDED_TO_JAGGED = invalid(
    "invalid",
    {
        "no-offsets": call(Dense((3, 3, 4)), []),
        "other-batch": call(Dense((2, 3, 4)), [_OFFSETS]),
    },
)


@family(
    "pad",
    *jagged_axes(
        lengths=LENGTHS.without("huge-batch"),
        layouts=LAYOUTS.only("contiguous", "holes", "offset-start", "strided"),
        caches=CACHES.only("none", "both"),
    ),
    COPIED_VALUES,
    axis("given", "list", "jagged"),
    axis("batch_first", None, True, False, key=True),
    replace(_PADDINGS.plus(option("absent", None)), key=False),
    axis("padding_side", None, "left", "right", key=True),
)
def pad_sequence(p: Picks) -> Call:
    operand = jagged(p)
    require(p.given == "jagged" or p.layout in ("contiguous", "strided"))
    sequences = operand if p.given == "jagged" else TensorList(operand.shapes, layouts=(operand.layout,))
    options = {"batch_first": p.batch_first, "padding_value": p.padding, "padding_side": p.padding_side}
    return call(sequences, **{name: value for name, value in options.items() if value is not None})


BAD_PAD_SEQUENCE = invalid(
    "invalid",
    {
        "no-sequences": call([]),
        "other-width": call([Dense((3, 4)), Dense((2, 5))]),
        "no-such-side": call(small_jagged(), padding_side="middle"),
    },
)
