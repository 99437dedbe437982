"""Decides which of a program's calls are checked, and has them checked."""

import os
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from opdb.model.findings import Finding
from opdb.model.op import Function
from opdb.ops.spellings import CONSTRUCTORS, LIST_PREFIXES, Spelling, op_named, spelling_of
from opdb.runtime import torch_hooks
from opdb.runtime.errors import Unchecked
from opdb.watching import explain, facts, frames, graphs, own_kernels, steps
from opdb.watching.calls import WatchedCall, before_call
from opdb.watching.collecting import GradientListener, sources_of
from opdb.watching.copies import dense_of, tensors_in
from opdb.watching.frames import Relay
from opdb.watching.intercept import Listener, heard_by
from opdb.watching.ledger import Ledger, WrongCall
from opdb.watching.naming import parameter_name
from opdb.watching.notes import ErrorNotes, Record
from opdb.watching.parts import Part, SomeItems
from opdb.watching.pooling import PooledCall, pooled_call, sharing_of
from opdb.watching.replay import Graph
from opdb.watching.routines import RoutineCall
from opdb.watching.sites import Site
from opdb.watching.step_rules import StepRules, rules_for


@dataclass
class _Due:
    """A call that is going to be checked."""

    site: Site
    facts: Hashable
    parts: list[WatchedCall] = field(default_factory=list)
    steps_elsewhere: int | None = None  # see `Watcher._steps_elsewhere`
    pooled: PooledCall | None = None  # in place of `parts`, if the call needs the shards of other ranks


@dataclass
class _Step:
    """An optimizer's step that is under way. Its own foreach calls are checked if it is."""

    optimizer: torch.optim.Optimizer
    place: frames.Place
    wrong_calls_before: int
    is_watched: bool = False  # it has a group that is fused or foreach, or that has a reference
    is_checked: bool = False
    groups: list[_Due] = field(default_factory=list)


def _is_torch_function(function: Function) -> bool:
    if isinstance(function, torch_hooks.OPERATOR_TYPES):
        return str(function).startswith("aten.")
    return (getattr(function, "__module__", None) or "torch").partition(".")[0] == "torch"


def _spelling(function: Function) -> tuple[Spelling | None, bool, str]:
    """Return a function's `Spelling` (None if it has no reference), whether it works in place, and its op's name."""
    name = function.__name__
    if (own := own_kernels.spelling_of(function)) is not None:
        return own, False, own.op
    if getattr(function, "__module__", None) == "torch.nested" and name in CONSTRUCTORS:
        return CONSTRUCTORS[name], False, CONSTRUCTORS[name].op
    if not _is_torch_function(function):
        return None, False, str(function) if isinstance(function, torch_hooks.OPERATOR_TYPES) else name
    spelling, in_place = spelling_of(name)
    bare = name.partition(".")[0].strip("_")
    unknown = bare.replace("_", ".", 1) if name.startswith(LIST_PREFIXES) else f"jagged.{bare}"
    return spelling, in_place, unknown if spelling is None else spelling.op


def _autocast_dtype(site: Site) -> torch.dtype | None:
    device = next(iter(site.devices), "cpu").partition(":")[0]
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on else None


