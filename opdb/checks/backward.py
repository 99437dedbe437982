"""The `backward` check, which sends the same random output gradients through the op and through its reference.

It compares the gradients that come out. An output gradient is also called a cotangent.
"""

import re
from dataclasses import replace

import torch
from torch.autograd import profiler_legacy  # the newer one takes a second to start, and logs to stderr

from opdb.checks import finite_differences, side_effects
from opdb.checks.base import Check, Question, variant_axis
from opdb.checks.call import is_writable, refusal_verdict
from opdb.checks.differentiation import Differentiation, gradient_plan
from opdb.checks.eager import counterpart, eager_call
from opdb.checks.gradient_answers import Expected, requires_grad
from opdb.checks.trial import Trial
from opdb.comparison.compare import following
from opdb.comparison.structure import Malformed, leaves
from opdb.model.families import LARGE, ONCE, RARE, SPECIAL, Axis, aimed, axis, fragile, option
from opdb.model.findings import UNTRACKED, Finding, unexpected
from opdb.model.op import Op
from opdb.model.raised import Raised
from opdb.model.recipes import MAY_REFUSE
from opdb.model.sample import Sample
from opdb.model.types import Result
from opdb.model.verdicts import BothRefused, Compared, NoReference, Verdict, reference_refused
from opdb.runtime.dtypes import INEXACT
from opdb.tensors.builder import Operands

_DERIVATIVE = re.compile(r"\w+Backward\d*")  # an op's autograd node, and not one such as AccumulateGrad
# How torch says that a function was not written for autograd.
_NO_AUTOGRAD = ("support automatic differentiation", "no autograd formula", "numpy() on Tensor that requires grad")
# How it says that a function wrote to an operand, or to a tensor that autograd had saved.
_OVERWRITTEN = re.compile(r"in-?place operation")
# Output gradients that only hand-picked samples use. Positive ones make a long sum stall if it is kept in half
# precision. Ones stall it soonest, and under them PyTorch's gradients are held to the true value. Infinite ones are
# what a backward pass gets after a scaled loss has overflowed.
_AIMED_COTANGENTS = aimed("positive"), aimed("infinite", ..., SPECIAL), aimed("ones")


def _lacks_autograd(error: Exception) -> bool:
    return any(words in str(error) for words in _NO_AUTOGRAD)


def _has_elements(result: Result) -> bool:
    return any(tensor.numel() for tensor in leaves(result))


def _verdict_if_no_gradients(differentiation: Differentiation, expected: Expected, finding: Finding) -> Verdict:
    """Return the verdict on an op that says that it has no gradients, or whose result autograd doesn't track."""
    trial = differentiation.trial
    if trial.op.coverage.forward_only:
        who = trial.op.name if trial.op.backend is None else f"backend {trial.op.backend!r}"
        why = f"{who} has no gradients: {finding.error or 'autograd does not track its results'}"
        return NoReference(why, by_design=True, untracked=finding)
    if trial.op.backend is not None:
        return Compared([finding])
    # A user's reference may be written in NumPy. It then has no gradient in autograd, though finite differences show
    # that its result depends on the operands.
    if expected.gradients is None and (trial.op.is_pytorchs or not finite_differences.has_slopes(differentiation)):
        return NoReference("neither the op nor its reference has a gradient", by_design=True)
    advice = "" if trial.op.is_pytorchs else "; if it is forward only, give opdb.define checks= without backward"
    return Compared([replace(finding, message=finding.message + advice)])


def _has_no_derivative_either(trial: Trial, error: Raised, of_reference: Exception | None) -> bool:
    """Whether the op's `error` is excused because differentiating the reference raised too, with `of_reference`."""
    if of_reference is None or _lacks_autograd(of_reference):
        return False
    if trial.op.is_pytorchs:
        return True
    refusal = Raised.of(of_reference).text
    if not trial.op.original.is_pytorchs and trial.variant == "functional" and _OVERWRITTEN.search(refusal):
        return False  # a user's reference that works in place may still stand for a differentiable function
    return error.text == refusal or not (error.is_accident or trial.op.is_declared)


def _verdict_if_op_raised(
    differentiation: Differentiation, expected: Expected, error: Exception, *, in_backward: bool
) -> Verdict:
    """Return the verdict on an op that raised, in its backward pass or else in its forward call."""
    trial = differentiation.trial
    if isinstance(error, Malformed):
        return Compared([error.finding])
    doing, aspect = ("backward ", "backward") if in_backward else ("with operands that need gradients, ", "call")
    finding = unexpected(error, doing, aspect)
    if _lacks_autograd(error):
        return _verdict_if_no_gradients(differentiation, expected, finding)
    if _has_no_derivative_either(trial, Raised.of(error), expected.error):
        return BothRefused(Raised.of(error), by_design=True)
    return Compared([finding]) if in_backward else refusal_verdict(trial, finding)


