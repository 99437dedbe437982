"""Puts a script together: the kernel, the operands, the call and the assertion."""

import re
import sys
import textwrap
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch

from opdb.backends import packed
from opdb.backends.implements import Kernels
from opdb.checks import CHECKS, compile_samples, conditions, routes
from opdb.checks.call import operands_for
from opdb.checks.chooser import Chooser
from opdb.checks.compile_program import as_compiled
from opdb.checks.differentiation import OUTPUT_GRADIENT, gradient_plan
from opdb.checks.trial import REFUSALS, Trial
from opdb.model.findings import Finding
from opdb.model.op import Torch
from opdb.model.recipes import Jagged, by_argument
from opdb.model.sample import Sample
from opdb.scripts import helpers
from opdb.scripts.assertions import Scene, assertion_for, meta_lines
from opdb.scripts.conditions import AS_USUAL, ConditionWriter
from opdb.scripts.gradients import gradient_lines
from opdb.scripts.inline import Inliner
from opdb.scripts.literals import literal
from opdb.scripts.operands import Fidelity, OperandWriter
from opdb.tensors.reference_modes import ReferenceMode
from reference_impls import components

_OF_THE_CALL = ("call", "requires-grad", "ragged-size", "recompile")  # aspects that need no backward pass
_WATCHDOG_SECONDS = 30
_MODULE = "_opdb_script"
_AS_COMPONENTS = """
def as_components(value):
    if isinstance(value, list | tuple):
        return [as_components(item) for item in value]
    return Components(components_of(value), ragged_dim_of(value)) if getattr(value, "is_nested", False) else value
"""
_FAKE = """
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

mode = FakeTensorMode(shape_env=ShapeEnv(), allow_fallback_kernels=False)


def fake(value):
    return [fake(item) for item in value] if isinstance(value, list) else mode.from_tensor(value, static_shapes={})
"""


@dataclass
class Script:
    title: str
    fills_empty: bool
    kernel: Inliner = field(default_factory=Inliner)
    live: dict[str, Any] = field(default_factory=dict)  # what `kernel` defines, as this process has it
    copied: Inliner = field(default_factory=Inliner)  # functions of our own
    settings: list[str] = field(default_factory=list)
    body: list[str] = field(default_factory=list)

    def _own_blocks(self) -> list[str]:
        body = "\n".join(self.body)
        self.copied.copy(helpers, re.findall(r"(\w+)\(", body))
        return [*["import base64"] * ("base64." in body), *self.copied.statements]

    def run(self) -> None:
        """With the kernel that is loaded: its module may not bear being run twice."""
        source = "\n".join([*self._own_blocks(), *self.body])
        module = sys.modules[_MODULE] = ModuleType(_MODULE)  # Dynamo imports the module of what it traces
        vars(module).update(self.live, torch=torch)
        try:
            exec(compile(source, "<script>", "exec", dont_inherit=True), vars(module))
        finally:
            del sys.modules[_MODULE]

    def text(self, note: str = "") -> str:
        header = "\n".join(f"# {line}".rstrip() for line in "\n".join(filter(None, [self.title, note])).splitlines())
        header = re.sub("coding(?=[:=])", "coding ", header)  # or Python takes an error's text for the file's encoding
        paths = [f"sys.path.insert(0, {folder!r})  # the kernel's own modules" for folder in self.kernel.folders]
        fill = ["torch.use_deterministic_algorithms(True, warn_only=True)  # marks memory that is never written"]
        blocks = [*["import sys"] * bool(paths), "import torch", *paths, *self.kernel.statements, *self._own_blocks()]
        blocks.sort(key=lambda each: not each.startswith("from __future__"))
        text = header + "\n"
        previous = ""
        # Imports can go first, unless something has to be set before one of them.
        is_ordered = any(re.search(r"environ|sys\.path", block) for block in blocks)
        for block in sorted(dict.fromkeys(blocks), key=lambda each: is_ordered or not _is_import(each)):
            is_spaced = any(each.startswith(("def ", "class ", "@")) for each in (previous, block))
            text += "\n" * (2 * is_spaced) + block + "\n"
            previous = block
        gap = "\n\n" if previous.startswith(("def ", "class ", "@")) else "\n"
        return text + gap + "\n".join([*self.settings, *fill * self.fills_empty, *self.body]) + "\n"


def _is_import(statement: str) -> bool:
    return statement.startswith(("import ", "from "))


def _indented(lines: list[str]) -> str:
    return textwrap.indent("\n".join(lines), "    ")


