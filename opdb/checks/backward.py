"""The `backward` check: gradients under random output gradients, against the reference's."""

import re
from dataclasses import replace
from typing import Any

import torch
from torch.autograd import profiler_legacy  # the newer one takes a second to start, and logs to stderr

from opdb.builder import Operands
from opdb.checks import finite_differences, side_effects
from opdb.checks.base import Check, variant_axis
from opdb.checks.blame import eager_cause, plain_call_findings
from opdb.checks.call import compared, is_writable, refusal_verdict
from opdb.checks.differentiation import Differentiation, Expected, gradient_plan, requires_grad
from opdb.compare import following
from opdb.covering import Strength
from opdb.dtypes import INEXACT
from opdb.families import LARGE, ONCE, RARE, SPECIAL, Axis, axis, fragile, option
from opdb.findings import UNTRACKED, Finding, unexpected
from opdb.op import Op
from opdb.raised import Raised
from opdb.recipes import MAY_REFUSE
from opdb.structure import Malformed, leaves
from opdb.trial import REFUSALS, Trial
from opdb.verdicts import BothRefused, Compared, NoReference, Verdict, reference_refused

_DEFAULT_DTYPES = ("float16", "bfloat16", "float32", "float64", "complex64")
_DERIVATIVE = re.compile(r"\w+Backward\d*")  # as opposed to the nodes that autograd adds by itself
# How torch says that a function was not written for autograd.
_NO_AUTOGRAD = ("support automatic differentiation", "no autograd formula", "numpy() on Tensor that requires grad")


def _lacks_autograd(error: Exception) -> bool:
    return any(words in str(error) for words in _NO_AUTOGRAD)


def _has_elements(plain: Any) -> bool:
    return any(tensor.numel() for tensor in leaves(plain))


def _without_gradients(trial: Trial, expected: Expected, finding: Finding) -> Verdict:
    """For an op that says that it has no gradients, or whose result autograd doesn't track."""
    if trial.op.forward_only:
        why = f"backend {trial.op.backend!r} has no gradients: {finding.error or 'autograd does not track its results'}"
        return NoReference(why, by_design=True, untracked=finding)
    if expected.gradients is None and trial.op.backend is None:
        return NoReference("neither the op nor its reference has a gradient", by_design=True)
    return Compared([finding])


def _raised(trial: Trial, expected: Expected, error: Exception, *, in_backward: bool) -> Verdict:
    if isinstance(error, Malformed):
        return Compared([error.finding])
    doing, aspect = ("backward ", "backward") if in_backward else ("with operands that need gradients, ", "call")
    finding = unexpected(error, doing, aspect)
    if _lacks_autograd(error):
        return _without_gradients(trial, expected, finding)
    if expected.error is not None and not _lacks_autograd(expected.error):  # torch has no such derivative
        return BothRefused(Raised.of(error), by_design=True)
    return Compared([finding]) if in_backward else refusal_verdict(trial, finding)


def _gradient_verdict(
    differentiation: Differentiation, expected: Expected, slow: Any, result: Any, operands: Operands
) -> Verdict:
    trial = differentiation.trial
    if not requires_grad(result):
        if trial.op.backend is not None and not all(map(_has_elements, (slow, differentiation.point().operands))):
            return NoReference("a kernel may return early when there is nothing to compute")
        return _without_gradients(trial, expected, UNTRACKED)
    if expected.gradients is None:  # nothing has drawn the output gradients yet
        differentiation.output_gradients(differentiation.used(slow))
        if differentiation.is_second_order:
            return NoReference("the reference has no second derivative", by_design=expected.error is not None)
    gradients, error = trial.attempt(lambda: differentiation.gradients(result, operands))
    if error is not None:
        return _raised(trial, expected, error, in_backward=True)
    if expected.gradients is None:
        return finite_differences.verdict(differentiation, gradients, slow)
    return Compared(differentiation.findings(gradients, slow, expected.gradients, result))


def _differentiated(trial: Trial) -> Verdict:
    """Holds the op's result, and the gradients through it, to the reference's."""
    needs_grad = gradient_plan(trial.sample)
    assert needs_grad is not None
    differentiation = Differentiation(trial, needs_grad)
    expected = differentiation.slow_path()
    slow, refusal = trial.slow_result() if expected.result is None else (expected.result, None)
    if refusal is not None:
        raised = Raised.of(refusal)
        return reference_refused(raised, plain_call_findings(trial) if raised.is_slip else [])

    operands = trial.builder(needs_grad=needs_grad).build()
    result, error = trial.attempt(lambda: trial.call(operands))
    if error is not None:
        return eager_cause(trial, _raised(trial, expected, error, in_backward=False))
    got, findings = compared(trial, result, slow, opinions=False)
    if got is None:
        return eager_cause(trial, Compared(findings))
    verdict = _gradient_verdict(differentiation, expected, slow, result, operands)
    own = list(verdict.findings)
    if any(each.kind == "wrong-metadata" for each in findings):
        own = following(own)
    elif findings and finite_differences.follows_own_result(differentiation, own, expected.gradients):
        own = [replace(each, incidental=True) for each in own]
    findings += [*own, *side_effects.memory_findings(operands, trial.written)]
    return eager_cause(trial, replace(verdict, findings=findings)) if findings or verdict.findings else verdict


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
        Finding(
            "wrong-metadata",
            f"{event.name} has sequence number {event.sequence_nr}, which no forward op has",
            aspect="sequence-number",
        )
        for event in backward.function_events or ()
        if _DERIVATIVE.fullmatch(event.name) and event.sequence_nr not in numbers
    ][:1]


def check_backward(trial: Trial) -> Verdict:
    if MAY_REFUSE in trial.sample.call.labels and trial.sample.picks.get("order") == "2":
        return NoReference("it would differentiate by the output gradient of a result that is undefined")
    verdict = _differentiated(trial)
    if isinstance(verdict, Compared) and not verdict.findings and trial.sample.picks.get("profiled") == "True":
        # An error here is one that the reference shares, or it would be among the findings.
        return eager_cause(trial, Compared(trial.attempt(lambda: _profiler_findings(trial), REFUSALS).value or []))
    return verdict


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
