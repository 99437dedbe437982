"""Runs a case, which is one op, check, device and dtype.

It runs the check on each sample, and matches the findings with the entries of the known-issues files. It then looks for
what only the case as a whole can show: biased rounding, entries that no longer apply, and nothing compared.
"""

import gc
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from opdb.checks import CHECKS, FORWARD
from opdb.checks.base import Check, Question
from opdb.comparison import rounding
from opdb.engine import fuzzing, levels, nothing_compared, planning, registry
from opdb.engine.judging import Answer, Judge
from opdb.engine.refusals import Refusals
from opdb.engine.selection import op_and_check
from opdb.known.matching import explaining_rule, near_entries
from opdb.known.model import KnownIssues, Rule
from opdb.model.families import SPECIAL
from opdb.model.findings import Finding
from opdb.model.op import Op
from opdb.model.raised import Raised
from opdb.model.results import DEFAULT_SEED, Case, CaseResult, Settings
from opdb.model.sample import Sample
from opdb.model.verdicts import BothRefused, Compared, NoReference
from opdb.runtime import devices, emulation
from opdb.runtime.devices import torch_release

_WORST_FIRST = ("failed", "known", "unsupported", "passed")


@dataclass
class _CaseRun:
    """One case while it runs. `judge` answers questions about samples, and `result` collects what is reported."""

    judge: Judge
    check: Check
    result: CaseResult
    recorded: dict[Question, Answer] = field(default_factory=dict)

    def _with_known_issue(self, finding: Finding, rule: Rule | None) -> Finding:
        """Return `finding` with the entry that explains it or, if it is new, with those that nearly do."""
        if rule is None:
            return replace(finding, near=near_entries(finding, self.judge.rules))
        return replace(finding, known=rule.issue.reported_id)

    def record(self, check: Check, sample: Sample) -> Answer:
        """Run `check` on `sample`, and add its findings and its worst outcome to the result."""
        verdicts = {"passed"}
        answer = self.recorded[check, sample] = self.judge.ask(check, sample)
        for finding, rule in answer.judged:
            if rule is None and self.judge.settings.debug:
                check.run(replace(self.judge.trial(sample), debug=True))
                raise AssertionError(f"{finding.sample}: {finding.kind}: {finding.message}")
            verdict = "failed" if rule is None else "known" if rule.issue.type == "bug" else "unsupported"
            verdicts.add(verdict)
            listed = self._with_known_issue(finding, rule)
            # Several samples can have their findings blamed on the same simpler call. List that call's only once.
            is_repeat = finding.check != check.name and listed in self.result.findings
            if verdict != "unsupported" and not is_repeat:
                self.result.findings.append(listed)
        self.result.samples[min(verdicts, key=_WORST_FIRST.index)] += 1
        return answer

    def curated(self) -> None:
        """Run the samples that the level plans, or those that the user selected."""
        judge, check, settings = self.judge, self.check, self.judge.settings
        samples = planning.planned(judge.op, check, self.result.case.dtype, settings)
        if check.batching is not None:
            judge.ask_in_batches(check, check.batching, samples)
        needs_every_sample = settings.selects_samples or check.invalid or check.name in levels.STEPS
        # The database's references refuse a call for its dtypes, so similar calls can be skipped. A user's reference
        # may refuse one for its size, and answer the next.
        skips_repeated_refusals = judge.op.original.is_pytorchs and not needs_every_sample
        ask = partial(self.record, check)
        ask_each = partial(Refusals(check).ask_unless_repeated, ask=ask) if skips_repeated_refusals else ask
        for sample in samples:
            ask_each(sample)
        if not settings.selects_samples:
            self.result.left_out = planning.left_out(
                judge.op, check, self.result.case.dtype, settings.level, settings.seed
            )
            samples = [sample for _, sample in self.recorded]
            self._find_biased_rounding(samples)
            if check is FORWARD and judge.op.coverage.promised_axes:
                self._find_unanswered_options(samples)
            if settings.seed == DEFAULT_SEED:
                self._find_stale_entries(samples)

    def fuzzed(self) -> None:
        """Run samples that Hypothesis draws. Of those that fail, only the smallest is reported."""

        def fails(check: Check, sample: Sample) -> bool:
            drawn[check, sample] = any(rule is None for _, rule in self.judge.ask(check, sample).judged)
            return drawn[check, sample]

        def record_and_go_on(check: Check, sample: Sample) -> bool:
            if (check, sample) not in self.recorded:
                self.record(check, sample)
            return False

        drawn: dict[Question, bool] = {}
        search = partial(fuzzing.search, self.judge.op, self.result.case, self.judge.settings)
        smallest = search(fails)
        for question, has_failed in drawn.items():
            if question == smallest or not has_failed:
                self.record(*question)
        if smallest is not None and self.judge.settings.drafting:
            # The user wants draft entries for new findings. Once those excuse this failure, the next run will search
            # past it. So search without stopping now, to get drafts for all that the next run will draw.
            search(record_and_go_on)

    def conclude(self) -> None:
        """Count the compared samples, and decide whether the case is skipped or fails for having compared nothing."""
        result, case, answers = self.result, self.result.case, self.recorded.values()
        verdicts = (answer.verdict for answer in answers)
        unemulated = [each for each in verdicts if isinstance(each, NoReference) and each.is_unemulated]
        result.unemulated = dict(Counter(each.why for each in unemulated))
        gap = next((each.why for each in unemulated if not each.by_design), None)
        # The emulator could not run some sample, so the case must not pass, whatever the others showed.
        if gap is not None and not (result.new_findings or result.stale):
            result.skipped = gap
        elif not answers:
            result.skipped = f"{case.op} has no {case.check} sample in {case.dtype}"
        elif not self.check.compares_results:
            excused = [each.verdict for each in answers if isinstance(each.verdict, NoReference)]
            if not any(isinstance(each.verdict, Compared) for each in answers) and not result.findings:
                result.skipped = next((each.why for each in excused if each.by_design), None)
        else:
            result.compared = nothing_compared.compared_count(self.recorded)
            if not (result.compared or result.findings or result.stale):
                self._fail_or_skip_uncompared(nothing_compared.commonest_reason(answers))

    def _fail_or_skip_uncompared(self, reason: str) -> None:
        if promise := nothing_compared.why_it_should_work(self.judge, self.check, self.result.case.dtype):
            message = f"no result was compared, though {promise}; {reason}"
            errors = (getattr(answer.verdict, "error", None) for answer in self.recorded.values())
            error = next((each for each in errors if each is not None and str(each) in reason), None)
            self.result.findings.append(Finding("nothing-compared", message, self.check.name, error=error))
        else:
            self.result.skipped = f"nothing was compared; {reason}"

    def _find_biased_rounding(self, samples: list[Sample]) -> None:
        """Add a finding if the samples that passed one by one have rounding errors that don't average out."""
        agreed = (each for each in samples if SPECIAL not in each.traits and not self._fails(each))
        noted = {each: self.judge.rounding.get((self.check.name, each)) for each in agreed}
        for found in rounding.leaning({sample: errors for sample, errors in noted.items() if errors is not None}):
            finding = replace(found, check=self.check.name)
            self.result.findings.append(self._with_known_issue(finding, explaining_rule(finding, self.judge.rules)))

    def _find_unanswered_options(self, samples: list[Sample]) -> None:
        """Add a finding for each value in `define`'s `options` or `sizes` that the op takes and its reference doesn't.

        No result is compared for such a value. The samples with other values would make the case pass, whatever the op
        gives for this one.
        """
        judge, check = self.judge, self.check

        def listed_picks(sample: Sample) -> list[str]:
            return [f"{name}={sample.picks[name]}" for name in judge.op.coverage.promised_axes]

        def is_compared(sample: Sample) -> bool:
            return "all-empty" not in sample.tags and isinstance(judge.ask(check, sample).verdict, Compared)

        compared = {tag for sample in samples if is_compared(sample) for tag in listed_picks(sample)}
        if not compared:  # if nothing at all was compared, `conclude` reports that
            return
        refusals: dict[str, Raised] = {}
        for sample in samples:
            verdict = judge.ask(check, sample).verdict
            if isinstance(verdict, NoReference) and verdict.error is not None and not verdict.findings:
                refusals |= {tag: verdict.error for tag in listed_picks(sample) if tag not in (*compared, *refusals)}
        for tag, error in refusals.items():
            # This level may have met the option only beside others that the reference refuses.
            further = planning.thorough(judge.op, check, self.result.case.dtype, judge.settings.seed)
            if answered := next((each for each in further if tag in each.tags and is_compared(each)), None):
                if (check, answered) not in self.recorded:
                    self.record(check, answered)
                continue
            message = f"no result was compared with {tag}, which {judge.op.name} lists; the reference raises {error}"
            self.result.findings.append(Finding("nothing-compared", message, check.name, tags=(tag,), error=error))

    def _fails(self, sample: Sample) -> bool:
        return bool(self.judge.ask(self.check, sample).without_stray_reads)

    def _has_stray_read(self, sample: Sample) -> bool:
        answer = self.judge.ask(self.check, sample)
        return answer.judged != answer.without_stray_reads

    def _has_no_kernel(self, sample: Sample) -> bool:
        verdict = self.judge.ask(self.check, sample).verdict
        return isinstance(verdict, BothRefused) and verdict.error.is_missing_kernel

    def _lacks_right_answer(self, sample: Sample) -> bool:
        """Whether a sample that was meant to be valid has no right result, as when the reference refuses it."""
        verdict = self.judge.ask(self.check, sample).verdict
        if isinstance(verdict, Compared):
            is_refused = any(each.kind == "missing-error" for each in verdict.findings)
        else:
            is_refused = verdict.error is not None or not verdict.findings
        return is_refused and not self.check.invalid

    def _find_stale_entries(self, samples: list[Sample]) -> None:
        """Find the known bugs whose entries select samples of this case, though the bug shows in none of them.

        If the entry lists this release and device, it is stale and fails the case. Otherwise it is only noted as fixed.
        An entry with `strict = false` is passed over, since its bug shows only by chance.
        """
        check, result = self.check, self.result
        by_issue: dict[str, list[Rule]] = {}
        # An entry that names no check is about all of them. But the costly checks run too few samples to tell that a
        # bug is gone, so they test only the entries that name them.
        unnamed = () if check.name in levels.STEPS else CHECKS
        for rule in self.judge.rules:
            if rule.issue.type == "bug" and rule.selector.strict and check.name in (rule.selector.checks or unnamed):
                by_issue.setdefault(rule.issue.id, []).append(rule)
        for issue, rules in by_issue.items():
            shows = self._has_stray_read if all(rule.selector.is_of_stray_reads for rule in rules) else self._fails
            failing = [sample for sample in samples if shows(sample) and not self._lacks_right_answer(sample)]
            if _selected(rules, check, failing) or any(each.known == issue for each in result.findings):
                continue
            selected = [each for each in _selected(rules, check, samples) if not self._has_no_kernel(each)]
            if not any(rule.explains("missing-error") for rule in rules if rule.selector.kinds):
                # A call that has no right answer can't show a wrong one.
                selected = [sample for sample in selected if not self._lacks_right_answer(sample)]
            if not selected or any(map(shows, selected)):
                continue
            # This level may have drawn only the harmless ones among the samples that the entry selects.
            further = planning.thorough(self.judge.op, check, result.case.dtype, self.judge.settings.seed)
            if not any(map(shows, _selected(rules, check, further))):
                (result.stale if any(rule.listed for rule in rules) else result.fixed).append(issue)


