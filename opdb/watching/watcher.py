"""Hears a program's calls, and compares those that are due with their references."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from opdb.model.findings import Finding
from opdb.model.op import Function
from opdb.ops.spellings import CONSTRUCTORS, LIST_PREFIXES, Spelling, spelling_of
from opdb.runtime import torch_hooks
from opdb.runtime.errors import Unchecked
from opdb.watching import explain, frames, graphs, own_kernels
from opdb.watching.calls import WatchedCall, before_call
from opdb.watching.collecting import GradientListener, sources_of
from opdb.watching.copies import tensors_in
from opdb.watching.frames import Relay
from opdb.watching.intercept import Listener, heard_by
from opdb.watching.ledger import Ledger, WrongCall
from opdb.watching.naming import parameter_name
from opdb.watching.notes import ErrorNotes, Record
from opdb.watching.parts import Part, SomeItems
from opdb.watching.pooling import pooled_call, sharing_of
from opdb.watching.replay import Graph
from opdb.watching.routines import RoutineCall
from opdb.watching.schedule import Due, Schedule, Step, require_no_capture
from opdb.watching.sites import Site
from opdb.watching.step_schedule import Optimizers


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


class Watcher(Listener):
    """The listener of one watch. It checks the calls that are due, and records the outcome in `ledger`."""

    def __init__(self, ledger: Ledger, *, check_all: bool, folder: str) -> None:
        super().__init__()
        self._check_all, self._folder = check_all, folder
        self._optimizers = Optimizers()
        self.begin(ledger)

    def begin(self, ledger: Ledger) -> None:
        """Start a new tally, as a forked process has to."""
        self.ledger = ledger
        self._schedule = Schedule(ledger, check_all=self._check_all, folder=self._folder)
        self._gradients = GradientListener(ledger, lambda: self.is_over)
        self._notes = ErrorNotes(ledger)

    def _call_due(
        self, spelling: Spelling, in_place: bool, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Due | None, Due | None]:
        """Count an op's call. Return its check on this rank and its pooled check, or None for one that isn't due."""
        op, step, sharing = spelling.op, self._schedule.this_step, None
        if spelling.takes_lists:
            find = partial(sharing_of, spelling, args, kwargs)
            sharing = self.ledger.attempt(Site(frames.Place(""), op), find, apart=False)
        own = self._schedule.due(op, [*args, *kwargs.values()]) if sharing is None or sharing.is_local_too else None
        if sharing is None or (step is not None and step.is_watched):  # the step is pooled as a whole
            return own, None
        pool = partial(pooled_call, spelling, in_place, function, sharing)
        return own, self._schedule.due_on_all_ranks(op, sharing.layout, pool)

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
            self.ledger.visit(self._schedule.site(op, [], self._schedule.place()), None)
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
        return self._checking(self._schedule.due(graphs.COMPILED.name, [operands], key=id(graph)), record, run)

    def on_routine(self, op: str, describe: Callable[[], RoutineCall], run: Callable[[], Any]) -> Any:
        def described() -> RoutineCall:
            require_no_capture()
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
        if not call.tensors or (due := self._schedule.due(op, [call.tensors], key=call.kind)) is None:
            return run()
        recorded = self.ledger.attempt(due.site, partial(call.record, due.site.visits))
        due.parts, wrong_calls = [recorded] if recorded else [], self.ledger.wrong_calls
        result = run()
        self._compare_whole(due, wrong_calls)
        return result

    def on_unseen_graph(self) -> None:
        self.ledger.unchecked(graphs.COMPILED.name, "it may have been compiled before the watch began")

    def _checking(self, due: Due | None, record: Record, call: Callable[[], Any]) -> Any:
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

    def _compare_whole(self, due: Due, wrong_calls_before: int) -> None:
        """Compare a step or a routine that has returned, unless a call in it has been reported as the cause."""
        if due.pooled is not None or (due.parts and self.ledger.wrong_calls == wrong_calls_before):
            self._compare(due, None)
        elif due.parts:
            self.ledger.distinct_call_compared(due.site, due.facts)

    def _compare(self, due: Due, result: Any) -> None:
        """Compare each part of a call that has returned, and report the first that is wrong."""
        site, step = due.site, self._schedule.this_step
        has_raced = due.steps_elsewhere is None or due.steps_elsewhere != self._schedule.steps_elsewhere()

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

    def _wrong_call(self, site: Site, call: WatchedCall, findings: list[Finding], step: Step | None) -> WrongCall:
        def place(finding: Finding) -> frames.Place:
            lines = call.lines(finding)
            return site.place if lines is None else self._schedule.place(lines)

        def parameter(finding: Finding) -> str | None:
            return parameter_name(call.concerns(finding), step.optimizer if step else None)

        write = None if call.repro is None else partial(call.repro.write, call=call.recorded)
        return WrongCall(call.recorded, call.check, findings, call.held_to, call.for_user, place, parameter, write)

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizers.before_step(optimizer, self._schedule)

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        if (step := self._schedule.this_step) is None:
            return
        for due in step.groups:
            self._compare_whole(due, step.wrong_calls_before)
        self._schedule.end_step()

    def on_failed_backward(self, error: Exception) -> None:
        if (running := self._gradients.take_running()) is not None:
            self._notes.of_backward(error, *running)

    def annotate(self, error: BaseException) -> None:
        """Remove the watch's frames from the error that ended the program, and add any note on a known issue."""
        frames.drop_our_frames(error)
        self._notes.add_to(error)
