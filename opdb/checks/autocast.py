"""What a float32 call should give under autocast. An op that autocast "lowers" answers in bfloat16."""

from dataclasses import replace
from functools import partial

import torch

from opdb.checks.trial import Trial
from opdb.comparison.structure import leaves, map_tensors
from opdb.model.families import require
from opdb.model.op import Function
from opdb.model.recipes import Call, Jagged
from opdb.model.types import Argument, Result
from opdb.model.verdicts import NoReference
from opdb.runtime import devices

_DEVICE_TYPES = ("cpu", "cuda", "xpu")


def _converted(value: Argument, old: torch.dtype, new: torch.dtype) -> Result:
    return map_tensors(lambda tensor: tensor.to(new) if tensor.dtype == old else tensor, value)


def _lowered(reference: Function, *args: Argument, **kwargs: Argument) -> Result:
    """Call `reference` in float32 and round its result to bfloat16, which is what a lowered op should give."""
    widened = [_converted(each, torch.bfloat16, torch.float32) for each in args]
    return _converted(reference(*widened, **kwargs), torch.float32, torch.bfloat16)


def _gives_half_precision(trial: Trial) -> bool:
    """Call the op, and return whether any of its results is in bfloat16."""
    result = trial.attempt(lambda: trial.call(trial.builder().build())).value
    return any(tensor.dtype == torch.bfloat16 for tensor in leaves(result))


def expected_under_autocast(trial: Trial) -> Trial | NoReference:
    """Return `trial` with the reference and the precision that its op is held to under autocast."""
    op = trial.op
    if devices.type_of(trial.device) not in _DEVICE_TYPES:
        return NoReference(f"autocast is not tried on {trial.device}", by_design=True)
    # Autocast may lower all of a user's op, a part of it or none, so either dtype is accepted.
    policy = op.judging.autocast if op.is_pytorchs else "either"
    if policy == "keeps":
        return trial
    op = op.having(coarsest=torch.bfloat16)
    if trial.variant == "functional" and op.reference and (policy == "lowers" or _gives_half_precision(trial)):
        op = replace(op, reference=partial(_lowered, op.reference))
    return replace(trial, op=op, rounding=None)


def with_half_precision_input(call: Call) -> Call:
    """Return `call` with its jagged input in bfloat16 and its parameters unchanged, as in a layer under autocast."""
    require(len(call.operands) > 1 and isinstance(call.args[0], Jagged))
    return replace(call, args=(replace(call.args[0], dtype="bfloat16"), *call.args[1:]))
