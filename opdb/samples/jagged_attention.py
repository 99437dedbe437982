"""Sample families for attention on jagged tensors.

Unless an option says otherwise, a sample is one that fused kernels take: (batch, heads, ragged, head size), transposed
from rows that lie end to end.
"""

from dataclasses import replace
from typing import Any

from opdb.model.families import (
    LARGE,
    ONCE,
    RARE,
    Axis,
    Family,
    Picks,
    aimed,
    axis,
    family,
    fragile,
    invalid,
    option,
    require,
)
from opdb.model.recipes import Call, Dense, Jagged, OneSequence, Same, Values, call
from opdb.samples.jagged import CACHES, LAYOUTS, MAKES, jagged, jagged_axes, small_jagged
from opdb.samples.jagged_products import BUFFER_LAYOUTS, MODEST_LENGTHS, ragged_in
from opdb.samples.numbers import VALUES
from opdb.samples.overflowing import has_infinite_gradient, middle_of_batch

# These values give scores of about 1, so that every key has a weight that shows in the result.
_MODERATE = Values(domain=(-2, 2))
_VALUES = replace(VALUES.only("ordinary", "negative", "nan"), key=False)
# The cost is quadratic in the lengths. Kernels tile by 64 or 128 rows, and cuDNN starts above 128.
_LENGTHS = MODEST_LENGTHS.without(
    "around-64", "around-256", "around-1024", "longest-128", "longest-129", "longest-256", "longest-257", "empty-last"
).plus(
    option("around-32", (33, 2, 32, 17)),
    option("around-64", (65, 31, 64), ONCE),
    option("around-128", (129, 2, 130), ONCE),
    option("beyond-256", (5, 259), ONCE, RARE),
    aimed("full-tiles", (127, 128, 250)),  # the last tile, which kernels mask, is full or nearly so
)
_JAGGED = jagged_axes(lengths=_LENGTHS, shapes=None, layouts=BUFFER_LAYOUTS)
_FEW_LENGTHS = _LENGTHS.only("short", "around-32", "around-128", "batch-1")
_FEW_JAGGED = (
    BUFFER_LAYOUTS.only("contiguous", "holes", "ragged-inner"),
    CACHES.only("none", "both"),
    MAKES.only("plain"),
)

# The query's heads, the key's and value's heads, and enable_gqa.
_HEADS = axis(
    "heads",
    option("2", (2, 2, False)),
    option("3", (3, 3, False)),
    option("1", (1, 1, False)),
    option("groups-of-1", (2, 2, True)),
    fragile("grouped", (4, 2, True)),
    fragile("one-group", (3, 1, True)),
    fragile("broadcast", (3, 1, False)),
    aimed("65600", (65_600, 65_600, False), LARGE),  # more than a grid has blocks in its second and third dims
)
# The head size of the query and key, and that of the value. Flash attention takes multiples of 8 up to 256, and pads
# them to multiples of 32.
_HEAD_SIZES = axis(
    "head_size",
    option("8", (8, 8)),
    option("16", (16, 16)),
    option("40", (40, 40)),
    fragile("wider-value", (8, 16)),
    fragile("5", (5, 5)),
    *(option(str(size), (size, size), ONCE) for size in (64, 128)),
    *(option(str(size), (size, size), ONCE, RARE) for size in (1, 256, 264)),
    aimed("24", (24, 24)),  # the largest that flash pads to 32
)
# How the key's lengths relate to the query's. A "twin" has equal lengths in an offsets tensor of its own, and "query"
# passes the query itself as key and value.
_KEYS = axis("keys", "same", "twin", "longer", "reversed", fragile("single"), fragile("query"), key=True)
_CAUSAL = axis("is_causal", False, fragile("True", True), key=True)
_STURDY_CAUSAL = axis("is_causal", False, True)  # for calls that aren't refused for being causal
# The large scale overflows a softmax that doesn't subtract the maximum.
_SCALES = axis("scale", None, 0.2, fragile("large", 12.0), fragile("negative", -0.3), fragile("zero", 0.0))


