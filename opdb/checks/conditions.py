"""The `conditions` check: a call's result and gradients don't depend on how it is made.

A condition is one way to make a call, such as under autocast or on a side stream. `BY_LABEL` lists them all.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from opdb.checks import autocast, checkpointing, modes, placement
from opdb.checks.answers import REFUSALS
from opdb.checks.backward import BACKWARD, check_backward, eager_questions
from opdb.checks.base import Check
from opdb.checks.call import check_call, is_writable
from opdb.checks.differentiation import Differentiation, gradient_plan
from opdb.checks.trial import Trial
from opdb.comparison.structure import leaves
from opdb.model.families import Axis, Option, Rewrite, axis, require
from opdb.model.op import Function, Op
from opdb.model.recipes import Call, Jagged, Operand, Same, Values
from opdb.model.sample import Sample
from opdb.model.types import Result
from opdb.model.verdicts import BothRefused, NoReference, Verdict
from opdb.tensors.builder import Builder, Operands

ON_CPU, ON_ACCELERATOR = "on-cpu", "on-accelerator"  # traits of the conditions that make sense only there
TWO_DEVICES, THREADS, SECOND_CALL = "two-devices", "threads", "second-call"
NONDETERMINISTIC, EXPLICIT_DEFAULTS = "nondeterministic", "explicit-defaults"


@dataclass(frozen=True)
class Condition:
    """One way to make a call, and the samples and ops that it is tried on."""

    label: str
    mode: Function | None = None  # a function of `modes`, which makes the call
    backward_in_mode: bool = False
    gradients: Function | None = None  # takes the place of `torch.autograd.grad`
    builds_in_inference_mode: bool = False
    # Returns the trial to run in place of the plain one, or why the condition can't be tried.
    prepare: Callable[[Trial], Trial | NoReference] = lambda trial: trial
    rewrite: Callable[[Call], Call] | None = None  # changes the call, for the op and its reference alike
    grads: tuple[str, ...] = ("none",)  # "none" tries it without gradients, and "all" with them
    writes: bool = True  # whether it is tried on the in-place variant too
    fits: Callable[[Op], bool] = lambda op: True
    # ON_CPU or ON_ACCELERATOR, if it makes sense only there.
    place: str | None = None
    dtypes: tuple[str, ...] | None = None
    preferred: Mapping[str, str] = field(default_factory=dict)  # picks that its first sample gets, where they fit

    @property
    def option(self) -> Option:
        value = self.rewrite and Rewrite(self.rewrite)
        return Option(self.label, value, frozenset(filter(None, [self.place])), self.dtypes)


def _aliased(first: int, second: int, call: Call) -> Call:
    """Return `call` with its argument `first` passed again as argument `second`, if the two are interchangeable."""
    require(second < len(call.args))
    require(call.writes is None or {first, second}.isdisjoint((*call.writes.compared, *call.writes.scratch)))
    kept, dropped = call.args[first], call.args[second]
    require(isinstance(kept, Operand) and type(kept) is type(dropped))
    require(replace(dropped, values=kept.values) == kept)
    require(dropped.values in (kept.values, Values(), Values("ordinary")))  # it needs no special range of values
    return replace(call, args=(*call.args[:second], Same(first), *call.args[second + 1 :]))


def left_to_default(op: Op, call: Call) -> dict[str, Any]:
    """Return the op's optional arguments that `call` leaves out, with their default values."""
    first, defaults = op.arguments.defaults or (0, {})
    later = list(defaults.items())[max(len(call.args) - first, 0) :]
    return {name: value for name, value in later if name not in call.kwargs}


def _with_explicit_defaults(trial: Trial) -> Trial:
    """Return a trial in which the op, but not its reference, is passed every default value explicitly."""
    name = "call" if trial.variant == "functional" else trial.variant
    spelt_out: dict[str, Any] = {name: partial(trial.function, **left_to_default(trial.op, trial.sample.call))}
    return replace(trial, op=trial.op.having(**spelt_out))


def first_call(op: Op, sample: Sample) -> Sample | None:
    """Return the sample that runs first under `second-call`: the same picks, with the family's simplest sizes."""
    family = next(each for each in op.families if each.name == sample.family)
    simplest = {each.name: each.options[0].label for each in family.axes if each.free}
    return family.with_labels(sample.picks | simplest, sample.dtype, sample.seed, _axes(op))


