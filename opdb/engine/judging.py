"""Runs a check on the samples of one case, and says of each finding which check and which known issue it belongs to.

There is one rule of blame. When a sample goes wrong, the simpler checks are asked about the same call, and if one of
them has a finding, that stands in for the check's own. So a wrong forward result needs one known issue, and not one
more each for `backward`, `compile` and `conditions`.

A question is a check together with a sample. A step is one run of a check, on a sample or a batch of them. The process
that supervises the case is told of each step, so that it knows which one crashed or hung.
"""

import hashlib
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from typing import NamedTuple

from opdb.checks.base import Batching, Check, Question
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
from opdb.runtime.errors import DEVICE_ASSERT, BrokenReference, EmulatorGap


class Answer(NamedTuple):
    """The verdict of a check on one sample, and which known issues explain its findings."""

    verdict: Verdict
    judged: list[Judged]  # each finding, with the known issue's rule that explains it or with None

    @property
    def without_stray_reads(self) -> list[Judged]:
        """The findings, but for reads outside a tensor: after one of those, the result can still be checked."""
        return [each for each in self.judged if each[0].aspect != STRAY_READ]


def _step_key(check: Check, samples: list[Sample]) -> str:
    """Name a run of a check on some samples, so that a supervisor can say which one ended a process."""
    names = " ".join([sample.name for sample in samples])
    return f"{check.name} {names if len(names) < 2000 else hashlib.sha256(names.encode()).hexdigest()}"


def _attributed(verdict: Verdict, check: Check, sample: Sample) -> Verdict:
    """Return the verdict with the names of the check and the sample filled into its findings."""
    if not verdict.findings:
        return verdict
    return replace(verdict, findings=[check.attributed(finding, sample) for finding in verdict.findings])


def _with_causes_first(causes: Sequence[Finding], verdict: Verdict) -> Verdict:
    """Return the verdict with a simpler check's findings, `causes`, put first.

    Its own findings are kept only if they are about something else, and the simpler call gave a result at all.
    """
    subjects = {finding.subject for finding in causes}
    has_result = not any(finding.aspect in ("call", "refusal") for finding in causes)
    further = [each for each in verdict.findings if has_result and each.subject not in subjects]
    return replace(verdict, findings=[*causes, *further])


def _with_stray_reads(trial: Trial, verdict: Verdict) -> Verdict:
    """Return the verdict with a finding for each kernel that the emulator saw reading outside its tensors."""
    if not trial.stray_reads:
        return verdict
    by_kernel = dict(reversed(trial.stray_reads))  # keeps each kernel's first stray read
    return replace(verdict, findings=[*verdict.findings, *(stray_read(*each) for each in sorted(by_kernel.items()))])


def _why_device_cannot_hold(sample: Sample, device: str) -> str | None:
    """Return why the device can't hold one of the operands, as MPS can't hold float64, or None if it can."""
    held = (each for each in sample.call.operands if not (isinstance(each, Dense) and each.on_cpu))
    names = {name for each in held for name in (each.dtypes if isinstance(each, TensorList) else [each.dtype]) if name}
    return next(filter(None, (devices.lacks_dtype(device, name) for name in sorted(names))), None)


def _got_to_gradients(verdict: Verdict) -> bool:
    """Whether a `backward` sample came as far as a backward pass, which shows that the kernel has gradients."""
    reached = (finding.aspect in ("gradient", "backward") for finding in verdict.findings)
    return isinstance(verdict, Compared) and (not verdict.findings or any(reached))


def _went_wrong(verdict: Verdict) -> bool:
    """Whether it has a finding, or the reference raised what looks like a mistake in it."""
    is_reference_mistaken = isinstance(verdict, NoReference) and verdict.error is not None and verdict.error.is_slip
    return bool(verdict.findings) or is_reference_mistaken


