"""The `compile` check: calls traced whole by strict Dynamo or `torch.export`, and held to the reference.

Tracing is the cost, so a graph holds one call for each group of samples, and then runs once for each member.
"""

import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from opdb.checks import compile_samples, side_effects
from opdb.checks.backward import eager_questions
from opdb.checks.base import Batching, Check
from opdb.checks.call import check_call, operands_for, result_findings
from opdb.checks.chooser import Chooser
from opdb.checks.compile_export import exported
from opdb.checks.compile_program import Step, as_compiled, program, taken_apart
from opdb.checks.compile_staging import NUMBERS, TENSORS, Staging, staging_of
from opdb.checks.differentiation import Differentiation, gradient_plan
from opdb.checks.eager import eager_call
from opdb.checks.gradient_answers import differentiate, requires_grad
from opdb.checks.trial import Trial
from opdb.comparison.structure import leaves
from opdb.model.families import LARGE
from opdb.model.findings import UNTRACKED, Finding, unexpected
from opdb.model.op import Function
from opdb.model.raised import Raised
from opdb.model.recipes import Jagged
from opdb.model.sample import Sample
from opdb.model.types import Result
from opdb.model.verdicts import Compared, NoReference, Verdict, reference_refused
from opdb.runtime import torch_private
from opdb.runtime.inductor import why_inductor_cannot_run
from opdb.runtime.strict_dynamo import strict_dynamo
from opdb.tensors.builder import Operands


class _GraphKind(NamedTuple):
    """What the calls of one graph have in common."""

    compiler: str
    has_gradients: bool  # AOTAutograd has one path for graphs with gradients and another for those without
    reads_numbers: bool  # some releases trace `.item()` only if they are told to


def _obstacle(trial: Trial) -> str | None:
    """Return why the sample's call can't be asked of the compiler here, or None."""
    picks, staging = trial.sample.check_picks, staging_of(trial.sample)
    if picks["compiler"] == "inductor" and (lack := why_inductor_cannot_run(trial.device)):
        return lack
    if staging is not None and picks["numbers"] == TENSORS and not trial.modelled:
        eager = replace(trial, debug=False, rounding=None, around=partial(_without_compiler, trial.function, staging))
        if check_call(eager, versions=False).findings:
            return "even in eager mode, a tensor doesn't take the place of this number"
    return None


def _without_compiler(function: Function, staging: Staging, plain_call: object, operands: Operands) -> Result:
    return staging.traced(function, staging.before(operands.args, operands.kwargs, staging.setting))


@dataclass
class _Member:
    """A sample that has a right answer, and what the graph made of it."""

    trial: Trial
    ref: Any
    differentiation: Differentiation | None = None
    ref_gradients: Any = None
    findings: list[Finding] | None = None  # None: not judged

    @classmethod
    def of(cls, asked: Trial) -> "_Member | NoReference":
        if obstacle := _obstacle(asked):
            return NoReference(obstacle, by_design=True)
        trial = as_compiled(asked)
        needs_grad = gradient_plan(trial.sample) if trial.sample.check_picks["grad"] == "all" else None
        if needs_grad is not None:
            differentiation = Differentiation(trial, needs_grad)
            if (expected := differentiation.run_reference()).gradients is not None:
                return cls(trial, expected.result, differentiation, expected.gradients)
        ref, refused = trial.reference_result()
        return reference_refused(Raised.of(refused)) if refused else cls(trial, ref)

    @property
    def graph_kind(self) -> _GraphKind:
        picks = self.trial.sample.check_picks
        return _GraphKind(picks["compiler"], self.differentiation is not None, picks["numbers"] in NUMBERS)


