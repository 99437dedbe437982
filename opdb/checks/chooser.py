"""Chooses a few varied samples, where covering every option would cost too much.

The `compile`, `meta` and `conditions` checks and the corners get their samples this way. An option is called sturdy
here if it isn't `FRAGILE`.
"""

import random
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, zip_longest

from opdb.checks.base import Check
from opdb.model.families import FRAGILE, LARGE, ONCE, Axis, Family
from opdb.model.op import Op
from opdb.model.sample import Sample

Labels = Mapping[str, str]  # the label of the option that is picked on each axis, by the axis's name

# Tracing costs time per tensor, so lists have only two. The second is longer than a vector, and leaves a tail.
_SHORT_LIST = "2x3x4_37"


def holds_data(axis: Axis) -> bool:
    """Return whether the axis picks only the contents of tensors (values or lengths), which a trace doesn't see."""
    return axis.name == "values" or axis.free == "ints"


@dataclass
class Chooser:
    """Picks samples for one case. It picks the same options on every machine and for every seed."""

    op: Op
    check: Check
    dtype: str
    seed: int

    @property
    def families(self) -> list[Family]:
        """The op's families of valid calls."""
        return [family for family in self.op.families if not family.invalid]

    @cached_property
    def check_axes(self) -> tuple[Axis, ...]:
        return self.check.axes(self.op)

    def exactly(self, family: Family, labels: Labels) -> Sample | None:
        """Return the sample with these picks and the first option elsewhere, or None if the case can't run it."""
        sample = family.with_labels(labels, self.dtype, self.seed, self.check_axes)
        if sample is None or not self.check.accepts(sample) or not self.op.takes(sample):
            return None
        return sample if family.variants is None or self.op.variant_of(sample) in family.variants else None

    def sample(self, family: Family, labels: Labels, preferred: Labels | None = None) -> Sample | None:
        """Return a sample with the picks `labels`, and with as many of `preferred` as go with them, or None."""
        preferred = {axis.name: _SHORT_LIST for axis in family.axes if axis.free == "shapes"} | dict(preferred or {})
        found = self.exactly(family, {**preferred, **labels})
        if found is not None:
            return found
        granted = dict(labels)
        found = self.exactly(family, granted)
        if found is None and self.op.backend is not None:  # its kernel may not take the family's simplest call
            return self._with_one_more_change(family, labels, preferred)
        for name, label in preferred.items():
            if (better := self.exactly(family, {name: label, **granted})) is not None:
                found, granted = better, {name: label, **granted}
        return found

    def _with_one_more_change(self, family: Family, labels: Labels, preferred: Labels) -> Sample | None:
        """Return a sample with `labels` and one further changed pick that makes it acceptable, or None."""
        free = (each for each in family.axes if each.name not in labels and not each.free)
        changes = ({each.name: option.label} for each in free for option in each.usable(self.dtype, {LARGE})[1:])
        change = next((each for each in changes if self.exactly(family, {**each, **labels})), None)
        return None if change is None else self.sample(family, {**change, **labels}, preferred)

    def _options(self, family: Family, *, fragile: bool) -> dict[str, list[str]]:
        """Return the labels of each axis's fragile options, or of its sturdy ones.

        `LARGE` and `ONCE` options are left out, and so are the axes that pick only the contents of tensors.
        """
        usable = {
            axis.name: axis.usable(self.dtype, {LARGE, ONCE, *self.check.without})
            for axis in family.axes
            if not holds_data(axis)
        }
        if not fragile:
            usable = {axis.name: usable[axis.name] for axis in family.axes if axis.name in usable and not axis.free}
        return {
            name: [o.label for o in options if (FRAGILE in o.traits) == fragile] for name, options in usable.items()
        }

    def row(self, family: Family, number: int) -> Labels:
        """Return the picks that take each axis's sturdy option with this number, wrapping around on short axes."""
        sturdy = self._options(family, fragile=False)
        return {name: labels[number % len(labels)] for name, labels in sturdy.items() if labels}

    def argument_rows(self, family: Family, *, fragile: bool = False) -> list[tuple[Labels, Labels]]:
        """Return pairs of required and preferred picks that reach the options of the key axes.

        Those axes tend to choose a code path. Their fragile options are included only with `fragile`.
        """
        keys = {each.name for each in family.axes if each.key}
        sturdy = self._options(family, fragile=False)
        count = max([len(labels) for name, labels in sturdy.items() if name in keys], default=0)
        rows: list[tuple[Labels, Labels]] = [({}, self.row(family, number)) for number in range(1, max(count, 2))]
        rarer = self._options(family, fragile=True) if fragile else {}
        return rows + [({name: label}, {}) for name, labels in rarer.items() if name in keys for label in labels]

    def across_arguments(self, family: Family, picks: Labels, preferred: Labels) -> Iterator[Sample | None]:
        """Yield the simplest sample with `picks`, and then one for each of `argument_rows`.

        A pointwise op that shares its kernel with many others gets only the first.
        """
        yield (simplest := self.sample(family, picks, preferred))
        if simplest is not None and not self.op.shares_its_kernel:
            for own, row in self.argument_rows(family, fragile=True):
                yield self.sample(family, {**own, **picks}, {**row, **preferred})

    def ways(self) -> Iterator[tuple[Family, Labels, Labels]]:
        """Yield a family, required picks and preferred picks, until all that `_options` lists is reached.

        The families take turns, and each op has its own order of fragile options, so the first few are already varied.
        """
        return interleaved(interleaved([self._sturdy_ways(each), self._fragile_ways(each)]) for each in self.families)

    def _sturdy_ways(self, family: Family) -> Iterator[tuple[Family, Labels, Labels]]:
        count = max(map(len, self._options(family, fragile=False).values()), default=0)
        return ((family, {}, self.row(family, number)) for number in range(count - 1, 0, -1))

    def _fragile_ways(self, family: Family) -> Iterator[tuple[Family, Labels, Labels]]:
        picks = [{name: label} for name, labels in self._options(family, fragile=True).items() for label in labels]
        draw = random.Random(zlib.crc32(f"{self.op.name} {family.name} {self.check.name}".encode())).random
        picks.sort(key=lambda _: draw())
        return ((family, pick, self.row(family, number)) for number, pick in enumerate(picks, 1))


def interleaved(iterables: Iterable[Iterable]) -> Iterator:
    """Yield the first item of each iterable, then the second of each, and so on. None is left out."""
    return (item for item in chain.from_iterable(zip_longest(*iterables)) if item is not None)


def distinct(samples: Iterable[Sample | None]) -> Iterator[Sample]:
    """Yield each sample once, in order. None is left out."""
    seen = set()
    for sample in samples:
        if sample is not None and sample not in seen:
            seen.add(sample)
            yield sample