def _selected(rules: list[Rule], check: Check, samples: list[Sample]) -> list[Sample]:
    """Return the samples that any of the rules selects."""
    return [s for s in samples if any(rule.selector.selects_sample(check.name, s.name, s.tags) for rule in rules)]


@contextmanager
def _fewer_garbage_collections() -> Iterator[None]:
    """Run Python's garbage collector less often.

    Reference counting frees a sample's objects, so a collection would only scan the cached operands again.
    """
    before = gc.get_threshold()
    gc.set_threshold(before[0] and max(before[0], 20_000))
    try:
        yield
    finally:
        gc.set_threshold(*before)


def ask_sample(
    op: Op, check: Check, sample: Sample, device: str = "cpu", level: str = "default", rules: Sequence[Rule] = ()
) -> Answer:
    """Run one check on one sample, as a case would, and return the verdict with each finding's known issue."""
    with devices.comparable(device):
        return Judge(op, device, Settings(level, sample.seed), list(rules)).ask(check, sample)


def run_sample(
    op: Op, check: Check, sample: Sample, device: str = "cpu", level: str = "default", rules: Sequence[Rule] = ()
) -> list[Finding]:
    """Run one check on one sample, and return the findings that none of the known-issue `rules` explains."""
    return [finding for finding, rule in ask_sample(op, check, sample, device, level, rules).judged if rule is None]


