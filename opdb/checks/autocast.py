"""What a float32 call should give under autocast. An op that autocast "lowers" answers in bfloat16."""

from dataclasses import replace
from functools import partial
from itertools import cycle

import torch

from opdb.checks.trial import Trial
from opdb.comparison.structure import each_result, leaves, map_tensors
from opdb.model.families import require
from opdb.model.op import Function
from opdb.model.recipes import Call, Jagged
from opdb.model.types import Argument, Result
from opdb.model.verdicts import NoReference
from opdb.runtime import devices

_DEVICE_TYPES = ("cpu", "cuda", "xpu")


def _converted(value: Argument, old: torch.dtype, new: torch.dtype) -> Result:
    return map_tensors(lambda tensor: tensor.to(new) if tensor.dtype == old else tensor, value)


def _widened(reference: Function, /, *args: Argument, **kwargs: Argument) -> Result:
    return reference(*(_converted(each, torch.bfloat16, torch.float32) for each in args), **kwargs)


def _lowered(reference: Function, are_lowered: list[bool], /, *args: Argument, **kwargs: Argument) -> Result:
    """Call `reference`, and round to bfloat16 those of its results for which `are_lowered` is true, in a cycle."""
    result = reference(*args, **kwargs)
    items = each_result(result)
    lowered = [
        _converted(each, torch.float32, torch.bfloat16) if is_lowered else each
        for each, is_lowered in zip(items, cycle(are_lowered))
    ]
    return lowered[0] if items and items[0] is result else lowered


def _results_in_half_precision(trial: Trial) -> list[bool]:
    """Call the op, and return whether each of its results is in bfloat16. A log-sum-exp, for one, stays in float32."""
    result = trial.attempt(lambda: trial.call(trial.builder().build())).value
    return [any(tensor.dtype == torch.bfloat16 for tensor in leaves(each)) for each in each_result(result)]


def is_tried_on(device: str) -> bool:
    """Whether the device is of a type that is known to have autocast."""
    return devices.type_of(device) in _DEVICE_TYPES


def expected_under_autocast(trial: Trial) -> Trial | NoReference:
    """Return `trial` with the reference and the precision that its op is held to under autocast."""
    op = trial.op
    if not is_tried_on(trial.device):
        return NoReference(f"autocast is not tried on {trial.device}", by_design=True)
    # Autocast may lower all of a user's op, a part of it or none, so either dtype is accepted.
    policy = op.judging.autocast if op.is_pytorchs else "either"
    if policy == "keeps":
        return trial
    op = op.having(coarsest=torch.bfloat16)
    if trial.variant != "functional":
        return replace(trial, op=op, rounding=None)
    are_lowered = [True] if policy == "lowers" else _results_in_half_precision(trial)
    if op.reference and any(are_lowered):
        # A declared op's operands have dtypes of their own, and its reference may write to them.
        reference = op.reference if op.original.arguments.kernel else partial(_widened, op.reference)
        op = replace(op, reference=partial(_lowered, reference, are_lowered))
    return replace(trial, op=op, rounding=None)


def with_half_precision_input(call: Call) -> Call:
    """Return `call` with its jagged input in bfloat16 and its parameters unchanged, as in a layer under autocast."""
    require(len(call.operands) > 1 and isinstance(call.args[0], Jagged))
    return replace(call, args=(replace(call.args[0], dtype="bfloat16"), *call.args[1:]))
