"""The `backward` check: gradients under random output gradients, against the reference's."""

import re

import torch
from torch.autograd import profiler_legacy  # the newer one takes a second to start, and logs to stderr

from opdb.checks import side_effects
from opdb.checks.base import Check, NotApplicable, variant_axis
from opdb.checks.blame import eager_cause
from opdb.checks.call import compared, is_writable, may_refuse
from opdb.checks.differentiation import Differentiation, gradient_plan, requires_grad
from opdb.covering import Strength
from opdb.dtypes import INEXACT
from opdb.families import LARGE, ONCE, RARE, SPECIAL, Axis, axis, fragile, option
from opdb.op import Op
from opdb.recipes import MAY_REFUSE
from opdb.results import Finding
from opdb.structure import Malformed, leaves
from opdb.trial import REFUSALS, Trial, describe_error, unexpected

_DEFAULT_DTYPES = ("float16", "bfloat16", "float32", "float64", "complex64")
_DERIVATIVE = re.compile(r"\w+Backward\d*")  # as opposed to the nodes that autograd adds by itself
# How torch says that a function was not written for autograd.
_NO_AUTOGRAD = ("support automatic differentiation", "no autograd formula", "numpy() on Tensor that requires grad")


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

    operands = trial.builder(needs_grad=needs_grad).build()
    result, error = trial.attempt(lambda: trial.call(operands))
    if error is not None:
        _skip_if_forward_only(trial, error)
        return [] if may_refuse(trial, error) else [unexpected(error, "with operands that need gradients, ")]
    got, findings = compared(trial, result, expected[0], opinions=False)  # the forward check has asked for those
    if findings:
        return findings
    if not requires_grad(result):
        if trial.op.backend is not None and not any(tensor.numel() for tensor in leaves(got)):
            return []  # a kernel may return early when there is nothing to compute
        if trial.op.forward_only:
            raise NotApplicable(f"backend {trial.op.backend!r} gives results that autograd doesn't track")
        return [Finding("wrong-metadata", "the result doesn't require a gradient, though its operands do")]
    gradients, error = trial.attempt(lambda: differentiation.gradients(result, operands))
    if isinstance(error, Malformed):
        return [Finding("wrong-metadata", str(error))]
    if error is not None:
        _skip_if_forward_only(trial, error)
        return [unexpected(error, "backward ")]
    findings = differentiation.findings(gradients, *expected, result)
    return findings + list(side_effects.memory_findings(operands, trial.written))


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
    # A foreach op's gradients are the dense formulas, one tensor at a time.
    strongest=lambda op: Strength.KEY_PAIRS if op.routed else Strength.PAIRS,
    level_dtypes=lambda level: {"quick": ("float32",), "default": _DEFAULT_DTYPES}.get(level, INEXACT),
    seconds=0.025,
)
