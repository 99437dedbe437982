"""Asks checks about the samples of one case, each question once.

A bug that a simpler check sees too is that check's finding, so one bug needs one entry. A check that traces has the
questions that it `builds_on` asked first. A cheap one has them asked only once it has found something.
"""

import hashlib
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from typing import NamedTuple

from opdb.checks.base import Batching, Check
from opdb.checks.trial import Trial
from opdb.comparison.rounding import RoundingErrors
from opdb.engine import planning
from opdb.engine.levels import QUICK
from opdb.known.matching import Judged, explaining_rule, judge
from opdb.known.model import Rule
from opdb.known.wrong_references import Model, with_models
from opdb.model.findings import FATAL_KINDS, STRAY_READ, Finding, broken_reference, stray_read
from opdb.model.op import Op
from opdb.model.raised import Raised
from opdb.model.recipes import Dense, TensorList
from opdb.model.results import Settings
from opdb.model.sample import Sample
from opdb.model.verdicts import Compared, NoReference, Verdict, reference_refused
from opdb.runtime import devices, emulation
from opdb.runtime.errors import BrokenReference, EmulatorGap


class Answer(NamedTuple):
    verdict: Verdict
    judged: list[Judged]  # its findings, each with the rule that explains it

    @property
    def without_stray_reads(self) -> list[Judged]:
        """A stray read leaves the call's result as good to go by as any other."""
        return [each for each in self.judged if each[0].aspect != STRAY_READ]


def _step_key(check: Check, samples: list[Sample]) -> str:
    names = " ".join([sample.name for sample in samples])
    return f"{check.name} {names if len(names) < 2000 else hashlib.sha256(names.encode()).hexdigest()}"


def _attributed(verdict: Verdict, check: Check, sample: Sample) -> Verdict:
    if not verdict.findings:
        return verdict
    return replace(verdict, findings=[check.attributed(finding, sample) for finding in verdict.findings])


def _with_causes(check: Check, trial: Trial, verdict: Verdict) -> Verdict:
    """With the findings of the questions that it builds on, in place of those of its own that say the same."""
    has_slipped = isinstance(verdict, NoReference) and verdict.error is not None and verdict.error.is_slip
    if check.traces or check.defers or not (verdict.findings or has_slipped):
        return verdict
    causes = [
        simpler.attributed(finding, sample)
        for simpler, sample in check.builds_on(trial.op, trial.sample)
        for finding in simpler.run(replace(trial, sample=sample, rounding=None)).findings
    ]
    if not causes:
        return verdict
    subjects = {finding.subject for finding in causes}
    goes_on = check.compares_results and not any(finding.aspect in ("call", "refusal") for finding in causes)
    return replace(
        verdict, findings=causes + [each for each in verdict.findings if goes_on and each.subject not in subjects]
    )


def _with_stray_reads(trial: Trial, verdict: Verdict) -> Verdict:
    if not trial.stray_reads:
        return verdict
    by_kernel = dict(reversed(trial.stray_reads))  # the first of each
    return replace(verdict, findings=[*verdict.findings, *(stray_read(*each) for each in sorted(by_kernel.items()))])


def _lacked_dtype(sample: Sample, device: str) -> str | None:
    """Why the device can't hold one of the operands, as MPS can't hold float64."""
    held = (each for each in sample.call.operands if not (isinstance(each, Dense) and each.on_cpu))
    names = {name for each in held for name in (each.dtypes if isinstance(each, TensorList) else [each.dtype]) if name}
    return next(filter(None, (devices.lacks_dtype(device, name) for name in sorted(names))), None)


def _got_to_gradients(verdict: Verdict) -> bool:
    reached = (finding.aspect in ("gradient", "backward") for finding in verdict.findings)
    return isinstance(verdict, Compared) and (not verdict.findings or any(reached))


