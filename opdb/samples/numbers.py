"""Axes of numbers: what fills the tensors, Python scalars, and the dtype of a second operand."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch

from opdb.model.families import HELD_TO_TRUTH, SPECIAL, Picks, aimed, axis, fragile, once, option
from opdb.model.recipes import Values
from opdb.runtime.dtypes import DTYPES, FLOATS, INEXACT, INTEGRAL, category, dtype_name, is_inexact

Scalar = bool | int | float | complex

# Domains that keep clear of a function's poles.
POSITIVE, UNIT, PROBABILITY, ABOVE_ONE = (0.1, 6.0), (-0.95, 0.95), (0.05, 0.95), (1.1, 6.0)

_NUMBERS = tuple(name for name in DTYPES if name != "bool")
_SIGNED = tuple(name for name in _NUMBERS if name != "uint8")

# These expose a step that is done in float16: its value leaves the range of float16, though the result doesn't.
NARROW_RANGE_KINDS = ("near-max", "above-root", "below-root")

# Values on which a long sum drifts, or a norm leaves the dtype's range on the way. `opdb.ops.scale` asks for them.
DRIFTING = tuple(aimed(kind, ..., SPECIAL, HELD_TO_TRUTH, dtypes=INEXACT) for kind in ("equal", "rising"))
OUT_OF_RANGE = tuple(
    aimed(kind, ..., SPECIAL, HELD_TO_TRUTH, dtypes=INEXACT)
    for kind in ("squares-overflow", "squares-underflow", "norm-overflows")
)

# The kinds of values that fill a tensor. `opdb.tensors.values` draws each of them.
VALUES = axis(
    "values",
    "ordinary",
    option("ties", dtypes=_NUMBERS),
    option("negative", ..., SPECIAL, dtypes=_SIGNED),
    option("zeros", ..., SPECIAL),
    fragile("nan", ..., SPECIAL, dtypes=INEXACT),
    fragile("inf", ..., SPECIAL, dtypes=INEXACT),
    option("subnormal", ..., SPECIAL, dtypes=FLOATS),
    fragile("extreme", ..., SPECIAL, dtypes=_NUMBERS),
    option("big", ..., SPECIAL, dtypes=_NUMBERS),
    fragile("large", ..., SPECIAL, dtypes=_NUMBERS),
    fragile("offset", ..., SPECIAL, dtypes=INEXACT),
    *(aimed(kind, ..., SPECIAL, dtypes=("float16",)) for kind in NARROW_RANGE_KINDS),
    aimed("heavy-ends", ..., SPECIAL, dtypes=("float32",)),
    *DRIFTING,
    *OUT_OF_RANGE,
    key=True,
)
# Whether a sum of the largest floats overflows depends on the order of its terms, so it has no one right answer.
SUMMED_VALUES = VALUES.without("extreme").plus(fragile("extreme", ..., SPECIAL, dtypes=INTEGRAL[1:]))
ORDINARY_VALUES = VALUES.only("ordinary", "ties")


def scaled(p: Picks, values: Values) -> Values:
    """Return the values for an operand that is multiplied by `alpha` and then added.

    The largest floats are left out, since whether they overflow depends on whether the kernel fuses the two steps.
    """
    return replace(values, kind="ordinary") if p.values == "extreme" and is_inexact(p.dtype) else values


_FITTING: dict[str, Scalar] = {"bool": True, "int": 3, "float": 1.7, "complex": 1.7 - 0.6j}


def fitting_scalar(dtype: torch.dtype) -> Scalar:
    """Return a scalar that doesn't promote `dtype`. A float one isn't exact in any narrower dtype."""
    return _FITTING[category(dtype)]


def is_special(scalar: Scalar) -> bool:
    """Return whether the scalar is huge, tiny or not finite, so that libraries may differ on it."""
    return not (scalar == 0 or 1e-3 < abs(scalar) < 1e3)


def constant(value: Scalar) -> Callable[[torch.dtype], Scalar]:
    """Return an option's value for a scalar that is the same in every dtype."""
    return lambda dtype: value


# Each option is a function of the sample's dtype.
SCALARS = axis(
    "scalar",
    option("fitting", fitting_scalar),
    option("int", constant(2), dtypes=_NUMBERS),
    option("negative", constant(-3), dtypes=_SIGNED),
    fragile("float", constant(-2.5)),
    once("bool", constant(True)),
    once("complex", constant(0.5 + 2j)),
    fragile("zero", lambda dtype: False if dtype == torch.bool else 0),
    once("one", constant(1)),
    once("beyond-float32", constant(2**24 + 1), SPECIAL, dtypes=("int32", "int64", "float64")),
    once("beyond-float64", constant(2**53 + 1), SPECIAL, dtypes=("int64",)),
    once("beyond-float16", constant(1e5), SPECIAL, dtypes=FLOATS),
    once("below-float16", constant(1e-8), SPECIAL, dtypes=FLOATS),
    once("nan", constant(math.nan), SPECIAL, dtypes=FLOATS),
    once("inf", constant(math.inf), SPECIAL, dtypes=FLOATS),
)


def other_dtype(dtype: torch.dtype, relation: str) -> str | None:
    """Return the name of a second operand's dtype, or None if it is `dtype` itself.

    `relation` is "same", "wider", "narrower" or a dtype's name.
    """
    if relation == "same":
        return None
    wider = {"bool": "int32", "int": "int64", "float": "float64", "complex": "complex128"}[category(dtype)]
    narrower = {"bool": "uint8", "int": "int8", "float": "float16", "complex": "complex64"}[category(dtype)]
    name = {"wider": wider, "narrower": narrower}.get(relation, relation)
    return None if name == dtype_name(dtype) else name


OTHER_DTYPE = axis("other_dtype", "same", *map(fragile, ("wider", "narrower", "float32", "int32", "bool", "complex64")))
