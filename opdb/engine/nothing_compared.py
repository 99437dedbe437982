"""Decides what becomes of a case in which no result was compared.

Such a case never passes. It is skipped if the op isn't expected to work there, as for a bitwise op on floats. It fails
if the op should have worked, as in a dtype that it lists.
"""

from collections import Counter
from collections.abc import Iterable

from opdb.checks.base import Check, Question
from opdb.checks.call import FORWARD, INPLACE
from opdb.checks.trial import Trial
from opdb.engine.fuzzing import fuzzed_checks
from opdb.engine.judging import Answer, Judge
from opdb.model.raised import Raised
from opdb.model.sample import Sample
from opdb.model.verdicts import Compared, has_compared_results


def compared_count(answers: dict[Question, Answer]) -> int:
    """Return how many samples had their results compared.

    The count is 0 if only empty samples were compared though there were others. An op that refuses every tensor with
    elements has shown nothing by agreeing on empty ones.
    """
    compared = [sample for (_, sample), answer in answers.items() if has_compared_results(answer.verdict)]
    return len(compared) if _all_empty(sample for _, sample in answers) or not _all_empty(compared) else 0


def _all_empty(samples: Iterable[Sample]) -> bool:
    return all("all-empty" in sample.tags for sample in samples)


def commonest_reason(answers: Iterable[Answer]) -> str:
    """Return the most frequent reason why these samples were not compared, in words for the report."""

    def reason(answer: Answer) -> str | None:
        if rule := next((rule for _, rule in answer.judged if rule is not None), None):
            return f"unsupported ({rule.issue.id}): {rule.issue.title}"
        return None if isinstance(answer.verdict, Compared) else answer.verdict.why

    return next(iter(Counter(filter(None, map(reason, answers))).most_common(1)), ("every result is empty",))[0]


def _is_explained(judge: Judge, question: Question) -> bool:
    """Whether the sample was compared and had elements, or has a finding, or is not meant to be compared."""
    verdict, judged = judge.ask(*question)
    if isinstance(verdict, Compared) and not judged:
        return "all-empty" not in question[1].tags
    return bool(judged) or getattr(verdict, "by_design", False)


def _is_unsupported(judge: Judge, question: Question) -> bool:
    check, sample = question
    rules = (rule for rule in judge.rules if rule.issue.type == "unsupported")
    return any(rule.selector.selects_sample(check.name, sample.name, sample.tags) for rule in rules)


def _cpu_answers(judge: Judge, sample: Sample) -> bool:
    """Whether the sample has elements, and the reference gives a result for it on the CPU."""
    return "all-empty" not in sample.tags and Trial(judge.op, sample).reference_result().error is None


def _cpu_refuses_alike(judge: Judge, sample: Sample, error: Raised) -> bool:
    """Whether PyTorch's own op raises `error` on the CPU too, so that the refusal is not the device's."""
    trial = Trial(judge.op, sample)
    if not trial.op.is_pytorchs:  # a user's kernel for a device must not be handed CPU tensors
        return False
    on_cpu = trial.attempt(lambda: trial.call(trial.builder().build())).error
    return on_cpu is not None and Raised.of(on_cpu).text == error.text


def why_it_should_work(judge: Judge, check: Check, dtype: str) -> str | None:
    """Return why the case should have compared something, such as "mylib.scan lists float16", or None to skip it.

    This looks at all of the level's samples, and not only at those that were selected or drawn. So a case doesn't fail
    just because the user picked a sample that is refused.
    """
    op = judge.op
    if judge.device == "cpu" and not op.promises(dtype):
        return None
    checks = fuzzed_checks(op, dtype) if check.draws else [check]
    questions = [(each, sample) for each in checks for sample in judge.level_samples(each, dtype)]
    if any(_is_explained(judge, each) for each in questions) or all(_is_unsupported(judge, each) for each in questions):
        return None
    if judge.device != "cpu":
        answered = (each for each in questions if _cpu_answers(judge, each[1]))
        errors = [(each[1], error) for each in answered if (error := getattr(judge.ask(*each).verdict, "error", None))]
        if not all(error.is_missing_kernel or _cpu_refuses_alike(judge, sample, error) for sample, error in errors):
            return f"the CPU answers what {judge.device} refuses"
        if errors or not op.promises(dtype):
            return None
    # If `forward` is in order, the result may just have another dtype than the input, as the sine of an integer does.
    # The op then can't work in place.
    if check is INPLACE and FORWARD.suits(op) and why_it_should_work(judge, FORWARD, dtype) is None:
        return None
    return f"{dtype} is the lead dtype of {op.name}" if dtype == op.coverage.lead_dtype else f"{op.name} lists {dtype}"
