"""Works out which samples a case runs, from the op's families and the tables in `levels`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import lru_cache

from opdb.checks.base import Check
from opdb.checks.chooser import Chooser, distinct
from opdb.checks.compile_samples import followers
from opdb.engine import at_scale, corners, levels
from opdb.model.families import APART, FRAGILE, HUGE, LARGE, ONCE, RARE, Axis, Family, Option
from opdb.model.op import Op
from opdb.model.results import Settings
from opdb.model.sample import Sample
from opdb.model.tags import has_tags
from opdb.runtime.dtypes import DTYPES
from opdb.samples.covering import Covering, Strength


def families_for(op: Op, check: Check) -> list[Family]:
    """Return the op's families of invalid calls for the `errors` check, and its other families for any other check."""
    return [family for family in op.families if family.invalid == check.invalid]


def _fits(sample: Sample, family: Family, check: Check) -> bool:
    """Whether the family allows the sample's variant, and the check can run the sample."""
    return (
        family.variants is None or sample.check_picks.get("variant", "functional") in family.variants
    ) and check.accepts(sample)


def make_sample(
    family: Family, picked: Sequence[Option], check: Check, check_axes: Sequence[Axis], dtype: str, seed: int
) -> Sample | None:
    """Return the sample with the `picked` options, or None if they don't go together or the check can't run it."""
    sample = family.sample(picked, dtype, seed, check_axes)
    return sample if sample is not None and _fits(sample, family, check) else None


@lru_cache(maxsize=64)  # ops that share a family are neighbours in a run
def _cover(
    family: Family, check: Check, check_axes: tuple[Axis, ...], dtype: str, seed: int, strength: Strength
) -> list[Sample]:
    """Return few samples of one family that cover its options and the check's, singly or in pairs."""
    axes = (*family.axes, *check_axes)
    options = [axis.usable(dtype, check.without | {APART})[: 1 if axis.crossed else None] for axis in axes]
    if not all(options):
        return []

    def make(picked: Sequence[Option]) -> Sample | None:
        return make_sample(family, picked, check, check_axes, dtype, seed)

    covering = Covering(
        options,
        [index for index, axis in enumerate(axes) if axis.key],
        make,
        salt=f"{family.name} {check.name} {dtype}",  # so that each dtype and check meets other pairs
    )
    samples = []
    for sample in covering.rows(strength):
        lighter = (family.with_labels(sample.picks | picks, dtype, seed, check_axes) for picks in sample.call.stand_ins)
        samples += [sample, *filter(None, lighter)]
    simplest = [each[0] for each in options]
    for index, axis in enumerate(axes):
        apart = (each for each in axis.usable(dtype, check.without) if APART in each.traits)
        samples += filter(None, (make([*simplest[:index], each, *simplest[index + 1 :]]) for each in apart))
    for axis in (each for each in family.axes if each.crossed):
        crossed = (
            sample.picks | {axis.name: each.label}
            for number, sample in enumerate(samples)
            for each in (axis.options if LARGE in sample.traits else [axis.options[number % len(axis.options)]])
        )
        samples = list(filter(None, (family.with_labels(picks, dtype, seed, check_axes) for picks in crossed)))
    return samples


def _covering(op: Op, check: Check, dtype: str, seed: int, strength: Strength) -> list[Sample]:
    """Return the samples that cover all of the op's families, without those that its kernel doesn't take."""
    by_family = (_cover(each, check, check.axes(op), dtype, seed, strength) for each in families_for(op, check))
    return [each for samples in by_family for each in samples if op.takes(each)]


def _is_affordable(op: Op, sample: Sample, level: str) -> bool:
    """Whether `level` has the memory and the time for a sample that its `Depth` would otherwise include."""
    if level != levels.FULL:
        return not sample.call.stand_ins
    if HUGE not in sample.traits or not op.is_pytorchs or sample.call.elements < 10**7:
        return True
    # The largest tensors test a launcher that all foreach ops share, so the ops take turns at them.
    return levels.turn(op, 8) == 0 and (sample.call.elements < 10**8 or len(sample.call.args) == 1)


def _thinned(samples: list[Sample], op: Op, dtype: str, one_in: int) -> list[Sample]:
    """Return one sample in `one_in`, and the first of each family with each kind of values.

    Each dtype gets another third of the samples, and within that third the ops take turns.
    """
    firsts = set({(sample.family, sample.values): sample for sample in reversed(samples)}.values())
    shift = list(DTYPES).index(dtype) + 3 * levels.turn(op, 4)
    return [sample for index, sample in enumerate(samples) if sample in firsts or (index + shift) % one_in == 0]