def _gradient_verdict(
    differentiation: Differentiation, expected: Expected, ref: Result, result: Result, operands: Operands
) -> Verdict:
    """Run the op's backward pass, and compare its gradients with the reference's, or else with finite differences."""
    trial = differentiation.trial
    if not requires_grad(result):
        if expected.gradients is not None and not requires_grad(ref):
            return NoReference("the op and its reference both hold these operands constant", by_design=True)
        if trial.op.is_raw_kernel and not all(map(_has_elements, (ref, differentiation.point().operands))):
            return NoReference("a kernel may return early when there is nothing to compute")
        return _verdict_if_no_gradients(differentiation, expected, UNTRACKED)
    if expected.gradients is None:  # nothing has drawn the output gradients yet
        differentiation.output_gradients(differentiation.used(ref))
        # For a user's op these samples don't count as left out by design. Otherwise its case would be skipped, and not
        # fail, if it compared no gradient at all.
        is_pytorchs = trial.op.is_pytorchs
        if SPECIAL in trial.sample.traits and trial.sample.call.overflowing is None:
            return NoReference("finite differences say nothing at special values", by_design=is_pytorchs)
        if differentiation.is_second_order:
            by_design = is_pytorchs and expected.error is not None
            return NoReference("the reference has no second derivative", by_design=by_design)
    gradients, error = trial.attempt(lambda: differentiation.gradients(result, operands))
    if error is not None:
        return _verdict_if_op_raised(differentiation, expected, error, in_backward=True)
    if expected.gradients is None:
        return finite_differences.verdict(differentiation, gradients, ref)
    return Compared(differentiation.findings(gradients, ref, expected.gradients, result))


def _compare_result_and_gradients(trial: Trial) -> Verdict:
    """Call the op on operands that need gradients, and compare its result and gradients with the reference's."""
    needs_grad = gradient_plan(trial.sample)
    assert needs_grad is not None
    differentiation = Differentiation(trial, needs_grad)
    expected = differentiation.run_reference()
    ref, refusal = trial.reference_result() if expected.result is None else (expected.result, None)
    if refusal is not None:
        return reference_refused(Raised.of(refusal))

    operands = trial.builder(needs_grad=needs_grad).build()
    result, error = trial.attempt(lambda: trial.call(operands))
    if error is not None:
        return trial.report(_verdict_if_op_raised(differentiation, expected, error, in_backward=False))
    got, findings = trial.compare(result, ref, opinions=False)
    if got is None:
        return trial.report(Compared(findings))
    verdict = _gradient_verdict(differentiation, expected, ref, result, operands)
    own = list(verdict.findings)
    # A wrong result may explain the wrong gradients, so those are marked as its possible effects.
    if any(each.kind == "wrong-metadata" for each in findings):
        own = following(own)
    elif findings and finite_differences.follows_own_result(differentiation, own, expected.gradients):
        own = [replace(each, incidental=True) for each in own]
    findings += [*own, *differentiation.changed_cotangents(), *side_effects.memory_findings(operands, trial.may_change)]
    return trial.report(replace(verdict, findings=findings))


def _profiler_findings(trial: Trial, *, enabled: bool = True) -> list[Finding]:
    """Return a finding if a backward node has a sequence number that no forward op has.

    Profilers use that number to tie the two together. With `enabled=False`, the same passes run without the profiler.
    """
    with profiler_legacy.profile(enabled) as forward:
        operands = trial.builder(needs_grad=gradient_plan(trial.sample)).build()
        outputs = [output for output in leaves(trial.call(operands)) if output.requires_grad]
    gradients = [torch.ones_like(output.detach()) for output in outputs]
    with profiler_legacy.profile(enabled) as backward:
        torch.autograd.grad(outputs, leaves(operands.leaves), gradients, allow_unused=True)
    if not enabled:
        return []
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


def _verdict_under_profiler(trial: Trial) -> Verdict:
    findings, error = trial.attempt(lambda: _profiler_findings(trial))
    if error is None:
        return Compared(findings)
    # This pass has other output gradients than the sample's, so the profiler is to blame only if it works without.
    works_without = trial.attempt(lambda: _profiler_findings(trial, enabled=False)).error is None
    return Compared([unexpected(error, "under the profiler, ", "backward")] * works_without)


def check_backward(trial: Trial) -> Verdict:
    """Compare the op's gradients with the reference's. Some samples are then run under the profiler too."""
    if MAY_REFUSE in trial.sample.call.labels and trial.sample.check_picks.get("order") == "2":
        return NoReference("the result is undefined for this input, and so is its second derivative")
    verdict = _compare_result_and_gradients(trial)
    if isinstance(verdict, Compared) and not verdict.findings and trial.sample.check_picks.get("profiled") == "True":
        return trial.report(_verdict_under_profiler(trial))
    return verdict


def _axes(op: Op) -> tuple[Axis, ...]:
    """Return the check's own axes: which operands need gradients, the output gradient's layout, and so on."""
    subsets = [f"{mode}-{position}" for mode in ("only", "not") for position in range(3)]
    axes = [
        axis("grad", "all", *subsets, "alternate", aimed("frozen-first")),
        axis("cotangent", "contiguous", "strided", "transposed", fragile("expanded"), *_AIMED_COTANGENTS),
        axis("order", 1, fragile("2", 2)),
        variant_axis(op, "functional", "inplace"),
    ]
    if op.several_outputs:
        axes.append(axis("outputs", "all", fragile("first"), fragile("last")))
    if not (op.is_raw_kernel or op.routed):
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
    telling_axis="grad",
    builds_on=eager_call,
    looks_further=True,
)


def eager_questions(op: Op, sample: Sample) -> list[Question]:
    """Return the simpler questions about a sample of `compile` or `conditions`, which get the blame for what they find.

    They are the same call under `forward` or `inplace`, and under `backward` if the sample needs gradients.
    """
    backward = counterpart(op, sample, BACKWARD) if sample.check_picks["grad"] == "all" else None
    return eager_call(op, sample) + ([] if backward is None else [(BACKWARD, backward)])
