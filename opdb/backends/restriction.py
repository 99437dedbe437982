"""Narrows a sample family to the calls that a backend's kernels take."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from opdb.backends.kernel import Kernel
from opdb.backends.tiles import with_tiles
from opdb.model.families import FRAGILE, LARGE, ONCE, Axis, Family, Option, axis
from opdb.model.sample import Sample
from opdb.runtime.dtypes import DTYPES
from opdb.samples.covering import Covering, Strength


@dataclass(frozen=True, eq=False, repr=False)
class Restricted(Family):
    """A family without the calls that no kernel takes. The planner then covers their options with other calls."""

    whole: Family | None = None
    kernels: tuple[Kernel, ...] = ()

    def kernel_for(self, sample: Sample) -> Kernel | None:
        assert self.whole is not None
        return next((each for each in reversed(self.kernels) if not each.restriction_on(self.whole, sample)), None)

    def unrestricted(self) -> Family:
        assert self.whole is not None
        return self.whole

    def restriction_on(self, sample: Sample) -> str | None:
        reasons = [kernel.restriction_on(self.unrestricted(), sample) for kernel in reversed(self.kernels)]
        return None if None in reasons else next((each for each in reasons if each != "variant"), None)

    def sample(
        self, picked: Sequence[Option], dtype: str, seed: int = 0, check_axes: Sequence[Axis] = ()
    ) -> Sample | None:
        sample = super().sample(picked, dtype, seed, check_axes)
        return sample if sample is not None and self.kernel_for(sample) else None


def restrict(family: Family, kernels: tuple[Kernel, ...], dtype: str) -> Restricted:
    """Return the family with only the calls that some kernel takes, and with further sizes for the kernels' tiles."""
    if family.invalid:
        return Restricted(family.name, family.axes, family.make, True, family.variants, family, kernels)
    tiles = sorted({tile for kernel in kernels for tile in kernel.tiles})
    takers = [kernel for kernel in kernels if kernel.families is None or family.name in kernel.families]

    def narrowed(axis: Axis) -> Axis:
        # An option that is ruled out gets no dtypes, so it is never picked. Removing it could change which option is
        # first, and with that the samples' names.
        options = (
            replace(each, dtypes=()) if all(kernel.rules_out(axis.name, each.label) for kernel in takers) else each
            for each in with_tiles(axis, tiles).options
        )
        return replace(axis, options=tuple(options))

    axes = tuple(map(narrowed, family.axes))
    restricted = Restricted(family.name, axes, family.make, False, family.variants, family, kernels)
    return _with_refused_options_fragile(restricted, takers[0], dtype) if takers else restricted


def _with_refused_options_fragile(family: Restricted, kernel: Kernel, dtype: str) -> Restricted:
    """Mark as `FRAGILE` each option that turns the simplest sample into one that the kernel doesn't take.

    The planner then doesn't use such an option to fill up other samples. If it did, those would be left out too, and it
    might give up on an option that the kernel does take.
    """
    dtype = dtype if dtype in (kernel.dtypes or DTYPES) else (kernel.dtypes or ())[0]
    base, own = first_sample(family, kernel.variant, dtype), (axis("variant", kernel.variant),)
    if base is None:
        return family
    whole = Family(family.name, family.axes, family.make)

    def marked(name: str, option: Option) -> Option:
        if not option.traits.isdisjoint((FRAGILE, ONCE, LARGE)):
            return option
        sample = whole.with_labels({**base.picks, name: option.label}, dtype, 0, own)
        is_refused = sample is not None and family.kernel_for(sample) is None
        return replace(option, traits=option.traits | {FRAGILE}) if is_refused else option

    axes = (replace(each, options=tuple(marked(each.name, option) for option in each.options)) for each in family.axes)
    return replace(family, axes=tuple(axes))


def covering_samples(family: Family, variant: str, dtype: str) -> Iterator[Sample]:
    """Yield valid samples, simplest first, until each option that the family can use has been in one."""
    if family.invalid or variant not in (family.variants or (variant,)):
        return
    own = (axis("variant", variant),)
    options = [axis.usable(dtype) for axis in (*family.axes, *own)]
    if all(options):
        covering = Covering(options, (), lambda picked: family.sample(picked, dtype, 0, own), family.name)
        yield from covering.rows(Strength.SINGLES)


def first_sample(family: Family, variant: str, dtype: str) -> Sample | None:
    return next(covering_samples(family, variant, dtype), None)