def curated(op: Op, check: Check, dtype: str, level: str, seed: int) -> list[Sample]:
    """Return the samples that `level` runs in a case."""
    chooser = Chooser(op, check, dtype, seed)
    return list(distinct([*_usual(chooser, level), *at_scale.samples(chooser, level)]))


def _usual(chooser: Chooser, level: str) -> list[Sample]:
    """Return the samples of a case that follow from the tables in `levels`, and its corners."""
    op, check, dtype, seed = chooser.op, chooser.check, chooser.dtype, chooser.seed
    if check.name in levels.STEPS:
        chosen = distinct(each for step in levels.steps(op, check, dtype, level) for each in step.samples(chooser))
        if check.compiles:  # a graph is then called with other operands too
            chosen = distinct(each for sample in chosen for each in (sample, *followers(chooser, sample)))
        return list(chosen)
    depth = levels.depth(op, check, dtype, level)
    covering = _covering(op, check, dtype, seed, depth.strength)
    samples = [each for each in covering if each.traits.isdisjoint(depth.without) and _is_affordable(op, each, level)]
    if depth.one_in > 1 and not check.invalid:  # every invalid call is wrong in a way of its own
        samples = _thinned(samples, op, dtype, depth.one_in)
    return list(distinct([*samples, *(() if level == levels.QUICK else corners.in_corners(chooser))]))


def left_out(op: Op, check: Check, dtype: str, level: str, seed: int) -> dict[str, int]:
    """Count the level's samples that a user's kernel doesn't get, by the restriction that rules them out."""
    families = {family.name: family for family in op.families}
    if all(family.unrestricted() is family for family in op.families) or check.name in levels.STEPS:
        return {}
    whole = replace(op, families=tuple(family.unrestricted() for family in op.families))
    reasons = (families[sample.family].restriction_on(sample) for sample in curated(whole, check, dtype, level, seed))
    return dict(sorted(Counter(filter(None, reasons)).items()))


def thorough(op: Op, check: Check, dtype: str, seed: int) -> list[Sample]:
    """Return samples with every pair of options, which is more than any level runs of most cases."""
    if check.name in levels.STEPS:
        return curated(op, check, dtype, levels.FULL, seed)
    return [each for each in _covering(op, check, dtype, seed, Strength.EVERY_PAIR) if HUGE not in each.traits]


def rough_count(op: Op, check: Check, dtype: str, level: str) -> float:
    """Estimate how many samples `curated` gives, without making them."""
    depth = levels.depth(op, check, dtype, level)
    in_pairs, left_out = depth.strength >= Strength.PAIRS, {HUGE, RARE}.intersection(depth.without)
    count = 0.0
    for family in families_for(op, check):
        options = [option for axis in family.axes for option in axis.usable(dtype, check.without | left_out)]
        alone = sum(not option.traits.isdisjoint((FRAGILE, ONCE, LARGE)) for option in options)
        fragile = sum(FRAGILE in option.traits for option in options)
        count += alone + 10 + in_pairs * (fragile**2 / 2 + 8 * fragile)
    return count / 2 if op.coverage.light and dtype != op.coverage.lead_dtype else count


def named(op: Op, check: Check, dtype: str, name: str, seed: int) -> Sample | None:
    """Return the sample that has this name, whether or not a level lists it."""
    for family in families_for(op, check):
        sample = family.named(name, dtype, seed, check.axes(op))
        if sample is not None and _fits(sample, family, check) and op.takes(sample):
            return sample
    return None


def is_glob(pattern: str) -> bool:
    return not set(pattern).isdisjoint("*?[")


def planned(op: Op, check: Check, dtype: str, settings: Settings) -> list[Sample]:
    """Return the samples that `settings` select: all of the level's, those that match a glob, or those named."""
    if settings.tags:
        untagged = planned(op, check, dtype, replace(settings, tags=()))
        return [sample for sample in untagged if has_tags(sample.tags, settings.tags)]
    if not settings.samples:
        return curated(op, check, dtype, settings.level, settings.seed)
    globs = list(filter(is_glob, settings.samples))
    listed = curated(op, check, dtype, settings.level, settings.seed) if globs else []
    matching = [sample for sample in listed if any(fnmatchcase(sample.name, glob) for glob in globs)]
    exact = (named(op, check, dtype, name, settings.seed) for name in settings.samples if not is_glob(name))
    return list(dict.fromkeys([*matching, *filter(None, exact)]))