def _wrapping(plan: Any, source: str, writer: OperandWriter) -> str:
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
    trial: Trial
    check: str
    finding: Finding
    fidelity: Fidelity
    script: Script

    @property
    def condition(self) -> ConditionWriter:
        is_set = self.check == "conditions"
        return ConditionWriter(conditions.condition_of(self.trial.sample) if is_set else AS_USUAL, self.script.copied)

    def on_cpu(self, sample: Sample) -> Trial:
        trial = Trial(self.trial.op, sample)
        if self.condition.condition.mode is not None:  # autocast changes what the reference gives
            return prepared if isinstance(prepared := conditions.under_condition(trial), Trial) else trial
        return as_compiled(trial) if self.check == "compile" else trial

    def operands(self, sample: Sample, prefix: str = "", device: str | None = None) -> OperandWriter:
        trial, like = self.on_cpu(sample), None
        if trial.variant == "out":
            ref_operands = trial.reference_operands(ReferenceMode())
            like, refused = trial.attempt(lambda: trial.call_reference(ref_operands, ReferenceMode()), REFUSALS)
            like = ref_operands.args[0] if refused else like
        has_gradients = self.check == "backward" or sample.check_picks.get("grad") == "all"
        return OperandWriter(
            sample,
            operands_for(trial, like, separate=True),
            device or self.trial.device,
            self.fidelity,
            trial.written,
            gradient_plan(sample) if has_gradients else None,
            prefix,
            in_graph=sample.check_picks.get("operands") == "built",
        ).write()

    def call(self, writer: OperandWriter, result: str = "result") -> list[str]:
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
        words = (source if isinstance(key, int) else f"{key}={source}" for key, source in arguments.items())
        expression = self.condition.call(f"{name}({', '.join(words)})", writer.operands)
        lines = [f"{result} = {expression}"]
        if plan is not None:
            self.script.copied.copy(packed, ["as_jagged"])
            lines.append(f"{result} = {_wrapping(plan, result, writer)}")
        return lines

    def _spread(self, writer: OperandWriter, arguments: dict[int | str, str]) -> dict[int | str, str]:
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
        targets = [writer.arguments[key] for key in writer.written]
        if targets:
            result = targets[0] if len(targets) == 1 else f"[{', '.join(targets)}]"
        roots = dict.fromkeys(("result", "target", "out"), result)
        is_simplest = self.fidelity is Fidelity.SIMPLE
        has_jagged = not is_simplest or any(isinstance(each, Jagged) for each in writer.sample.call.operands)
        if self.finding.kind == "out-of-bounds":
            has_jagged = bool(writer.built.structures)
        return Scene(roots, writer.arguments, writer.operands, has_jagged, unbinds=is_simplest)

    def meta(self) -> list[str]:
        sample, kind = self.trial.sample, self.trial.sample.check_picks["tensors"]
        real = self.operands(sample)
        other = self.operands(sample, f"{kind}_", "meta")
        lines, call = list(real.lines), self.call(other, f"{kind}_result")
        if kind == "meta":
            lines += [*other.lines, *call]
        else:
            lines += [_FAKE.format(kind == "fake"), ""]
            lines += [f"{new} = fake({old})" for new, old in zip(other.variables, real.variables, strict=True)]
            lines += ["with mode:", _indented(call)]
        checking = meta_lines(self.finding, self.scene(real), self.scene(other, f"{kind}_result"))
        return [*lines, *self.call(real), *checking]

    def _second_batch(self) -> Sample | None:
        sample = self.trial.sample
        if not self.finding.second_batch:
            return None
        chooser = Chooser(self.trial.op, CHECKS["compile"], sample.dtype, sample.seed)
        shapes = [getattr(each, "ragged", None) for each in sample.call.operands]
        others = compile_samples.followers(chooser, sample)
        return next((s for s in others if [getattr(each, "ragged", None) for each in s.call.operands] != shapes), None)

    def compiled(self, writer: OperandWriter) -> tuple[list[str], list[str]]:
        """What defines the compiled function, and what calls it."""
        parameters = ", ".join(writer.variables)
        body = [*writer.inner, *self.call(writer), "return result"]
        definition = [
            f'\n\n@torch.compile(backend="{writer.sample.check_picks["compiler"]}", fullgraph=True)',
            f"def compiled({parameters}):\n{_indented(body)}\n\n",
        ]
        return definition, [f"result = compiled({parameters})", *writer.inner]

    def eager_or_compiled(self) -> list[str]:
        finding, op = self.finding, self.trial.op
        second = self._second_batch() if self.check == "compile" else None
        writer = self.operands(second or self.trial.sample)
        lines, scene = self.condition.operands(list(writer.lines)), self.scene(writer)
        if self.condition.condition.label == conditions.SECOND_CALL and (
            earlier := conditions.first_call(op, writer.sample)
        ):
            first = self.operands(earlier, "first_")
            lines = [*first.lines, *self.call(first, "first_result"), *lines]
        if self.check == "compile":
            definition, call = self.compiled(writer)
            lines += definition
            if second is not None:
                first = self.operands(self.trial.sample, "first_")
                lines += [*first.lines, f"compiled({', '.join(first.variables)})"]
                call = ["with torch._dynamo.config.patch(error_on_recompile=True):", _indented(call)]
        else:
            call = self.call(writer)
        is_of_forward = finding.aspect in _OF_THE_CALL or finding.path[:1] in (("result",), ("target",))
        if writer.needs_grad is not None and not is_of_forward:
            preparation, passes, scene.roots["gradient"] = gradient_lines(
                self.on_cpu(writer.sample), writer.needs_grad, writer, scene.at(("result",)), self.condition
            )
            if finding.aspect == "sequence-number":
                return [*lines, *_profiled(call, [*preparation, *passes])]
            if finding.aspect == OUTPUT_GRADIENT:
                preparation.append("before = [tensor.clone() for tensor in dense_tensors_in(grad_outputs)]")
            call = [*call, *preparation, *passes]
        elif op.judging.observe is not None and finding.kind == "wrong-value":
            self.script.copied.copy(components, ["Components"])
            observe = self.script.copied.function(op.judging.observe, "observe")
            words = (
                f"as_components({s})" if isinstance(k, int) else f"{k}=as_components({s})"
                for k, s in writer.arguments.items()
            )
            lines = ["\n" + _AS_COMPONENTS + "\n", *lines]
            call = [*call, f"observed = {observe}(as_components({scene.at(('result',))}), {', '.join(words)})"]
            scene.roots, scene.is_split = dict.fromkeys(scene.roots, "observed"), True
        if finding.kind == "missing-error":
            refusal = 'except Exception:\n    pass\nelse:\n    raise AssertionError("the call was not refused")'
            return [*lines, "try:", _indented(call), refusal]
        if finding.kind == "wrong-path" and self.check == "path":
            condition = "not " * (finding.got != routes.FAST) + "ops_under_foreach(profile)"
            profiled = ["with torch.autograd.profiler.profile() as profile:", _indented(call)]
            return [*lines, *profiled, f"assert {condition}, {finding.message!r}"]
        assertion = assertion_for(finding, scene)
        if assertion.refused or (self.check == "errors" and assertion.before):
            call = ["try:", _indented(call), "except Exception:\n    pass"]
        return [*lines, *assertion.before, *call, *assertion.after]


