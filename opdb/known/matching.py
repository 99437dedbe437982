"""Decides which known issue, if any, explains each of a sample's findings.

Most entries are matched on the facts of the finding alone. An entry with `behaves_like` has a model of its bug: a
function that gives the known wrong answer. It explains a finding only if the op agrees with that model, so the sample
is checked again with the model as its reference.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations

from opdb.known.model import Rule
from opdb.known.wrong_references import Model, model_named
from opdb.model.findings import Finding
from opdb.model.verdicts import Compared, NoReference, Verdict

# A finding and the rule that explains it. With None, the finding is new.
Judged = tuple[Finding, Rule | None]

_MOST_MODELS_AT_ONCE = 3


def explaining_rule(finding: Finding, rules: Iterable[Rule]) -> Rule | None:
    """Return the first of `rules` that explains `finding` without a model, or None."""
    return next((rule for rule in rules if rule.covers(finding) and not rule.selector.needs_model(finding)), None)


def near_entries(finding: Finding, rules: Iterable[Rule]) -> tuple[tuple[str, str], ...]:
    """Return the id and the expected error of each entry that would explain `finding` but for its message."""
    if (error := finding.error) is None:
        return ()
    near = (rule for rule in rules if rule.differs_only_in_message(finding))
    pairs = ((rule.issue.id, str(each)) for rule in near for each in rule.selector.raises if each.type in error.types)
    return tuple(dict.fromkeys(pairs))


def _match_without_models(findings: Sequence[Finding], rules: Sequence[Rule]) -> list[Judged]:
    """Pair each finding with the rule that explains it without a model. Mere effects of another are dropped."""
    judged = [(finding, explaining_rule(finding, rules)) for finding in findings if not finding.incidental]
    # An entry that doesn't say how its bug shows may explain wrong metadata. The findings that may follow from that
    # metadata then count as part of the same bug.
    if any(rule and not rule.selector.is_pinned and finding.kind == "wrong-metadata" for finding, rule in judged):
        return [(finding, rule) for finding, rule in judged if rule or not finding.follows]
    return judged


def _count_new(judged: list[Judged]) -> int:
    return sum(rule is None for _, rule in judged)


def _subsets(names: list[str]) -> Iterator[tuple[str, ...]]:
    """Yield the combinations of models to try, smallest first, since several bugs can meet in one sample."""
    for size in range(1, _MOST_MODELS_AT_ONCE + 1):
        yield from combinations(names, size)


def _match_with_models(
    findings: Sequence[Finding], rules: Sequence[Rule], modelling: list[Rule], verdict: Verdict
) -> list[Judged] | None:
    """Judge a sample's findings again, given how the op compares with the models of some known bugs.

    `verdict` is the sample's verdict with the models of the rules `modelling` as its reference. A finding that is gone
    from it is explained by one of those rules. One that is left is new, unless another of `rules` explains it. Return
    None if the models refuse the call, and so say nothing about it.
    """
    left = list(verdict.findings)
    if isinstance(verdict, Compared):
        models_answer = not any(each.aspect == "refusal" for each in left)
    else:
        is_refused = isinstance(verdict, NoReference) and verdict.error is not None
        models_answer = not is_refused or any(each.kind == "broken-reference" for each in left)
    if not models_answer:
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
        """Return a difference from the models as a finding, told against the right answer where possible."""
        own = originals.get((finding.check, finding.subject))
        if own is None:
            return replace(finding, message=f"allowing for the known bug {ids}, {finding.message}")
        return replace(own, message=f"{own.message}; the known bug {ids} gives another result")

    return known + [
        (finding if rule else beyond(finding), rule) for finding, rule in _match_without_models(left, rules)
    ]


def judge(
    findings: Sequence[Finding], rules: Sequence[Rule], ask_again: Callable[[list[Model]], Verdict]
) -> list[Judged]:
    """Pair each of a sample's findings with the rule that explains it, or with None if it is new.

    `ask_again` checks the sample with some models as its reference. Combinations of models are tried until no new
    finding is left, and otherwise the one that leaves the fewest wins.
    """
    if not findings:
        return []
    best = _match_without_models(findings, rules)
    new = [finding for finding, rule in best if rule is None]
    modelling = [rule for rule in rules if any(rule.covers(each) and rule.selector.needs_model(each) for each in new)]
    # A wrong shape or dtype hides wrong values, so once one model is needed, try the sample's other models too.
    modelling += [
        rule
        for rule in (rules if modelling else ())
        if rule.selector.behaves_like and rule not in modelling and any(map(rule.selects, findings))
    ]
    uses_models = False
    for names in _subsets(list(dict.fromkeys(rule.selector.behaves_like for rule in modelling))):
        chosen = [rule for rule in modelling if rule.selector.behaves_like in names]
        judged = _match_with_models(findings, rules, chosen, ask_again(list(map(model_named, names))))
        # On a tie, prefer the first outcome with models: its messages say that a known bug was allowed for.
        if judged and (
            _count_new(judged) < _count_new(best) or (_count_new(judged) == _count_new(best) and not uses_models)
        ):
            best, uses_models = judged, True
        if not _count_new(best):
            break
    return best