def _after_first_call(trial: Trial) -> Trial:
    """Call the op once on other sizes, so that any state that it wrongly keeps is stale, and return `trial`."""
    if (sample := first_call(trial.op, trial.sample)) is not None:
        earlier = replace(trial, sample=sample)
        earlier.attempt(lambda: earlier.call(earlier.builder().build()))
    return trial


def _if_grad_can_accumulate(trial: Trial) -> Trial | NoReference:
    """Skip a user's op if autograd can't add to the `.grad` of its jagged operands, which isn't the op's fault."""
    jagged = (each for each in trial.sample.call.operands if isinstance(each, Jagged))
    if not trial.op.is_pytorchs and not all(each.view and each.ragged.gaps is None for each in jagged):
        return NoReference("autograd can't accumulate into such a jagged tensor", by_design=True)
    if not {f"needs-grad={key}" for key in trial.may_change}.isdisjoint(trial.sample.tags):
        return NoReference("an operand that is written is no leaf, and so has no `.grad`", by_design=True)
    return trial


_BOTH = ("none", "all")  # a condition is tried both without and with gradients
_AUTOCAST: dict[str, Any] = {"prepare": autocast.expected_under_autocast, "grads": _BOTH, "dtypes": ("float32",)}

BY_LABEL = {
    each.label: each
    for each in (
        Condition("side-stream", prepare=placement.on_a_side_stream, place=ON_ACCELERATOR),
        Condition("second-device", prepare=placement.on_a_second_device, place=ON_ACCELERATOR),
        Condition(TWO_DEVICES, prepare=placement.across_two_devices, place=ON_ACCELERATOR),
        Condition("autocast", modes.under_autocast, **_AUTOCAST),
        Condition(
            "autocast-half-input",
            modes.under_autocast,
            rewrite=autocast.with_half_precision_input,
            fits=lambda op: op.judging.autocast == "lowers" and op.backend is None,
            **_AUTOCAST,
        ),
        Condition("no-grad", modes.under_no_grad),
        Condition("inference-mode", modes.in_inference_mode),
        Condition("inference-tensors", modes.in_inference_mode, builds_in_inference_mode=True),
        Condition("anomaly-mode", modes.detecting_anomalies, backward_in_mode=True, grads=_BOTH),
        Condition("dispatch-mode", modes.under_a_dispatch_mode, backward_in_mode=True, grads=_BOTH),
        Condition("flop-counter", modes.counting_flops),
        Condition("function-mode", modes.under_a_function_mode),
        Condition(THREADS, modes.with_three_threads, backward_in_mode=True, grads=_BOTH, place=ON_CPU),
        Condition(NONDETERMINISTIC, modes.without_deterministic_algorithms, backward_in_mode=True, grads=_BOTH),
        Condition(SECOND_CALL, prepare=_after_first_call, grads=_BOTH),
        Condition("changed-in-place", modes.after_operands_changed_in_place),
        Condition("result-held", modes.held_over_another_call, grads=_BOTH, writes=False),
        Condition(
            "existing-grad",
            modes.with_existing_gradients,
            gradients=modes.accumulated_gradients,
            prepare=_if_grad_can_accumulate,
            grads=("all",),
            preferred={"make": "view"},  # some releases can add only to the `.grad` of a jagged view
        ),
        Condition("graph-kept", gradients=modes.gradients_with_a_graph, grads=("all",), preferred={"cache": "both"}),
        *(
            Condition(
                f"aliased-{first}-{second}",
                rewrite=partial(_aliased, first, second),
                grads=_BOTH,
                fits=lambda op: len(op.mutates) == 1,
            )
            for first, second in ((0, 1), (0, 2), (1, 2))
        ),
        Condition(
            EXPLICIT_DEFAULTS,
            prepare=_with_explicit_defaults,
            fits=lambda op: op.arguments.defaults is not None and op.backend is None,
        ),
        *(
            Condition(label, prepare=checkpointing.Through(wrapper), grads=("all",), writes=False, **fields)
            for label, wrapper, fields in checkpointing.WAYS
        ),
    )
}


def condition_of(sample: Sample) -> Condition:
    return BY_LABEL[sample.check_picks["condition"]]


def _in_mode(mode: Function, call: Callable[[], Result], operands: Operands) -> Result:
    return mode(call, leaves(operands.tensors))


