"""Sample families for reductions, softmax and normalization on jagged tensors."""

import math
from dataclasses import replace
from typing import Any

import torch

from opdb.model.families import (
    MINOR,
    SPECIAL,
    Axis,
    Family,
    Picks,
    aimed,
    axis,
    family,
    fragile,
    invalid,
    once,
    option,
    require,
)
from opdb.model.recipes import MAY_REFUSE, ORDINARY, Call, Dense, Jagged, Values, call
from opdb.runtime.dtypes import DTYPES, FLOATS, category, widest
from opdb.samples.jagged import LAYOUTS, LENGTHS, SPELLINGS, dim_of, jagged, jagged_axes, small_jagged
from opdb.samples.numbers import SUMMED_VALUES, VALUES

ONE_DIM = axis(
    "dim",
    "ragged",
    "last",
    *(option(role, ..., MINOR) for role in ("first", "middle")),
    fragile("batch", ..., MINOR),
    key=True,
)
ONE_DIM_OR_NONE = ONE_DIM.plus(option("none"))
SEVERAL_DIMS = ONE_DIM_OR_NONE.plus(
    *(
        option(roles, ..., MINOR)
        for roles in ("batch+ragged", "last+first", "batch+last+ragged", "all", "listed-ragged")
    ),
    *map(once, ("ragged+last", "batch+last")),
)
KEEPDIM = axis("keepdim", None, False, True)
RESULT_DTYPES = axis("result", "absent", fragile("wider"), fragile("float32", ..., MINOR), key=True)


def _dims(operand: Jagged, p: Picks) -> int | tuple[int, ...] | None:
    """Return the `dim` argument for a pick such as "batch+ragged". The prefix "listed-" makes a tuple of one dim."""
    if p.dim in ("none", "all"):
        return None if p.dim == "none" else tuple(range(operand.ndim))
    dims = tuple(dim_of(operand, role, p.spelling) for role in p.dim.removeprefix("listed-").split("+"))
    return dims if len(dims) > 1 or p.dim.startswith("listed") else dims[0]


def _dtype_argument(p: Picks) -> dict[str, torch.dtype]:
    kind = getattr(p, "result", "absent")
    if kind == "absent":
        return {}
    require(kind == "wider" or category(p.dtype) != "complex")
    wider = widest(p.dtype) if category(p.dtype) in ("float", "complex") else torch.int32
    return {"dtype": wider if kind == "wider" else DTYPES[kind]}


def _pads_hugely(operand: Jagged, dtype: torch.dtype) -> bool:
    """Return whether PyTorch would pad the operand to over 64 MB in order to reduce it.

    Without a cached longest length, it pads every component to the length of all of them together.
    """
    ragged = operand.ragged
    padded = len(ragged.lengths) * ragged.offsets[-1] * math.prod(operand.regular)
    return ragged.cache in ("none", "min") and padded * dtype.itemsize > 64 << 20


def reduction(
    dims: Axis, numbers: Axis = VALUES, values: Values = Values(), *, dtype: bool = False, identity: bool = True
) -> Family:
    """Return the family for a reduction over `dims`.

    `numbers` is the axis of kinds of values, and `values` limits their range. `dtype` says that the op takes `dtype=`.
    `identity` says that reducing no elements is defined, as it is for a sum and isn't for a maximum.
    """

    @family("reduce", *jagged_axes(), numbers, dims, SPELLINGS, KEEPDIM, *[RESULT_DTYPES] * dtype)
    def make(p: Picks) -> Call:
        operand = jagged(p, values=values)
        dim = _dims(operand, p)
        require(dim is not None or p.keepdim is None)
        kwargs: dict[str, Any] = {name: v for name, v in {"dim": dim, "keepdim": p.keepdim}.items() if v is not None}
        reduced = {each % operand.ndim for each in (dim if isinstance(dim, tuple) else [dim or 0])}
        is_full = dim is None or len(reduced) == operand.ndim
        lengths = operand.ragged.lengths
        is_across = is_full or {0, operand.ragged_dim} <= reduced
        is_ragged = not is_across and operand.ragged_dim in reduced
        reduces_nothing = (is_across and not any(lengths)) or (is_ragged and 0 in lengths)
        labels = {
            "reduces-all": is_full,
            "reduces-across": is_across,
            "reduces-ragged": is_ragged,
            "reduces-nothing": reduces_nothing,
            "reduces-before-ragged": dim is not None and any(0 < each < operand.ragged_dim for each in reduced),
            MAY_REFUSE: reduces_nothing and not identity,
        }
        return Call(
            (operand,),
            kwargs | _dtype_argument(p),
            labels=tuple(name for name, on in labels.items() if on),
            stand_ins=({"cache": "both"}, {"shape": "3d"}) if is_ragged and _pads_hugely(operand, p.dtype) else (),
        )

    return make


