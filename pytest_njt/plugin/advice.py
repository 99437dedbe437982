"""What the findings on a user's kernel share and, only where libraries differ by convention, how to say so."""

import cmath
from collections.abc import Iterator, Sequence

from opdb.engine import registry
from opdb.engine.selection import samples_of
from opdb.model.op import Op
from opdb.model.results import Case
from opdb.model.sample import Sample
from pytest_njt.plugin.plan import Plan
from pytest_njt.reporting.records import CaseRecord, FindingRecord, finding_from_record
from pytest_njt.reporting.report import counted

# The convention that may be behind findings with a tag. No size, layout or option is a matter of convention.
_CONVENTIONS = {
    **dict.fromkeys(("empty-component", "reduces-nothing"), "empty"),
    **dict.fromkeys(("values=masked", "nonfinite"), "masked"),
    **dict.fromkeys(("values=extreme", "values=big", "values=large", "values=near-max"), "overflow"),
}
_USUAL_VALUES = {"empty": "0", "masked": "0", "overflow": "True"}


def _samples(record: CaseRecord, plan: Plan) -> Sequence[Sample]:
    return samples_of(Case(record["op"], record["check"], record["device"], record["dtype"]), plan.settings)


def usual_tags(record: CaseRecord, plan: Plan) -> set[str]:
    """Those of the case's simplest call, which say nothing of what sets a fault off."""
    return {tag for sample in _samples(record, plan)[:1] for tag in sample.tags}


def advice(records: Sequence[CaseRecord], plan: Plan) -> Iterator[str]:
    by_op: dict[str, list[CaseRecord]] = {}
    for record in records:
        is_new = any(each["known"] is None for each in record["findings"])
        if is_new and not registry.get(record["op"], plan.settings.backend).is_pytorchs:
            by_op.setdefault(record["op"], []).append(record)
    for name, failed in sorted(by_op.items()):
        yield from _advice_on(name, failed, plan)


def _advice_on(name: str, failed: list[CaseRecord], plan: Plan) -> Iterator[str]:
    findings = [each for record in failed for each in record["findings"] if each["known"] is None]
    usual = set().union(*(usual_tags(record, plan) for record in failed))
    everything = [sample.tags for record in failed for sample in _samples(record, plan)]
    shared = set.intersection(*(set(each["tags"]) for each in findings)) - usual
    if not shared or not everything:
        return
    # The tag that the fewest sound samples have comes first. In a tie, one that isn't a single pick says more.
    tag, *others = sorted(
        shared, key=lambda tag: (sum(tag in each for each in everything), "=" in tag, tag in _CONVENTIONS, tag)
    )
    also = f", and also {', '.join(others)}" if others else ""
    yield f"All {counted(len(findings), 'finding')} of {name} share the tag {tag}{also}."
    op, convention = registry.get(name, plan.settings.backend), _CONVENTIONS.get(tag)
    if convention is not None and all(_may_be_convention(each, convention, op) for each in findings):
        if convention in _stateable(op):
            stated = f'conventions={{"{convention}": {_USUAL_VALUES[convention]}}}'
            yield f"  Libraries differ there. If the kernel has its own convention, hold it to that: {stated}"
        yield f'  If the kernel is not meant for those samples, leave them out: without="{tag}"'


def _stateable(op: Op) -> set[str]:
    """Return the conventions that the op's author may state."""
    return {*op.judging.conventions, "overflow", *["empty"] * op.is_declared}


def _may_be_convention(record: FindingRecord, convention: str, op: Op) -> bool:
    """Whether another convention would give this finding.

    A crash, a stray write or a number that is merely off is a bug in any library.
    """
    finding = finding_from_record(record)
    if finding.kind == "unexpected-error":
        return convention == "empty"
    if finding.kind not in ("wrong-value", "missing-error") or convention not in _stateable(op):
        return False
    if convention == "empty":  # an empty sequence has no row to be wrong, so this one is a neighbour's
        sizes = {span.unit: span.size for span in finding.spans}
        is_packed_row = (
            "sequence" in sizes and sizes["row"] > 1
        )  # as opposed to a sequence's one row of a pooled result
        return "component" not in finding.path and not is_packed_row
    got, expected = finding.got, finding.expected
    if not isinstance(got, int | float | complex) or not isinstance(expected, int | float | complex):
        return False
    if convention == "masked":
        return cmath.isnan(got) or cmath.isnan(expected)
    return got == 0 or not cmath.isfinite(got) or not cmath.isfinite(expected)
