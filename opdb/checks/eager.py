"""Finds the plain eager call behind a sample: the same call without gradients, tracing or any special condition.

When a sample fails another check, that call is checked too, and gets the blame if it is wrong by itself.
"""

from dataclasses import replace
from functools import partial

from opdb.checks.base import Check, Question
from opdb.checks.call import FORWARD, INPLACE, check_call
from opdb.model.op import Op
from opdb.model.sample import Sample

# This leaves out the check of version counters. A missed bump doesn't explain a wrong gradient or graph, so it must not
# take the blame for one.
_INPLACE_RESULTS = replace(INPLACE, run=partial(check_call, versions=False))


def counterpart(op: Op, sample: Sample, check: Check) -> Sample | None:
    """Return the same call as a sample of `check`, or None if that check has no such sample."""
    family = next(each for each in op.families if each.name == sample.family)
    return family.with_labels(sample.picks, sample.dtype, sample.seed, check.axes(op))


def eager_call(op: Op, sample: Sample) -> list[Question]:
    """Return a list with the `forward` or `inplace` check and its sample for this call. It is empty if it has none."""
    check = FORWARD if op.variant_of(sample) == "functional" else _INPLACE_RESULTS
    eager = counterpart(op, sample, check)
    return [] if eager is None or not check.suits(op) else [(check, eager)]
