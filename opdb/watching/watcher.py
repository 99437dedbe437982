"""Decides which of a program's calls are checked, has them checked, and keeps the tally."""

import os
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from opdb.comparison.structure import map_tensors
from opdb.known.model import KnownIssues, Rule
from opdb.model.findings import Finding
from opdb.model.op import Function
from opdb.model.raised import Raised
from opdb.model.results import Case
from opdb.ops.spellings import CONSTRUCTORS, LIST_PREFIXES, Spelling, spelling_of
from opdb.runtime import torch_hooks, torch_private
from opdb.runtime.errors import Unchecked
from opdb.watching import explain, steps
from opdb.watching.aside import aside
from opdb.watching.calls import WatchedCall
from opdb.watching.copies import JaggedCopy, dense_of, tensors_in
from opdb.watching.frames import Relay, programs_line
from opdb.watching.gradients import GradientCollector, Source, Wiring, sources_of, wire
from opdb.watching.intercept import Listener
from opdb.watching.recorded import RecordedCall
from opdb.watching.script import Repro
from opdb.watching.tally import Watched, WatchFinding

T = TypeVar("T")

_FIRST_VISITS = 3
_RARER = 5  # each later check comes after so many times as many visits
_COMPILED = "torch.compile", "inside torch.compile"


@dataclass(slots=True)
class _Site:
    """A distinct call: a line, an op, and its operands' dtypes and layouts."""

    where: str
    op: str
    devices: Collection[str] = ()
    visits: int = 0
    due: int = 1
    unchecked: str | None = None  # why its last check came to nothing


@dataclass
class _Step:
    """An optimizer's step that is under way. Its foreach calls are checked if it is."""

    where: str
    is_checked: bool
    groups: list[tuple[_Site, steps.WatchedStep]] = field(default_factory=list)
    has_finding: bool = False


def _layout(tensor: torch.Tensor) -> Hashable:
    dense = dense_of(tensor)
    common = dense.dtype, dense.device, dense.dim(), dense.is_contiguous(), tensor.requires_grad
    if dense is tensor:
        return common
    parts = torch_private.jagged_parts(tensor)
    return *common, parts.ragged_dim, parts.lengths is None, parts.max_length is None


def _is_torchs(function: Function) -> bool:
    if isinstance(function, torch_hooks.OPERATOR_TYPES):
        return str(function).startswith("aten.")
    return (getattr(function, "__module__", None) or "torch").partition(".")[0] == "torch"


def _spelling(function: Function) -> tuple[Spelling | None, bool, str]:
    """Also whether it is in place, and the op's name."""
    name = function.__name__
    if getattr(function, "__module__", None) == "torch.nested" and name in CONSTRUCTORS:
        return CONSTRUCTORS[name], False, CONSTRUCTORS[name].op
    if not _is_torchs(function):
        return None, False, str(function) if isinstance(function, torch_hooks.OPERATOR_TYPES) else name
    spelling, in_place = spelling_of(name)
    bare = name.partition(".")[0].strip("_")
    unknown = bare.replace("_", ".", 1) if name.startswith(LIST_PREFIXES) else f"jagged.{bare}"
    return spelling, in_place, unknown if spelling is None else spelling.op


