"""The sample families of attention that only some kernels can take: further arguments, and a paged cache.

A feature's axis, its keyword and the tag of the samples that need it all have the feature's name.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby, islice

import torch

from opdb.model.families import Picks, axis, family, fragile, option, require
from opdb.model.recipes import Call, Dense, Values
from opdb.samples.overflowing import has_infinite_gradient
from opdb.samples.varlen import AXES, integers, plain_call

_ABSENT = option("absent", None)
_LEAST_ROWS_OF_LSE = 8
_SPARE_PAGES = 2
_FLASH_PAGE = 256  # flash-attn 2 takes only multiples of it

# The plain family pairs every option with every other. Those that matter little to a feature are tried once here.
_TRIED_ONCE = {"lengths": ("equal", "batch-1", "empty-first", "empty-last"), "head_size": ("8", "40")}
_AXES = {each.name: each.once(*_TRIED_ONCE.get(each.name, ())) for each in AXES}
_FEATURES = (
    # The scores are about 1, so the small cap changes every weight. Models use the other.
    axis("softcap", _ABSENT, 1.5, 30.0),
    axis("alibi_slopes", _ABSENT, "per-head", "per-sequence"),
    axis(
        "sinks",
        _ABSENT,
        option("constant", Dense((), values=Values("ordinary", (-1, 3)), differentiable=False)),
        option("learned", Dense((), values=Values("ordinary", (-1, 3)))),
        # The exponential of the first overflows, unless it counts towards the maximum that a softmax subtracts.
        fragile("large", Dense((), values=Values(literal=(200.0, 0.5, -200.0)), differentiable=False)),
    ),
    axis("return_softmax_lse", _ABSENT, True),
    axis("value_head_size", _ABSENT, option("smaller", 0.5), option("larger", 2)),
)


def _needs_gradients(p: Picks) -> bool:
    return getattr(p, "grad", "none") != "none"


def _slopes(p: Picks) -> Dense:
    shape = (len(p.lengths), p.heads[0]) if p.alibi_slopes == "per-sequence" else (p.heads[0],)
    # They are in no order, so a kernel has to read each. Their number is a prime, so the sequences differ.
    return Dense(shape, "float32", values=Values(literal=(0.25, 0.0625, 0.375, 0.125, 0.03125)), differentiable=False)


def _has_room_for_rounding(p: Picks) -> bool:
    """Return whether a log-sum-exp has enough elements to show how much the reference's rounding changes it.

    That is all the room that it gets for half-precision scores, because its own dtype is float32.
    """
    rows = sum(min(queries, keys) for queries, keys in zip(*p.keys(p.lengths), strict=True))
    return p.dtype not in (torch.float16, torch.bfloat16) or rows * p.heads[0] >= _LEAST_ROWS_OF_LSE


def _call(p: Picks) -> Call:
    # Under a causal mask, kernels shift each row of the ALiBi bias by a constant of their choice. That leaves a plain
    # softmax alone, but changes the log-sum-exp and a sink's share.
    require(not (p.alibi_slopes and p.causal and (p.sinks or p.return_softmax_lse)))
    require(not p.value_head_size or p.layout != "packed")
    require(not p.return_softmax_lse or (_has_room_for_rounding(p) and not has_infinite_gradient(p)))
    call = plain_call(p, p.value_head_size and int(p.head_size * p.value_head_size))
    keywords = {
        "softcap": p.softcap,
        "alibi_slopes": p.alibi_slopes and _slopes(p),
        "sinks": p.sinks and replace(p.sinks, shape=(p.heads[0],)),
        "return_softmax_lse": p.return_softmax_lse,
    }
    keywords = {name: value for name, value in keywords.items() if value is not None}
    others = {"value_head_size": p.value_head_size, "lse_gradient": p.return_softmax_lse and _needs_gradients(p)}
    labels = (*call.labels, *keywords, *(name for name, is_needed in others.items() if is_needed))
    return replace(call, kwargs=call.kwargs | keywords, labels=labels)


@family("features", *_AXES.values(), *_FEATURES)
def with_features(p: Picks) -> Call:
    require(any(getattr(p, each.name) for each in _FEATURES))
    return _call(p)


def _pages(p: Picks, keys: list[int]) -> list[list[int]]:
    """Return the pages of each sequence, in no order. Page 0 and a few others belong to none."""
    counts = [math.ceil(length / p.page_size) for length in keys]
    numbers = list(range(1, sum(counts) + _SPARE_PAGES))
    draw = random.Random(len(numbers)).random  # unlike `shuffle`, it is the same in every release of Python
    free = iter(sorted(numbers, key=lambda _: draw()))
    pages = [list(islice(free, count)) for count in counts]
    if p.block_table == "shared-prefix":
        sharing = [own for own, length in zip(pages, keys, strict=True) if length >= p.page_size]
        require(len(sharing) > 1 and p.values not in ("nan", "inf"))
        for own in sharing:
            own[0] = sharing[0][0]
    return pages


def _poisoned_slots(p: Picks, keys: list[int], pages: list[list[int]]) -> list[bool]:
    """Return whether each slot of the cache is poisoned: those that hold no key, or those of every second sequence."""
    slots = [p.values == "nan-unused"] * (sum(map(len, pages)) + _SPARE_PAGES) * p.page_size
    for index, (own, length) in enumerate(zip(pages, keys, strict=True)):
        for number, page in enumerate(own):
            start, count = page * p.page_size, min(p.page_size, length - number * p.page_size)
            slots[start : start + count] = [p.values in ("nan", "inf") and index % 2 == 1] * count
    return slots


def _cache(p: Picks, packed: Dense, poisoned: list[bool]) -> Dense:
    """Return the recipe of a cache that takes the place of packed keys or values."""
    _, heads, size = packed.shape
    # The segments take turns at being ordinary and poisoned. The first slot is in no sequence.
    runs = [0] * poisoned[0] + [len(list(run)) for _, run in groupby(poisoned)]
    kind = "nan-sequences" if p.values == "nan-unused" else packed.values.kind
    values = replace(packed.values, kind=kind, segments=tuple(run * heads * size for run in runs))
    return Dense((len(poisoned) // p.page_size, p.page_size, heads, size), values=values)


def _long_context(lengths: Sequence[int]) -> tuple[list[int], list[int]]:
    """Return the lengths of a few queries, and of keys that fill several of even the largest pages."""
    return [min(n, 3) for n in lengths], [n + {0: 520, 2: 260}.get(index, 0) for index, n in enumerate(lengths)]


_PAGED_AXES = _AXES | {
    "keys": _AXES["keys"].plus(option("long-context", _long_context)),
    "layout": _AXES["layout"].only("contiguous"),
    "values": _AXES["values"].plus(fragile("nan-unused")),
}


@family(
    "paged",
    *_PAGED_AXES.values(),
    *_FEATURES,
    axis("block_table", "shuffled", "wide", fragile("shared-prefix")),
    axis("page_size", 16, 1, 48, _FLASH_PAGE),
    axis("seqused_k", option("given", True), _ABSENT),  # without it, `cu_seqlens_k` has the lengths
)
def paged(p: Picks) -> Call:
    require(not _needs_gradients(p))  # a cache is for inference
    call, keys = _call(p), list(p.keys(p.lengths)[1])
    pages = _pages(p, keys)
    width = max(1, *map(len, pages)) + 3 * (p.block_table == "wide")
    keywords = {"block_table": integers((n for own in pages for n in [*own, *[0] * (width - len(own))]), len(keys))}
    q, k, v, cu_seqlens_q, cu_seqlens_k, *longest = call.args
    if p.seqused_k:  # vLLM's kernels take one or the other
        keywords["seqused_k"], cu_seqlens_k = integers(keys), None
    poisoned = _poisoned_slots(p, keys, pages)
    tags = {"small-pages": p.page_size < _FLASH_PAGE, "nonfinite": p.values == "nan-unused"}
    return replace(
        call,
        args=(q, _cache(p, k, poisoned), _cache(p, v, poisoned), cu_seqlens_q, cu_seqlens_k, *longest),
        kwargs=call.kwargs | keywords,
        labels=(*call.labels, *keywords, *(name for name, holds in tags.items() if holds)),
    )
