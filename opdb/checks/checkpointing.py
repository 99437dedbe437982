"""Prepares a trial for the conditions that checkpoint its call. `checkpoints` has the ways to do that."""

from typing import Any

import torch

from opdb.checks import autocast, checkpoints
from opdb.checks.differentiation import gradient_plan
from opdb.checks.gradient_answers import requires_grad
from opdb.checks.trial import Trial
from opdb.comparison.structure import leaves
from opdb.model.families import require
from opdb.model.op import Function, Op
from opdb.model.recipes import Call, Jagged
from opdb.model.verdicts import NoReference
from opdb.runtime import torch_private


def if_possible(trial: Trial) -> Trial | NoReference:
    """Return the trial, unless PyTorch can't checkpoint on its device, or can't checkpoint this kernel of a user's."""
    if not autocast.is_tried_on(trial.device):
        return NoReference(f"a checkpoint needs autocast, which is not tried on {trial.device}", by_design=True)
    obstacle = None if trial.op.is_pytorchs else _obstacle(trial)
    return trial if obstacle is None else NoReference(obstacle, by_design=True)


def _obstacle(trial: Trial) -> str | None:
    """Return why PyTorch can't checkpoint this call of a user's kernel, however right the kernel is, or None."""
    operands = trial.builder(needs_grad=gradient_plan(trial.sample)).build()
    saved: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> None:
        saved.append(tensor)

    def call() -> Any:
        with torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: nothing):
            return trial.call(operands)

    result, error = trial.attempt(call)
    if error is not None:  # the check will meet it too, and report it
        return None
    if not requires_grad(result):
        return "the result has no gradient, so a checkpoint has nothing to compute again"
    if any(each.is_nested and not torch_private.is_jagged(each) for each in saved):
        return "PyTorch can't checkpoint a call that saves a strided nested tensor"
    given = {id(offsets if lengths is None else lengths) for offsets, lengths in operands.structures.values()}
    for tensor in filter(torch_private.is_jagged, [*saved, *leaves(result)]):
        parts = torch_private.jagged_parts(tensor)
        if id(parts.offsets if parts.lengths is None else parts.lengths) not in given:
            return "PyTorch can't checkpoint a call that makes a new ragged size"
    return None


def _with_a_jagged_operand(call: Call) -> Call:
    """Return `call` if it has a jagged operand that a region could build. Otherwise there is no such sample."""
    require(any(isinstance(operand, Jagged) for operand in call.operands))
    return call


def _has_own_kernel(op: Op) -> bool:
    return not op.shares_its_kernel


def _is_pytorchs_own_kernel(op: Op) -> bool:
    return op.is_pytorchs and _has_own_kernel(op)


_FROM_A_LOSS = {"gradients": checkpoints.gradients_from_a_loss}
_JAGGED = {"rewrite": _with_a_jagged_operand}

# The label of each condition, how it calls the op, and its further fields. The last two are not for users' kernels,
# which would be blamed for what PyTorch can't do.
WAYS: tuple[tuple[str, Function, dict[str, Any]], ...] = (
    ("checkpoint", checkpoints.checkpointed, _FROM_A_LOSS),
    ("checkpoint-reentrant", checkpoints.checkpointed_reentrantly, _FROM_A_LOSS),
    ("checkpoint-built", checkpoints.checkpointed_from_buffers, {**_FROM_A_LOSS, **_JAGGED, "fits": _has_own_kernel}),
    ("checkpoint-selective", checkpoints.checkpointed_selectively, {**_FROM_A_LOSS, "fits": _is_pytorchs_own_kernel}),
    ("checkpoint-grad", checkpoints.checkpointed, {**_JAGGED, "fits": _is_pytorchs_own_kernel}),
)