@dataclass
class _Call:
    """A member's turn in the graph."""

    member: _Member
    operands: Operands = field(init=False)
    staging: Staging | None = field(init=False)
    step: Step = field(init=False)
    result: Any = None

    def __post_init__(self) -> None:
        trial, differentiation = self.member.trial, self.member.differentiation
        if differentiation is None:
            self.operands = operands_for(trial, self.member.ref, separate=True)
        else:
            self.operands = trial.builder(needs_grad=differentiation.needs_grad, separate=True).build()
        args, kwargs = self.operands.args, self.operands.kwargs
        builds = trial.sample.check_picks["operands"] == "built"
        if builds:
            jagged = any(isinstance(operand, Jagged) for operand in trial.sample.call.operands)
            args = taken_apart(args, jagged=jagged)
            kwargs = {name: taken_apart(value, jagged=jagged) for name, value in kwargs.items()}
        self.step = Step(trial.function, args, kwargs, builds)
        self.staging = staging_of(trial.sample)
        if self.staging is not None:
            inputs = self.staging.before(args, kwargs, self.staging.setting)
            self.step = Step(self.staging.traced, [trial.function, inputs], {}, builds=False)

    def returned(self, from_graph: Result) -> Result:
        """Return what the op returned, given what the graph did."""
        if self.staging is None or self.staging.after is None:
            return from_graph
        _, inputs = self.step.args
        return self.staging.after(inputs, from_graph)

    def result_findings(self, returned: Result) -> list[Finding]:
        trial = self.member.trial
        self.result = trial.targets(self.operands) if trial.written else trial.with_updates(returned, self.operands)
        findings = list(side_effects.memory_findings(self.operands, trial.may_change))
        findings += result_findings(trial, self.result, self.member.ref, self.operands)
        if not findings and not self.is_tracked and self._has_gradients():
            return [UNTRACKED]
        return findings

    def _has_gradients(self) -> bool:
        """A backend needn't have any, but one that has them in eager mode may not lose them."""
        trial, differentiation = self.member.trial, self.member.differentiation
        if differentiation is None or not trial.op.coverage.forward_only:
            return differentiation is not None
        operands = trial.builder(needs_grad=differentiation.needs_grad).build()
        return requires_grad(trial.attempt(lambda: trial.call(operands)).value)

    @property
    def is_tracked(self) -> bool:
        return any(tensor.requires_grad for tensor in leaves(self.result))

    def _is_rebuilt(self, leaf: object) -> bool:
        return self.step.builds and torch_private.is_jagged(leaf)

    @property
    def inputs(self) -> list[torch.Tensor]:
        """What the graph gives gradients for."""
        return [torch_private.jagged_parts(x).values if self._is_rebuilt(x) else x for x in self.operands.leaves]

    def gradient_findings(self, gradients: Iterator[Any]) -> list[Finding]:
        own = [
            torch_private.with_values(x, g) if self._is_rebuilt(x) else g
            for x, g in zip(self.operands.leaves, gradients, strict=False)
        ]
        assert self.member.differentiation is not None
        return self.member.differentiation.findings(own, self.member.ref, self.member.ref_gradients, self.result)


def _run_once(compiled: Function, members: list[_Member]) -> tuple[Finding, Exception] | None:
    """One run of the graph, forward and backward, which judges its members. Returns what stopped it, if anything."""
    calls, attempt = [_Call(member) for member in members], members[0].trial.attempt
    steps = [call.step for call in calls]
    results, error = attempt(lambda: [call.returned(each) for call, each in zip(calls, compiled(steps), strict=True)])
    if error is not None:
        return _failure(error, "compiled, ", "call"), error
    verdicts = [call.result_findings(result) for call, result in zip(calls, results, strict=True)]

    # The graph has one backward for all of its calls.
    tracked = [i for i, call in enumerate(calls) if call.member.differentiation and not verdicts[i] and call.is_tracked]
    outputs: list[Any] = []
    cotangents: list[Any] = []
    for call in (calls[index] for index in tracked):
        assert call.member.differentiation is not None
        used, live, _ = call.member.differentiation.output_gradients(call.result)
        outputs += used
        cotangents += live
    inputs = [each for index in tracked for each in calls[index].inputs]
    gradients, error = attempt(lambda: differentiate(outputs, cotangents, inputs))
    if error is not None:
        return _failure(error, "the compiled backward ", "backward"), error
    remaining = iter(gradients)
    for index in tracked:
        verdicts[index] = calls[index].gradient_findings(remaining)
    for member, findings in zip(members, verdicts, strict=True):
        member.findings = member.findings or list(member.trial.report(Compared(findings)).findings)
    return None


def _failure(error: Exception, doing: str, aspect: str) -> Finding:
    if not torch_private.is_recompile_error(error):
        # Dynamo's wrappers start with a dump of every argument.
        while torch_private.is_compiler_wrapper(error) and isinstance(error.__cause__ or error.__context__, Exception):
            error = error.__cause__ or error.__context__  # type: ignore[assignment]
        return unexpected(error, doing, aspect)
    guards = [line.strip(" -") for line in str(error).splitlines() if line.strip().startswith("-")]
    message = f"recompiled for a batch with other lengths or values: {'; '.join(guards)[:300]}"
    return Finding("wrong-path", message, aspect="recompile", second_batch=True)


