"""Calls to make before a sample's own. Its result must not depend on them, as it would on a cache with too short a key.

Each function returns the earlier call's sample, or None if the op has no such call. `check_axes` are those of the
`conditions` check.
"""

from collections.abc import Sequence

from opdb.model.families import LARGE, Axis, Family, check_labels
from opdb.model.op import Op
from opdb.model.sample import Sample

_OTHER_DTYPES = ("bfloat16", "float16", "float64", "int64", "float32")
# The endings of the names of invalid calls. The first ones are refused late, when a kernel may have begun its work. All
# are refused for their sizes, so that none ends in an assert on the device or in a read outside a tensor.
_REFUSED = (
    "last-mismatched",
    "other-width",
    "other-lengths",
    "too-many-grads",
    "dim-too-large",
    "too-few",
    "two-flags",
)


def _family(op: Op, sample: Sample) -> Family:
    return next(each for each in op.families if each.name == sample.family)


def on_simplest_sizes(op: Op, sample: Sample, check_axes: Sequence[Axis]) -> Sample | None:
    """Return the call with the same picks, and the family's simplest sizes."""
    family = _family(op, sample)
    simplest = {each.name: each.options[0].label for each in family.axes if each.free}
    return family.with_labels(sample.picks | simplest, sample.dtype, sample.seed, check_axes)


def in_another_dtype(op: Op, sample: Sample, check_axes: Sequence[Axis]) -> Sample | None:
    """Return the same call in a narrower dtype, or else in any other."""
    if op.setup.prepare is not None:  # only the case's own dtype has been built
        return None
    dtypes = (each for each in _OTHER_DTYPES if each != sample.dtype and each in (op.dtypes or _OTHER_DTYPES))
    made = (_family(op, sample).with_labels(sample.picks, each, sample.seed, check_axes) for each in dtypes)
    return next((each for each in made if each is not None and op.takes(each)), None)


def with_other_arguments(op: Op, sample: Sample, check_axes: Sequence[Axis]) -> Sample | None:
    """Return a call on the same operands, with as many of the other arguments changed as can be."""
    family, found = _family(op, sample), sample
    for axis in (each for each in family.axes if not each.free):
        others = [each.label for each in axis.usable(sample.dtype, {LARGE}) if each.label != sample.picks[axis.name]]
        for label in others[:1]:
            made = family.with_labels(found.picks | {axis.name: label}, sample.dtype, sample.seed, check_axes)
            if made is not None and made.call.operands == sample.call.operands and op.takes(made):
                found = found if (made.call.args, made.call.kwargs) == (found.call.args, found.call.kwargs) else made
    return None if found is sample else found


def that_is_refused(op: Op, sample: Sample, check_axes: Sequence[Axis]) -> Sample | None:
    """Return an invalid call, of the sample's overload if there is one. A raw kernel may not expect any."""
    if "errors" not in (op.coverage.default_checks or ["errors"]) or "errors" in op.coverage.without_checks:
        return None
    for family in (each for each in op.families if each.invalid):
        if family.variants is not None and op.variant_of(sample) not in family.variants:
            continue
        labels = [each.label for ending in _REFUSED for each in family.axes[0].options if each.label.endswith(ending)]
        for label in sorted(labels, key=lambda label: not label.startswith(f"{sample.call.overload}-")):
            picks = {family.axes[0].name: label} | check_labels(**sample.check_picks)
            if (made := family.with_labels(picks, sample.dtype, sample.seed, check_axes)) and op.takes(made):
                return made
    return None