def _options(p: Picks, *, enable_gqa: bool = False) -> dict[str, Any]:
    """Return the keywords of the call, leaving out those that have their default values."""
    # A masked NaN is left out: it reaches the result if the kernel multiplies it by zero, and not if it skips it.
    require(not p.is_causal or p.values != "nan")
    flags = {"is_causal": p.is_causal, "enable_gqa": enable_gqa}
    return {name: True for name, on in flags.items() if on} | ({} if p.scale is None else {"scale": p.scale})


def _overflowing(p: Picks, jagged_operands: int = 3) -> OneSequence | None:
    """Return the one sequence that gets an infinite output gradient in a causal call, or None for any other call.

    Behind a causal mask, 0 * inf is NaN or 0 depending on how the kernel masks, so that sequence's gradients are
    undefined. The other sequences stay finite, and can be compared.
    """
    if not (p.is_causal and has_infinite_gradient(p)):
        return None
    require(p.order == 1)
    place = middle_of_batch(p.lengths)
    return OneSequence((place,), dict.fromkeys(range(jagged_operands), place))


def _attend(p: Picks) -> Call:
    (heads, key_heads, enable_gqa), (size, value_size) = p.heads, p.head_size
    key_lengths = {
        "longer": tuple(length + 1 + 2 * (index % 3) for index, length in enumerate(p.lengths)),
        "reversed": p.lengths[::-1],
        "single": (1,) * len(p.lengths),
    }.get(p.keys, p.lengths)
    query = ragged_in(p, (heads, size), 2, values=_MODERATE)
    key = ragged_in(p, (key_heads, size), 2, key_lengths, values=_MODERATE)
    key = replace(key, ragged=replace(key.ragged, twin=int(p.keys == "twin")))
    value = replace(key, regular=(key_heads, value_size))
    require(p.keys != "query" or query == value)
    labels = {
        "other-key-lengths": key_lengths != p.lengths,
        "fewer-key-heads": key_heads != heads,
        "needs-fused-kernel": p.is_causal or p.layout not in ("contiguous", "offset-start"),
        "unfit-for-fused-kernels": 0 in p.lengths or key_heads != heads or size % 8 or p.layout == "strided",
    }
    operands = (query, Same(0), Same(0)) if p.keys == "query" else (query, key, value)
    tags = tuple(name for name, on in labels.items() if on)
    return Call(operands, _options(p, enable_gqa=enable_gqa), labels=tags, overflowing=_overflowing(p))


# Only fused kernels take `is_causal`, so it is often refused. A family of its own pairs it with every option, while
# `attend` still tests those options where it is refused.
attend = family("attend", *_JAGGED, _VALUES, _HEADS, _HEAD_SIZES, _KEYS, _SCALES, _CAUSAL.only("False"))(_attend)
causal = family(
    "causal",
    _LENGTHS,
    *_FEW_JAGGED,
    _VALUES.only("ordinary"),
    _HEADS,
    _HEAD_SIZES,
    _KEYS,
    _SCALES,
    _CAUSAL.only("True"),
)(_attend)


def forced(name: str, kernel: str, lengths: Axis = _FEW_LENGTHS, causal: Axis = _STURDY_CAUSAL) -> Family:
    """Return a family whose calls allow only the `SDPBackend` named `kernel`."""
    heads, sizes = _HEADS.only("2", "3", "grouped"), _HEAD_SIZES.only("8", "40", "64", "wider-value")

    @family(
        name,
        lengths,
        *_FEW_JAGGED,
        _VALUES.only("ordinary"),
        heads,
        sizes,
        _KEYS.only("same", "twin", "longer"),
        _SCALES.only("None", "0.2"),
        causal,
    )
    def make(p: Picks) -> Call:
        made = _attend(p)
        return replace(made, kwargs={"kernel": kernel, **made.kwargs})

    return make