def _require_no_capture() -> None:
    """Raise `Unchecked` while a CUDA graph is being captured, which reading a tensor would spoil."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise Unchecked("inside a CUDA graph")


class Watcher(Listener):
    """The listener of one watch. It checks the calls that are due, and records the outcome in `ledger`."""

    def __init__(self, ledger: Ledger, *, check_all: bool, folder: str) -> None:
        super().__init__()
        self._check_all, self._folder = check_all, folder
        self._rules: weakref.WeakKeyDictionary[Any, StepRules | None] = weakref.WeakKeyDictionary()
        # By optimizer: the ids of the parameters whose only steps were skipped.
        self._unstarted: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()
        self.begin(ledger)

    def begin(self, ledger: Ledger) -> None:
        """Start a new tally, as a forked process has to."""
        self.ledger, self._process = ledger, os.getpid()
        self._sites: dict[Hashable, Site] = {}
        self._steps: dict[int, _Step] = {}  # by thread
        self._steps_begun: dict[int, int] = {}  # by thread
        self._gradients = GradientListener(ledger, lambda: self.is_over)
        self._notes = ErrorNotes(ledger)

    def _site(self, op: str, operands: Sequence[Any], place: frames.Place, key: Hashable = None) -> Site:
        """Return the site of the calls that have this place, op, layouts and modes. Create it if it is new."""
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled()
        key = place, op, key, facts.layouts(operands), modes
        if (site := self._sites.get(key)) is None:
            devices = {str(dense_of(each).device) for each in tensors_in(operands)} - {"cpu", "meta"}
            site = self._sites[key] = Site(place, op, devices)
        return site

    def _due(self, op: str, operands: Sequence[Any], *, key: Hashable = None, is_forced: bool = False) -> _Due | None:
        """Count a call. Return a `_Due` if it is to be checked, and otherwise None."""

        def decide() -> _Due | None:
            place, step = frames.place_of(frames.current_lines(), self._folder), self._this_step
            in_step = step is not None and step.is_watched and step.place == place
            if in_step and step is not None and not step.is_checked:
                self.ledger.watched.repeats += 1
                return None
            site, known_op = self._site(op, operands, place, key), op_named(op)
            if site.devices:
                _require_no_capture()
            data = facts.of_data(operands, reads_values=known_op is None or known_op.judging.aliasing == "fresh")
            if self.ledger.visit(site, data) or in_step or is_forced or self._check_all:
                site.unchecked = None
                return _Due(site, data, steps_elsewhere=self._steps_elsewhere())
            self.ledger.skipped(site)
            return None

        # A forked process is only checked once `begin` has given it a ledger. Otherwise its findings would be lost.
        is_heard = os.getpid() == self._process
        return self.ledger.attempt(Site(frames.Place(""), op), decide, apart=False) if is_heard else None

    def _due_on_all_ranks(self, op: str, key: Hashable, pool: Callable[[Hashable, int], PooledCall]) -> _Due | None:
        """Count a call that needs other ranks' shards. It is due by its count alone, so that all ranks agree on that.

        `key` is the same on every rank. `pool` copies this rank's share, given the call's name and that count.
        """
        place = frames.place_of(frames.current_lines(), self._folder)
        site = self._site(op, [], place, ("pooled", key))
        if not (self.ledger.visit(site, None) or self._check_all):
            self.ledger.skipped(site)
            return None

        def share() -> PooledCall:
            _require_no_capture()
            return pool((place.where, op, key), site.visits)

        site.unchecked = None
        pooled = self.ledger.attempt(site, share, apart=False)
        return None if pooled is None else _Due(site, None, steps_elsewhere=self._steps_elsewhere(), pooled=pooled)

    @property
    def _this_step(self) -> _Step | None:
        return self._steps.get(threading.get_ident())

    def _steps_elsewhere(self) -> int | None:
        """Return how many optimizer steps the other threads have begun, or None if one is under way.

        If the number changes during a call, another thread may have written its operands, so a difference proves
        nothing.
        """
        own = threading.get_ident()
        if self._steps.keys() - {own}:
            return None
        return sum(count for thread, count in list(self._steps_begun.items()) if thread != own)

    def _call_due(
        self, spelling: Spelling, in_place: bool, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[_Due | None, _Due | None]:
        """Count an op's call. Return its check on this rank and its pooled check, or None for one that isn't due."""
        op, step, sharing = spelling.op, self._this_step, None
        if spelling.takes_lists:
            find = partial(sharing_of, spelling, args, kwargs)
            sharing = self.ledger.attempt(Site(frames.Place(""), op), find, apart=False)
        own = self._due(op, [*args, *kwargs.values()]) if sharing is None or sharing.is_local_too else None
        if sharing is None or (step is not None and step.is_watched):  # the step is pooled as a whole
            return own, None
        pool = partial(pooled_call, spelling, in_place, function, sharing)
        return own, self._due_on_all_ranks(op, sharing.layout, pool)

    def on_call(self, relay: Relay, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        spelling, in_place, op = _spelling(function)
        due, pooled = self._call_due(spelling, in_place, function, args, kwargs) if spelling else (None, None)

        def record(site: Site) -> list[WatchedCall]:
            assert spelling is not None
            before = partial(before_call, spelling, in_place, function, args, kwargs, site.visits)
            return self.ledger.attempt(site, partial(before, _autocast_dtype(site))) or []

        try:
            result = self._checking(due, record, lambda: relay(function, args, kwargs))
        except Exception as error:
            self._notes.of_call(error, op, None if spelling is None else record, [*args, *kwargs.values()])
            raise
        if pooled is not None:
            self._compare(pooled, result)
        has_computed = in_place or next(tensors_in(result), None) is not None
        if spelling is None and has_computed and not op.startswith("jagged.nested_get_"):
            place = frames.place_of(frames.current_lines(), self._folder)
            self.ledger.visit(self._site(op, [], place), None)
            self.ledger.unchecked(op, "no reference")
        return result

    def on_graph(self, graph: Graph, run: Callable[[], Any], inputs: Sequence[Any]) -> Any:
        def record(site: Site) -> list[WatchedCall]:
            settings = {
                "autocast": _autocast_dtype(site),
                "is_grad_enabled": torch.is_grad_enabled(),
                "caller": list(frames.current_lines()),
                "listening": partial(heard_by, [self]),
            }
            return self.ledger.attempt(site, partial(graphs.before_graph, graph, inputs, site.visits, **settings)) or []

        operands = [*inputs, *graph.held.values()]
        return self._checking(self._due(graphs.COMPILED.name, [operands], key=id(graph)), record, run)

    def on_routine(self, op: str, describe: Callable[[], RoutineCall], run: Callable[[], Any]) -> Any:
        def described() -> RoutineCall:
            _require_no_capture()
            return describe()

        try:
            with torch_hooks.unseen():
                call: RoutineCall | None = described()
        except Exception:
            call = None
        if call is None:
            result = run()  # if it refuses the arguments too, the error above was no fault of ours
            self.ledger.attempt(Site(frames.Place(""), op), described, apart=False)
            return result
        if not call.tensors or (due := self._due(op, [call.tensors], key=call.kind)) is None:
            return run()
        recorded = self.ledger.attempt(due.site, partial(call.record, due.site.visits))
        due.parts, wrong_calls = [recorded] if recorded else [], self.ledger.wrong_calls
        result = run()
        self._compare_whole(due, wrong_calls)
        return result

    def on_unseen_graph(self) -> None:
        self.ledger.unchecked(graphs.COMPILED.name, "it may have been compiled before the watch began")

    def _checking(self, due: _Due | None, record: Record, call: Callable[[], Any]) -> Any:
        """Make a call, and check its result and later its gradients if it is due."""
        if due is None:
            return call()
        due.parts = record(due.site)
        operands = [[each.bound.args, each.bound.kwargs] for each in due.parts] * torch.is_grad_enabled()
        sources = self.ledger.attempt(due.site, partial(sources_of, operands), apart=False)
        first_number = torch_hooks.next_sequence_number()
        result = call()
        if due.parts and result is not NotImplemented:
            wrong_calls = self.ledger.wrong_calls
            self._compare(due, result)
            # If the result was wrong, a wrong gradient would only report the same bug again.
            if sources and self.ledger.wrong_calls == wrong_calls and due.site.unchecked in (None, graphs.RANDOM):
                self._gradients.listen(due.site, due.parts, result, sources, first_number)
        return result

    def _compare_whole(self, due: _Due, wrong_calls_before: int) -> None:
        """Compare a step or a routine that has returned, unless a call in it has been reported as the cause."""
        if due.pooled is not None or (due.parts and self.ledger.wrong_calls == wrong_calls_before):
            self._compare(due, None)
        elif due.parts:
            self.ledger.distinct_call_compared(due.site, due.facts)

    def _compare(self, due: _Due, result: Any) -> None:
        """Compare each part of a call that has returned, and report the first that is wrong."""
        site, step = due.site, self._this_step
        has_raced = due.steps_elsewhere is None or due.steps_elsewhere != self._steps_elsewhere()

        def compare() -> None:
            wrong_calls, joined = self.ledger.wrong_calls, due.pooled and due.pooled.join(result)
            parts = [joined.call] if joined else [each for each in due.parts if not each.is_for_gradients]
            for call in parts:
                findings = (joined.disagreements or call.compare(joined.result)) if joined else call.compare(result)
                # Running a compiled graph's reference checks each of its ops too. If that has reported one, then that
                # op is the cause, and the graph isn't reported as well.
                if findings and self.ledger.wrong_calls == wrong_calls:
                    if has_raced or call.shares_parameters:
                        raise Unchecked("another thread or process may have changed its operands")
                    self.ledger.report(site, self._wrong_call(site, call, findings, step))
                if isinstance(call, graphs.WatchedGraph):
                    self.ledger.stepping([each for each in call.updated if isinstance(each, torch.nn.Parameter)])
                self.ledger.updates_compared(call.updated)
            # Only the last rank gets here with a pooled call, and it has to keep the others' pace.
            if not joined and explain.is_suspect(parts[0].recorded, parts[0].check, self.ledger.known):
                site.suspect()
            in_part = not any(type(each.copier.part) in (Part, SomeItems) for each in parts)
            self.ledger.compared(parts[0].recorded.case(parts[0].check), site, due.facts, in_part=in_part)

        self.ledger.attempt(site, compare)

    def _wrong_call(self, site: Site, call: WatchedCall, findings: list[Finding], step: _Step | None) -> WrongCall:
        def place(finding: Finding) -> frames.Place:
            lines = call.lines(finding)
            return site.place if lines is None else frames.place_of(lines, self._folder)

        def parameter(finding: Finding) -> str | None:
            return parameter_name(call.concerns(finding), step.optimizer if step else None)

        write = None if call.repro is None else partial(call.repro.write, call=call.recorded)
        return WrongCall(call.recorded, call.check, findings, call.held_to, call.for_user, place, parameter, write)

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        thread, place = threading.get_ident(), frames.place_of(frames.current_lines(), self._folder)
        self._steps.pop(thread, None)  # an earlier step has raised, or belongs to an optimizer that wraps this one
        self._steps_begun[thread] = self._steps_begun.get(thread, 0) + 1
        step, site = _Step(optimizer, place, self.ledger.wrong_calls), Site(place, _name_of(optimizer))
        groups = [group for group in optimizer.param_groups if steps.with_gradients(group)]
        if groups and optimizer not in self._rules:
            find = partial(rules_for, optimizer, groups[0]["params"][0])
            self._rules[optimizer] = self.ledger.attempt(site, find)
        rules = self._rules.get(optimizer)
        groups = [group for group in groups if steps.is_watched(rules, group)]
        for group in groups:
            self._before_group(step, rules, group)
        if step.groups:
            self.ledger.attempt(step.groups[0].site, partial(self._note_skipped_start, optimizer))
        step.is_watched = bool(groups)
        self._steps[thread] = step

    def _before_group(self, step: _Step, rules: StepRules | None, group: dict[str, Any]) -> None:
        """Decide whether one parameter group's step is checked, and if so copy what that needs."""
        optimizer, params = step.optimizer, steps.with_gradients(group)
        unstarted, is_new = self._unstarted.get(optimizer, set()), bool(self.ledger.stepping(params))
        checked = {id(each) for each in params if self.ledger.is_compared(each)}
        has_more_turns = bool(checked) and len(checked) < len(params) and rules is not None and rules.takes_turns
        number = next(index for index, each in enumerate(optimizer.param_groups) if each is group)
        op, own = (rules.op.name, steps.GroupStep(rules, group, unstarted)) if rules else (_name_of(optimizer), None)
        pooled: list[torch.Tensor] = []
        if own is not None and any(map(torch_hooks.is_sharded, params)):
            pooled = self.ledger.attempt(Site(step.place, op), lambda: own.needing_other_ranks) or []
            if pooled and (shared := self._due_on_all_ranks(op, (number, len(pooled)), own.pooled)):
                step.groups.append(shared)
        if len(pooled) == len(params):
            return
        due = self._due(
            op,
            [[each.grad for each in params]],
            key=(number, facts.layouts([params])),
            is_forced=is_new or has_more_turns or bool(unstarted),
        )
        if due is None:
            return

        def record() -> list[WatchedCall]:
            if own is None:
                raise Unchecked("no reference for its step as a whole")
            return own.on_this_rank(due.site.visits, checked)

        due.parts, step.is_checked = self.ledger.attempt(due.site, record) or [], True
        step.groups.append(due)

    def _note_skipped_start(self, optimizer: torch.optim.Optimizer) -> None:
        """If a `GradScaler` is skipping this step, remember the parameters that have not had a real step yet."""
        before = self._unstarted.pop(optimizer, set())
        if steps.is_skipped(optimizer):
            params = (each for group in optimizer.param_groups for each in steps.with_gradients(group))
            self._unstarted[optimizer] = before | {id(each) for each in params if not optimizer.state.get(each)}

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        if (step := self._this_step) is None:
            return
        for due in step.groups:
            self._compare_whole(due, step.wrong_calls_before)
        del self._steps[threading.get_ident()]

    def on_failed_backward(self, error: Exception) -> None:
        if (running := self._gradients.take_running()) is not None:
            self._notes.of_backward(error, *running)

    def annotate(self, error: BaseException) -> None:
        """Remove the watch's frames from the error that ended the program, and add any note on a known issue."""
        frames.drop_our_frames(error)
        self._notes.add_to(error)


def _name_of(optimizer: torch.optim.Optimizer) -> str:
    return f"optim.{type(optimizer).__name__.lower()}"
