"""The `backward` check: gradients under random output gradients, against the reference's."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import torch
from torch.autograd import profiler_legacy  # the newer one takes a second to start, and logs to stderr

from opdb import torch_private
from opdb.builder import NeedsGrad, Operands
from opdb.checks import side_effects
from opdb.checks.base import Check, NotApplicable, variant_axis
from opdb.checks.call import eager_cause, is_writable, may_refuse
from opdb.compare import Comparison
from opdb.dtypes import DTYPES, INEXACT, from_bits, is_inexact
from opdb.families import LARGE, ONCE, RARE, SPECIAL, Axis, axis, fragile, option
from opdb.op import Accuracy, Op
from opdb.recipes import CLEAN_GRADIENT, MAY_REFUSE, TensorList, Values
from opdb.renderings import Rendering
from opdb.results import Finding
from opdb.sample import Sample
from opdb.structure import Malformed, components_of, leaves, pair_up, to_plain
from opdb.trial import REFUSALS, Trial, describe_error, unexpected
from opdb.values import draw, filler

_DEFAULT_DTYPES = ("float16", "bfloat16", "float32", "float64", "complex64")
_DERIVATIVE = re.compile(r"\w+Backward\d*")  # as opposed to the nodes that autograd adds by itself
_POOL = 8191  # random numbers that output gradients are cut from; a prime, so that no tile size lines up with it
# How torch says that a function was not written for autograd.
_NO_AUTOGRAD = ("support automatic differentiation", "no autograd formula", "numpy() on Tensor that requires grad")


def gradient_plan(sample: Sample) -> NeedsGrad | None:
    """Which tensors need a gradient, or None where the sample has too few operands for its `grad` pick."""
    chosen = sample.differentiated
    if sample.picks.get("grad") == "alternate":
        if not any(isinstance(sample.call.operands[index], TensorList) for index in chosen):
            return None
        return lambda operand, tensor: operand in chosen and (operand + tensor) % 2 == 0
    return (lambda operand, tensor: operand in chosen) if chosen else None


@cache
def _pool(dtype: torch.dtype, seed: int) -> torch.Tensor:
    return draw(Values(domain=(-2, 2)), "ordinary", dtype, [_POOL], (seed % 2**64, _POOL)).repeat(2)


def _lay_out(tensor: torch.Tensor, layout: str) -> torch.Tensor:
    if layout == "strided":
        return torch.stack([tensor, -tensor], -1)[..., 0]
    if layout == "transposed" and tensor.dim() > 1:
        return tensor.transpose(0, -1).contiguous().transpose(0, -1)
    return tensor


@dataclass
class Differentiation:
    """Differentiates the op and its reference in the same way. The slow path has to go first."""

    trial: Trial
    needs_grad: NeedsGrad
    # Per pass, an output gradient for each plain tensor of the slow path's outputs.
    _cotangents: list[list[torch.Tensor | None]] = field(default_factory=list)

    def _pick(self, name: str) -> str | None:
        return self.trial.sample.picks.get(name)

    def _draw(self, outputs: list[torch.Tensor]) -> Iterator[torch.Tensor | None]:
        start = 101 * len(self._cotangents)
        for output in outputs:
            if not is_inexact(output.dtype):
                yield None
                continue
            pool, count = _pool(output.dtype, self.trial.sample.seed), output.numel()
            if self._pick("cotangent") == "expanded":  # what `sum().backward()` sends
                yield pool[start].expand(output.shape)
                continue
            source = pool if count <= _POOL else pool.repeat(count // _POOL + 1)
            yield source[start : start + count].view(output.shape)
            start = (start + count + 1) % _POOL

    def _for_jagged(self, output: torch.Tensor, wanted: list[torch.Tensor], *, tracked: bool) -> torch.Tensor:
        parts = torch_private.jagged_parts(output)
        like, layout = parts.values, self._pick("cotangent") or ""
        if layout == "expanded" and any(part.numel() for part in wanted):
            first = next(part for part in wanted if part.numel())
            buffer = first[(0,) * first.dim()].to(like.device).expand(like.shape)
            return torch_private.make_jagged(parts._replace(values=buffer), requires_grad=tracked)
        unused = from_bits(filler(like.dtype, like.numel(), poison=True), like.dtype)
        if CLEAN_GRADIENT in self.trial.sample.call.labels:
            unused.zero_()
        buffer = _lay_out(unused.view(like.shape).to(like.device), layout)
        cotangent = torch_private.make_jagged(parts._replace(values=buffer), requires_grad=tracked)
        for rows, part in zip(components_of(cotangent), wanted, strict=True):
            rows.copy_(part)
        return cotangent

    def output_gradients(
        self, result: Any, number: int = 0, rendering: Rendering | None = None, *, again: bool = False
    ) -> tuple[list[Any], list[Any], list[Any]]:
        """For one backward pass: the outputs that need a gradient, theirs, and those of all inexact outputs."""
        outputs = leaves(result)
        if number == len(self._cotangents):
            self._cotangents.append(list(self._draw(outputs)))
        remaining = iter(self._cotangents[number])
        used, sent, live = [], [], []
        with torch_private.plain_attributes():
            needed = [output.requires_grad for output in outputs]
        for output, is_needed in zip(outputs, needed, strict=True):
            is_jagged = torch_private.is_jagged(output)
            wanted = [next(remaining) for _ in range(torch_private.jagged_shape(output)[0] if is_jagged else 1)]
            parts = [part for part in wanted if part is not None]
            if not parts:
                continue
            if is_jagged:
                cotangent = self._for_jagged(output, parts, tracked=again)
            else:
                cotangent = parts[0] if rendering is None else rendering.convert(parts[0])
                cotangent = _lay_out(cotangent.to(output.device), self._pick("cotangent") or "")
                cotangent = (cotangent if 0 in cotangent.stride() else cotangent.clone()).data.requires_grad_(again)
            sent.append(cotangent)
            if is_needed:
                used.append(output)
                live.append(cotangent)
        return used, live, sent

    def _pass(
        self, number: int, result: Any, inputs: list[Any], rendering: Rendering | None, *, again: bool
    ) -> tuple[list[Any], list[Any]]:
        """One backward pass. Returns the gradients, shaped like `inputs`, and the output gradients that it used."""
        used, live, sent = self.output_gradients(result, number, rendering, again=again)
        return differentiate(used, live, inputs, again=again), sent

    def gradients(self, result: Any, operands: Operands, rendering: Rendering | None = None) -> Any:
        chosen = {"first": slice(0, 1), "last": slice(-1, None)}.get(self._pick("outputs") or "")
        twice = self._pick("order") == "2"
        first, sent = self._pass(0, result[chosen] if chosen else result, operands.leaves, rendering, again=twice)
        if not twice:
            return first
        second, _ = self._pass(1, first, [*operands.leaves, *sent], rendering, again=False)
        count = len(operands.leaves)
        return [*second[:count], leaves(to_plain(second[count:]))]

    def expected(self, rendering: Rendering) -> Any:
        def run() -> Any:
            operands = self.trial.plain(rendering, needs_grad=self.needs_grad)
            return self.gradients(self.trial.call_reference(operands, rendering), operands, rendering)

        return self.trial.attempt(run, REFUSALS).value

    def slow_path(self) -> tuple[Any, Any] | None:
        """The reference's result and gradients, if it has both."""
        trial, rendering = self.trial, self.trial.slow_path
        plain = trial.plain(rendering, needs_grad=self.needs_grad)
        slow, refused = trial.attempt(lambda: trial.call_reference(plain, rendering), REFUSALS)
        if refused or not _requires_grad(slow):
            return None
        slow_gradients, refused = trial.attempt(lambda: self.gradients(slow, plain, rendering), REFUSALS)
        return None if refused else (slow, slow_gradients)

    def findings(self, gradients: Any, slow: Any, slow_gradients: Any, result: Any = None) -> list[Finding]:
        op = self.trial.op
        if op.replay is not None:  # the gradient has to follow the random choices of this very call
            op = replace(op, reference=partial(op.replay, to_plain(result)), replay=None)
            replayed = replace(self, trial=replace(self.trial, op=op))
            return replayed.findings(gradients, slow, replayed.expected(self.trial.slow_path))
        try:
            got = to_plain(gradients, ("gradient",))
        except Malformed as malformed:
            return [Finding("wrong-metadata", str(malformed))]
        # Even the gradient of an exact op is a rounded sum, where an operand was broadcast or used twice.
        comparison = Comparison(self.expected, Accuracy.MATMUL, "gradient", ties=self.trial.op.ties)
        comparison.is_gradient, comparison.coarsest = True, _coarsest([DTYPES[self.trial.sample.dtype], *_dtypes(slow)])
        return comparison.findings(got, slow_gradients)


