"""Finds the smallest sample that shows a finding, and the simplest script that fails on it."""

import hashlib
import traceback
from dataclasses import dataclass, replace

import torch

from opdb.checks import CHECKS
from opdb.checks.base import Check
from opdb.checks.trial import Trial
from opdb.engine import planning
from opdb.engine.runner import run_sample
from opdb.known.matching import explaining_rule
from opdb.known.model import KnownIssues
from opdb.model.findings import FATAL_KINDS, STRAY_READ, Finding, of_ended_process
from opdb.model.op import Op
from opdb.model.recipes import Jagged, shapes_of
from opdb.model.results import Case, Settings
from opdb.model.sample import Sample
from opdb.runtime import devices, emulation, torch_private
from opdb.runtime.channel import Death
from opdb.runtime.devices import torch_release
from opdb.runtime.errors import UsageError
from opdb.scripts.isolated import Steps, TaskFailed, can_fork, run_isolated
from opdb.scripts.operands import Fidelity
from opdb.scripts.program import script_of
from opdb.scripts.script import Script
from opdb.scripts.shrink import shrink_picks, shrink_values

STEP_SECONDS = 120.0
HANG_SECONDS = 10.0  # a shrunk sample still counts as hanging if it runs this long
# How many smaller samples to try. A compiled or sharded one takes a fifth of a second, and one that hangs its timeout.
_TRIES = {"compile": 25, "sharded": 25, "timeout": 4, "crash": 50}
_USUAL_TRIES = 400
# A sample with millions of elements, or with tens of thousands of tensors, takes about a second.
_TRIES_AT_SCALE, _MANY_ELEMENTS, _MANY_TENSORS = 12, 10**6, 10**4


def symptom(finding: Finding) -> tuple[object, ...]:
    """Return a key that is equal for findings that differ only in where they are wrong, and by how much."""
    error = None if finding.error is None else "".join(filter(str.isalpha, str(finding.error)))[:40]
    aspect = "" if finding.kind == "out-of-bounds" else finding.aspect
    return finding.kind, aspect, finding.attribute, error


