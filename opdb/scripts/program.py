"""Writes the operands and the call of a script for a sample's finding."""

import re
import textwrap
from dataclasses import dataclass
from typing import Any

import torch

from opdb.backends import packed
from opdb.backends.implements import Kernels
from opdb.checks import compile_samples, conditions, sharded
from opdb.checks.answers import REFUSALS
from opdb.checks.base import Check
from opdb.checks.call import operands_for
from opdb.checks.chooser import Chooser
from opdb.checks.compile_export import exported
from opdb.checks.compile_program import as_compiled
from opdb.checks.compile_staging import Staging, staging_of
from opdb.checks.differentiation import Differentiation, gradient_plan
from opdb.checks.trial import Trial
from opdb.model.findings import Finding
from opdb.model.op import Torch
from opdb.model.recipes import Jagged, by_argument
from opdb.model.sample import Sample
from opdb.scripts.assertions import Scene, meta_lines
from opdb.scripts.conditions import AS_USUAL, ConditionWriter
from opdb.scripts.literals import literal
from opdb.scripts.operands import Fidelity, OperandWriter
from opdb.scripts.script import Script, indented
from opdb.scripts.showing import showing
from opdb.tensors import shards
from opdb.tensors.reference_modes import ReferenceMode

_WATCHDOG_SECONDS = 30
_STAGED = "call_through_graph"  # what a script calls the op through, if the sample has a `Staging`
_FAKE = """
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

mode = FakeTensorMode(shape_env=ShapeEnv(), allow_fallback_kernels=False)


def fake(value):
    return [fake(item) for item in value] if isinstance(value, list) else mode.from_tensor(value, static_shapes={})
"""


def _wrapping(plan: Any, source: str, writer: OperandWriter) -> str:
    """Return source that turns the buffers that a packed kernel returns into jagged tensors, as `plan` says."""
    if isinstance(plan, packed.Buffer):
        own = f'torch.tensor({list(plan.offsets)}, device="{writer.device}")'
        offsets = own if plan.like is None else f"{writer.arguments[plan.like]}.offsets()"
        dim = "" if plan.ragged_dim == 1 else f", {plan.ragged_dim}" + ", rows_first=True" * plan.rows_first
        rows = (
            plan.offsets[-1]
            if plan.like is None
            else f"{writer.arguments[plan.like]}.values().shape[{plan.ragged_dim - 1 if plan.rows_first else 0}]"
        )
        return f"as_jagged({source}, {offsets}, {rows}{dim})"
    if plan is None:
        return source
    return f"[{', '.join(_wrapping(part, f'{source}[{index}]', writer) for index, part in enumerate(plan))}]"


