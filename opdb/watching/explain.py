"""Which known issue explains what a watched call got wrong.

A watched call has the tags that can be read off its tensors, but none of a sample's picks. An entry that asks for one
has to show in some other way that it is the one: by its model, or by the text of its exception.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from opdb.known.matching import Judged, judge
from opdb.known.model import KnownIssue, KnownIssues, Rule, Selector
from opdb.known.wrong_references import Model
from opdb.model.findings import Finding
from opdb.model.raised import Raised
from opdb.model.results import Case
from opdb.model.tags import STRUCTURE_TAGS, alternatives
from opdb.model.verdicts import Compared, NoReference, Verdict
from opdb.runtime.devices import torch_release
from opdb.watching.recorded import WATCHED

_READ_OFF = STRUCTURE_TAGS | {WATCHED, "dense-needs-grad", "complex", "fused", "first-step-skipped"}
# A watched call is eager, and differentiated once.
_SETTLED_AXES = ("variant", "needs-grad", "ndim", "order", "compiler", "operands", "tensors", "condition")
# Picks that only make a bug more likely to show.
_INCIDENTAL_AXES = ("family", "cotangent", "lengths", "wrong")


def _can_be_told(tag: str) -> bool:
    return tag in _READ_OFF or tag.removeprefix("check_").partition("=")[0] in _SETTLED_AXES


def _for_watching(selector: Selector) -> Selector:
    def is_needed(either: str) -> bool:
        tags = alternatives(either)
        if all(map(_can_be_told, tags)) or not selector.is_pinned or WATCHED in selector.tags:
            return True
        has_evidence = selector.behaves_like or (selector.raises and all(each.pattern for each in selector.raises))
        return not has_evidence and not all(tag.partition("=")[0] in _INCIDENTAL_AXES for tag in tags)

    checks = (*selector.checks, "forward", "inplace") if "errors" in selector.checks else selector.checks
    return replace(selector, tags=tuple(filter(is_needed, selector.tags)), checks=checks)


def explained(
    findings: Sequence[Finding], case: Case, known: KnownIssues, with_models: Callable[[list[Model]], list[Finding]]
) -> list[Judged]:
    """The findings have their check, their tags and, for a sample's name, their line."""

    def ask_again(models: list[Model]) -> Verdict:
        try:
            left = with_models(models)
        except Exception as error:  # a model that was written for other arguments
            return NoReference("the model doesn't take the call", error=Raised.of(error))
        first = findings[0]
        return Compared([replace(each, check=first.check, sample=first.sample, tags=first.tags) for each in left])

    bugs = (rule for rule in known.rules(case, torch_release()) if rule.issue.type == "bug")
    rules = [replace(rule, selector=_for_watching(rule.selector)) for rule in bugs]
    # Of two shipped entries with one model, the one that names the op is the nearer.
    rules.sort(key=lambda rule: rule.issue.shipped and case.op not in rule.selector.ops)
    judged = judge(findings, rules, ask_again)
    # What no model fits is told as it differs from the right answer.
    if all(rule is None for _, rule in judged):
        return [(finding, None) for finding in findings]
    return judged


def main_entry(rule: Rule, known: KnownIssues) -> KnownIssue:
    return next(issue for issue in known.issues if issue.id == rule.issue.reported_id)


def explaining_error(error: Raised, op: str | None, known: KnownIssues) -> Iterator[KnownIssue]:
    """The entries that expect this very text. Without the op, as in a backward pass, the text has to be telling."""
    for issue in (each for each in known.issues if each.backend is None and each.duplicate_of is None):
        for selector in issue.selectors:
            is_here = not selector.versions or torch_release() in selector.versions
            is_of_op = selector.selects_op(op) if op else bool(set(selector.checks) - {"forward", "inplace", "errors"})
            pins = (each for each in selector.raises if len(each.pattern) > (0 if op else 20))
            if is_here and is_of_op and not selector.devices and any(each.matches(error) for each in pins):
                yield issue
