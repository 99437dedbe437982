"""The options of the `compile` check that change how a call's arguments reach the op, and what each of them runs."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from opdb.checks import compile_numbers, compile_views
from opdb.model.families import Axis, Option, Rewrite, aimed, axis, require
from opdb.model.op import Function, Op
from opdb.model.recipes import Call, by_argument
from opdb.model.sample import Sample
from opdb.tensors.arguments import found_in

# The options of the `operands` axis that make views of tensors which the graph then writes. Each has the width of the
# base's integers, as a multiple of the operand's. None keeps the dtype.
VIEWS = {"view": None, "view-of-bits": 1, "view-of-narrower": 0.5, "view-of-wider": 2}
TENSORS, ITEMS, POSITIONAL_ITEMS = NUMBERS = "tensors", "items", "positional-items"
_FROM_TENSOR = "from-tensor="  # starts the tag of each argument whose numbers come in tensors


class Staging(NamedTuple):
    """Three functions that together make the plain call, of which only the second is traced."""

    before: Function  # takes the args, the kwargs and `setting`, and returns the graph's inputs
    setting: Any
    traced: Function  # takes the op's function and those inputs
    after: Function | None = None  # takes the inputs and what the graph returned, and returns the op's result


def view_options(op: Op) -> list[Option]:
    """Return the options in `VIEWS`. A result that is itself a view may start where no wider element does."""
    return [aimed(label) for label, width in VIEWS.items() if width != 2 or op.judging.aliasing == "fresh"]


def _with_numbers_tagged(call: Call, *, integers: bool, keywords: bool) -> Call:
    """Return `call` with a tag for each argument whose numbers come in tensors, and for the types of those."""
    tags = []
    for key, argument in by_argument(call.args, call.kwargs):
        types = {type(each) for each in found_in(argument, (int, float))} - {bool}
        if (float in types or (types and integers)) and (keywords or isinstance(key, int)):
            tags += [f"{_FROM_TENSOR}{key}", *sorted(f"{each.__name__}-from-tensor" for each in types)]
    require(tags)
    return replace(call, labels=(*call.labels, *dict.fromkeys(tags)))


def _with_positional_numbers_tagged(call: Call, *, integers: bool) -> Call:
    """As `_with_numbers_tagged`, for a call that also has a number by keyword, which stays a Python number."""
    tagged = _with_numbers_tagged(call, integers=integers, keywords=False)
    require(tagged.labels != _with_numbers_tagged(call, integers=integers, keywords=True).labels)
    return tagged


def numbers_axis(op: Op) -> Axis:
    """Return the axis of how numbers reach the graph. Only a pointwise op's ints count: others' are dims and sizes."""
    every = Rewrite(partial(_with_numbers_tagged, integers=op.pointwise, keywords=True))
    positional = Rewrite(partial(_with_positional_numbers_tagged, integers=op.pointwise))
    return axis("numbers", "python", aimed(TENSORS, every), aimed(ITEMS, every), aimed(POSITIONAL_ITEMS, positional))


def staging_of(sample: Sample) -> Staging | None:
    """Return how the sample's arguments reach the op, or None if they are simply the graph's inputs."""
    operands, numbers = sample.check_picks["operands"], sample.check_picks["numbers"]
    if operands in VIEWS:
        views = compile_views
        return Staging(views.as_bases, VIEWS[operands], views.call_on_views, views.with_writes_undone)
    if numbers not in NUMBERS:
        return None
    keys = [
        key for key, _ in by_argument(sample.call.args, sample.call.kwargs) if f"{_FROM_TENSOR}{key}" in sample.tags
    ]
    traced = compile_numbers.call_with_tensors if numbers == TENSORS else compile_numbers.call_with_items
    return Staging(compile_numbers.as_tensors, keys, traced)
