"""Where all that is wrong with a user's kernel shares a tag, it may be a call that the kernel was never meant for."""

from collections.abc import Iterator, Sequence

from opdb.engine import registry
from opdb.engine.selection import samples_of
from opdb.model.results import Case
from opdb.model.sample import Sample
from opdb.ops import ALL
from pytest_njt.plan import Plan
from pytest_njt.reporting.records import CaseRecord
from pytest_njt.reporting.report import counted

_SHIPPED = frozenset(op.name for op in ALL)
# The convention that may be behind findings with a tag.
_CONVENTIONS = {
    **dict.fromkeys(("empty-component", "reduces-nothing"), ("empty", "0")),
    **dict.fromkeys(("values=masked", "nonfinite"), ("masked", "0")),
    **dict.fromkeys(("values=extreme", "values=big", "values=large", "values=near-max"), ("overflow", "True")),
}


def _samples(record: CaseRecord, plan: Plan) -> Sequence[Sample]:
    return samples_of(Case(record["op"], record["check"], record["device"], record["dtype"]), plan.settings)


def usual_tags(record: CaseRecord, plan: Plan) -> set[str]:
    """Those of the case's simplest call, which say nothing of what sets a fault off."""
    return {tag for sample in _samples(record, plan)[:1] for tag in sample.tags}


def advice(records: Sequence[CaseRecord], plan: Plan) -> Iterator[str]:
    by_op: dict[str, list[CaseRecord]] = {}
    for record in records:
        is_users = plan.settings.backend is not None or record["op"] not in _SHIPPED
        if is_users and any(each["known"] is None for each in record["findings"]):
            by_op.setdefault(record["op"], []).append(record)
    for name, failed in sorted(by_op.items()):
        yield from _advice_on(name, failed, plan)


def _advice_on(name: str, failed: list[CaseRecord], plan: Plan) -> Iterator[str]:
    tags = [set(each["tags"]) for record in failed for each in record["findings"] if each["known"] is None]
    usual = set().union(*(usual_tags(record, plan) for record in failed))
    everything = [sample.tags for record in failed for sample in _samples(record, plan)]
    shared = set.intersection(*tags) - usual
    if not shared or not everything:
        return
    # The one that leaves out the fewest, and of those the one that isn't a single pick.
    tag = min(shared, key=lambda tag: (sum(tag in each for each in everything), "=" in tag, tag))
    yield (
        f"All {counted(len(tags), 'finding')} of {name} share the tag {tag}."
        f' If the kernel is not meant for those samples, leave them out: without="{tag}"'
    )
    op = registry.get(name, plan.settings.backend)
    possible = {*op.conventions, "overflow", *["empty"] * op.is_declared}
    for key, value in dict(_CONVENTIONS[each] for each in sorted(shared) if each in _CONVENTIONS).items():
        if key in possible:
            yield f'  If its convention differs there, hold it to its own: conventions={{"{key}": {value}}}'