@dataclass
class Asker:
    op: Op
    device: str
    settings: Settings
    rules: list[Rule]
    on_step: Callable[[str], None] | None = None
    fatal: Mapping[str, Finding] = field(default_factory=dict)
    routes: dict[str, int] = field(default_factory=dict)
    answers: dict[tuple[str, Sample], Answer] = field(default_factory=dict)
    rounding: dict[tuple[str, Sample], RoundingErrors] = field(default_factory=dict)
    _verdicts: dict[tuple[str, Sample], Verdict] = field(default_factory=dict)
    _differentiable: dict[object, bool] = field(default_factory=dict)  # by kernel

    def trial(self, sample: Sample) -> Trial:
        return Trial(self.op, sample, self.device, level=self.settings.level, routes=self.routes)

    def ask(self, check: Check, sample: Sample) -> Answer:
        key = check.name, sample
        if key not in self.answers:
            # A known crash is not worth a process for each way to make the call.
            goes_last = check.traces or (check.defers and self._expects_deaths)
            answer = self._settled_by_simpler(check, sample) if goes_last else None
            if answer is None and check.defers and self._verdict(check, sample).findings:
                answer = self._settled_by_simpler(check, sample)
            self.answers[key] = answer or self._answer(check, sample)
        return self.answers[key]

    @cached_property
    def _expects_deaths(self) -> bool:
        return any(kind in FATAL_KINDS for rule in self.rules for kind in rule.selector.kinds)

    def is_selected(self, check: Check, sample: Sample) -> bool:
        return any(rule.selector.selects_sample(check.name, sample.name, sample.tags) for rule in self.rules)

    def level_samples(self, check: Check, dtype: str, level: str | None = None) -> list[Sample]:
        return planning.curated(self.op, check, dtype, level or self.settings.level, self.settings.seed)

    def _step(self, check: Check, samples: list[Sample]) -> Finding | None:
        """Announces a step, unless it is one that has ended a process before."""
        key = _step_key(check, samples)
        if key in self.fatal:
            return self.fatal[key]
        if self.on_step is not None:
            self.on_step(key)
        for generator in devices.generators(self.device):
            generator.manual_seed(zlib.crc32(f"{key} {self.settings.seed}".encode()))
        return None

    def _run(self, check: Check, trial: Trial) -> Verdict:
        verdict: Verdict
        if fatal := self._step(check, [trial.sample]):
            # An assert is how a kernel refuses what only it can see, such as an index. No other fault is a refusal.
            is_refusal = check.invalid and fatal.kind == "unexpected-error" and "device-side assert" in fatal.message
            verdict = Compared([] if is_refusal else [fatal])
        elif self.device != "cpu" and (lack := _lacked_dtype(trial.sample, self.device)):
            verdict = NoReference(lack)
        else:
            try:
                with emulation.raising_gaps(self.device):
                    verdict = _with_stray_reads(trial, _with_causes(check, trial, check.run(trial)))
            except EmulatorGap as gap:
                verdict = NoReference(str(gap), is_unemulated=True)
            except BrokenReference as broken:
                error = Raised.of(broken.__cause__ or broken)
                verdict = reference_refused(error, [broken_reference(error)])
        return _attributed(verdict, check, trial.sample)

    def _verdict(self, check: Check, sample: Sample) -> Verdict:
        key = check.name, sample
        if key not in self._verdicts:
            trial = self.trial(sample)
            trial.rounding = self.rounding[key] = RoundingErrors()
            self._verdicts[key] = self._run(check, trial)
        return self._verdicts[key]

    def _modelled(self, check: Check, sample: Sample, models: list[Model]) -> Verdict:
        trial = Trial(with_models(self.op, sample, models), sample, self.device, self.settings.level, modelled=True)
        return self._run(check, trial)

    def _answer(self, check: Check, sample: Sample) -> Answer:
        verdict = self._verdict(check, sample)
        if isinstance(verdict, NoReference) and verdict.untracked and self._is_differentiable(check, sample):
            message = f"{verdict.untracked.message}; the kernel has gradients for other samples"
            lost = check.attributed(replace(verdict.untracked, message=message), sample)
            verdict = Compared([*verdict.findings, lost])
        judged = judge(verdict.findings, self.rules, partial(self._modelled, check, sample))
        return Answer(
            verdict, [(each, rule) if rule else self._by_chance(each, check, sample) for each, rule in judged]
        )

    def _by_chance(self, finding: Finding, check: Check, sample: Sample) -> Judged:
        """A bug that touches stray memory can spare the simpler call, which its entry names, and strike this one."""
        rules = [rule for rule in self.rules if rule.issue.corrupts_memory]
        for simpler, simpler_sample in check.builds_on(self.op, sample) if rules else ():
            blamed = simpler.attributed(replace(finding, check=""), simpler_sample)
            if rule := explaining_rule(blamed, rules):
                return blamed, rule
        return finding, None

    def _is_differentiable(self, check: Check, sample: Sample) -> bool:
        """A backend's kernel needn't have gradients, but it can't have them for some calls and lose them for others."""

        def others() -> Iterator[Sample]:
            levels = ((sample.dtype, self.settings.level), (self.op.coverage.lead_dtype, QUICK))
            listed = chain.from_iterable(self.level_samples(check, *each) for each in levels if each[0] in check.dtypes)
            own = (each for each in listed if self.op.kernel_for(each) is kernel)
            return (each for each in own if each.tags.isdisjoint(("all-empty", "grad=none")))

        kernel = self.op.kernel_for(sample)
        if kernel not in self._differentiable:
            self._differentiable[kernel] = any(_got_to_gradients(self._verdict(check, each)) for each in others())
        return self._differentiable[kernel]

    def _settled_by_simpler(self, check: Check, sample: Sample) -> Answer | None:
        for question in check.builds_on(self.op, sample):
            answer = self.ask(*question)
            if judged := answer.without_stray_reads:
                why = f"the {question[0].name} check has a finding"
                return Answer(NoReference(why, answer.verdict.findings), judged)
        return None

    def ask_in_batches(self, check: Check, batching: Batching, samples: list[Sample]) -> None:
        groups: dict[Hashable, list[Sample]] = {}
        for sample in samples:
            if self._settled_by_simpler(check, sample) is None:
                groups.setdefault(batching.group(sample), []).append(sample)
        hopeful = []
        for group in groups.values():
            if any(self.is_selected(check, sample) for sample in group):  # it would cost its batch a bisection
                self._ask_together(check, batching, [group])
            else:
                hopeful.append(group)
        for start in range(0, len(hopeful), batching.size):
            self._ask_together(check, batching, hopeful[start : start + batching.size])

    def _ask_together(self, check: Check, batching: Batching, groups: list[list[Sample]]) -> None:
        """Settles as many samples as possible at once, and halves what is left."""
        if groups and self._step(check, [sample for group in groups for sample in group]) is None:
            trials = [list(map(self.trial, group)) for group in groups]
            try:
                with emulation.raising_gaps(self.device):
                    verdicts = batching.run(trials)
            except (BrokenReference, EmulatorGap):  # each sample is then asked alone, and the one to blame says so
                return
            if any(trial.stray_reads for trial in chain.from_iterable(trials)):  # so it is for these
                return
            for sample, verdict in verdicts.items():
                self._verdicts[check.name, sample] = _attributed(verdict, check, sample)
        if len(groups) > 1:
            left = [group for group in groups if (check.name, group[0]) not in self._verdicts]
            self._ask_together(check, batching, left[: len(left) // 2])
            self._ask_together(check, batching, left[len(left) // 2 :])