class Watcher(Listener):
    def __init__(self, known: Callable[[], KnownIssues], *, check_all: bool, scripts: Path | None) -> None:
        super().__init__()
        self.watched = Watched()
        self.is_over = False
        self._load_known, self._check_all, self._scripts = known, check_all, scripts
        self._process, self._folder = os.getpid(), os.getcwd()
        self._sites: dict[Hashable, _Site] = {}
        self._findings: dict[Hashable, WatchFinding] = {}
        self._step: _Step | None = None
        self._unstarted: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()
        self._last_error: tuple[int, str] = 0, ""  # its id, and the op that raised it

    @cached_property
    def _known(self) -> KnownIssues:
        return self._load_known()

    def _attempt(self, site: _Site, action: Callable[[], T], *, apart: bool = True, prefix: str = "") -> T | None:
        """Whatever goes wrong in our work leaves the call unchecked, and the program alone."""
        try:
            if apart:
                return aside(action, site.devices)
            with torch_hooks.unseen():
                return action()
        except Unchecked as error:
            reason = str(error)
        except Exception as error:
            reason = f"a fault in pytest-njt: {Raised.of(error)}"
        self.watched.unchecked_by_reason[site.op, prefix + reason] += 1
        if not prefix:
            site.unchecked = reason
        return None

    def _site(self, op: str, operands: Sequence[Any]) -> _Site:
        # A list's ends stand for it: a model's parameters are too many to look at in every call.
        ends = [[*each[:1], *each[-1:]] if isinstance(each, list | tuple) else each for each in operands]
        layouts = tuple(map(_layout, tensors_in(ends)))
        where = programs_line(self._folder)
        key = where, op, layouts, torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled()
        if (site := self._sites.get(key)) is None:
            devices = {str(dense_of(each).device) for each in tensors_in(operands) if not dense_of(each).is_meta}
            site = self._sites[key] = _Site(where, op, devices - {"cpu"})
        return site

    def _is_due(self, site: _Site, *, is_forced: bool = False) -> bool:
        site.visits += 1
        is_due = self._check_all or is_forced or site.visits >= site.due
        if self._step is not None and self._step.where == site.where:
            is_due = self._step.is_checked
        if not is_due or os.getpid() != self._process:  # nobody would hear of what a forked worker finds
            if site.unchecked is None:
                self.watched.repeats += 1
            else:
                self.watched.unchecked_by_reason[site.op, site.unchecked] += 1
            return False
        if site.devices and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise Unchecked("inside a CUDA graph")
        site.due = site.visits + 1 if site.visits < _FIRST_VISITS else site.visits * _RARER + 1
        site.unchecked = None
        return True

    def on_compiled_call(self) -> None:
        self.watched.unchecked_by_reason[_COMPILED] += 1

    def on_call(self, relay: Relay, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        spelling, in_place, op = _spelling(function)
        site = call = sources = None
        if spelling is not None:
            site = self._attempt(_Site("", op), lambda: self._site(op, [*args, *kwargs.values()]), apart=False)
        if site is not None and spelling is not None and self._attempt(site, partial(self._is_due, site), apart=False):
            device = next(iter(site.devices), "cpu").partition(":")[0]
            is_autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
            autocast = torch.get_autocast_dtype(device) if is_autocast else None
            before = partial(WatchedCall.before, spelling, in_place, function, args, kwargs, site.visits, autocast)
            call = self._attempt(site, before)
            if call is not None and torch.is_grad_enabled():
                sources = self._attempt(site, partial(sources_of, [call.bound.args, call.bound.kwargs]), apart=False)
        first_number = torch_hooks.next_sequence_number()
        try:
            result = relay(function, args, kwargs)
        except Exception as error:
            self._last_error = id(error), op
            raise
        if spelling is None and (in_place or next(tensors_in(result), None) is not None):
            if not op.startswith("jagged.nested_get_"):
                self.watched.unchecked_by_reason[op, "no reference"] += 1
        elif site and call and result is not NotImplemented:
            has_agreed = self._attempt(site, partial(self._compare, site, call, result))
            if has_agreed and sources:  # the gradient of a wrong result is no second bug
                listen = partial(self._listen_for_gradients, site, call, result, sources, first_number)
                self._attempt(site, listen, apart=False, prefix="gradient: ")
        return result

    def _compare(self, site: _Site, call: WatchedCall, result: Any) -> bool:
        """Whether it agreed."""
        findings = call.compare(result)
        case = call.recorded.case(call.check)
        if findings:
            self._report(
                site, case, findings, call.recorded, call.held_to, partial(call.repro.write, call=call.recorded)
            )
        self.watched.compared_by_case[case] += 1
        self.watched.in_part += call.copier.part is not None
        return not findings

    def _listen_for_gradients(
        self, site: _Site, call: WatchedCall, result: Any, sources: dict[int, Source], first_number: int
    ) -> None:
        part = call.copier.part
        if part is not None and part.batched_rank is None:
            raise Unchecked("too large")
        wiring = wire(list(tensors_in(call.outputs(result))), sources, first_number)
        tracked = {
            key: copy
            for key, (tensor, copy) in call.copier.pairs.items()
            if key in sources and (part is None or isinstance(copy, JaggedCopy) or part.is_batched(tensor))
        }
        if wiring and len(tracked) < len(sources):  # every component adds to a parameter's
            self.watched.unchecked_by_reason[site.op, "gradient of a dense operand: too large"] += 1
        choices = (
            aside(partial(map_tensors, torch.clone, call.got), site.devices)
            if call.recorded.op.judging.replay
            else None
        )
        gradients = GradientCollector(call.recorded, tracked, part, choices)
        for node, own in wiring.items() if tracked else ():
            node.register_hook(partial(self._on_node, site, gradients, call.repro, own))

    def _on_node(
        self, site: _Site, gradients: GradientCollector, repro: Repro, wiring: Wiring, sent: Any, received: Any
    ) -> None:
        def take() -> bool:
            gradients.take(wiring, sent, received)
            return True

        if self.is_over or gradients.is_over:
            return
        gradients.is_over = not self._attempt(site, take, prefix="gradient: ")
        if not gradients.has_begun:
            gradients.has_begun = True
            torch_hooks.after_this_backward_pass(partial(self._after_backward, site, gradients, repro))

    def _after_backward(self, site: _Site, gradients: GradientCollector, repro: Repro) -> None:
        def compare() -> None:
            call = gradients.call.tracking(set(gradients.gradients), gradients.tags)
            case = call.case("backward")
            if findings := gradients.compare(call):
                answers = gradients.answers(call)
                write = partial(repro.write, call=call, gradients=answers)
                self._report(site, case, findings, call, gradients.compare, write)
            self.watched.compared_by_case[case] += 1

        if not gradients.is_over and gradients.gradients and gradients.cotangents:
            self._attempt(site, compare, prefix="gradient: ")
        gradients.is_over = True
        gradients.gradients.clear()
        gradients.cotangents.clear()

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._step, op = None, steps.name_of(optimizer)
        step = _Step(programs_line(self._folder), is_checked=False)
        groups = self._attempt(_Site("", op), partial(steps.fast_groups, optimizer), apart=False) or []
        for number, group in enumerate(groups):
            site = self._attempt(_Site("", op), partial(self._site, f"{op} {number}", [group["params"]]), apart=False)
            if site is None:
                continue
            site.op, unstarted = op, self._unstarted.get(optimizer, ())
            if self._attempt(site, partial(self._is_due, site, is_forced=bool(unstarted)), apart=False):
                step.is_checked = True
                call = self._attempt(site, partial(steps.before_step, optimizer, group, site.visits, unstarted))
                step.groups += [] if call is None else [(site, call)]
        if step.groups:
            self._attempt(step.groups[0][0], partial(self._note_skipped_start, optimizer))
        self._step = step if groups else None

    def _note_skipped_start(self, optimizer: torch.optim.Optimizer) -> None:
        before = self._unstarted.pop(optimizer, set())
        if steps.is_skipped(optimizer):
            params = (param for group in optimizer.param_groups for param in group["params"] if param.grad is not None)
            self._unstarted[optimizer] = before | {id(param) for param in params if not optimizer.state.get(param)}

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        step, self._step = self._step, None
        for site, call in step.groups if step is not None and not step.has_finding else ():  # its cause is told
            self._attempt(site, partial(self._compare, site, call, None))

    def _report(
        self,
        site: _Site,
        case: Case,
        findings: list[Finding],
        call: RecordedCall,
        compare: Callable[[RecordedCall], list[Finding]],
        write: Callable[[Path, WatchFinding], str],
    ) -> None:
        tags = tuple(sorted(call.sample.tags - {f"family={call.sample.family}"}))
        findings = [replace(each, check=case.check, sample=site.where, tags=tags) for each in findings]
        judged = explain.explained(findings, case, self._known, lambda models: compare(call.with_models(models)))
        first, rule = next((each for each in judged if each[1] is None), judged[0])
        # The references are not written for every call that PyTorch takes.
        if first.kind == "missing-error" and (rule is None or rule.issue.effect != "silent"):
            raise Unchecked(f"the reference raises {first.expected}")
        if self._step is not None:
            self._step.has_finding = True
        self._record(site, case, replace(first, known=rule.issue.reported_id if rule else None), rule, write)

    def _record(self, site: _Site, case: Case, facts: Finding, rule: Rule | None, write: Function) -> None:
        key = site.where, case.op, case.check == "backward", facts.known
        if key in self._findings:
            self._findings[key].count += 1
            return
        finding = WatchFinding(case.op, site.where, facts.kind, facts.message, facts.known, case=case, facts=facts)
        if rule is not None:
            entry = explain.main_entry(rule, self._known)
            finding.title, finding.workaround = entry.title, entry.workaround
            finding.excused = not rule.issue.shipped
        self._findings[key] = finding
        (self.watched.excused if finding.excused else self.watched.findings).append(finding)
        if self._scripts is not None and not finding.excused:
            try:
                finding.script = write(self._scripts, finding)
            except Exception as error:  # the finding stands without it
                finding.message += f" (no script: {Raised.of(error)})"

    def note_on(self, error: Exception) -> str | None:
        """For the exception that has ended the program."""
        raised, (last, op) = Raised.of(error), self._last_error
        if not any(os.sep + "torch" + os.sep in file for file, _, _ in raised.frames[-1:]) and last != id(error):
            return None
        issue = next(explain.explaining_error(raised, op if last == id(error) else None, self._known), None)
        if issue is None:
            return None
        what = "a known PyTorch bug" if issue.type == "bug" else "not supported by PyTorch"
        workaround = f"\nWorkaround:\n{issue.workaround.rstrip()}" if issue.workaround else ""
        return f"pytest-njt: this is {what}, {issue.id}: {issue.title}{workaround}"