def prepare(case: Case, settings: Settings, tell: Callable[[str], None] = lambda line: None) -> None:
    """Do a backend's slow setup for the case, such as compiling its kernels, unless that is done already.

    The process that supervises cases calls this before it starts a timeout. `tell` gets lines of progress.
    """
    op = registry.get(case.op, settings.backend)
    if op.setup.prepare is not None:
        op.setup.prepare(case.dtype, tell)


def run_case(
    case: Case,
    settings: Settings = Settings(),
    known: KnownIssues = KnownIssues(),
    *,
    on_step: Callable[[str], None] | None = None,
    fatal: Mapping[str, Finding] | None = None,
) -> CaseResult:
    """Run one case in this process, and return its result. Torch's global state is left as it was.

    `on_step` is called with a key before each step that could crash or hang. A supervisor that sees the process die
    runs the case again with that key in `fatal`. The step is then skipped, and its sample gets the given finding.
    """
    started = time.perf_counter()
    op, check = op_and_check(case, settings)
    result = CaseResult(case, skipped=op.missing(case.device) or devices.lacks_dtype(case.device, case.dtype))
    result.emulated_devices = devices.count(case.device) if emulation.is_emulated(case.device) else 0
    if result.skipped is None:
        prepare(case, settings)
        rules = known.rules(case, torch_release(), op.owner)
        judge = Judge(op, case.device, settings, rules, on_step, fatal or {}, result.routes)
        run = _CaseRun(judge, check, result)
        with devices.comparable(case.device), devices.watched(case.device), _fewer_garbage_collections():
            run.fuzzed() if check.draws else run.curated()
            run.conclude()
    result.seconds = time.perf_counter() - started
    return result