def _profiled(call: list[str], backward: list[str]) -> list[str]:
    return [
        "with torch.autograd.profiler.profile() as forward:",
        _indented(call),
        *backward[:-1],
        "with torch.autograd.profiler.profile() as backward:",
        _indented(backward[-1:]),
        "numbers = {-1} | {event.sequence_nr for event in forward.function_events}",
        'for event in (each for each in backward.function_events if each.name.startswith("autograd::engine::")):',
        '    assert event.sequence_nr in numbers, f"{event.name} has a sequence number that no forward op has"',
    ]


def script_of(trial: Trial, check: str, finding: Finding, fidelity: Fidelity, fills_empty: bool) -> Script:
    op, sample = trial.op, trial.sample
    whose = "" if op.backend is None else f" of backend {op.backend}"
    summary = f"{op.name}{whose}, {check} check, {trial.device}, {sample.dtype}, torch {torch.__version__}"
    message = finding.message.strip().partition("\n")[0]
    script = Script(f"{summary}\n{textwrap.fill(f'{finding.kind}: {message}', 110)}", fills_empty)
    if finding.kind in ("crash", "timeout"):
        watchdog = f"faulthandler.dump_traceback_later({_WATCHDOG_SECONDS}, exit=True)"
        script.kernel.statements.append("import faulthandler")
        script.settings.append("faulthandler.enable()" if finding.kind == "crash" else watchdog)
    writer = _Writer(trial, check, finding, fidelity, script)
    script.body = writer.meta() if check == "meta" else writer.eager_or_compiled()
    if trial.device.startswith(("cuda", "xpu")) and finding.kind in ("unexpected-error", "crash", "timeout"):
        script.body.append(f"torch.{trial.device.partition(':')[0]}.synchronize()")
    return script
