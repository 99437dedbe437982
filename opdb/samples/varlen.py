"""The sample family of attention on packed sequences."""

import math
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

from opdb.model.families import ONCE, RARE, Picks, axis, family, fragile, option, require
from opdb.model.recipes import MAY_REFUSE, Call, Dense, OneSequence, Packing, Values
from opdb.samples.overflowing import has_infinite_gradient, middle_of_buffer

OTHER_KEY_LENGTHS = "other-key-lengths"
_AS_LONG_AS_KEYS = "as-long-as-keys"

# The cost is quadratic, so a batch has one long sequence or two.
_LENGTHS = axis(
    "lengths",
    option("short", (5, 2, 7, 3, 1)),
    option("around-16", (15, 17, 16)),
    option("around-32", (33, 31, 2, 32)),
    option("around-64", (63, 65, 64)),
    option("around-128", (129, 3, 128, 127)),
    fragile("equal", (4, 4, 4)),
    fragile("batch-1", (9,)),
    fragile("empty-first", (0, 5, 2, 3)),
    fragile("empty-inside", (5, 0, 0, 2, 3)),
    fragile("empty-last", (5, 2, 3, 0)),
    option("around-256", (255, 257, 256), ONCE, RARE),
    option("large-batch", tuple(1 + index * 5 % 7 for index in range(67)), ONCE, RARE),
    free="ints",
)
# Each gives the lengths of the queries and of the keys.
_KEYS = axis(
    "keys",
    option("same", lambda lengths: (lengths, lengths)),
    option("longer", lambda lengths: (lengths, [n + 1 + 2 * (index % 3) for index, n in enumerate(lengths)])),
    option("shorter", lambda lengths: (lengths, [n // 2 + (n > 0) for n in lengths])),
    option("reversed", lambda lengths: (lengths, lengths[::-1])),
    option("decoding", lambda lengths: ([1] * len(lengths), [n + 130 * (i == 1) for i, n in enumerate(lengths)])),
    fragile("one-empty", lambda lengths: (lengths, [n * (index != 1) for index, n in enumerate(lengths)])),
    option("few", lambda lengths: (lengths, [min(n, 2) for n in lengths])),
    key=True,
)
_HEADS = axis(
    "heads",
    option("2", (2, 2)),
    option("1", (1, 1)),
    option("3", (3, 3)),
    option("grouped", (4, 2)),
    option("one-group", (3, 1)),
)
_HEAD_SIZES = axis(
    "head_size",
    16,
    32,
    64,
    fragile("8", 8),
    fragile("40", 40),
    option("128", 128, ONCE),
    option("256", 256, ONCE, RARE),
)
_WINDOWS = axis(
    "window_size",
    option("absent", None),
    option("left", (2, -1)),
    option("both", (3, 1)),
    option("right", (-1, 2)),
    option("itself", (0, 0)),
    option("wide", (40, 20)),
    # Kernels take such a side for no limit. But where there are more queries than keys, the first ones see no key.
    option(_AS_LONG_AS_KEYS),
    key=True,
)
# The large one overflows a softmax that doesn't subtract the maximum.
_SCALES = axis("softmax_scale", None, 0.2, fragile("large", 12.0))
# Every second sequence is poisoned, and the others must not show it.
_VALUES = axis("values", "ordinary", fragile("nan"), fragile("inf"))


def integers(numbers: Iterable[int], *rows: int) -> Dense:
    """Return the recipe of an int32 vector of these numbers, or of a matrix with so many `rows`."""
    flat = tuple(numbers)
    return Dense((*rows, len(flat) // math.prod(rows)), "int32", values=Values(literal=flat))


def _offsets(lengths: list[int]) -> Dense:
    return integers(accumulate(lengths, initial=0))


def _middle_sequence(queries: list[int], keys: list[int]) -> OneSequence:
    of_queries, of_keys = middle_of_buffer(queries), middle_of_buffer(keys)
    return OneSequence((of_queries,), {0: of_queries, 1: of_keys, 2: of_keys})


def _gradient_scale(p: Picks, value_head_size: int, *, sees_one_key: bool) -> float:
    """Return how large the terms are that cancel in the gradients of the queries and keys.

    Where one key has all the weight, the gradient of its score is the difference of two equal sums over the head, which
    kernels round differently. They keep those in float32, so half precision needs room only if nothing else is left.
    """
    if p.dtype.itemsize == 2 and not sees_one_key:
        return 1.0
    return float((p.softmax_scale or p.head_size**-0.5) * value_head_size)


AXES = (
    _LENGTHS,
    _KEYS,
    _HEADS,
    _HEAD_SIZES,
    axis("causal", False, True, key=True),
    _WINDOWS,
    _SCALES,
    axis("layout", "contiguous", "packed"),
    _VALUES,
)


def plain_call(p: Picks, value_head_size: int | None = None) -> Call:
    """Return the call that the picks on `AXES` stand for."""
    (queries, keys), (heads, key_heads) = map(list, p.keys(p.lengths)), p.heads
    require(not (p.causal and p.window_size == _AS_LONG_AS_KEYS))  # `causal` would replace the right side
    window = (max(keys), max(keys)) if p.window_size == _AS_LONG_AS_KEYS else p.window_size
    require(not has_infinite_gradient(p) or p.order == 1)
    require(p.layout != "packed" or sum(queries) == sum(keys))

    def operand(lengths: list[int], count: int, size: int = p.head_size, *, is_poisoned: bool) -> Dense:
        kind = f"{p.values}-sequences" if is_poisoned else "ordinary"
        segments = tuple(length * count * size for length in lengths)
        # Scores of about 1, so that every key has a weight that shows in the result.
        return Dense((sum(lengths), count, size), values=Values(kind, (-2, 2), segments=segments))

    q, k = (operand(*each, is_poisoned=p.values == "nan") for each in ((queries, heads), (keys, key_heads)))
    v = operand(keys, key_heads, value_head_size or p.head_size, is_poisoned=p.values in ("nan", "inf"))
    options: dict[str, Any] = {
        "softmax_scale": p.softmax_scale,
        "causal": p.causal or None,
        "window_size": window,
    }
    right = 0 if p.causal else (window or (-1, -1))[1]
    labels = {
        OTHER_KEY_LENGTHS: queries != keys,
        "more-queries-than-keys": any(n > m for n, m in zip(queries, keys, strict=True)),
        "fewer-key-heads": key_heads != heads,
        "empty-component": 0 in (*queries, *keys),
        "all-empty": not any(queries),
        "sees-no-key": any(n and (not m or 0 <= right < n - m) for n, m in zip(queries, keys, strict=True)),
        MAY_REFUSE: not any(queries) or not any(keys),
    }
    return Call(
        (q, k, v, _offsets(queries), _offsets(keys), max(queries), max(keys)),
        {name: value for name, value in options.items() if value is not None},
        labels=tuple(name for name, holds in labels.items() if holds),
        joined=3 * (p.layout == "packed"),
        overflowing=_middle_sequence(queries, keys) if has_infinite_gradient(p) else None,
        packing=Packing((tuple(queries),), {0: tuple(queries), 1: tuple(keys), 2: tuple(keys)}),
        gradient_scale=_gradient_scale(p, v.shape[2], sees_one_key=window == (0, 0) or max(keys) == 1),
    )


attention = family("varlen", *AXES)(plain_call)
