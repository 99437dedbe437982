"""The `conditions` check: a call's result and gradients don't depend on how it is made.

A condition is one way to make a call, such as under autocast or on a side stream. `BY_LABEL` lists them all.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from opdb.checks import autocast, checkpointing, earlier_calls, modes, placement, promised_calls, promises, spelling
from opdb.checks.answers import REFUSALS
from opdb.checks.backward import BACKWARD, check_backward, eager_questions
from opdb.checks.base import Check
from opdb.checks.call import check_call, is_writable
from opdb.checks.differentiation import Differentiation, gradient_plan
from opdb.checks.trial import Trial
from opdb.checks.wrapper_errors import with_wrapper_errors_named
from opdb.comparison.structure import leaves
from opdb.model.families import AIMED, Axis, Option, Rewrite, axis, require
from opdb.model.op import Function, Op
from opdb.model.recipes import POSITIVE_GRADIENT, Call, Jagged, Operand, Same, Values
from opdb.model.sample import Sample
from opdb.model.types import Result
from opdb.model.verdicts import BothRefused, NoReference, Verdict
from opdb.tensors.builder import Builder, Operands

ON_CPU, ON_ACCELERATOR = "on-cpu", "on-accelerator"  # traits of the conditions that make sense only there
TWO_DEVICES, THREADS, SECOND_CALL = "two-devices", "threads", "second-call"
NONDETERMINISTIC, EXPLICIT_DEFAULTS = "nondeterministic", "explicit-defaults"
CONJUGATE_BIT, NEGATIVE_BIT, NO_DIM_KEPT = "conjugate-bit", "negative-bit", "no-dim-kept"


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
    is_aimed: bool = False  # only the samples that ask for it by name get it
    preferred: Mapping[str, str] = field(default_factory=dict)  # picks that its first sample gets, where they fit
    respell: spelling.Respell | None = None  # gives the op, but not its reference, the arguments in another spelling
    wrapper: Function | None = None  # takes the op's function, and returns the one to call in its place
    # Returns the wrapper's further arguments, or None if it has nothing to test in this call.
    settings: Callable[[Trial], dict[str, Any] | None] = lambda trial: {}
    # Returns the sample of a call to make first. It is given the op, the sample and the check's axes.
    earlier: Callable[[Op, Sample, Sequence[Axis]], Sample | None] | None = None

    @property
    def option(self) -> Option:
        value = self.rewrite and Rewrite(self.rewrite)
        traits = frozenset(filter(None, [self.place, AIMED if self.is_aimed else None]))
        return Option(self.label, value, traits, self.dtypes)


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
    return trial.calling(partial(trial.function, **left_to_default(trial.op, trial.sample.call)))


def first_call(op: Op, sample: Sample) -> Sample | None:
    """Return the sample that runs before this one, if its condition has any."""
    earlier = condition_of(sample).earlier
    return None if earlier is None else earlier(op, sample, _axes(op))


def _after_first_call(trial: Trial) -> Trial:
    """Make the earlier call, so that any state that the op wrongly keeps is stale, and return `trial`."""
    if (sample := first_call(trial.op, trial.sample)) is not None:
        earlier = replace(trial, sample=sample, stray_reads=[])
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
        Condition(
            "racing-threads",
            modes.with_racing_threads,
            backward_in_mode=True,
            rewrite=lambda call: replace(call, labels=(*call.labels, POSITIVE_GRADIENT)),
            grads=_BOTH,
            place=ON_CPU,
            is_aimed=True,
        ),
        Condition(SECOND_CALL, earlier=earlier_calls.on_simplest_sizes, grads=_BOTH),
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
            Condition(label, wrapper=wrapper, prepare=checkpointing.if_possible, grads=("all",), writes=False, **fields)
            for label, wrapper, fields in checkpointing.WAYS
        ),
    )
}

_aimed = partial(Condition, is_aimed=True, fits=promised_calls.is_torch_call)
_for_any_kernel = partial(_aimed, fits=promised_calls.is_one_call)
_with_bit = partial(_aimed, wrapper=promises.on_operands_with_bit, prepare=promised_calls.with_any_aliasing)
_INPUTS_KEPT: dict[str, Any] = {"wrapper": promises.leaving_inputs_alone, "settings": promised_calls.what_is_kept}

# The other spellings of a call, and the promises that aren't about its result.
SPELLINGS_AND_PROMISES = {
    each.label: each
    for each in (
        _aimed("by-keyword", respell=spelling.by_keyword),
        _aimed("by-position", respell=spelling.by_position),
        _aimed("none-by-keyword", respell=spelling.none_by_keyword),
        _aimed(NO_DIM_KEPT, rewrite=promised_calls.keeping_all_dims, fits=promised_calls.takes_keepdim),
        *(
            _aimed(
                f"tensor-for-number-{index}",
                respell=partial(spelling.tensor_for_number, index),
                fits=promised_calls.takes_tensors_for_numbers,
                dtypes=("bool", "int32", "int64", "float32", "float64"),  # half precision would round the tensor
            )
            for index in range(4)
        ),
        *(_aimed(f"one-dim-{index}", respell=partial(spelling.with_one_dim, index)) for index in range(3)),
        _for_any_kernel("inputs-kept", **_INPUTS_KEPT),
        _for_any_kernel("parameters-kept", modes.under_no_grad, **_INPUTS_KEPT),
        _aimed("draws-anew", wrapper=promises.drawing_anew, settings=promised_calls.what_makes_it_random),
        _aimed("own-generator", wrapper=promises.with_its_own_generator, settings=promised_calls.if_always_random),
        _for_any_kernel("after-other-dtype", earlier=earlier_calls.in_another_dtype),
        _for_any_kernel("after-other-arguments", earlier=earlier_calls.with_other_arguments),
        _for_any_kernel("after-refusal", earlier=earlier_calls.that_is_refused),
        _with_bit(NEGATIVE_BIT, settings=partial(promised_calls.bit, "negative"), fits=promised_calls.meets_bits),
        _with_bit(
            CONJUGATE_BIT,
            settings=partial(promised_calls.bit, "conjugate"),
            rewrite=promised_calls.on_complex_operands,
            fits=promised_calls.meets_bits,
        ),
    )
}
BY_LABEL |= SPELLINGS_AND_PROMISES


def has_effect(condition: Condition, trial: Trial, check_axes: Sequence[Axis]) -> bool:
    """Return whether the condition has anything to change or to test in the trial's call."""
    if condition.respell is not None:
        return not spelling.is_as_given(condition.respell(trial))
    if condition.earlier is not None:
        return condition.earlier(trial.op, trial.sample, check_axes) is not None
    return condition.settings(trial) is not None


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
    prepared = condition.prepare(_after_first_call(trial))
    if isinstance(prepared, NoReference):
        return prepared
    if condition.respell is not None:
        return prepared.calling(partial(spelling.call_as_spelt, condition.respell(trial), prepared.function))
    if condition.wrapper is None:
        return prepared
    if (settings := condition.settings(trial)) is None:
        return NoReference(f"{condition.label} has nothing to test in this call", by_design=True)
    return prepared.calling(condition.wrapper(prepared.function, **settings))


def _may_refuse(asked: Trial, prepared: Trial) -> bool:
    """Return whether an aimed condition has made a call that the op needn't take.

    That is a spelling that dense tensors don't have either, or complex operands that it refuses without their bit too.
    """
    condition = condition_of(asked.sample)
    if condition.label == CONJUGATE_BIT:
        return asked.attempt(lambda: asked.call(asked.builder().build())).error is not None
    is_spelling = condition.respell is not None or condition.wrapper is promises.with_its_own_generator
    return is_spelling and spelling.is_refused_for_dense_tensors(asked, prepared)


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
    verdict = with_wrapper_errors_named(check_call(prepared, versions=False))
    error = next((each.error for each in verdict.findings if each.aspect == "call"), None)
    if error is not None and ((error.is_refusal and _reference_refuses_too(prepared)) or _may_refuse(asked, prepared)):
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