def differentiate(outputs: list[Any], cotangents: list[Any], inputs: list[Any], *, again: bool = False) -> list[Any]:
    """The gradients, shaped like `inputs`, which holds tensors and lists of them."""
    flat_inputs = leaves(inputs)
    gradients: Any = [None] * len(flat_inputs)
    if outputs:
        gradients = torch.autograd.grad(outputs, flat_inputs, cotangents, create_graph=again, allow_unused=True)
    # No gradient and a gradient of zeros say the same.
    filled = (torch.zeros_like(x) if g is None else g for g, x in zip(gradients, flat_inputs, strict=True))
    return [[next(filled) for _ in each] if isinstance(each, list) else next(filled) for each in inputs]


def _requires_grad(result: Any) -> bool:
    with torch_private.plain_attributes():
        return any(tensor.requires_grad for tensor in leaves(result))


def _skip_if_forward_only(trial: Trial, error: Exception) -> None:
    if trial.op.forward_only and any(words in str(error) for words in _NO_AUTOGRAD):
        raise NotApplicable(f"backend {trial.op.backend!r} has no gradients: {describe_error(error)}")


def gradient_findings(trial: Trial) -> list[Finding]:
    """Holds the op's result, and the gradients through it, to the reference's."""
    needs_grad = gradient_plan(trial.sample)
    assert needs_grad is not None
    differentiation = Differentiation(trial, needs_grad)
    expected = differentiation.slow_path()
    if expected is None:
        trial.refused = True
        return []
    slow, rendering = expected[0], trial.slow_path

    operands = trial.builder(needs_grad=needs_grad).build()
    result, error = trial.attempt(lambda: trial.call(operands))
    if error is not None:
        _skip_if_forward_only(trial, error)
        return [] if may_refuse(trial, error) else [unexpected(error, "with operands that need gradients, ")]
    try:
        got = to_plain(result)
        pair_up(got, slow)
        comparison = trial.comparison(slow)
        comparison.opinions.clear()  # the forward check has asked for those
        findings = comparison.findings(trial.observed(got, rendering), trial.observed(slow, rendering))
        if findings:
            return findings
        if not _requires_grad(result):
            if trial.op.backend is not None and not any(tensor.numel() for tensor in leaves(got)):
                return []  # a kernel may return early when there is nothing to compute
            if trial.op.forward_only:
                raise NotApplicable(f"backend {trial.op.backend!r} gives results that autograd doesn't track")
            return [Finding("wrong-metadata", "the result doesn't require a gradient, though its operands do")]
        gradients, error = trial.attempt(lambda: differentiation.gradients(result, operands))
        if isinstance(error, Malformed):
            raise error
        if error is not None:
            _skip_if_forward_only(trial, error)
            return [unexpected(error, "backward ")]
    except Malformed as malformed:
        return [Finding("wrong-metadata", str(malformed))]
    findings = differentiation.findings(gradients, *expected, result)
    return findings + list(side_effects.memory_findings(operands, trial.written))


