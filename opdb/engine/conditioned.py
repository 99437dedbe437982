"""Chooses the samples of the `conditions` check, which calls an op under autocast, with threads and so on.

Few conditions interact with sizes or values, but any may interact with the op's arguments. So these samples vary the
arguments most. `levels.STEPS` says which of the functions below a level uses.
"""

from collections.abc import Iterator
from itertools import islice

from opdb.checks.chooser import Chooser, Labels
from opdb.checks.conditions import (
    BY_LABEL,
    EXPLICIT_DEFAULTS,
    NONDETERMINISTIC,
    SECOND_CALL,
    THREADS,
    TWO_DEVICES,
    left_to_default,
)
from opdb.model.families import Family, check_labels, label_of
from opdb.model.op import Accuracy
from opdb.model.sample import Sample

# Torch splits an op among threads from 32,768 elements on.
_FOR_THREADS = {"sizes": "3_70001_5", "lengths": "700_3_400", "shape": "wide", "cache": "both"}


def _needed_picks(family: Family, condition: str) -> Labels:
    """Return the picks that the operands need for this condition to test anything."""
    # Reverse the sizes, so that there are as many tensors, rows and elements as in the first call, but they are divided
    # differently.
    if condition == SECOND_CALL:
        firsts = ((each.name, each.options[0].value) for each in family.axes if each.free in ("ints", "shapes"))
        return {name: label_of(sizes[::-1]) for name, sizes in firsts}
    return {"mix": "cpu-last"} if condition == TWO_DEVICES else {}


def _conditions(chooser: Chooser) -> list[str]:
    """Return the labels of the conditions that apply to the case."""
    return [each.label for each in chooser.check_axes[-1].usable(chooser.dtype, chooser.check.without)]


def _ways_to_call(chooser: Chooser, condition: str) -> list[Labels]:
    """Return picks for each variant, with and without gradients, that the condition can be tried with."""
    variants, grads = (each.options for each in chooser.check_axes[:2])
    return [
        check_labels(variant=variant.label, grad=grad.label, condition=condition)
        for variant in variants
        for grad in grads
        if grad.label in BY_LABEL[condition].grads and (grad.label == "none" or variant.label == "functional")
    ]


def _is_worth_running(chooser: Chooser, sample: Sample | None) -> bool:
    """Whether there is a sample and, if it is to spell out default arguments, whether its call omits any."""
    if sample is None or sample.check_picks["condition"] != EXPLICIT_DEFAULTS:
        return sample is not None
    return bool(left_to_default(chooser.op, sample.call))


def once_each(chooser: Chooser) -> Iterator[Sample | None]:
    """Yield one sample for each condition: the simplest call of the first family that has one for it."""
    for condition in _conditions(chooser):
        preferred = dict(BY_LABEL[condition].preferred)
        made = (
            chooser.sample(family, {**_needed_picks(family, condition), **way}, preferred)
            for way in _ways_to_call(chooser, condition)
            for family in chooser.families
        )
        yield next((each for each in made if _is_worth_running(chooser, each)), None)


def in_every_overload(chooser: Chooser) -> Iterator[Sample | None]:
    """Yield each family's simplest call under each condition, and a call large enough for threads to share."""
    for family in chooser.families:
        for condition in _conditions(chooser):
            for way in _ways_to_call(chooser, condition):
                sample = chooser.sample(family, {**_needed_picks(family, condition), **way})
                yield sample if _is_worth_running(chooser, sample) else None
        is_cheap = not any(each.name == "lengths" and not each.lists("around-1024") for each in family.axes)
        if is_cheap and THREADS in _conditions(chooser):
            values = {"values": "heavy-ends"} if chooser.op.accuracy is Accuracy.REDUCTION else {}
            yield chooser.sample(family, check_labels(condition=THREADS), {**_FOR_THREADS, **values})


def varied(chooser: Chooser, count: int) -> Iterator[Sample | None]:
    """Yield samples that try each condition with each argument that picks a code path, and with `count` more options.

    Each condition gets different further options.
    """
    others = list(chooser.ways())
    for number, condition in enumerate(_conditions(chooser)):
        ways = _ways_to_call(chooser, condition)
        if not ways:
            continue
        rows = [(family, picks, row) for family in chooser.families for picks, row in chooser.argument_rows(family)]
        rotated = others[number * count % len(others) :] + others if others else []
        # The other checks turn deterministic algorithms on, but users run without them. So that condition is tried with
        # every option.
        rows += islice(rotated, len(others) if condition == NONDETERMINISTIC else count)
        for turn, (family, picks, row) in enumerate(rows, number):
            sample = chooser.sample(
                family, {**_needed_picks(family, condition), **picks, **ways[turn % len(ways)]}, row
            )
            yield sample if _is_worth_running(chooser, sample) else None