@contextmanager
def _compiled(kind: _GraphKind) -> Iterator[Function]:
    with ExitStack() as stack:
        stack.callback(torch_private.trim_fake_cache)
        stack.enter_context(strict_dynamo())
        stack.enter_context(torch_private.untimed_guards())
        stack.enter_context(torch_private.without_graph_dumps())
        stack.enter_context(torch_private.patched_dynamo_config(error_on_recompile=True))
        if kind.reads_numbers:
            stack.enter_context(torch_private.patched_dynamo_config(capture_scalar_outputs=True))
        if kind.compiler == "inductor":
            # A pool of workers would outlive the case, and a cached graph would say nothing about this torch.
            stack.enter_context(torch_private.patched_inductor_config(compile_threads=1, fx_graph_cache=False))
        if kind.compiler in compile_samples.EXPORTERS:
            stack.enter_context(redirect_stderr(io.StringIO()))  # a failed export prints its graph
            yield exported(program, strict=compile_samples.EXPORTERS[kind.compiler])
        else:
            yield torch.compile(program, backend=kind.compiler, fullgraph=True)


def _run_graph(groups: list[list[_Member]]) -> None:
    """Where the graph raises, the members from there on stay unjudged, unless only one group can be to blame."""
    with _compiled(groups[0][0].graph_kind) as compiled:
        for turn in range(max(map(len, groups))):
            stopped = _run_once(compiled, [group[min(turn, len(group) - 1)] for group in groups])
            if stopped is None:
                continue
            if len(groups) > 1:
                return
            finding, error = stopped
            # The first turn traces, and that goes the same for every member.
            for member in groups[0][turn : turn + 1 if turn else None]:
                member.findings = list(member.trial.report(Compared([finding]), error).findings)
            if not turn:
                return


def _second_batch(trial: Trial) -> _Member | None:
    """The same call on other lengths, where the eager call gets that right."""
    op, sample = trial.op, trial.sample
    for other in compile_samples.followers(Chooser(op, COMPILE, sample.dtype, sample.seed), sample):
        eager = [replace(trial, sample=each, debug=False, rounding=None) for _, each in eager_call(op, other)]
        if _lengths(other) != _lengths(sample) and not any(check_call(each).findings for each in eager):
            member = _Member.of(replace(trial, sample=other, rounding=None))
            return member if isinstance(member, _Member) else None
    return None


def _lengths(sample: Sample) -> list[tuple[int, ...]]:
    return [operand.ragged.lengths for operand in sample.call.operands if isinstance(operand, Jagged)]


def check_compiled(trial: Trial) -> Verdict:
    first = _Member.of(trial)
    if isinstance(first, NoReference):
        return first
    second = _second_batch(trial)
    group = [first, second] if second is not None and second.graph_kind == first.graph_kind else [first]
    _run_graph([group])
    later = [
        replace(each, message=f"on a second batch, {each.message}", second_batch=True)
        for each in group[-1].findings or ()
    ]
    return Compared(first.findings or later)


def check_together(groups: list[list[Trial]]) -> dict[Sample, Verdict]:
    if len(groups) == len(groups[0]) == 1:
        return {groups[0][0].sample: check_compiled(groups[0][0])}
    settled: dict[Sample, Verdict] = {}
    graphs: dict[_GraphKind, list[list[_Member]]] = {}
    for trials in groups:
        found = {trial.sample: _Member.of(trial) for trial in trials}
        settled |= {sample: each for sample, each in found.items() if isinstance(each, NoReference)}
        members = [each for each in found.values() if isinstance(each, _Member)]
        for kind in dict.fromkeys(member.graph_kind for member in members):
            graphs.setdefault(kind, []).append([member for member in members if member.graph_kind == kind])
    for graph in graphs.values():
        _run_graph(graph)
        for group in graph:
            # A finding has to be its sample's own, so it counts only from a graph with no other call.
            if len(graph) == 1 or all(member.findings == [] for member in group):
                settled |= {member.trial.sample: Compared(member.findings or []) for member in group}
    return settled


COMPILE: Check = Check(
    "compile",
    check_compiled,
    axes=compile_samples.axes,
    accepts=compile_samples.accepts,
    without=frozenset({LARGE}),
    builds_on=eager_questions,
    telling_axis="compiler",
    traces=True,
    compiles=True,
    batching=Batching(compile_samples.signature, 24, check_together),
)
