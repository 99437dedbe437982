"""Finds the known issue that explains a wrong result or an error in a watched call.

Known-issue entries select samples by their tags. A watched call has only the tags that can be read off its tensors,
such as "holes", and none that name a sample's options, such as "dim=ragged". An entry that asks for such a tag can
still match by other evidence: its model of the bug gives the same result, or its exception has the same text.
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
from opdb.ops import scale
from opdb.runtime.devices import torch_release
from opdb.watching.recorded import OWN_REFERENCE, POOLED, WATCHED, RecordedCall

_OBSERVABLE_TAGS = STRUCTURE_TAGS | {WATCHED, "dense-needs-grad", "complex", "fused", "first-step-skipped"}
# The axes on which it is known what a watched call has: for example, it is eager, and differentiated once.
_SETTLED_AXES = ("variant", "needs-grad", "ndim", "order", "compiler", "operands", "tensors", "condition")
# The axes whose options only make a bug more likely to show, so that a call can have the bug without them.
_INCIDENTAL_AXES = ("family", "cotangent", "lengths", "wrong")


def _is_observable(tag: str) -> bool:
    """Whether one can tell from a watched call if it has this tag."""
    return tag in _OBSERVABLE_TAGS or tag.removeprefix("check_").partition("=")[0] in _SETTLED_AXES


def _for_watching(selector: Selector) -> Selector:
    """Return the selector without the tags that no watched call can have, where the entry can do without them."""

    def is_needed(either: str) -> bool:
        tags = alternatives(either)
        if all(map(_is_observable, tags)) or not selector.is_pinned or WATCHED in selector.tags:
            return True
        has_evidence = selector.behaves_like or (selector.raises and all(each.pattern for each in selector.raises))
        return not has_evidence and not all(tag.partition("=")[0] in _INCIDENTAL_AXES for tag in tags)

    # A program's plain call may be an invalid one, or be under a condition that its tags show.
    has_condition = any(either.startswith("condition=") for either in selector.tags)
    fits_plain_calls = "errors" in selector.checks or ("conditions" in selector.checks and has_condition)
    is_of_dtensors = selector.checks == ("sharded",)
    checks = (*selector.checks, "forward", "inplace") if fits_plain_calls or is_of_dtensors else selector.checks
    return replace(selector, tags=(*filter(is_needed, selector.tags), *[POOLED] * is_of_dtensors), checks=checks)


def as_watched(findings: Sequence[Finding], call: RecordedCall, check: str, where: str) -> list[Finding]:
    """Return the findings with their check, the call's tags and, in place of a sample's name, its line."""
    tags = tuple(sorted(call.sample.tags - {f"family={call.sample.family}"}))
    return [replace(each, check=check, sample=where, tags=tags) for each in findings]


def _is_of_the_dense_op(rule: Rule, op: str) -> bool:
    """Whether the rule selects samples that are held to the true value, where the dense op may be wrong too."""
    picks = (tag.partition("=") for either in rule.selector.tags for tag in alternatives(either))
    return any(axis in ("values", "cotangent") and scale.gets(op, label) for axis, _, label in picks)


def _rules(call: RecordedCall, case: Case, known: KnownIssues, *, of_the_dense_op: bool = False) -> list[Rule]:
    """Return the known issues' rules that apply to a call, adapted to watching and in the order to try them."""

    def can_fit(rule: Rule) -> bool:
        if OWN_REFERENCE in call.sample.tags:  # the models that were written for the op cases take other arguments
            return WATCHED in rule.selector.tags
        return not of_the_dense_op or _is_of_the_dense_op(rule, case.op)

    rules = [
        replace(each, selector=_for_watching(each.selector))
        for each in known.rules(case, torch_release(), call.op.owner)
        if not each.issue.shipped or can_fit(each)
    ]
    # If two shipped entries fit, the one that names the op is more specific than one with a glob, so it goes first.
    return sorted(rules, key=lambda rule: rule.issue.shipped and case.op not in rule.selector.ops)