def _dtypes(result: Any) -> set[torch.dtype]:
    return {tensor.dtype for tensor in leaves(result)}


def _coarsest(dtypes: list[torch.dtype]) -> torch.dtype:
    return max(filter(is_inexact, dtypes), key=lambda dtype: torch.finfo(dtype).eps)


def _profiler_findings(trial: Trial) -> list[Finding]:
    """Profilers tie each backward node to the forward op that has its sequence number."""
    with profiler_legacy.profile() as forward:
        operands = trial.builder(needs_grad=gradient_plan(trial.sample)).build()
        outputs = [output for output in leaves(trial.call(operands)) if output.requires_grad]
    gradients = [torch.ones_like(output.detach()) for output in outputs]
    with profiler_legacy.profile() as backward:
        torch.autograd.grad(outputs, leaves(operands.leaves), gradients, allow_unused=True)
    numbers = {event.sequence_nr for event in forward.function_events or ()}
    return [
        Finding("wrong-metadata", f"{event.name} has sequence number {event.sequence_nr}, which no forward op has")
        for event in backward.function_events or ()
        if _DERIVATIVE.fullmatch(event.name) and event.sequence_nr not in numbers
    ][:1]


def check_backward(trial: Trial) -> list[Finding]:
    if MAY_REFUSE in trial.sample.call.labels and trial.sample.picks.get("order") == "2":
        trial.refused = True  # it would differentiate by the output gradient of a result that is undefined
        return []
    findings = gradient_findings(trial)
    if not findings and trial.sample.picks.get("profiled") == "True":
        # An error here is one that the reference shares, or it would be among the findings.
        findings = trial.attempt(lambda: _profiler_findings(trial), REFUSALS).value or []
    return eager_cause(trial, findings)


def _axes(op: Op) -> tuple[Axis, ...]:
    subsets = [f"{mode}-{position}" for mode in ("only", "not") for position in range(3)]
    axes = [
        axis("grad", "all", *subsets, "alternate"),
        axis("cotangent", "contiguous", "strided", "transposed", fragile("expanded")),
        axis("order", 1, fragile("2", 2)),
        variant_axis(op, "functional", "inplace"),
    ]
    if op.several_outputs:
        axes.append(axis("outputs", "all", fragile("first"), fragile("last")))
    if op.backend is None and not op.routed:
        axes.append(axis("profiled", False, option("True", True, ONCE, RARE)))
    return tuple(axes)


BACKWARD = Check(
    "backward",
    check_backward,
    applies=lambda op: op.variants != ("out",),
    axes=_axes,
    accepts=lambda sample: is_writable(sample) and gradient_plan(sample) is not None,
    without=frozenset({SPECIAL, LARGE}),
    dtypes=INEXACT,
    in_pairs=lambda op: not op.routed,  # their gradients are the dense formulas, one tensor at a time
    level_dtypes=lambda level: {"quick": ("float32",), "default": _DEFAULT_DTYPES}.get(level, INEXACT),
    seconds=0.04,
)