# Factors are near 1, so that the product of a few thousand neither overflows nor vanishes, in any order.
FACTORS = Values(domain=(0.9, 1.1))
FACTOR_VALUES = VALUES.only("ordinary", "negative", "zeros", "nan", "inf").plus(
    fragile("extreme", ..., *VALUES.find("extreme").traits, dtypes=("uint8", "int8", "int16", "int32", "int64"))  # type: ignore[union-attr]
)

BAD_DIMS = invalid("invalid", {"dim-too-large": call(small_jagged(), 3), "dim-too-small": call(small_jagged(), -4)})


_SCORES = VALUES.plus(aimed("masked", ..., SPECIAL, dtypes=FLOATS))


@family("softmax", *jagged_axes(), _SCORES, ONE_DIM.without("batch"), SPELLINGS, RESULT_DTYPES)
def softmax(p: Picks) -> Call:
    operand = jagged(p)
    return call(operand, dim_of(operand, p.dim, p.spelling), **_dtype_argument(p))


BAD_SOFTMAX = invalid(
    "invalid", {**{o.label: o.value for o in BAD_DIMS.axes[0].options}, "batch-dim": call(small_jagged(), 0)}
)

# A variance squares its inputs, so the "big" values are left out, as the largest floats already are.
_NORMALIZED_VALUES = SUMMED_VALUES.without("big")
_SPANS = axis("over", "last", "regular", fragile("ragged"), key=True)


def normalization(*parameters: str) -> Family:
    """Return the family for a normalization whose optional tensors have these names, such as "weight" and "bias"."""
    present = [axis(name, False, True) for name in parameters]

    @family("normalize", *jagged_axes(), _NORMALIZED_VALUES, _SPANS, *present, axis("eps", None, 0.5))
    def make(p: Picks) -> Call:
        operand = jagged(p)
        trailing = operand.shape_with(-1)[operand.ragged_dim :]
        shape = trailing[-1:] if p.over == "last" else trailing
        require(shape or p.over == "ragged")
        require(len(shape) > 1 or p.over != "regular")
        kwargs: dict[str, Any] = {name: Dense(shape, values=ORDINARY) for name in parameters if getattr(p, name)}
        # -1 stands for the ragged size, which only the built tensor knows.
        sizes = [-1, *shape] if p.over == "ragged" else list(shape)
        return call(operand, sizes, **kwargs, **({} if p.eps is None else {"eps": p.eps}))

    return make


# The family for an op that also returns its statistics. It has one for each row of the buffer, so the buffer may have
# no unused rows.
with_statistics = replace(
    normalization(),
    axes=(
        *jagged_axes(lengths=LENGTHS.only("short", "around-64", "batch-1"), layouts=LAYOUTS.only("contiguous")),
        VALUES.only("ordinary"),
        *normalization().axes[-2:],
    ),
)

BAD_NORMALIZATION = invalid(
    "invalid",
    {
        "other-width": call(small_jagged(), [5]),
        "weight-other-width": call(small_jagged(), [4], Dense((5,))),
        "like-the-buffer": call(small_jagged(), [6, 4]),
    },
)
