"""The `forward`, `inplace` and `errors` checks, which make one eager call and compare it with the reference's."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from opdb.checks import side_effects
from opdb.checks.base import Check, variant_axis
from opdb.checks.optimizer_steps import compared_steps
from opdb.checks.trial import Trial
from opdb.comparison.compare import same_bytes
from opdb.comparison.structure import leaves, to_components
from opdb.model.findings import Finding, broken_reference, unexpected, wrong_metadata
from opdb.model.raised import Raised
from opdb.model.recipes import CONVENTION, MAY_REFUSE, ORDINARY, Dense, Jagged, TensorList
from opdb.model.sample import Sample
from opdb.model.types import Result
from opdb.model.verdicts import BothRefused, Compared, NoReference, Verdict, reference_refused
from opdb.runtime import torch_private
from opdb.runtime.errors import DEVICE_ASSERT
from opdb.tensors.builder import Operands


def check_call(trial: Trial, *, versions: bool = True) -> Verdict:
    """Call the reference and the op, and compare their results or their errors.

    It also checks that the op changed no memory but its targets. With `versions`, it checks that the op bumped the
    version counter of each tensor that it wrote.
    """
    mode = trial.reference_mode
    ref_operands = trial.reference_operands(mode)
    ref = trial.attempt_reference(lambda: trial.call_reference(ref_operands, mode))
    operands = operands_for(trial, ref_operands.args[0] if ref.error and trial.variant == "out" else ref.value)
    before = side_effects.versions(trial.targets(operands)) if trial.written and versions else []
    got = trial.attempt(lambda: trial.call(operands))

    # If the reference raised, the right shape for `out=` is unknown. The op may then rightly have resized that
    # argument, so its memory is not checked.
    findings = (
        [] if ref.error and trial.variant == "out" else [*side_effects.memory_findings(operands, trial.may_change)]
    )
    if ref.error is not None:
        verdict = _verdict_if_reference_raised(trial, got.error, Raised.of(ref.error), operands, ref_operands)
        return trial.report(replace(verdict, findings=[*findings, *verdict.findings]), got.error or ref.error)
    if got.error is not None:
        return trial.report(refusal_verdict(trial, unexpected(got.error), findings), got.error)
    findings += result_findings(trial, got.value, ref.value, operands)
    findings += side_effects.cache_findings(operands)
    if before:
        findings += _version_findings(trial, before, operands)
    return trial.report(Compared(findings))


def operands_for(trial: Trial, like: Result, *, separate: bool = False) -> Operands:
    """Build the operands of the op under test. An `out=` argument is shaped `like` the result, with other values."""
    builder = trial.builder(separate=separate)
    with trial.building():
        operands = builder.build()
    if trial.variant == "out":
        tensors = leaves(like)
        dtypes = tuple(str(tensor.dtype).removeprefix("torch.") for tensor in tensors)
        on_cpu = tuple(tensor.is_cpu and trial.device != "cpu" for tensor in tensors)
        shapes = tuple(tuple(tensor.shape) for tensor in tensors)
        recipe = TensorList(shapes, _collapsed(dtypes, None), values=ORDINARY, on_cpu=_collapsed(on_cpu, False))
        operands.kwargs["out"] = builder.argument(
            "out", recipe if isinstance(like, list | tuple) else next(iter(recipe))
        )
    return operands


def _collapsed(cycle: tuple[Any, ...], default: object) -> tuple[Any, ...]:
    """Shorten a field of a `TensorList` recipe, whose items are repeated over the tensors of the list.

    If all items are equal, one is enough. If there is none, the field gets `default`.
    """
    return cycle if len(set(cycle)) > 1 else cycle[:1] or (default,)


def result_findings(trial: Trial, result: Result, ref: Result, operands: Operands) -> list[Finding]:
    """Return what is wrong with the op's result, given the reference's: its values, its aliasing and its layout."""
    op = trial.op
    if op.arguments.optimizer is not None:
        return compared_steps(trial, op.arguments.optimizer, result, ref)
    got, findings = trial.compare(result, ref)
    if trial.written or got is None:
        return findings
    further = list(side_effects.aliasing_findings(got, operands, op.judging.aliasing))
    if op.backend is None:  # only PyTorch promises a layout, so a backend may choose its own
        further += _layout_findings(trial, result, ref, operands)
    return findings + further


def _layout_findings(trial: Trial, result: Result, ref: Result, operands: Operands) -> Iterator[Finding]:
    """Yield a finding if a foreach result has the wrong strides, or a jagged one has lost its input's ragged size."""
    if trial.op.routed:
        if not trial.sample.tags.isdisjoint(("strided", "expanded")):
            return  # only the strides of dense operands are promised to carry over
        for index, (got, expected) in enumerate(zip(leaves(result), leaves(ref), strict=True)):
            # For a call such as `pow(2, tensors)`, the reference gives contiguous results, while the fast path keeps
            # the strides of the tensors. Both are right.
            scalar_first = not isinstance(operands.args[0], list)
            if got.stride() != expected.stride() and got.numel() and not scalar_first:
                strides = zip(got.shape, got.stride(), expected.stride(), strict=True)
                if any(size > 1 and ours != theirs for size, ours, theirs in strides):
                    problem = "has strides {got}, expected {expected}"
                    yield wrong_metadata("strides", ("result", index), problem, got.stride(), expected.stride())
                    return
    elif (trial.op.pointwise or trial.op.judging.keeps_ragged_size) and any(
        _has_new_ragged_size(tensor, operands) for tensor in filter(torch_private.is_jagged, leaves(result))
    ):
        message = "the result has a new ragged size, so it can't be combined with its input"
        yield Finding("wrong-metadata", message, aspect="ragged-size")


