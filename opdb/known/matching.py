"""Which known issue explains each of a sample's findings. One that models its bug has the sample asked again."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations

from opdb.known.model import Rule
from opdb.known.wrong_references import Model, model_named
from opdb.model.findings import Finding
from opdb.model.verdicts import Compared, NoReference, Verdict

Judged = tuple[Finding, Rule | None]

_MOST_MODELS_AT_ONCE = 3


def explaining_rule(finding: Finding, rules: Iterable[Rule]) -> Rule | None:
    """The first that needs no model to explain it."""
    return next((rule for rule in rules if rule.covers(finding) and not rule.selector.needs_model(finding)), None)


def near_entries(finding: Finding, rules: Iterable[Rule]) -> tuple[tuple[str, str], ...]:
    """Return the id and the expected error of each entry that would explain `finding` but for its message."""
    if (error := finding.error) is None:
        return ()
    near = (rule for rule in rules if rule.differs_only_in_message(finding))
    pairs = ((rule.issue.id, str(each)) for rule in near for each in rule.selector.raises if each.type in error.types)
    return tuple(dict.fromkeys(pairs))


def _matched(findings: Sequence[Finding], rules: Sequence[Rule]) -> list[Judged]:
    judged = [(finding, explaining_rule(finding, rules)) for finding in findings if not finding.incidental]
    # An entry that doesn't say how its bug shows takes what lies behind wrong metadata for a part of it.
    if any(rule and not rule.selector.is_pinned and finding.kind == "wrong-metadata" for finding, rule in judged):
        return [(finding, rule) for finding, rule in judged if rule or not finding.follows]
    return judged


def _new_ones(judged: list[Judged]) -> int:
    return sum(rule is None for _, rule in judged)


def _subsets(names: list[str]) -> Iterator[tuple[str, ...]]:
    for size in range(1, _MOST_MODELS_AT_ONCE + 1):
        yield from combinations(names, size)


def _held_to_models(
    findings: Sequence[Finding], rules: Sequence[Rule], modelling: list[Rule], verdict: Verdict
) -> list[Judged] | None:
    """`verdict` is the sample's with the models of these rules as its reference. None: they model no such call."""
    left = list(verdict.findings)
    if isinstance(verdict, Compared):
        is_fit = not any(each.aspect == "refusal" for each in left)
    else:
        is_refused = isinstance(verdict, NoReference) and verdict.error is not None
        is_fit = not is_refused or any(each.kind == "broken-reference" for each in left)
    if not is_fit:
        return None
    subjects, left_subjects = ({(each.check, each.subject) for each in some} for some in (findings, left))
    if all(each.aspect in ("values", "gradient") for each in findings):  # a gradient that was right needs no model
        left = [each for each in left if each.aspect != "gradient" or (each.check, each.subject) in subjects]
    known: list[Judged] = [
        (finding, rule)
        for finding in findings
        if (finding.check, finding.subject) not in left_subjects and not finding.incidental
        if (rule := next((each for each in modelling if each.covers(finding)), None))
    ]
    ids = " and ".join(dict.fromkeys(rule.issue.reported_id for rule in modelling))
    originals = {(each.check, each.subject): each for each in findings if not each.incidental}

    def beyond(finding: Finding) -> Finding:
        """As it differs from the right answer, if it does."""
        own = originals.get((finding.check, finding.subject))
        if own is None:
            return replace(finding, message=f"allowing for the known bug {ids}, {finding.message}")
        return replace(own, message=f"{own.message}; the known bug {ids} gives another result")

    return known + [(finding if rule else beyond(finding), rule) for finding, rule in _matched(left, rules)]


def judge(
    findings: Sequence[Finding], rules: Sequence[Rule], ask_again: Callable[[list[Model]], Verdict]
) -> list[Judged]:
    if not findings:
        return []
    best = _matched(findings, rules)
    new = [finding for finding, rule in best if rule is None]
    modelling = [rule for rule in rules if any(rule.covers(each) and rule.selector.needs_model(each) for each in new)]
    # A bug that changes a result's shape or dtype hides those that change its values.
    modelling += [
        rule
        for rule in (rules if modelling else ())
        if rule.selector.behaves_like and rule not in modelling and any(map(rule.selects, findings))
    ]
    is_held = False
    for names in _subsets(list(dict.fromkeys(rule.selector.behaves_like for rule in modelling))):
        chosen = [rule for rule in modelling if rule.selector.behaves_like in names]
        judged = _held_to_models(findings, rules, chosen, ask_again(list(map(model_named, names))))
        if judged and (_new_ones(judged) < _new_ones(best) or (_new_ones(judged) == _new_ones(best) and not is_held)):
            best, is_held = judged, True
        if not _new_ones(best):
            break
    return best