@dataclass
class Judge:
    """Answers questions about one op on one device. It runs each check on each sample only once."""

    op: Op
    device: str
    settings: Settings
    rules: list[Rule]  # the known issues that apply to the case
    on_step: Callable[[str], None] | None = None  # is told the key of each step before it runs
    fatal: Mapping[str, Finding] = field(default_factory=dict)  # the steps that have ended a process, by key
    routes: dict[str, int] = field(default_factory=dict)  # how often a foreach op took its fast and its slow path
    answers: dict[tuple[str, Sample], Answer] = field(default_factory=dict)
    rounding: dict[tuple[str, Sample], RoundingErrors] = field(default_factory=dict)
    _verdicts: dict[tuple[str, Sample], Verdict] = field(default_factory=dict)
    _differentiable: dict[object, bool] = field(default_factory=dict)  # by kernel

    def trial(self, sample: Sample) -> Trial:
        return Trial(self.op, sample, self.device, level=self.settings.level, routes=self.routes)

    def ask(self, check: Check, sample: Sample) -> Answer:
        """Return the check's answer on the sample. If a simpler check has a finding, the answer has that one."""
        key = check.name, sample
        if key not in self.answers:
            # Usually the check runs first, and the simpler ones only if it goes wrong. Where it may cost a trace or a
            # crashed process, the simpler ones run first, since a finding of theirs saves that cost.
            is_costly = check.traces or (self._has_known_crashes and check.compares_results and not check.looks_further)
            is_suspect = is_costly or _went_wrong(self._verdict(check, sample))
            cause = self._cause(check, sample) if is_suspect else None
            if cause is None or check.looks_further:
                self.answers[key] = self._judged(check, sample, cause)
            else:
                verdict, judged = self.ask(*cause)
                why = f"the {cause[0].name} check has a finding"
                self.answers[key] = Answer(
                    NoReference(why, verdict.findings), Answer(verdict, judged).without_stray_reads
                )
        return self.answers[key]

    def _cause(self, check: Check, sample: Sample) -> Question | None:
        """Return the first simpler question about the same call that has a finding, and so gets the blame."""
        return next((each for each in check.builds_on(self.op, sample) if self.ask(*each).without_stray_reads), None)

    @cached_property
    def _has_known_crashes(self) -> bool:
        return any(kind in FATAL_KINDS for rule in self.rules for kind in rule.selector.kinds)

    def is_selected(self, check: Check, sample: Sample) -> bool:
        """Whether any known issue selects the sample."""
        return any(rule.selector.selects_sample(check.name, sample.name, sample.tags) for rule in self.rules)

    def level_samples(self, check: Check, dtype: str, level: str | None = None) -> list[Sample]:
        """Return all samples that a level plans for the check, whichever of them the user selected."""
        return planning.curated(self.op, check, dtype, level or self.settings.level, self.settings.seed)

    def _step(self, check: Check, samples: list[Sample]) -> Finding | None:
        """Announce a step and seed the generators for it. If it has ended a process before, return that finding."""
        key = _step_key(check, samples)
        if key in self.fatal:
            return self.fatal[key]
        if self.on_step is not None:
            self.on_step(key)
        for generator in devices.generators(self.device):
            generator.manual_seed(zlib.crc32(f"{key} {self.settings.seed}".encode()))
        return None

    def _run(self, check: Check, trial: Trial) -> Verdict:
        """Run the check once, and turn an earlier crash, a gap in the emulator or a broken reference into a verdict."""
        verdict: Verdict
        if fatal := self._step(check, [trial.sample]):
            # An assert is how a kernel refuses what only it can see, such as an index. No other fault is a refusal.
            is_refusal = check.invalid and fatal.kind == "unexpected-error" and DEVICE_ASSERT in fatal.message
            verdict = Compared([] if is_refusal else [fatal])
        elif self.device != "cpu" and (lack := _why_device_cannot_hold(trial.sample, self.device)):
            verdict = NoReference(lack)
        else:
            try:
                with emulation.raising_gaps(self.device):
                    verdict = _with_stray_reads(trial, check.run(trial))
            except EmulatorGap as gap:
                verdict = NoReference(str(gap), is_unemulated=True)
            except BrokenReference as broken:
                error = Raised.of(broken.__cause__ or broken)
                verdict = reference_refused(error, [broken_reference(error)])
        return _attributed(verdict, check, trial.sample)

    def _verdict(self, check: Check, sample: Sample) -> Verdict:
        """Return the check's own verdict, before any blame or known issue. It is computed only once."""
        key = check.name, sample
        if key not in self._verdicts:
            trial = self.trial(sample)
            trial.rounding = self.rounding[key] = RoundingErrors()
            self._verdicts[key] = self._run(check, trial)
        return self._verdicts[key]

    def _judged(self, check: Check, sample: Sample, cause: Question | None) -> Answer:
        """Match the findings with the known issues. `cause` is the simpler question that has findings too, if any."""

        def with_cause(run: Callable[[Check, Sample], Verdict]) -> Verdict:
            return run(check, sample) if cause is None else _with_causes_first(run(*cause).findings, run(check, sample))

        def modelled(models: list[Model], check: Check, sample: Sample) -> Verdict:
            """Run the check again, with the models of known bugs in place of the reference."""
            op = with_models(self.op, sample, models)
            return self._run(check, Trial(op, sample, self.device, self.settings.level, modelled=True))

        verdict = with_cause(self._verdict)
        if isinstance(verdict, NoReference) and verdict.untracked and self._is_differentiable(check, sample):
            message = f"{verdict.untracked.message}; the kernel has gradients for other samples"
            lost = check.attributed(replace(verdict.untracked, message=message), sample)
            verdict = Compared([*verdict.findings, lost])
        judged = judge(verdict.findings, self.rules, lambda models: with_cause(partial(modelled, models)))
        return Answer(
            verdict, [each if each[1] else self._as_known_corruption(each[0], check, sample) for each in judged]
        )

    def _as_known_corruption(self, finding: Finding, check: Check, sample: Sample) -> Judged:
        """Try to explain a new finding by a known bug that corrupts memory, whose entry names a simpler check.

        Such a bug shows by chance. So the simpler call may have come out right, while this one was hit.
        """
        rules = [rule for rule in self.rules if rule.issue.corrupts_memory]
        for simpler, simpler_sample in check.builds_on(self.op, sample) if rules else ():
            blamed = simpler.attributed(replace(finding, check=""), simpler_sample)
            if rule := explaining_rule(blamed, rules):
                return blamed, rule
        return finding, None

    def _is_differentiable(self, check: Check, sample: Sample) -> bool:
        """Whether the kernel that takes this sample has gradients for any sample.

        A kernel may be forward only. But if it has gradients for some samples, then lacking them for another is a bug.
        """

        def others() -> Iterator[Sample]:
            levels = ((sample.dtype, self.settings.level), (self.op.coverage.lead_dtype, QUICK))
            listed = chain.from_iterable(self.level_samples(check, *each) for each in levels if each[0] in check.dtypes)
            own = (each for each in listed if self.op.kernel_for(each) is kernel)
            return (each for each in own if each.tags.isdisjoint(("all-empty", "grad=none")))

        kernel = self.op.kernel_for(sample)
        if kernel not in self._differentiable:
            self._differentiable[kernel] = any(_got_to_gradients(self._verdict(check, each)) for each in others())
        return self._differentiable[kernel]

    def ask_in_batches(self, check: Check, batching: Batching, samples: list[Sample]) -> None:
        """Run the check on many samples at once, so that `ask` finds their verdicts ready."""
        groups: dict[Hashable, list[Sample]] = {}
        for sample in samples:
            if self._cause(check, sample) is None:
                groups.setdefault(batching.group(sample), []).append(sample)
        likely_to_pass = []
        for group in groups.values():
            # This group is likely to fail, which would make a whole batch run again in halves. So it runs alone.
            if any(self.is_selected(check, sample) for sample in group):
                self._ask_together(check, batching, [group])
            else:
                likely_to_pass.append(group)
        for start in range(0, len(likely_to_pass), batching.size):
            self._ask_together(check, batching, likely_to_pass[start : start + batching.size])

    def _ask_together(self, check: Check, batching: Batching, groups: list[list[Sample]]) -> None:
        """Run one batch, and then each half of the groups that it left without a verdict."""
        if groups and self._step(check, [sample for group in groups for sample in group]) is None:
            trials = [list(map(self.trial, group)) for group in groups]
            try:
                with emulation.raising_gaps(self.device):
                    verdicts = batching.run(trials)
            except (BrokenReference, EmulatorGap):  # each sample is then asked alone, and the one to blame says so
                return
            if any(trial.stray_reads for trial in chain.from_iterable(trials)):  # each sample is asked alone here too
                return
            for sample, verdict in verdicts.items():
                self._verdicts[check.name, sample] = _attributed(verdict, check, sample)
        if len(groups) > 1:
            left = [group for group in groups if (check.name, group[0]) not in self._verdicts]
            self._ask_together(check, batching, left[: len(left) // 2])
            self._ask_together(check, batching, left[len(left) // 2 :])