def _has_new_ragged_size(tensor: Any, operands: Operands) -> bool:
    """Whether a jagged result has the same lengths as an operand, but new offsets and lengths tensors.

    PyTorch ties the ragged size to the identity of those tensors, so such a result can't be added to that operand.
    """
    parts = torch_private.jagged_parts(tensor)
    if any(parts.offsets is offsets and parts.lengths is lengths for offsets, lengths in operands.structures.values()):
        return False
    return tuple(to_components(tensor, check_cache=False).lengths) in {ragged.lengths for ragged in operands.structures}


def _version_findings(trial: Trial, before: list[int], operands: Operands) -> Iterator[Finding]:
    """Yield a finding if the op changed a target whose version counter still has its value from `before`."""
    targets = trial.targets(operands)
    stale = [i for i, (old, new) in enumerate(zip(before, side_effects.versions(targets), strict=False)) if old == new]
    # A backend's kernel writes through pointers, and leaves the version counter to the code that wraps it.
    if not stale or trial.op.backend is not None:
        return
    # Only a tensor that really changed could mislead autograd.
    fresh = trial.targets(operands_for(trial, targets))
    tensors, originals = leaves(targets), leaves(fresh)
    for index in stale:
        if not all(
            same_bytes(now.cpu(), then.cpu())
            for now, then in zip(
                leaves(to_components(tensors[index])), leaves(to_components(originals[index])), strict=True
            )
        ):
            message = f"wrote tensor {index} of the target without bumping its version counter"
            yield Finding("wrong-metadata", message, aspect="version-counter", index=(index,))
            return


def _writes_jagged_into_dense(sample: Sample) -> bool:
    target, *others = sample.call.operands
    return isinstance(target, Dense) and any(isinstance(other, Jagged) for other in others)


def _may_refuse(trial: Trial, error: Raised) -> bool:
    """Whether an error is a right answer, though the reference gave a result."""
    tags = trial.sample.tags
    if trial.op.pointwise and trial.variant == "inplace" and _writes_jagged_into_dense(trial.sample):
        return True  # a dense target can't hold a jagged result, even if each component happens to have one row
    is_undefined = MAY_REFUSE in tags and tags.isdisjoint(trial.op.judging.defined_at)
    # A dense op that has nothing to compute may return before it looks at the dtype.
    return (is_undefined and not error.is_accident) or ("all-empty" in tags and error.is_missing_kernel)


