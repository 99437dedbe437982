"""What a float32 call should give under autocast. An op that autocast "lowers" answers in bfloat16."""

from dataclasses import replace
from functools import partial
from itertools import compress, count
from typing import Any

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


def _lowered(reference: Function, *args: Argument, **kwargs: Argument) -> Result:
    """Call `reference` in float32 and round its result to bfloat16, which is what a lowered op should give."""
    widened = [_converted(each, torch.bfloat16, torch.float32) for each in args]
    return _converted(reference(*widened, **kwargs), torch.float32, torch.bfloat16)


def _gives_half_precision(trial: Trial) -> bool:
    """Call the op, and return whether any of its results is in bfloat16."""
    result = trial.attempt(lambda: trial.call(trial.builder().build())).value
    return any(tensor.dtype == torch.bfloat16 for tensor in leaves(result))


def _with_items_lowered(reference: Function, items: set[int], is_list: bool, /, *args: Any, **kwargs: Any) -> Result:
    result = reference(*args, **kwargs)
    results = [
        _converted(each, torch.float32, torch.bfloat16) if index in items else each
        for index, each in enumerate(each_result(result))
    ]
    return results if is_list else results[0]


def _following_each_result(trial: Trial, reference: Function) -> Function:
    """Return a declared op's reference, which lowers just those results that the op does. Each has its own dtype."""
    result = trial.attempt(lambda: trial.call(trial.builder().build())).value
    is_half = (any(tensor.dtype == torch.bfloat16 for tensor in leaves(each)) for each in each_result(result))
    return partial(_with_items_lowered, reference, set(compress(count(), is_half)), trial.op.several_outputs)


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
    if op.original.arguments.kernel is not None and op.reference:
        op = replace(op, reference=_following_each_result(trial, op.reference))
    elif trial.variant == "functional" and op.reference and (policy == "lowers" or _gives_half_precision(trial)):
        op = replace(op, reference=partial(_lowered, op.reference))
    return replace(trial, op=op, rounding=None)


def with_half_precision_input(call: Call) -> Call:
    """Return `call` with its jagged input in bfloat16 and its parameters unchanged, as in a layer under autocast."""
    require(len(call.operands) > 1 and isinstance(call.args[0], Jagged))
    return replace(call, args=(replace(call.args[0], dtype="bfloat16"), *call.args[1:]))
