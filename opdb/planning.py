"""Which samples a case runs."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import lru_cache

from opdb.checks.base import Check
from opdb.covering import Covering, Strength
from opdb.dtypes import DTYPES
from opdb.families import FRAGILE, HUGE, LARGE, ONCE, RARE, Axis, Family, Option
from opdb.op import Op
from opdb.results import Settings
from opdb.sample import Sample


def families_for(op: Op, check: Check) -> list[Family]:
    return [family for family in op.families if family.invalid == check.invalid]


def _fits(sample: Sample, family: Family, check: Check) -> bool:
    return (family.variants is None or sample.picks.get("variant", "functional") in family.variants) and check.accepts(
        sample
    )


def make_sample(
    family: Family, picked: Sequence[Option], check: Check, check_axes: Sequence[Axis], dtype: str, seed: int
) -> Sample | None:
    sample = family.sample(picked, dtype, seed, check_axes)
    return sample if sample is not None and _fits(sample, family, check) else None


@lru_cache(maxsize=64)  # ops that share a family are neighbours in a run
def _cover(
    family: Family, check: Check, check_axes: tuple[Axis, ...], dtype: str, seed: int, strength: Strength
) -> list[Sample]:
    axes = (*family.axes, *check_axes)
    options = [axis.usable(dtype, check.without) for axis in axes]
    if not all(options):
        return []
    covering = Covering(
        options,
        [index for index, axis in enumerate(axes) if axis.key],
        lambda picked: make_sample(family, picked, check, check_axes, dtype, seed),
        salt=f"{family.name} {check.name} {dtype}",  # so that each dtype and check meets other pairs
    )
    samples = []
    for sample in covering.rows(strength):
        lighter = (family.with_labels(sample.picks | picks, dtype, seed, check_axes) for picks in sample.call.stand_ins)
        samples += [sample, *filter(None, lighter)]
    return samples


def _strength(op: Op, check: Check, dtype: str, level: str) -> Strength:
    if level == "full":
        return check.strongest_at_full
    if level == "quick" or op.light:
        return Strength.SINGLES
    return min(check.strongest(op), Strength.PAIRS if dtype == op.lead_dtype else Strength.KEY_PAIRS)


def _left_out(op: Op, dtype: str, level: str) -> set[str]:
    is_lead = dtype == op.lead_dtype
    if level == "full":
        return set() if is_lead else {HUGE}
    shares_its_kernel = op.light and op.pointwise  # the ops that stand for it get the rare sizes
    return {HUGE} if level == "default" and is_lead and not shares_its_kernel else {HUGE, RARE}


def _thinned(samples: list[Sample], dtype: str) -> list[Sample]:
    """Every kind of value, and a third of the rest: another third in each dtype."""
    firsts = set({(sample.family, sample.values): sample for sample in reversed(samples)}.values())
    turn = list(DTYPES).index(dtype)
    return [sample for index, sample in enumerate(samples) if sample in firsts or (index + turn) % 3 == 0]


def curated(op: Op, check: Check, dtype: str, level: str, seed: int) -> list[Sample]:
    """A level's samples. Each level holds those of the one below."""
    if check.choose is not None:
        return check.choose(op, dtype, level, seed)
    strength, left_out, axes = _strength(op, check, dtype, level), _left_out(op, dtype, level), check.axes(op)
    samples = [
        sample
        for family in families_for(op, check)
        for sample in _cover(family, check, axes, dtype, seed, strength)
        if sample.traits.isdisjoint(left_out)
        and (level == "full" or not sample.call.stand_ins)
        and (op.accepts is None or op.accepts(sample))
    ]
    is_thinned = op.light and level != "full" and dtype != op.lead_dtype and not check.invalid
    return _thinned(samples, dtype) if is_thinned else samples


def rough_count(op: Op, check: Check, dtype: str, level: str) -> float:
    """About how many samples `curated` gives, without making them."""
    in_pairs, left_out = _strength(op, check, dtype, level) >= Strength.PAIRS, _left_out(op, dtype, level)
    count = 0.0
    for family in families_for(op, check):
        options = [option for axis in family.axes for option in axis.usable(dtype, check.without | left_out)]
        alone = sum(not option.traits.isdisjoint((FRAGILE, ONCE, LARGE)) for option in options)
        fragile = sum(FRAGILE in option.traits for option in options)
        count += alone + 10 + in_pairs * (fragile**2 / 2 + 8 * fragile)
    return count / 2 if op.light and dtype != op.lead_dtype else count


def named(op: Op, check: Check, dtype: str, name: str, seed: int) -> Sample | None:
    for family in families_for(op, check):
        sample = family.named(name, dtype, seed, check.axes(op))
        if sample is not None and _fits(sample, family, check) and (op.accepts is None or op.accepts(sample)):
            return sample
    return None


def is_glob(pattern: str) -> bool:
    return not set(pattern).isdisjoint("*?[")


def planned(op: Op, check: Check, dtype: str, settings: Settings) -> list[Sample]:
    """What `settings` select: the level's samples, those of them that match a glob, or the very ones named."""
    if not settings.samples:
        return curated(op, check, dtype, settings.level, settings.seed)
    globs = list(filter(is_glob, settings.samples))
    listed = curated(op, check, dtype, settings.level, settings.seed) if globs else []
    matching = [sample for sample in listed if any(fnmatchcase(sample.name, glob) for glob in globs)]
    exact = (named(op, check, dtype, name, settings.seed) for name in settings.samples if not is_glob(name))
    return list(dict.fromkeys([*matching, *filter(None, exact)]))