@dataclass
class Search:
    """The search for the script of one finding."""

    op: Op
    case: Case
    finding: Finding
    settings: Settings
    known: KnownIssues

    @property
    def check(self) -> Check:
        return CHECKS[self.finding.check or self.case.check]

    def script(self) -> str:
        case, finding = self.case, self.finding
        sample = planning.named(self.op, self.check, case.dtype, finding.sample, self.settings.seed)
        if sample is None:
            raise UsageError(f"{case.id} has no {self.check.name} sample {finding.sample!r} to write a script for")
        if not can_fork(case.device):
            return self._task(sample, None if finding.kind in FATAL_KINDS else Steps())
        if self.check.traces or any(isinstance(each, Jagged) for each in sample.call.operands):
            with devices.comparable("cpu"):
                torch_private.import_compiler()  # once here, and not in every child
        is_hang = finding.kind == "timeout" and not self.check.compiles
        try:
            return run_isolated(lambda steps: self._task(sample, steps), HANG_SECONDS if is_hang else STEP_SECONDS)
        except TaskFailed as error:
            raise UsageError(f"could not write a script for {finding.sample} of {case.id}: {error}") from None

    def _findings(self, sample: Sample) -> list[Finding]:
        """Run the sample and return its new findings, or all of them if the script is for a known bug."""
        case = replace(self.case, check=self.check.name)
        rules = [] if self.finding.known else self.known.rules(case, torch_release(), self.op.owner)
        return run_sample(self.op, self.check, sample, case.device, self.settings.level, rules)

    def _same_finding(self, sample: Sample, steps: Steps) -> Finding | None:
        """Return the sample's finding that has the same symptom as the original one, or None."""
        key = hashlib.sha256(f"{sample.name} {sample.call}".encode()).hexdigest()
        found = steps.run(key, lambda: self._findings(sample))
        if isinstance(found, Death):
            message = self.finding.message if found.kind in FATAL_KINDS else found.message
            death = self.check.attributed(of_ended_process(found.kind, message), sample)
            rules = self.known.rules(replace(self.case, check=self.check.name), torch_release(), self.op.owner)
            found = [death] if self.finding.known or explaining_rule(death, rules) is None else []
        # A finding from a report of an earlier release has no aspect.
        alike = slice(None if self.finding.aspect else 1)
        wanted = self.check.name, symptom(self.finding)[alike]
        return next((each for each in found if (each.check, symptom(each)[alike]) == wanted), None)

    def _shrunk(self, sample: Sample, steps: Steps) -> tuple[Sample, Finding]:
        tries = min(_TRIES.get(name, _USUAL_TRIES) for name in (self.check.name, self.finding.kind))
        tensors = sum(len(shapes_of(each)) for each in sample.call.operands)
        if sample.call.elements > _MANY_ELEMENTS or tensors > _MANY_TENSORS:
            tries = min(tries, _TRIES_AT_SCALE)
        tried: set[str] = set()

        def fails(candidate: Sample) -> bool:
            return self._same_finding(candidate, steps) is not None

        def fails_in_time(candidate: Sample) -> bool:
            if len(tried) >= tries or not self.check.accepts(candidate):
                return False
            tried.add(candidate.name)
            return fails(candidate)

        # A hang was seen already, and seeing it again costs all of its time.
        if self.finding.kind != "timeout" and not fails(sample):
            return sample, self.finding
        family = next(each for each in self.op.families if each.name == sample.family)
        smaller = shrink_values(shrink_picks(sample, family, self.check.axes(self.op), fails_in_time), fails)
        if smaller is sample and self.finding.kind == "timeout":
            return sample, self.finding
        return smaller, self._same_finding(smaller, steps) or self.finding

    def _task(self, sample: Sample, steps: Steps | None) -> str:
        """Shrink the sample, and return the text of the simplest script that fails as the finding says.

        With `steps=None` nothing is run, since a crash or a hang can't be risked in a process that can't fork.
        """
        finding = self.finding
        if steps is not None:
            sample, finding = self._shrunk(sample, steps)
        trial = Trial(self.op, sample, self.case.device)
        # Memory that nobody wrote holds NaN under the checks, and in a script whatever was there.
        is_unwritten = finding.kind == "wrong-value" and finding.got != finding.got
        # A stray write shows in the buffer around a tensor. A stray read shows where there is no such buffer.
        is_stray_read = finding.aspect == STRAY_READ
        least = Fidelity.BUFFERS if finding.kind == "out-of-bounds" and not is_stray_read else Fidelity.SIMPLE
        note = "It fails only under: pytest-njt emulate --strict-reads python SCRIPT" if is_stray_read else ""
        with devices.comparable("cpu"):
            scripts = [
                script_of(trial, self.check, finding, fidelity, fills_empty)
                for fidelity in Fidelity
                for fills_empty in dict.fromkeys((is_unwritten or self._is_integer_filler(finding), True))
                if fidelity >= least
            ]
        if steps is None or finding.kind == "timeout":
            return scripts[0].text(note)
        for number, script in enumerate(scripts):
            outcome = steps.run(f"script {number}", lambda script=script: self._fails_alike(script, finding))  # type: ignore[misc]
            if outcome.kind == finding.kind if isinstance(outcome, Death) else outcome:
                return script.text(note)
        return scripts[-1].text("This script did not fail in that way when it was written: rerun the sample instead.")

    def _is_integer_filler(self, finding: Finding) -> bool:
        """Whether the wrong value is an integer dtype's maximum, which marks memory that was never written."""
        return finding.kind == "wrong-value" and any(finding.got == 2**bits - 1 for bits in (7, 8, 15, 31, 63))

    def _fails_alike(self, script: Script, finding: Finding) -> bool:
        """Run the script, and return whether it fails in the way that the finding describes."""
        with devices.comparable(self.case.device):
            torch_private.set_deterministic(script.fills_empty, warn_only=True)
            emulation.take_stray_reads(self.case.device)  # the earlier ones are not the script's
            try:
                script.run()
            except Exception as error:
                if finding.aspect == "recompile":
                    return torch_private.is_recompile_error(error)
                if finding.kind == "unexpected-error":
                    return finding.error is None or finding.error.type in "".join(traceback.format_exception(error))
                is_own = traceback.extract_tb(error.__traceback__)[-1].filename == "<script>"
                return isinstance(error, AssertionError) and is_own and finding.kind not in FATAL_KINDS
            finally:
                if self.check.compiles:
                    torch.compiler.reset()
        readers = [each.kernel for each in emulation.take_stray_reads(self.case.device)]
        return finding.aspect == STRAY_READ and finding.argument in readers
