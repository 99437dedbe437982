"""Sample families for ops that make a tensor like a jagged one, and for dropout."""

from dataclasses import replace
from typing import Any

import torch

from opdb.model.families import ONCE, Axis, Family, Picks, axis, family, fragile, invalid, option, require
from opdb.model.recipes import NOT_RANDOM, ORDINARY, Call, call
from opdb.runtime.dtypes import DTYPES
from opdb.samples.jagged import jagged, small_jagged
from opdb.samples.jagged_copying import FILLS, FORMATS, format_argument
from opdb.samples.jagged_movement import FEW_LENGTHS, mismatches, moved_axes
from opdb.samples.jagged_pointwise import NO_ARGUMENTS, arguments

_RESULTS = axis("result", "absent", "float64", "bfloat16", "int32", "bool")
_FLOAT_RESULTS = _RESULTS.only("absent", "float64", "bfloat16")
_LAYOUT_ARGUMENTS = axis("named_layout", option("absent", {}), option("jagged", {"layout": torch.jagged}))

# The mean and variance of a few hundred random numbers say little. About 100,000 fix the mean to within a hundredth of
# the range.
_DRAWS = FEW_LENGTHS.plus(option("many-draws", (2500, 900, 4100, 1500), ONCE))


def _result_argument(p: Picks) -> dict[str, Any]:
    return {} if p.result == "absent" else {"dtype": DTYPES[p.result]}


def _options(p: Picks) -> dict[str, Any]:
    return _result_argument(p) | format_argument(p) | p.named_layout


@family("like", *moved_axes(), _RESULTS, FORMATS, _LAYOUT_ARGUMENTS)
def like(p: Picks) -> Call:
    return call(jagged(p), **_options(p))


@family("like", *moved_axes(), FILLS, _FLOAT_RESULTS, FORMATS, _LAYOUT_ARGUMENTS)
def full_like(p: Picks) -> Call:
    require(p.result == "absent" or not p.dtype.is_complex)
    return call(jagged(p), p.scalar(p.dtype), **_options(p))


@family("new", *moved_axes(), _RESULTS, axis("size", option("zero-dim", ()), fragile("matrix", (2, 3))))
def new(p: Picks) -> Call:
    return call(jagged(p), p.size, **_result_argument(p))


def _random_like(rest: Axis) -> Family:
    """Return the family for a random factory, whose further positional arguments are the options of `rest`."""

    @family("like", *moved_axes(lengths=_DRAWS), rest, _FLOAT_RESULTS, FORMATS)
    def make(p: Picks) -> Call:
        made = call(jagged(p), *p.args.args, **_result_argument(p), **format_argument(p))
        return replace(made, labels=p.args.labels)

    return make


random_like = _random_like(NO_ARGUMENTS)
_ONE_VALUE = Call((5, 6), labels=(NOT_RANDOM,))
randint_like = _random_like(arguments(high=call(7), low_high=call(3, 100), two_values=call(0, 2), one_value=_ONE_VALUE))
BAD_RANDINT = invalid("invalid", {"empty-range": call(small_jagged(), 3, 3), "no-range": call(small_jagged(), 0)})

_CHANCES = axis("p", 0.3, 0.9, 0.0, 1.0)


@family("drop", *moved_axes(lengths=_DRAWS), _CHANCES, axis("training", True, False))
def dropout(p: Picks) -> Call:
    # Only the large sample can show a wrong rate, so it mustn't be spent on a call that drops all or nothing.
    require(sum(p.lengths) < 5000 or (p.training and 0 < p.p < 1))
    operand = jagged(p, values=ORDINARY)  # no ordinary value is 0, so a 0 was dropped
    return Call((operand, p.p, p.training), labels=(NOT_RANDOM,) * (not p.training or p.p in (0, 1)))


BAD_DROPOUT = invalid(
    "invalid", {"negative-p": call(small_jagged(), -0.1, True), "p-above-one": call(small_jagged(), 1.1, True)}
)


@family("masked", *moved_axes(), axis("scale", 1.25, 0.0))
def dropout_backward(p: Picks) -> Call:
    gradient = jagged(p)
    return call(gradient, replace(gradient, dtype="bool"), p.scale)


BAD_DROPOUT_BACKWARD = invalid("invalid", mismatches(lambda x, mask: call(x, replace(mask, dtype="bool"), 2.0)))