def _backward_in_mode(mode: Function, outputs: list[Any], inputs: list[Any], cotangents: list[Any]) -> Result:
    return mode(lambda: torch.autograd.grad(outputs, inputs, cotangents, allow_unused=True), [])


def _reference_refuses_too(trial: Trial) -> bool:
    """Return whether the reference also raises in the condition's mode.

    Modes restrict dense tensors too, such as in what may be done to a parameter.
    """
    if trial.around is None or condition_of(trial.sample).mode is None:
        return False
    with trial.building():
        operands = Builder(trial.sample, trial.device, True, trial.may_change, separate=True).build()
    call = partial(trial.call_reference, operands, trial.reference_mode)
    return trial.attempt(partial(trial.around, call, operands), REFUSALS).error is not None


def under_condition(asked: Trial) -> Trial | NoReference:
    """Return a copy of the trial that calls the op under the sample's condition, or why that can't be done."""
    condition, trial = condition_of(asked.sample), replace(asked)
    trial.gradients = condition.gradients
    if condition.mode is not None:
        trial.around = partial(_in_mode, condition.mode)
        if condition.backward_in_mode:
            trial.gradients = partial(_backward_in_mode, condition.mode)
    if condition.builds_in_inference_mode:
        trial.building = torch.inference_mode
    return condition.prepare(trial)


def _is_stop_at_nan(error: object) -> bool:
    return "returned nan values" in str(error)


def _has_to_stop_at_nan(trial: Trial) -> bool:
    """Return whether anomaly mode would meet a NaN even in a correct backward pass.

    It would in the unused rows of a buffer, which hold NaN, and wherever it stops the reference's backward pass.
    """
    if "unused-rows" in trial.sample.tags:
        return True
    needs_grad = gradient_plan(trial.sample)
    assert needs_grad is not None
    with torch.autograd.set_detect_anomaly(True):
        return _is_stop_at_nan(Differentiation(trial, needs_grad).run_reference().error)


def _check_gradients(trial: Trial) -> Verdict:
    """Compare the gradients. If anomaly mode rightly stops at a NaN, try again with its search for NaN off."""
    verdict = check_backward(trial)
    if any(_is_stop_at_nan(each.error) for each in verdict.findings) and _has_to_stop_at_nan(trial):
        not_stopping = partial(modes.detecting_anomalies, check_nan=False)
        return check_backward(replace(trial, gradients=partial(_backward_in_mode, not_stopping)))
    return verdict


def check_condition(asked: Trial) -> Verdict:
    """Make the call under the sample's condition, and compare its result or gradients with the reference's."""
    prepared = under_condition(asked)
    if isinstance(prepared, NoReference):
        return prepared
    if asked.sample.check_picks["grad"] == "all":
        return _check_gradients(prepared)
    verdict = check_call(prepared, versions=False)
    error = next((each.error for each in verdict.findings if each.aspect == "call"), None)
    if error is not None and error.is_refusal and _reference_refuses_too(prepared):
        return BothRefused(error, [each for each in verdict.findings if each.aspect != "call"], by_design=True)
    return verdict


def _axes(op: Op) -> tuple[Axis, ...]:
    return (
        axis("variant", *(each for each in op.variants if each != "out")),
        axis("grad", "none", *["all"] * BACKWARD.suits(op)),
        axis("condition", *(each.option for each in BY_LABEL.values() if each.fits(op))),
    )


def _accepts(sample: Sample) -> bool:
    """Return whether the sample's condition goes with its variant, its `grad` pick and its devices."""
    condition, grad = condition_of(sample), sample.check_picks["grad"]
    if sample.check_picks["variant"] == "inplace" and (grad == "all" or not condition.writes):
        return False
    if sample.call.writes is not None and not condition.writes:
        return False
    if grad not in condition.grads or (grad == "all" and gradient_plan(sample) is None):
        return False
    return is_writable(sample) and (condition.label == TWO_DEVICES) == ("mixed-devices" in sample.tags)


CONDITIONS = Check(
    "conditions",
    check_condition,
    applies=lambda op: op.variants != ("out",),
    axes=_axes,
    accepts=_accepts,
    builds_on=eager_questions,
    telling_axis="condition",
    without_on_cpu=frozenset({ON_ACCELERATOR}),
    without_on_accelerator=frozenset({ON_CPU}),
)