FORCED = (
    forced("math", "MATH", _LENGTHS.only("short"), _CAUSAL),
    forced("flash", "FLASH_ATTENTION"),
    forced("efficient", "EFFICIENT_ATTENTION"),
    forced("cudnn", "CUDNN_ATTENTION", axis("lengths", option("above-128", (3, 130)), fragile("short", (5, 2)))),
)


@family(
    "within-rows",
    *jagged_axes(
        lengths=_LENGTHS.only("short", "batch-1", "empty-inside"),
        shapes=None,
        layouts=LAYOUTS.only("contiguous", "holes", "strided"),
    ),
    _VALUES,
    axis("heads", option("none", None), *_HEADS.only("2", "grouped", "broadcast").options),
    axis("keys", "same", "longer"),
    _STURDY_CAUSAL,
    axis("scale", None, 0.2),
)
def within_rows(p: Picks) -> Call:
    """The ragged dim serves as one more batch dim: each row holds a short sequence of its own."""
    heads, key_heads = ((p.heads[0],), (p.heads[1],)) if p.heads else ((), ())
    query = jagged(p, (*heads, 3, 8), _MODERATE)
    key = jagged(p, (*key_heads, 5 if p.keys == "longer" else 3, 8), _MODERATE)
    return Call((query, key, key), _options(p, enable_gqa=bool(p.heads and p.heads[2])), overflowing=_overflowing(p))


@family("headless")
def headless(p: Picks) -> Call:
    """The operands are (batch, ragged, size), with no dim for the heads."""
    return call(*[small_jagged((8,), values=_MODERATE)] * 3)


@family(
    "packed",
    *jagged_axes(
        lengths=_FEW_LENGTHS, shapes=None, layouts=LAYOUTS.only("contiguous"), caches=CACHES.only("none", "both")
    ),
    _VALUES.only("ordinary", "nan"),
    axis("heads", 2, 1, 3),
    axis("head_size", 8, 16, fragile("5", 5)),
    axis("contiguous", True, fragile("False", False), key=True),
    _CAUSAL,
    _SCALES.only("None", "0.2"),
)
def packed(p: Picks) -> Call:
    """One input is projected by one weight into the query, key and value together."""
    weight = Dense((3 * p.heads * p.head_size, 6), values=Values("ordinary", (-0.7, 0.7)))
    labels = {
        "needs-fused-kernel": p.is_causal or not p.contiguous,
        "unfit-for-fused-kernels": 0 in p.lengths or p.head_size % 8,
    }
    args = jagged(p, (6,), _MODERATE), weight, p.heads, p.contiguous
    tags = tuple(name for name, on in labels.items() if on)
    return Call(args, _options(p), labels=tags, overflowing=_overflowing(p, jagged_operands=1))


def _heads(heads: int = 2, size: int = 8, lengths: tuple[int, ...] = (3, 1, 2), **fields: Any) -> Jagged:
    return small_jagged((heads, size), lengths, ragged_dim=2, layout="transposed", **fields)


_ROWS = small_jagged((3, 8))
BAD_ATTENTION = invalid(
    "invalid",
    {
        "other-head-size": call(_heads(), _heads(size=16), _heads(size=16)),
        "other-dtype": call(_heads(), _heads(dtype="float64"), _heads()),
        "other-batch": call(_heads(), _heads(lengths=(4, 2)), _heads(lengths=(4, 2))),
        "other-value-lengths": call(_heads(), _heads(), _heads(lengths=(1, 3, 2))),
        "groups-not-enabled": call(_heads(4), _heads(2), _heads(2)),
        "uneven-groups": call(_heads(3), _heads(2), _heads(2), enable_gqa=True),
        "other-ragged-dim": call(_heads(), _ROWS, _ROWS),
        "rows-other-raggedness": call(_ROWS, *[small_jagged((3, 8), (1, 3, 2))] * 2),
    },
)
