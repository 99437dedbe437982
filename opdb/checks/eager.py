"""The eager call behind a sample: the same call without gradients, tracing or observation."""

from dataclasses import replace
from functools import partial

from opdb.checks.base import Check, Question
from opdb.checks.call import FORWARD, INPLACE, check_call
from opdb.model.op import Op
from opdb.model.sample import Sample

# A version counter that wasn't bumped is no reason to leave further questions unasked.
_INPLACE_RESULTS = replace(INPLACE, run=partial(check_call, versions=False))


def counterpart(op: Op, sample: Sample, check: Check) -> Sample | None:
    """The same call, as a sample of another check."""
    family = next(each for each in op.families if each.name == sample.family)
    return family.with_labels(sample.picks, sample.dtype, sample.seed, check.axes(op))


def eager_call(op: Op, sample: Sample) -> list[Question]:
    """The question that the `forward` or `inplace` check asks about this call, if it asks one."""
    check = FORWARD if op.variant_of(sample) == "functional" else _INPLACE_RESULTS
    eager = counterpart(op, sample, check)
    return [] if eager is None or not check.suits(op) else [(check, eager)]
