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
from opdb.watching.recorded import WATCHED, RecordedCall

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


def as_watched(findings: Sequence[Finding], call: RecordedCall, check: str, where: str) -> list[Finding]:
    """Return the findings with their check, the call's tags and, in place of a sample's name, its line."""
    tags = tuple(sorted(call.sample.tags - {f"family={call.sample.family}"}))
    return [replace(each, check=check, sample=where, tags=tags) for each in findings]


def _rules(call: RecordedCall, case: Case, known: KnownIssues) -> list[Rule]:
    rules = [
        replace(each, selector=_for_watching(each.selector))
        for each in known.rules(case, torch_release(), call.op.owner)
    ]
    # Of two shipped entries with one model, the one that names the op is the nearer.
    return sorted(rules, key=lambda rule: rule.issue.shipped and case.op not in rule.selector.ops)


def is_suspect(call: RecordedCall, check: str, known: KnownIssues) -> bool:
    """Whether the entry of a known silent bug selects the call, though it may take other values to show."""
    rules = (each for each in _rules(call, call.case(check), known) if each.issue.effect == "silent")
    return any(each.selector.selects_sample(check, "", call.sample.tags) for each in rules)


def explained(
    findings: Sequence[Finding],
    call: RecordedCall,
    case: Case,
    known: KnownIssues,
    compare: Callable[[RecordedCall], list[Finding]],
) -> list[Judged]:
    """Match findings with the known bugs. `compare` holds the program's result to another reference: a bug's model."""

    def ask_again(models: list[Model]) -> Verdict:
        try:
            left = compare(call.with_models(models))
        except Exception as error:  # a model that was written for other arguments
            return NoReference("the model doesn't take the call", error=Raised.of(error))
        first = findings[0]
        return Compared([replace(each, check=first.check, sample=first.sample, tags=first.tags) for each in left])

    judged = judge(findings, [rule for rule in _rules(call, case, known) if rule.issue.type == "bug"], ask_again)
    # What no model fits is told as it differs from the right answer.
    if all(rule is None for _, rule in judged):
        return [(finding, None) for finding in findings]
    return judged


def main_entry(rule: Rule, known: KnownIssues) -> KnownIssue:
    return next(issue for issue in known.issues if issue.id == rule.issue.reported_id)


def _expecting(finding: Finding, op: str, known: KnownIssues) -> Iterator[KnownIssue]:
    """Yield the entries for this op that expect the very text of the finding's error."""
    assert finding.error is not None
    for issue in (each for each in known.issues if each.backend is None):
        selectors = (each for each in issue.selectors if each.selects_op(op))
        if any(raises.pattern and raises.matches(finding.error) for each in selectors for raises in each.raises):
            yield issue


def may_be_known(finding: Finding, op: str, known: KnownIssues) -> bool:
    return any(_expecting(finding, op, known))


def _note(issue: KnownIssue, known: KnownIssues) -> str:
    issue = next(each for each in known.issues if each.id == issue.reported_id)
    what = "a known PyTorch bug" if issue.type == "bug" else "not supported by PyTorch"
    workaround = f"\nWorkaround:\n{issue.workaround.rstrip()}" if issue.workaround else ""
    return f"pytest-njt: this is {what}, {issue.id}: {issue.title}{workaround}"


def note_on_refusal(finding: Finding, op: str, known: KnownIssues) -> str | None:
    """For an op without a reference: only a deliberate refusal says by its words alone what the cause is."""
    refusals = (each for each in _expecting(finding, op, known) if each.type == "unsupported")
    return next((_note(each, known) for each in refusals if any(op in own.ops for own in each.selectors)), None)


def note_on_error(finding: Finding, call: RecordedCall, check: str, known: KnownIssues) -> str | None:
    """Return a note on the known issue that has made a call raise, if the reference takes that call."""
    if call.reference_result().error is not None:
        return None
    [finding], issues = as_watched([finding], call, check, ""), list(_expecting(finding, call.op.name, known))
    rules = (each for each in _rules(call, call.case(check), known) if each.issue in issues)
    return next((_note(each.issue, known) for each in rules if each.covers(finding)), None)
