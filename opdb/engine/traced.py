"""The kinds of samples that the `meta` and `compile` checks can get. `levels` says which of them a level runs."""

from collections.abc import Iterator

from opdb.checks.chooser import Chooser, Labels, distinct
from opdb.model.families import Family, check_labels
from opdb.model.sample import Sample

Found = Iterator[Sample | None]  # None: the op has no such sample


def first(chooser: Chooser, *alternatives: Labels, row: int = 0) -> Sample | None:
    """From the first family that can make one of these sets of picks on the check's axes."""
    made = (
        chooser.sample(family, check_labels(**picks), chooser.row(family, row))
        for picks in alternatives
        for family in chooser.families
    )
    return next(distinct(made), None)


def in_every_variant(chooser: Chooser, family: Family, **picks: str) -> Found:
    return (chooser.sample(family, check_labels(variant=each, **picks)) for each in chooser.op.variants)


def essential_graphs(chooser: Chooser, compiler: str) -> Found:
    """Every overload in every variant, gradients, and an operand that depends on the target."""
    for family in chooser.families:
        yield from in_every_variant(chooser, family, compiler=compiler)
    yield first(chooser, {"grad": "all", "compiler": compiler}, row=1)
    yield first(chooser, {"operands": "from-target", "variant": "inplace", "compiler": compiler})
    yield first(chooser, {"operands": "built", "variant": "inplace", "compiler": compiler})


def varied_graphs(chooser: Chooser, turns: list[Labels]) -> Iterator[Sample]:
    """They reach every option in the end, and take turns with the given picks on the check's axes."""
    return distinct(
        chooser.sample(family, {**picks, **check_labels(**turns[number % len(turns)])}, preferred)
        or chooser.sample(family, picks, preferred)
        for number, (family, picks, preferred) in enumerate(chooser.ways())
    )


def symbolic_view(chooser: Chooser, family: Family) -> Sample | None:
    views = {each.name: "view" for each in family.axes if each.find("view")}
    return chooser.sample(family, check_labels(tensors="symbolic"), {**chooser.row(family, 1), **views})


def varied_without_data(chooser: Chooser, tensors: str) -> Iterator[Sample]:
    """They reach every option in the end, on meta, fake or symbolic tensors."""
    variants = chooser.op.variants
    return distinct(
        chooser.sample(
            family,
            {**picks, **check_labels(tensors=tensors)},
            {**preferred, **check_labels(variant=variants[number % len(variants)])},
        )
        for number, (family, picks, preferred) in enumerate(chooser.ways())
    )