def is_suspect(call: RecordedCall, check: str, known: KnownIssues) -> bool:
    """Whether a known silent bug could affect this call. Its result may be right now, and wrong with other values."""
    rules = (each for each in _rules(call, call.case(check), known) if each.issue.effect == "silent")
    return any(each.selector.selects_sample(check, "", call.sample.tags) for each in rules)


def explained(
    findings: Sequence[Finding],
    call: RecordedCall,
    case: Case,
    known: KnownIssues,
    compare: Callable[[RecordedCall], list[Finding]],
) -> list[Judged]:
    """Pair each finding with the known bug that explains it, or with None.

    `compare` compares the program's result again, with the model of a bug in place of the reference.
    """

    def ask_again(models: list[Model]) -> Verdict:
        try:
            left = compare(call.with_models(models))
        except Exception as error:  # a model that was written for other arguments
            return NoReference("the model doesn't take the call", error=Raised.of(error))
        first = findings[0]
        return Compared([replace(each, check=first.check, sample=first.sample, tags=first.tags) for each in left])

    # If the result is as wrong as the dense op's, then it agrees with every model that changes nothing in this call.
    is_dense = call.is_reference_unreliable and not ask_again([]).findings
    rules = _rules(call, case, known, of_the_dense_op=is_dense)
    judged = judge(findings, [rule for rule in rules if rule.issue.type == "bug"], ask_again)
    # If no bug explains anything, report how the result differs from the right answer, and not from some bug's model.
    if all(rule is None for _, rule in judged):
        return [(finding, None) for finding in findings]
    return judged


def main_entry(rule: Rule, known: KnownIssues) -> KnownIssue:
    """Return the entry that a rule's findings are reported under, which is another one if its own is a duplicate."""
    return next(issue for issue in known.issues if issue.id == rule.issue.reported_id)


def _entries_with_same_error(finding: Finding, op: str, known: KnownIssues) -> Iterator[KnownIssue]:
    """Yield the entries for this op that expect the very text of the finding's error."""
    assert finding.error is not None
    for issue in (each for each in known.issues if each.backend is None):
        selectors = (each for each in issue.selectors if each.selects_op(op))
        if any(raises.pattern and raises.matches(finding.error) for each in selectors for raises in each.raises):
            yield issue


def may_be_known(finding: Finding, op: str, known: KnownIssues) -> bool:
    """Whether any entry expects the text of the finding's error. This is cheap, and rules out most errors."""
    return any(_entries_with_same_error(finding, op, known))


def _note(issue: KnownIssue, known: KnownIssues) -> str:
    issue = next(each for each in known.issues if each.id == issue.reported_id)
    what = "a known PyTorch bug" if issue.type == "bug" else "not supported by PyTorch"
    workaround = f"\nWorkaround:\n{issue.workaround.rstrip()}" if issue.workaround else ""
    return f"pytest-njt: this is {what}, {issue.id}: {issue.title}{workaround}"


def note_on_refusal(finding: Finding, op: str, known: KnownIssues) -> str | None:
    """Return a note on the known issue that has made an op without a reference raise, or None.

    Without a reference, the call may just be invalid. So only the entries of type "unsupported" that name the op count,
    because the text of a deliberate refusal is enough to tell its cause.
    """
    refusals = (each for each in _entries_with_same_error(finding, op, known) if each.type == "unsupported")
    return next((_note(each, known) for each in refusals if any(op in own.ops for own in each.selectors)), None)


def note_on_error(finding: Finding, call: RecordedCall, check: str, known: KnownIssues) -> str | None:
    """Return a note on the known issue that has made a call raise, if the reference takes that call."""
    if call.reference_result().error is not None:
        return None
    [finding], issues = (
        as_watched([finding], call, check, ""),
        list(_entries_with_same_error(finding, call.op.name, known)),
    )
    rules = (each for each in _rules(call, call.case(check), known) if each.issue in issues)
    return next((_note(each.issue, known) for each in rules if each.covers(finding)), None)
