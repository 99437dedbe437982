"""The samples of the `conditions` check. Few conditions have to do with sizes or values, but any with the arguments."""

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


def _picks(family: Family, condition: str) -> Labels:
    """What the condition needs of the operands."""
    if condition == SECOND_CALL:  # as many tensors, rows and elements as in the first call, but otherwise divided
        firsts = ((each.name, each.options[0].value) for each in family.axes if each.free in ("ints", "shapes"))
        return {name: label_of(sizes[::-1]) for name, sizes in firsts}
    return {"mix": "cpu-last"} if condition == TWO_DEVICES else {}


def _conditions(chooser: Chooser) -> list[str]:
    return [each.label for each in chooser.check_axes[-1].usable(chooser.dtype, chooser.check.without)]


def _ways_to_call(chooser: Chooser, condition: str) -> list[Labels]:
    variants, grads = (each.options for each in chooser.check_axes[:2])
    return [
        check_labels(variant=variant.label, grad=grad.label, condition=condition)
        for variant in variants
        for grad in grads
        if grad.label in BY_LABEL[condition].grads and (grad.label == "none" or variant.label == "functional")
    ]


def _has_a_point(chooser: Chooser, sample: Sample | None) -> bool:
    if sample is None or sample.check_picks["condition"] != EXPLICIT_DEFAULTS:
        return sample is not None
    return bool(left_to_default(chooser.op, sample.call))


def once_each(chooser: Chooser) -> Iterator[Sample | None]:
    """Each condition on the simplest call, and on the next family's where the first has none."""
    for condition in _conditions(chooser):
        preferred = dict(BY_LABEL[condition].preferred)
        made = (
            chooser.sample(family, {**_picks(family, condition), **way}, preferred)
            for way in _ways_to_call(chooser, condition)
            for family in chooser.families
        )
        yield next((each for each in made if _has_a_point(chooser, each)), None)


def in_every_overload(chooser: Chooser) -> Iterator[Sample | None]:
    for family in chooser.families:
        for condition in _conditions(chooser):
            for way in _ways_to_call(chooser, condition):
                sample = chooser.sample(family, {**_picks(family, condition), **way})
                yield sample if _has_a_point(chooser, sample) else None
        is_cheap = not any(each.name == "lengths" and not each.lists("around-1024") for each in family.axes)
        if is_cheap and THREADS in _conditions(chooser):
            values = {"values": "heavy-ends"} if chooser.op.accuracy is Accuracy.REDUCTION else {}
            yield chooser.sample(family, check_labels(condition=THREADS), {**_FOR_THREADS, **values})


def varied(chooser: Chooser, count: int) -> Iterator[Sample | None]:
    """With each of the arguments, and `count` further options: other ones under each condition."""
    others = list(chooser.ways())
    for number, condition in enumerate(_conditions(chooser)):
        ways = _ways_to_call(chooser, condition)
        if not ways:
            continue
        rows = [(family, picks, row) for family in chooser.families for picks, row in chooser.argument_rows(family)]
        rotated = others[number * count % len(others) :] + others if others else []
        # Users run without deterministic algorithms, so that meets every option.
        rows += islice(rotated, len(others) if condition == NONDETERMINISTIC else count)
        for turn, (family, picks, row) in enumerate(rows, number):
            sample = chooser.sample(family, {**_picks(family, condition), **picks, **ways[turn % len(ways)]}, row)
            yield sample if _has_a_point(chooser, sample) else None
