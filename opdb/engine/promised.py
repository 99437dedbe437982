"""Chooses the samples of the conditions that spell a call in another way, or that test a promise other than its result.

Those depend on which arguments a call has, and hardly on its sizes or values. So the samples are one small call for
each form that the arguments can take. `levels.STEPS` says which of the functions below a level uses.
"""

from collections.abc import Iterator

from opdb.checks.chooser import Chooser, Labels
from opdb.checks.conditions import (
    BY_LABEL,
    CONJUGATE_BIT,
    NEGATIVE_BIT,
    NO_DIM_KEPT,
    SPELLINGS_AND_PROMISES,
    has_effect,
)
from opdb.checks.trial import Trial
from opdb.model.families import LARGE, Family, check_labels
from opdb.model.op import Accuracy
from opdb.model.recipes import Dense, by_argument
from opdb.model.sample import Sample

# Picks that bring in the 0-dim tensors, each where a family has such an axis.
_ZERO_DIM_OPERANDS = ({"other": "zero-dim"}, {"lr": "tensor", "grad_scale": "3", "found_inf": "0"}, {"found_inf": "1"})
# The axes that choose what a cast or a copy converts from and to.
_CONVERTING = ("source", "other_dtype", "result")
_ANY_CONDITION = "function-mode"  # it goes with every call, so the picks can be found before the condition is chosen
_ROWS = 4  # no axis of arguments needs more to show each of its forms


def _plain(chooser: Chooser, family: Family, variant: str, picks: Labels, preferred: Labels) -> Sample | None:
    return chooser.sample(family, {**picks, **check_labels(variant=variant, condition=_ANY_CONDITION)}, preferred)


def _variants(chooser: Chooser) -> list[str]:
    return [each.label for each in chooser.check_axes[0].options]


def _under(chooser: Chooser, family: Family, plain: Sample | None, conditions: list[str]) -> Iterator[Sample]:
    """Yield the call under each of these conditions that changes or tests anything about it."""
    if plain is None:
        return
    for label in conditions:
        if has_effect(BY_LABEL[label], Trial(chooser.op, plain), chooser.check_axes):
            yield from filter(None, [chooser.exactly(family, plain.picks | check_labels(condition=label))])


def _conditions(chooser: Chooser) -> list[str]:
    return [each.label for each in chooser.check_axes[-1].options if each.label in SPELLINGS_AND_PROMISES]


def on_the_simplest_call(chooser: Chooser) -> Iterator[Sample]:
    """Yield the op's simplest call under each of the conditions."""
    for family in chooser.families[:1]:
        yield from _under(chooser, family, _plain(chooser, family, _variants(chooser)[0], {}, {}), _conditions(chooser))


def _form(family: Family, sample: Sample) -> tuple[object, ...]:
    """Return what tells a call's spelling from another's: its arguments' places and types, and its code path."""
    arguments = by_argument(sample.call.args, sample.call.kwargs)
    types = ((key, type(each), isinstance(each, Dense) and each.shape == ()) for key, each in arguments)
    return *types, *(sample.picks[each.name] for each in family.axes if each.name == "dim")


def _each_form(chooser: Chooser, family: Family, variant: str) -> Iterator[Sample]:
    """Yield one call for each form of the family's arguments. The operands stay the simplest that go with it."""
    names = {each.name for each in family.axes}
    wanted = [{name: label for name, label in picks.items() if name in names} for picks in _ZERO_DIM_OPERANDS]
    rows: list[tuple[Labels, Labels]] = [({}, chooser.row(family, number)) for number in range(_ROWS)]
    if "sizes" not in names or "other" not in names:  # in an op on lists, that pick makes every tensor 0-dim
        rows += [(picks, {}) for picks in wanted if picks]
    seen = set()
    for picks, preferred in rows:
        of_arguments = {name: label for name, label in preferred.items() if name not in ("shape", "layout", "align")}
        sample = _plain(chooser, family, variant, picks, of_arguments)
        if sample is not None and (form := (_form(family, sample), *picks.values())) not in seen:
            seen.add(form)
            yield sample


def in_every_form(chooser: Chooser) -> Iterator[Sample]:
    """Yield each overload and variant under each condition, each form of its arguments respelt, and each cast."""
    conditions = _conditions(chooser)
    spellings = [each for each in conditions if BY_LABEL[each].respell is not None]
    bits = [each for each in conditions if each in (CONJUGATE_BIT, NEGATIVE_BIT)]
    is_exact = chooser.op.accuracy is Accuracy.EXACT
    for family in chooser.families:
        for variant in _variants(chooser):
            yield from _under(chooser, family, _plain(chooser, family, variant, {}, {}), conditions)
            if any(each.name == "dim" and each.lists("none") for each in family.axes):
                whole = _plain(chooser, family, variant, {"dim": "none"}, {})
                yield from _under(chooser, family, whole, [each for each in conditions if each in (NO_DIM_KEPT, *bits)])
            for plain in _each_form(chooser, family, variant):
                yield from _under(chooser, family, plain, spellings)
            for axis in (each for each in family.axes if is_exact and each.name in _CONVERTING):
                for option in axis.usable(chooser.dtype, {LARGE}):
                    plain_cast = _plain(chooser, family, variant, {axis.name: option.label}, {})
                    yield from _under(chooser, family, plain_cast, bits)
