"""Keeps the tally of a watch: what was compared, what could not be, and the findings with their known issues."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import torch
from torch.utils.weak import WeakIdKeyDictionary

from opdb.known.model import KnownIssues, Rule
from opdb.model.findings import Finding
from opdb.model.raised import Raised
from opdb.model.results import Case
from opdb.runtime import torch_hooks
from opdb.runtime.errors import BrokenReference, EmulatorGap, Unchecked
from opdb.watching import explain
from opdb.watching.aside import aside
from opdb.watching.frames import Place
from opdb.watching.recorded import RecordedCall
from opdb.watching.sites import Site
from opdb.watching.tally import Watched, WatchFinding

T = TypeVar("T")


@dataclass
class WrongCall:
    """A call whose result or gradients differ from the reference's, with the functions that describe its findings."""

    call: RecordedCall
    check: str
    findings: list[Finding]
    compare: Callable[[RecordedCall], list[Finding]]  # compares it again, with the model of a known bug
    for_user: Callable[[Finding], Finding]
    place: Callable[[Finding], Place]
    parameter: Callable[[Finding], str | None]
    write_script: Callable[[Path, WatchFinding], str] | None


@dataclass
class Ledger:
    """Counts a watch's calls and records its findings in `watched`, which is what the user sees."""

    load_known: Callable[[], KnownIssues]
    scripts: Path | None
    on_change: Callable[[Watched], None] = lambda watched: None  # is called after each check
    watched: Watched = field(default_factory=Watched)
    wrong_calls: int = 0
    _findings: dict[Hashable, WatchFinding] = field(default_factory=dict)
    _parameters: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)  # whether each has been compared

    @cached_property
    def known(self) -> KnownIssues:
        return self.load_known()

    def attempt(self, site: Site, action: Callable[[], T], *, apart: bool = True, prefix: str = "") -> T | None:
        """Run `action`, which is the watch's own work, and return its result, or None if it raised.

        No error reaches the program: the call is counted as unchecked instead, with `prefix` before the reason. With
        `apart`, the action runs in a thread of its own.
        """
        try:
            if apart:
                return aside(action, site.devices)
            with torch_hooks.unseen():
                return action()
        except (Unchecked, EmulatorGap) as error:
            reason = str(error)
        except torch.OutOfMemoryError:
            reason = "the device had no memory left for the check"
        except Exception as error:
            cause = error.__cause__ if isinstance(error, BrokenReference) and error.__cause__ else error
            reason = str(cause) if isinstance(cause, Unchecked) else f"a fault in pytest-njt: {Raised.of(cause)}"
            if not isinstance(cause, Unchecked):
                self.watched.faults.setdefault(f"{site.op}: {Raised.of(cause)}", Raised.of(cause).traceback)
        site.unchecked = site.unchecked if prefix else reason
        self.unchecked(site.op, prefix + reason)
        return None

    def unchecked(self, op: str, reason: str) -> None:
        """Count a call that could not be checked."""
        self.watched.unchecked_by_reason[op, reason] += 1
        if self.watched.unchecked_by_reason[op, reason] == 1:
            self.on_change(self.watched)

    def visit(self, site: Site, facts: Hashable) -> bool:
        """Count a call, and return whether it is due for a check."""
        self.watched.distinct_calls += facts not in site.distinct
        return site.visit(facts)

    def skipped(self, site: Site) -> None:
        """Count a call that wasn't due. It is a repeat, unless the last one like it couldn't be checked."""
        if site.unchecked is None:
            self.watched.repeats += 1
        else:
            self.unchecked(site.op, site.unchecked)

    def compared(self, case: Case, site: Site | None = None, facts: Hashable = None, *, in_part: bool = False) -> None:
        """Count a call that was compared. `in_part` says that it was too large to compare whole."""
        self.watched.compared_by_case[case] += 1
        self.watched.in_part += in_part
        if site is not None:
            self.distinct_call_compared(site, facts)
        self.on_change(self.watched)

    def distinct_call_compared(self, site: Site, facts: Hashable) -> None:
        self.watched.distinct_compared += not site.distinct[facts]
        site.distinct[facts] = True

    def stepping(self, parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Note that a step is about to update these parameters, and return those that are new."""
        new = [each for each in parameters if each not in self._parameters]
        self._parameters.update((each, False) for each in new)
        self.watched.parameters += len(new)
        return new

    def is_compared(self, parameter: torch.Tensor) -> bool:
        return bool(self._parameters.get(parameter))

    def updates_compared(self, tensors: Sequence[torch.Tensor]) -> None:
        """Note that an update of these tensors was compared. Those that are no parameters are ignored."""
        for tensor in (each for each in tensors if self._parameters.get(each) is False):
            self._parameters[tensor] = True
            self.watched.parameters_compared += 1

    def report(self, site: Site, wrong: WrongCall) -> None:
        """Record a wrong call under one finding: its first that no known issue explains, or else its first."""
        call, case = wrong.call, wrong.call.case(wrong.check)
        findings = explain.as_watched(wrong.findings, call, case.check, site.place.where)
        judged = explain.explained(findings, call, case, self.known, wrong.compare)
        first, rule = next((each for each in judged if each[1] is None), judged[0])
        # The references don't take every call that PyTorch takes. So a call that only the reference refuses counts as
        # unchecked, unless it is a known silent bug.
        if first.kind == "missing-error" and (rule is None or rule.issue.effect != "silent"):
            raise Unchecked(f"the reference raises {first.expected}")
        self.wrong_calls += 1
        self._record(case, replace(first, known=rule.issue.reported_id if rule else None), rule, wrong)

    def _record(self, case: Case, facts: Finding, rule: Rule | None, wrong: WrongCall) -> None:
        """Add a finding and write its script. If the same line has had that finding before, only count it."""
        place = wrong.place(facts)
        finding = WatchFinding(case.op, place.where, facts.kind, facts.message, facts.known, case=case, facts=facts)
        earlier = self._findings.setdefault((place, case.op, case.check == "backward", facts.known), finding)
        if earlier is not finding:
            earlier.count += 1
            return
        (self.watched.findings if rule is None or rule.issue.shipped else self.watched.excused).append(finding)
        told = wrong.for_user(facts)
        finding.called_from, finding.message, finding.parameter = (
            place.called_from,
            told.message,
            wrong.parameter(facts),
        )
        if rule is not None:
            entry = explain.main_entry(rule, self.known)
            finding.title, finding.workaround, finding.excused = entry.title, entry.workaround, not rule.issue.shipped
        if self.scripts is not None and not finding.excused:
            try:
                if wrong.write_script is None:
                    raise Unchecked("none is written for such a call")
                finding.script = wrong.write_script(self.scripts, finding)
            except Exception as error:  # the finding stands without it
                finding.message += f" (no script: {error})"
        finding.facts = replace(told, sample=place.where)
