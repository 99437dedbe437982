"""Where the plain call is wrong already, the other checks say so: one bug then needs one entry, not one per check."""

from dataclasses import replace
from functools import partial

from opdb.checks.base import Check
from opdb.checks.call import FORWARD, INPLACE, check_call
from opdb.findings import Finding
from opdb.op import Op
from opdb.sample import Sample
from opdb.trial import Trial
from opdb.verdicts import Verdict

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


def plain_call_findings(trial: Trial) -> list[Finding]:
    return [
        check.attributed(finding, sample)
        for check, sample in plain_call(trial.op, trial.sample, INPLACE)
        for finding in check.run(replace(trial, sample=sample, rounding=None)).findings
    ]


def eager_cause(trial: Trial, verdict: Verdict) -> Verdict:
    """The verdict with the plain call's findings, in place of those of its own that say the same."""
    if not verdict.findings:
        return verdict
    eager = plain_call_findings(trial)
    subjects = {finding.subject for finding in eager}
    if any(finding.aspect in ("call", "refusal") for finding in eager):
        own = []
    else:
        own = [finding for finding in verdict.findings if finding.subject not in subjects]
    trial.report(replace(verdict, findings=own))
    return replace(verdict, findings=eager + own)
