"""Chooses the samples of the `sharded` check, which calls an op on DTensors.

DTensor has a rule for each overload and variant, which looks at the placements and hardly at anything else. So these
samples vary those, on lists of two small tensors. `levels.STEPS` says which of the functions below a level uses.
"""

from collections.abc import Iterator, Sequence
from hashlib import sha256
from itertools import islice

from opdb.checks.chooser import Chooser, Labels
from opdb.checks.sharded import ALIKE, SECONDS
from opdb.model.families import Family, check_labels
from opdb.model.op import Sharding
from opdb.model.sample import Sample

# Two ranks share the first tensor evenly, and the second unevenly, along either dim.
_USUAL = {"sizes": "4x6_5x3", "steps": "3"}
# One rank gets nothing of the first tensor, and the second has no dim to shard.
_TINY = {"sizes": "1x3_s"}
# The axes that pick how the tensors lie in memory. Each rank's shard is a new, contiguous tensor.
_NO_ARGUMENTS = ("layout", "align", "mix", "other", "odd")

Way = tuple[str, str, Labels]  # the placement, that of the second operand, and the family's picks


def _sharding(chooser: Chooser) -> Sharding:
    assert chooser.op.coverage.sharding is not None
    return chooser.op.coverage.sharding


def _calls(chooser: Chooser) -> list[tuple[Family, str]]:
    """Return each family that is tried on DTensors, with each variant."""
    families = (each for each in chooser.families if each.name in _sharding(chooser).families)
    return [(family, variant.label) for family in families for variant in chooser.check_axes[0].options]


def _samples(chooser: Chooser, family: Family, variant: str, ways: Sequence[Way]) -> list[Sample]:
    """Return a sample for each of the `ways` that fits the family."""
    made = (
        chooser.sample(family, {**picks, **check_labels(variant=variant, placement=first, second=second)}, _USUAL)
        for first, second, picks in ways
    )
    return [each for each in made if each is not None]


def _in_every_call(chooser: Chooser, ways: Sequence[Way]) -> Iterator[Sample]:
    for family, variant in _calls(chooser):
        yield from _samples(chooser, family, variant, ways)


def _every_way(chooser: Chooser) -> list[Way]:
    placements = [each.label for each in chooser.check_axes[1].options]
    return [
        *((each, ALIKE, {}) for each in placements),
        *((each, ALIKE, _TINY) for each in ("sharded", "grid-strided")),
        *((first, second, {}) for first in ("sharded", "replicated", "partial", "grid-hybrid") for second in SECONDS),
    ]


def simplest(chooser: Chooser) -> Iterator[Sample]:
    yield from islice(sharded_and_partial(chooser), 1)


def sharded_and_partial(chooser: Chooser) -> Iterator[Sample]:
    """Yield each call on shards, and with a partial first or second operand, which only a linear op may leave so.

    One list holds both kinds. But most in-place calls refuse a partial tensor, so they also get a list without one.
    """
    for family, variant in _calls(chooser):
        writes = variant == "inplace" or _sharding(chooser).steps_parameters
        ways: list[Way] = [("sharded", ALIKE, {}), ("mixed-partial", ALIKE, {}), ("sharded", "partial", {})]
        yield from _samples(chooser, family, variant, ways if writes else ways[1:])


def in_turns(chooser: Chooser) -> Iterator[Sample]:
    """Yield one further sample of each family. Which one follows from the op's name, so the ops share them out."""
    by_family: dict[str, list[Sample]] = {}
    for sample in every_placement(chooser):
        by_family.setdefault(sample.family, []).append(sample)
    for samples in by_family.values():
        yield min(samples, key=lambda each: sha256(f"{chooser.op.name} {each.name}".encode()).digest())


def with_arguments(chooser: Chooser) -> Iterator[Sample]:
    """Yield the calls with each argument that changes what the ranks have to tell each other."""
    ways: list[Way] = [
        (placement, ALIKE, {**picks, **sizes})
        for picks in _sharding(chooser).arguments
        for placement, sizes in (("sharded", _TINY), ("mixed", {}), ("grid-partial", {}))
    ]
    yield from _in_every_call(chooser, ways)


def with_every_option_on(chooser: Chooser) -> Iterator[Sample]:
    """Yield an optimizer's calls with the second option of every argument, which brings in further foreach ops."""
    for family, variant in _calls(chooser) if _sharding(chooser).steps_parameters else ():
        picks = {name: label for name, label in chooser.row(family, 1).items() if name not in _NO_ARGUMENTS}
        labels = check_labels(variant=variant, placement="mixed")
        yield from filter(None, [chooser.sample(family, labels, {**picks, **_USUAL})])


def every_placement_if_thorough(chooser: Chooser) -> Iterator[Sample]:
    yield from every_placement(chooser) if _sharding(chooser).thorough else ()


def every_placement(chooser: Chooser) -> Iterator[Sample]:
    yield from _in_every_call(chooser, _every_way(chooser))