@dataclass
class _Writer:
    """Writes the body of the script for one finding."""

    trial: Trial
    check: Check
    finding: Finding
    fidelity: Fidelity
    script: Script

    @property
    def condition(self) -> ConditionWriter:
        is_set = "condition" in self.trial.sample.check_picks
        return ConditionWriter(conditions.condition_of(self.trial.sample) if is_set else AS_USUAL, self.script.copied)

    @property
    def staging(self) -> Staging | None:
        return staging_of(self.trial.sample) if self.check.compiles else None

    def on_cpu(self, sample: Sample) -> Trial:
        """Return a trial of the sample on the CPU, from which the script's operands and output gradients are taken."""
        trial = Trial(self.trial.op, sample)
        if self.condition.condition.mode is not None:  # autocast changes what the reference gives
            return prepared if isinstance(prepared := conditions.under_condition(trial), Trial) else trial
        return as_compiled(trial) if self.check.compiles else trial

    def operands(self, sample: Sample, prefix: str = "", device: str | None = None) -> OperandWriter:
        trial, like = self.on_cpu(sample), None
        if trial.variant == "out":
            ref_operands = trial.reference_operands(ReferenceMode())
            like, refused = trial.attempt(lambda: trial.call_reference(ref_operands, ReferenceMode()), REFUSALS)
            like = ref_operands.args[0] if refused else like
        has_gradients = sample.check_picks.get("grad", "none") != "none"
        return OperandWriter(
            sample=sample,
            built=operands_for(trial, like, separate=True),
            device=device or self.trial.device,
            fidelity=self.fidelity,
            written=trial.may_change,
            needs_grad=gradient_plan(sample) if has_gradients else None,
            prefix=prefix,
            in_graph=sample.check_picks.get("operands") == "built",
        ).write()

    def call(self, writer: OperandWriter, result: str = "result") -> list[str]:
        """Return the lines that call the op or the kernel, and assign to the variable `result`."""
        sample, arguments = writer.sample, writer.arguments | self.condition.keywords(self.trial.op, writer.sample)
        if sample.check_picks.get("operands") == "from-target":
            first, recipe = arguments[0], sample.call.args[0]
            flipped = (
                f"[t.flip(-1) for t in {first}]" if isinstance(writer.built.args[0], list) else f"{first}.flip(-1)"
            )
            if isinstance(recipe, Jagged):
                parts = f"{first}.values().flip(-1), {first}.offsets(), {first}.lengths()"
                flipped = f"torch.nested.nested_tensor_from_jagged({parts})"
            arguments[compile_samples.like_the_target(sample) or 1] = flipped
        op, plan = self.trial.op, None
        function = {"functional": op.call, "inplace": op.inplace, "out": op.out}[self.trial.variant]
        if isinstance(function, Kernels):
            kernels, kernel = function, function.kernel_for(sample)
            function = kernel.function
            if kernel.packed:
                plan, arguments = kernels.plan(sample), self._spread(writer, arguments)
            if kernel.is_arranged:
                longest = next(
                    (max(each.ragged.lengths) for each in sample.call.operands if isinstance(each, Jagged)), 0
                )
                args = [source for key, source in arguments.items() if isinstance(key, int)]
                kwargs = {key: source for key, source in arguments.items() if isinstance(key, str)}
                arguments = dict(by_argument(*kernel.arranged(args, kwargs, literal(longest), literal)))
        if isinstance(function, Torch):
            overload = sample.call.overload
            name = "torch." + function.path.format(overload=overload, overload_=overload and overload + "_")
        else:
            name = self.script.kernel.function(function)
            self.script.live[name] = function
        trial = Trial(op, sample, writer.device)
        name, arguments = self.condition.function(trial, name), self.condition.respelt(trial, arguments)
        words = [source if isinstance(key, int) else f"{key}={source}" for key, source in arguments.items()]
        if self.staging:
            name, words = _STAGED, [name, *words]
        if self.check is sharded.SHARDED:
            spread = f"{self.script.copied.function(shards.on_shards)}, {name}, {literal(sharded.labels_of(sample))}"
            self.script.copied.statements.append("import functools")
            name = f"functools.partial({spread})"
        expression = self.condition.call(f"{name}({', '.join(words)})", writer.operands)
        lines = [f"{result} = {expression}"]
        if plan is not None:
            self.script.copied.copy(packed, ["as_jagged"])
            lines.append(f"{result} = {_wrapping(plan, result, writer)}")
        if (writes := sample.call.writes) is not None and writes.compared:
            returned = [f"*{result}"] if writes.returns_list else [result] * writes.results
            lines.append(f"{result} = [{', '.join([*returned, *(writer.arguments[key] for key in writes.compared)])}]")
        return lines

    def _spread(self, writer: OperandWriter, arguments: dict[int | str, str]) -> dict[int | str, str]:
        """Return the arguments for a packed kernel, with each jagged operand as its values and offsets."""
        recipes = zip(writer.operands, writer.sample.call.operands, strict=True)
        buffers = {
            name: f"{name}.values()" + f".movedim({recipe.ragged_dim - 1}, 0)" * (recipe.ragged_dim > 1)
            for name, recipe in recipes
            if isinstance(recipe, Jagged)
        }
        positional: list[str] = []
        keywords: dict[str, str] = {}
        for key, source in arguments.items():
            if source in buffers:
                parts = [buffers[source], f"{source}.offsets()"]
            else:
                parts = [
                    re.sub(
                        r"\w+", lambda m: f"({buffers[m[0]]}, {m[0]}.offsets())" if m[0] in buffers else m[0], source
                    )
                ]
            if isinstance(key, int):
                positional += parts
            else:
                keywords |= dict(zip((key, f"{key}_offsets"), parts, strict=False))
        return dict(by_argument(positional, keywords))

    def scene(self, writer: OperandWriter, result: str = "result") -> Scene:
        targets = [writer.arguments[key] for key in self.trial.written]
        if targets:
            result = targets[0] if len(targets) == 1 else f"[{', '.join(targets)}]"
        roots = dict.fromkeys(("result", "target", "out"), result)
        is_simplest = self.fidelity is Fidelity.SIMPLE
        has_jagged = not is_simplest or any(isinstance(each, Jagged) for each in writer.sample.call.operands)
        if self.finding.kind == "out-of-bounds":
            has_jagged = bool(writer.built.structures)
        return Scene(roots, writer.arguments, writer.operands, has_jagged, unbinds=is_simplest)

    def meta(self) -> list[str]:
        """Return the body for the `meta` check, which makes the call with and without data and compares the two."""
        sample, kind = self.trial.sample, self.trial.sample.check_picks["tensors"]
        real = self.operands(sample)
        other = self.operands(sample, f"{kind}_", "meta")
        lines, call = list(real.lines), self.call(other, f"{kind}_result")
        if kind == "meta":
            lines += [*other.lines, *call]
        else:
            lines += [_FAKE.format(kind == "fake"), ""]
            lines += [f"{new} = fake({old})" for new, old in zip(other.variables, real.variables, strict=True)]
            lines += ["with mode:", indented(call)]
        checking = meta_lines(self.finding, self.scene(real), self.scene(other, f"{kind}_result"))
        return [*lines, *self.call(real), *checking]

    def _second_batch(self) -> Sample | None:
        """Return a sample with other lengths, if the finding showed only on a compiled function's second batch."""
        sample = self.trial.sample
        if not self.finding.second_batch:
            return None
        chooser = Chooser(self.trial.op, self.check, sample.dtype, sample.seed)
        shapes = [getattr(each, "ragged", None) for each in sample.call.operands]
        others = compile_samples.followers(chooser, sample)
        return next((s for s in others if [getattr(each, "ragged", None) for each in s.call.operands] != shapes), None)

    def compiled(self, writer: OperandWriter) -> tuple[list[str], list[str]]:
        """Return the lines that define the compiled function, and the lines that call it."""
        parameters = ", ".join(writer.variables)
        body = [*writer.inner, *self.call(writer), "return result"]
        function = f"def compiled({parameters}):\n{indented(body)}\n\n"
        compiler = writer.sample.check_picks["compiler"]
        if self.staging is not None:
            definition = [*self._staged(self.staging, compiler), function]
        elif compiler in compile_samples.EXPORTERS:
            definition = [f"\n\n{function}", f"compiled = {self._compiling('compiled', compiler)}"]
        else:
            definition = [f'\n\n@torch.compile(backend="{compiler}", fullgraph=True)', function]
        return definition, [f"result = compiled({parameters})", *writer.inner]

    def _compiling(self, function: str, compiler: str) -> str:
        """Return source that compiles or exports the function with this name."""
        if compiler not in compile_samples.EXPORTERS:
            return f'torch.compile({function}, backend="{compiler}", fullgraph=True)'
        return f"{self.script.copied.function(exported)}({function}, strict={compile_samples.EXPORTERS[compiler]})"

    def _staged(self, staging: Staging, compiler: str) -> list[str]:
        """Return what defines a function that prepares a call's arguments, and runs the compiled part on them."""
        name_of = self.script.copied.function
        body = [
            f"inputs = {name_of(staging.before)}(args, kwargs, {staging.setting!r})",
            "with torch._dynamo.config.patch(capture_scalar_outputs=True):",
            "    result = graph(function, inputs)",
            "return result" if staging.after is None else f"return {name_of(staging.after)}(inputs, result)",
        ]
        return [
            f"graph = {self._compiling(name_of(staging.traced), compiler)}",
            f"\n\ndef {_STAGED}(function, /, *args, **kwargs):\n{indented(body)}\n\n",
        ]

    def eager_or_compiled(self) -> list[str]:
        finding, op = self.finding, self.trial.op
        second = self._second_batch() if self.check.compiles else None
        writer = self.operands(second or self.trial.sample)
        lines, scene = self.condition.operands(list(writer.lines)), self.scene(writer)
        if self.condition.condition.earlier and (earlier := conditions.first_call(op, writer.sample)):
            first = self.operands(earlier, "first_")
            attempt = ["try:", indented(self.call(first, "first_result")), "except Exception:\n    pass"]
            lines = [*first.lines, *attempt, *lines]
        if self.check.compiles:
            definition, call = self.compiled(writer)
            lines += definition
            if second is not None:
                first = self.operands(self.trial.sample, "first_")
                lines += [*first.lines, f"compiled({', '.join(first.variables)})"]
                call = ["with torch._dynamo.config.patch(error_on_recompile=True):", indented(call)]
        else:
            call = self.call(writer)
        on_cpu, needs_grad = self.on_cpu(writer.sample), writer.needs_grad
        differentiation = None if needs_grad is None else Differentiation(on_cpu, needs_grad)
        shown = showing(finding, op, call, self.script, writer, scene, differentiation, self.condition)
        return [*lines, *shown]


def script_of(trial: Trial, check: Check, finding: Finding, fidelity: Fidelity, fills_empty: bool) -> Script:
    op, sample = trial.op, trial.sample
    whose = "" if op.backend is None else f" of backend {op.backend}"
    summary = f"{op.name}{whose}, {check.name} check, {trial.device}, {sample.dtype}, torch {torch.__version__}"
    message = finding.message.strip().partition("\n")[0]
    script = Script(f"{summary}\n{textwrap.fill(f'{finding.kind}: {message}', 110)}", fills_empty)
    if finding.kind in ("crash", "timeout"):
        watchdog = f"faulthandler.dump_traceback_later({_WATCHDOG_SECONDS}, exit=True)"
        script.kernel.statements.append("import faulthandler")
        script.settings.append("faulthandler.enable()" if finding.kind == "crash" else watchdog)
    writer = _Writer(trial, check, finding, fidelity, script)
    script.body = writer.meta() if check.traces and not check.compiles else writer.eager_or_compiled()
    if trial.device.startswith(("cuda", "xpu")) and finding.kind in ("unexpected-error", "crash", "timeout"):
        script.body.append(f"torch.{trial.device.partition(':')[0]}.synchronize()")
    return script
