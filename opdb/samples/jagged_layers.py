"""Sample families for embeddings and convolutions on jagged tensors, and for a model made of such layers."""

from dataclasses import replace
from typing import Any

from opdb.model.families import ONCE, RARE, Family, Picks, aimed, axis, family, fragile, invalid, option, require
from opdb.model.recipes import Call, Dense, Jagged, Ragged, Shape, Values, call
from opdb.samples.jagged import CACHES, LAYOUTS, LENGTHS, MAKES, SHAPES, jagged, jagged_axes, small_jagged
from opdb.samples.jagged_padding import COPIED_VALUES
from opdb.samples.jagged_products import DENSE_LAYOUTS, MODEST_LENGTHS, PRODUCT_VALUES
from opdb.samples.numbers import DRIFTING

_ROWS = 7  # the rows of the embedding table: so few that indices repeat
# An unused row holds no valid index. Reading one ends a GPU process, so those layouts are tried sparingly.
_INDEX_LAYOUTS = axis(
    "layout",
    "contiguous",
    "strided",
    fragile("lengths"),
    *(option(n, ..., ONCE, RARE) for n in ("holes", "offset-start")),
)
# A table with more rows than 16 bits can count, and enough for threads to share. Every second index names its last row,
# and the others are spread over it.
_LARGE_TABLE, _MANY_ROWS = "large-table", 65_600
_SPREAD = tuple(_MANY_ROWS - 1 if number % 2 else number * 7919 % _MANY_ROWS for number in range(4001))
_INDEX_DTYPES = axis("indices", "int64", "int32", aimed(_LARGE_TABLE))
_PADDING_INDICES = axis("padding_idx", None, 2, 0, -1)
_TABLE_WIDTHS = axis("width", 6, 1, 16, 35, option("261", 261, ONCE), free="int")


def _indices(p: Picks, regular: Shape | None = None) -> Jagged:
    if p.indices == _LARGE_TABLE:
        return jagged(p, regular, Values(literal=_SPREAD), dtype="int64", differentiable=False)
    return jagged(p, regular, Values("ordinary", (0, _ROWS - 1)), dtype=p.indices, differentiable=False)


def _table(p: Picks) -> Dense:
    return Dense((_MANY_ROWS if p.indices == _LARGE_TABLE else _ROWS, p.width), layout=p.dense)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


@family(
    "look-up",
    *jagged_axes(
        lengths=MODEST_LENGTHS,
        shapes=axis("shape", option("2d", ()), *SHAPES.only("3d", "4d").options),
        layouts=_INDEX_LAYOUTS.plus(fragile("transposed")),
    ),
    COPIED_VALUES,
    _INDEX_DTYPES,
    _TABLE_WIDTHS,
    DENSE_LAYOUTS,
    _PADDING_INDICES,
    axis("scale_grad_by_freq", None, True),
)
def embedding(p: Picks) -> Call:
    require(p.width)
    options = _given(padding_idx=p.padding_idx, scale_grad_by_freq=p.scale_grad_by_freq)
    return call(_indices(p), _table(p), **options)


@family(
    "bags",
    *jagged_axes(lengths=MODEST_LENGTHS, shapes=None, layouts=_INDEX_LAYOUTS, caches=CACHES.only("none", "both")),
    replace(PRODUCT_VALUES.only("ordinary", "negative").plus(*DRIFTING), key=False),
    _INDEX_DTYPES,
    _TABLE_WIDTHS,
    DENSE_LAYOUTS.without("expanded"),
    replace(_PADDING_INDICES.only("None", "2", "-1"), key=True),
    axis("mode", None, "sum", "mean", "max", "weighted", key=True),
)
def embedding_bag(p: Picks) -> Call:
    require(p.width)
    options = _given(mode=p.mode, padding_idx=p.padding_idx)
    if p.mode == "weighted":
        options |= {"mode": "sum", "per_sample_weights": jagged(p, ())}
    return call(_indices(p, ()), _table(p), **options)


@family("bags-with-holes", axis("mode", "sum", "mean", "max"))
def embedding_bag_with_holes(p: Picks) -> Call:
    """The indices have holes, but start at offset 0. Otherwise PyTorch would refuse them before it reads a hole."""
    holes = Ragged((2, 3, 1), gaps=(1, 0, 2))
    indices = Jagged(holes, dtype="int64", values=Values(domain=(0, _ROWS - 1)))
    return call(indices, Dense((_ROWS, 4)), mode=p.mode)


def _small_indices(*literal: int, lengths: tuple[int, ...] = (3, 1, 2), dtype: str = "int64") -> Jagged:
    return small_jagged((), lengths, dtype=dtype, values=Values(literal=literal))