def refusal_verdict(trial: Trial, refusal: Finding, others: Sequence[Finding] = ()) -> Verdict:
    """Return the verdict on an op that raised where its reference gave a result.

    `refusal` is the finding for that error, which is dropped if the op may refuse the call. `others` are always kept.
    """
    assert refusal.error is not None
    if _may_refuse(trial, refusal.error):
        return NoReference(f"the op may refuse the call, and does: {refusal.error}", others)
    return Compared([*others, refusal])


def _is_invalid(trial: Trial) -> bool:
    return any(family.invalid for family in trial.op.families if family.name == trial.sample.family)


def _may_answer(trial: Trial) -> bool:
    """Whether the op may give a result though the reference refuses the call.

    A backend may take more than PyTorch does, such as a float alpha for integers. It must still refuse an invalid call,
    and one whose result wouldn't fit its target.
    """
    if not trial.op.is_raw_kernel:
        return False
    return CONVENTION in trial.sample.tags or not (_is_invalid(trial) or trial.written)


def _original_op_answers(trial: Trial) -> bool:
    """Whether this is a backend's kernel for a user's op, and that op's own function takes the call.

    If so, the user's reference is at fault for refusing it.
    """
    if trial.op.backend is None or trial.op.original.is_pytorchs:
        return False
    original = replace(trial, op=trial.op.original)
    return original.attempt(lambda: original.call(original.builder().build())).error is None


def _verdict_if_reference_raised(
    trial: Trial, error: Exception | None, refusal: Raised, operands: Operands, ref_operands: Operands
) -> Verdict:
    """Return the verdict on a call for which the reference raised `refusal`. `error` is the op's, if it raised too."""
    own = None if error is None else Raised.of(error)
    # An error such as an unexpected keyword means that the reference is broken. But if the op raises the same type,
    # then the call just has an argument that neither takes.
    if refusal.is_slip and not _is_invalid(trial) and not (own is not None and own.type == refusal.type):
        return reference_refused(refusal, [broken_reference(refusal)])
    if error is not None and own is not None and own.is_device_fault and DEVICE_ASSERT not in own.text:
        return Compared([unexpected(error)])
    if own is not None:
        return BothRefused(own, list(_early_writes(operands, ref_operands)) if trial.variant == "inplace" else [])
    if refusal.is_missing_kernel:
        return reference_refused(refusal)
    if _may_answer(trial):
        return reference_refused(refusal, [broken_reference(refusal)] if _original_op_answers(trial) else [])
    message = f"gave a result, but the reference raises {refusal}"
    return Compared([Finding("missing-error", message, aspect="refusal", expected=str(refusal))])


def _early_writes(operands: Operands, ref_operands: Operands) -> Iterator[Finding]:
    """Yield a finding if an in-place op that raised has written a tensor which the reference left alone."""
    extra = side_effects.changed_tensors(operands) - side_effects.changed_tensors(ref_operands)
    if extra:
        argument, index = min(extra, key=str)
        message = f"refused the call, but only after writing tensor {index} of argument {argument}"
        message += ", which the reference leaves alone"
        yield Finding("input-changed", message, aspect="early-write", argument=argument, index=(index,))


def is_writable(sample: Sample) -> bool:
    """Whether the sample has a well-defined result. An in-place call with the same tensor twice in its target has none.

    The slow path would write that tensor twice, and a fast one would race.
    """
    first = sample.call.args[0] if sample.call.args else None
    return sample.check_picks.get("variant") != "inplace" or not (isinstance(first, TensorList) and first.first_twice)


FORWARD = Check("forward", check_call, applies=lambda op: op.call is not None)
INPLACE = Check(
    "inplace",
    check_call,
    applies=lambda op: op.variants != ("functional",),
    axes=lambda op: (variant_axis(op, "inplace", "out"),),
    telling_axis="variant",
    accepts=is_writable,
)
ERRORS = Check(
    "errors",
    check_call,
    applies=lambda op: any(family.invalid for family in op.families),
    axes=lambda op: (replace(variant_axis(op, "functional", "inplace", "out"), key=True),),
    invalid=True,
    compares_results=False,
)
FUZZ = Check("fuzz", check_call, draws=True)
