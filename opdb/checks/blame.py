"""Where the plain call is wrong already, the other checks say so: one bug then needs one entry, not one per check."""

from dataclasses import replace
from functools import partial

from opdb.checks.base import Check
from opdb.checks.call import FORWARD, INPLACE, check_call
from opdb.op import Op
from opdb.results import Finding
from opdb.sample import Sample
from opdb.trial import Trial

# A version counter that wasn't bumped is no reason to leave further questions unasked.
_INPLACE_RESULTS = replace(INPLACE, run=partial(check_call, versions=False))


def counterpart(op: Op, sample: Sample, check: Check) -> Sample | None:
    """The same call, as a sample of another check."""
    family = next(each for each in op.families if each.name == sample.family)
    return family.with_labels(sample.picks, sample.dtype, sample.seed, check.axes(op))


def plain_call(op: Op, sample: Sample, inplace: Check = _INPLACE_RESULTS) -> list[tuple[Check, Sample]]:
    """The question that the `forward` or `inplace` check asks about this call, if it asks one.

    A costly check presupposes it. A cheap one asks only once it has found something, through `eager_cause`.
    """
    check = FORWARD if sample.picks.get("variant", op.variants[0]) == "functional" else inplace
    eager = counterpart(op, sample, check)
    return [] if eager is None or not check.suits(op) else [(check, eager)]


def eager_cause(trial: Trial, findings: list[Finding]) -> list[Finding]:
    """The plain call's findings, and those of the given ones that they don't explain."""
    if not findings:
        return findings
    eager = [
        check.attributed(finding, sample)
        for check, sample in plain_call(trial.op, trial.sample, INPLACE)
        for finding in check.run(replace(trial, sample=sample))
    ]
    kinds = {finding.kind for finding in eager}
    # Stray writes alone don't explain a wrong result.
    unexplained = [] if kinds - {"out-of-bounds"} else [finding for finding in findings if finding.kind not in kinds]
    return eager + trial.report(unexplained)