_TABLE = Dense((_ROWS, 4))
_NO_LOOK_UP = {
    "index-too-large": call(_small_indices(0, _ROWS), _TABLE),
    "float-indices": call(_small_indices(0, dtype="float32"), _TABLE),
    "padding-index-too-large": call(_small_indices(0), _TABLE, padding_idx=_ROWS),
}
BAD_EMBEDDING = invalid("invalid", _NO_LOOK_UP)
BAD_EMBEDDING_BAG = invalid(
    "invalid",
    {
        **_NO_LOOK_UP,
        "no-such-mode": call(_small_indices(0), _TABLE, mode="median"),
        "weighted-mean": call(_small_indices(0), _TABLE, per_sample_weights=small_jagged(())),
        "weights-other-raggedness": call(
            _small_indices(0), _TABLE, mode="sum", per_sample_weights=small_jagged((), (1, 3, 2))
        ),
    },
)

_IMAGES = (
    LENGTHS.only("short", "equal", "batch-1", "empty-inside", "all-empty").plus(option("around-32", (33, 2), ONCE)),
    LAYOUTS.only("contiguous", "offset-start", "strided", "holes"),
    CACHES.only("none", "both"),
    MAKES,
)


def _convolution(name: str, *kinds: str) -> Family:
    """Return a family of convolutions, in which each row of the jagged operand is one signal or image.

    With several `kinds` the calls are for the general `convolution` op, which takes every argument by position.
    """

    @family(
        name,
        replace(_IMAGES[0], free=None),
        *_IMAGES[1:],
        PRODUCT_VALUES.only("ordinary", "nan"),
        axis("kind", *kinds),
        axis("kernel", (3, 2), (1, 1), (2, 2)),
        axis("bias", True, False),
        axis("stride", (1, 1), (2, 1), (2, 2)),
        axis("padding", (0, 0), (1, 0)),
        axis("dilation", (1, 1), (2, 1)),
        axis("groups", 1, 2),
        axis("output_padding", (0, 0), (1, 0)),
    )
    def make(p: Picks) -> Call:
        dims, transposed = int(p.kind[0]), p.kind.endswith("transposed")
        require(not any(p.output_padding) or (transposed and p.stride[0] > 1))
        channels = (4, 6 // p.groups) if transposed else (6, 4 // p.groups)
        weight = Dense((*channels, *p.kernel[:dims]), values=Values("ordinary"))
        operands = jagged(p, (4, *(5, 3)[:dims])), weight, Dense((6,), values=Values("ordinary")) if p.bias else None
        sizes = {each: list(getattr(p, each)[:dims]) for each in ("stride", "padding", "dilation", "output_padding")}
        if len(kinds) > 1:
            stride, padding, dilation, output_padding = sizes.values()
            return call(*operands, stride, padding, dilation, transposed, output_padding, p.groups)
        if not transposed:
            del sizes["output_padding"]
        return call(*operands, **sizes, groups=p.groups)

    return make


convolution = _convolution("convolve", "2d", "1d", "2d-transposed", "1d-transposed")
conv2d = _convolution("convolve", "2d")
conv_transpose2d = _convolution("convolve", "2d-transposed")


@family("along-ragged")
def convolution_along_ragged(p: Picks) -> Call:
    """The kernel slides along the ragged dim, so each component is one signal."""
    sequences = small_jagged((4,), (5, 3, 4), ragged_dim=2, layout="transposed")
    return call(sequences, Dense((6, 4, 3)), None, [1], [1], [1], False, [0], 1)


BAD_CONVOLUTION = invalid(
    "invalid",
    {
        "other-channels": call(small_jagged((4, 5, 3)), Dense((3, 3, 2, 2))),
        "bias-other-channels": call(small_jagged((4, 5, 3)), Dense((4, 4, 2, 2)), Dense((3,))),
        "channels-like-the-buffer": call(small_jagged((5, 3)), Dense((6, 6, 2, 2))),
    },
)

_CHANNELS, _MASKS, _GRID = 16, 2, (2, 3)


def _weight(*shape: int) -> Dense:
    return Dense(shape, values=Values("ordinary", (-0.4, 0.4)))


@family(
    "prompts",
    axis("lengths", option("short", (2, 1, 3)), fragile("batch-1", (2,)), fragile("empty-inside", (2, 0, 1))),
    LAYOUTS.only("contiguous"),
    axis("cache", "both", "none"),
    MAKES.only("plain", "view"),
    axis("points", 2, 1),
)
def mask_decoder(p: Picks) -> Call:
    """The inputs and weights of a small segmentation model. Each image has its own number of prompts."""
    size = _CHANNELS
    return call(
        jagged(p, (p.points, 2), Values("ordinary", (-1, 1))),
        jagged(p, (p.points,), Values("ordinary", (0, 2)), dtype="int64", differentiable=False),
        Dense((len(p.lengths), *_GRID, size), values=Values("ordinary", (-1, 1))),
        encoder=[_weight(size, 2), _weight(3, size), _weight(_MASKS, size)],
        attention=[_weight(4, size, size) for _ in range(3)],
        norm=[Dense((size,), values=Values("ordinary", (0.5, 1.5))), _weight(size)],
        mlp=[_weight(2 * size, size), _weight(size, 2 * size)],
        head=[_weight(size, 4, 2, 2), _weight(4, size)],
    )
