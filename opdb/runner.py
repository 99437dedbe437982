"""Runs a case: asks its check of every sample, and matches what it finds against the known issues."""

import gc
import hashlib
import time
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

from opdb import devices, planning, registry
from opdb.checks import CHECKS, fuzz
from opdb.checks.base import Batching, Check, NotApplicable
from opdb.devices import torch_release
from opdb.known.model import KnownIssues, Rule
from opdb.op import Op
from opdb.results import DEFAULT_SEED, Case, CaseResult, Finding, Settings
from opdb.sample import Sample
from opdb.trial import Trial

_WORST_FIRST = ("failed", "known", "unsupported", "passed")


def explaining_rule(finding: Finding, rules: Iterable[Rule]) -> Rule | None:
    tags = frozenset(finding.tags)
    for rule in rules:
        if rule.explains(finding.kind) and rule.selector.selects_sample(finding.check, finding.sample, tags):
            return rule
    return None


def _step_key(check: Check, samples: list[Sample]) -> str:
    names = " ".join([sample.name for sample in samples])
    return f"{check.name} {names if len(names) < 2000 else hashlib.sha256(names.encode()).hexdigest()}"


@dataclass
class _Run:
    op: Op
    settings: Settings
    rules: list[Rule]
    result: CaseResult
    on_step: Callable[[str], None] | None
    fatal: Mapping[str, Finding]
    asked: dict[tuple[str, Sample], list[Finding]] = field(default_factory=dict)
    refused: set[Sample] = field(default_factory=set)

    def trial(self, sample: Sample) -> Trial:
        return Trial(self.op, sample, self.result.case.device, level=self.settings.level, routes=self.result.routes)

    def step(self, check: Check, samples: list[Sample]) -> Finding | None:
        """Announces a step, unless it is one that has ended a process before."""
        key = _step_key(check, samples)
        if key in self.fatal:
            return self.fatal[key]
        if self.on_step is not None:
            self.on_step(key)
        for generator in devices.generators(self.result.case.device):
            generator.manual_seed(zlib.crc32(f"{key} {self.settings.seed}".encode()))
        return None

    def ask(self, check: Check, sample: Sample) -> list[Finding]:
        findings = self.asked.get((check.name, sample))
        if findings is None:
            return self._note(check, sample, self._presupposed_findings(check, sample) or self._findings(check, sample))
        return findings

    def _findings(self, check: Check, sample: Sample) -> list[Finding]:
        fatal = self.step(check, [sample])
        if fatal is None:
            trial = self.trial(sample)
            findings = check.run(trial)
            if trial.refused and not check.invalid:
                self.refused.add(sample)
            return findings
        # A device-side assert is how a device refuses invalid input.
        return [] if check.invalid and fatal.kind == "unexpected-error" else [fatal]

    def _presupposed_findings(self, check: Check, sample: Sample) -> list[Finding]:
        for question in check.presupposes(self.op, sample) if check.presupposes else ():
            with suppress(NotApplicable):
                if findings := self.ask(*question):
                    return findings
        return []

    def _note(self, check: Check, sample: Sample, findings: list[Finding]) -> list[Finding]:
        noted = self.asked[check.name, sample] = [check.attributed(finding, sample) for finding in findings]
        return noted

    def _ask_in_batches(self, check: Check, batching: Batching, samples: list[Sample]) -> None:
        groups: dict[Hashable, list[Sample]] = {}
        for sample in samples:
            if not self._presupposed_findings(check, sample):
                groups.setdefault(batching.group(sample), []).append(sample)
        hopeful = []
        for group in groups.values():
            if any(self._is_selected(check, sample) for sample in group):  # it would cost its batch a bisection
                self._ask_together(check, batching, [group])
            else:
                hopeful.append(group)
        for start in range(0, len(hopeful), batching.size):
            self._ask_together(check, batching, hopeful[start : start + batching.size])

    def _ask_together(self, check: Check, batching: Batching, groups: list[list[Sample]]) -> None:
        """Settles as many samples as possible at once, and halves what is left."""
        if groups and self.step(check, [sample for group in groups for sample in group]) is None:
            trials = [list(map(self.trial, group)) for group in groups]
            for sample, findings in batching.run(trials).items():
                self._note(check, sample, findings)
            self.refused.update(trial.sample for group in trials for trial in group if trial.refused)
        if len(groups) > 1:
            left = [group for group in groups if (check.name, group[0]) not in self.asked]
            self._ask_together(check, batching, left[: len(left) // 2])
            self._ask_together(check, batching, left[len(left) // 2 :])

    def is_new(self, finding: Finding) -> bool:
        return explaining_rule(finding, self.rules) is None

    def record(self, check: Check, sample: Sample) -> None:
        verdicts = {"passed"}
        for finding in self.ask(check, sample):
            rule = explaining_rule(finding, self.rules)
            if rule is None and self.settings.debug:
                check.run(replace(self.trial(sample), debug=True))
                raise AssertionError(f"{finding.sample}: {finding.kind}: {finding.message}")
            verdict = "failed" if rule is None else "known" if rule.issue.type == "bug" else "unsupported"
            verdicts.add(verdict)
            listed = replace(finding, known=None if rule is None else rule.issue.id)
            # Several samples can be blamed on one plain call.
            is_repeat = finding.check != check.name and listed in self.result.findings
            if verdict != "unsupported" and not is_repeat:
                self.result.findings.append(listed)
        self.result.samples[min(verdicts, key=_WORST_FIRST.index)] += 1

    def curated(self, check: Check) -> None:
        samples = planning.planned(self.op, check, self.result.case.dtype, self.settings)
        if check.batching is not None:
            self._ask_in_batches(check, check.batching, samples)
        for sample in samples:
            self.record(check, sample)
        if self.settings.seed == DEFAULT_SEED and not self.settings.samples:
            self._find_stale(check, samples)

    def _is_selected(self, check: Check, sample: Sample) -> bool:
        return any(rule.selector.selects_sample(check.name, sample.name, sample.tags) for rule in self.rules)

    def _find_stale(self, check: Check, samples: list[Sample]) -> None:
        by_issue: dict[str, list[Rule]] = {}
        # Such a check meets few of the eager samples, so it answers only for the entries that name it.
        unnamed = () if check.presupposes else CHECKS
        for rule in self.rules:
            if rule.issue.type == "bug" and rule.selector.strict and check.name in (rule.selector.checks or unnamed):
                by_issue.setdefault(rule.issue.id, []).append(rule)
        failing = [sample for sample in samples if self.ask(check, sample) and sample not in self.refused]
        for issue, rules in by_issue.items():
            if _selected(rules, check, failing):
                continue
            selected = _selected(rules, check, samples)
            if not any(rule.explains("missing-error") for rule in rules if rule.selector.kinds):
                # A call that has no right answer can't show a wrong one.
                selected = [sample for sample in selected if sample not in self.refused]
            if not selected or any(self.ask(check, sample) for sample in selected):
                continue
            # This level may have drawn only the harmless ones among the samples that the entry selects.
            further = planning.curated(self.op, check, self.result.case.dtype, "full", self.settings.seed)
            if not any(self.ask(check, sample) for sample in _selected(rules, check, further)):
                (self.result.stale if any(rule.listed for rule in rules) else self.result.fixed).append(issue)

    def fuzzed(self) -> None:
        def fails(check: Check, sample: Sample) -> bool:
            try:
                return any(map(self.is_new, self.ask(check, sample)))
            except NotApplicable:
                return False

        smallest = fuzz.search(self.op, self.result.case, self.settings, fails)
        for name, sample in list(self.asked):
            if (CHECKS[name], sample) == smallest or not fails(CHECKS[name], sample):
                self.record(CHECKS[name], sample)


def _selected(rules: list[Rule], check: Check, samples: list[Sample]) -> list[Sample]:
    return [s for s in samples if any(rule.selector.selects_sample(check.name, s.name, s.tags) for rule in rules)]


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    """A sample's objects die with it, so a collection would only find the cached operands again."""
    before = gc.get_threshold()
    gc.set_threshold(before[0] and max(before[0], 20_000))
    try:
        yield
    finally:
        gc.set_threshold(*before)


def run_sample(op: Op, check: Check, sample: Sample, device: str = "cpu", level: str = "default") -> list[Finding]:
    """Asks one check of one sample as a case would, without regard to known issues."""
    result = CaseResult(Case(op.name, check.name, device, sample.dtype))
    with devices.comparable(device):
        return _Run(op, Settings(level, sample.seed), [], result, None, {}).ask(check, sample)


def run_case(
    case: Case,
    settings: Settings = Settings(),
    known: KnownIssues = KnownIssues(),
    *,
    on_step: Callable[[str], None] | None = None,
    fatal: Mapping[str, Finding] | None = None,
) -> CaseResult:
    """Runs in this process, and leaves torch's global state as it was.

    `on_step` is told a key before anything that could crash or hang. A supervisor that sees the process die runs the
    case again with that key in `fatal`: the step is then skipped, and its sample gets the given finding.
    """
    started = time.perf_counter()
    op, check = registry.get(case.op, settings.backend), CHECKS[case.check].on(case.device)
    result = CaseResult(case, skipped=op.missing() or devices.lacks_dtype(case.device, case.dtype))
    if result.skipped is None:
        run = _Run(op, settings, known.rules(case, torch_release(), settings.backend), result, on_step, fatal or {})
        try:
            with devices.comparable(case.device), devices.watched(case.device), _collecting_seldom():
                run.fuzzed() if check is fuzz.FUZZ else run.curated(check)
        except NotApplicable as reason:
            result = result if result.findings else CaseResult(case, skipped=str(reason))
    if result.skipped is None and not any(result.samples.values()):
        result.skipped = f"{case.op} has no {case.check} sample in {case.dtype}"
    result.seconds = time.perf_counter() - started
    return result
