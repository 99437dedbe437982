"""The known silent bugs that apply to a case though none of its samples met them.

A case runs only some of its op's samples, so that it passed doesn't show that its op and dtype are free of a bug.
"""

from dataclasses import replace

from opdb.engine.selection import op_and_check, samples_of
from opdb.known.model import KnownIssues, Selector
from opdb.model.results import Case, Settings
from opdb.model.tags import has_tags
from opdb.runtime.devices import torch_release
from pytest_njt.reporting.records import CaseRecord


class UnmetBugs:
    def __init__(self, known: KnownIssues, backend: str | None) -> None:
        seen = {issue.id for issue in known.issues if issue.effect == "silent" and not issue.suspected}
        self._silent = replace(known, issues=tuple(i for i in known.issues if {i.id, i.reported_id} <= seen))
        self._settings = Settings(backend=backend)  # the default level, whatever the run has left out
        self._tags: dict[Case, frozenset[str]] = {}

    def added_to(self, record: CaseRecord) -> CaseRecord:
        """The record, with the key `unmet` if its case has any such bug."""
        if record["outcome"] == "skipped":  # as a rule the op refuses this dtype, so it has no result to get wrong
            return record
        case = Case(record["op"], record["check"], record["device"], record["dtype"])
        settled = {finding["known"] for finding in record["findings"]} | {*record["stale"], *record["fixed"]}
        unmet = {
            rule.issue.reported_id
            for rule in self._silent.rules(case, torch_release(), op_and_check(case, self._settings)[0].owner)
            if settled.isdisjoint((rule.issue.id, rule.issue.reported_id))
            if rule.selector.selects_case(case) and self._fits_op(rule.selector, case)
        }
        return record | {"unmet": sorted(unmet)} if unmet else record

    def _fits_op(self, selector: Selector, case: Case) -> bool:
        """An entry for `jagged.*` with a dense operand says nothing of an op whose samples never have one."""
        if not selector.tags or case.op in selector.ops:
            return True
        richest = replace(case, dtype=op_and_check(case, self._settings)[0].coverage.lead_dtype)
        if richest not in self._tags:
            self._tags[richest] = frozenset().union(*(each.tags for each in samples_of(richest, self._settings)))
        return has_tags(self._tags[richest], selector.tags)
