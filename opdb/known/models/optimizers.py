"""Bugs of the fused optimizers: as kernels, which write their arguments, and as steps of `torch.optim`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from opdb.comparison.compare import ANY_VALUE
from opdb.comparison.structure import map_tensors
from opdb.known.wrong_references import Reference, model
from opdb.model.tags import VECTOR_WIDTH
from opdb.model.types import Argument, Result
from opdb.runtime import devices

Tensors = Sequence[Tensor]

_LANES = 16  # half-precision numbers in a CPU vector
_FLOAT32_ERROR = 1e-6  # what a few steps with float32 factors leave in a parameter of about 2


def _flat_memory(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,))


@model
def kernel_walks_flat_memory(right: Reference, *lists: Tensors, **options: Argument) -> None:
    right(*map_tensors(_flat_memory, lists), **options)


def _with_unwritten_gaps(tensor: Tensor) -> Tensor:
    span = 1 + sum(max(size - 1, 0) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.new_full((span,), math.nan).as_strided(tensor.shape, tensor.stride()).copy_(tensor)


@model
def steps_walk_flat_memory(
    right: Reference, name: str, initial: Tensors, gradients: Result, **options: Argument
) -> Result:
    def holding(tensor: Tensor, memory: Tensor) -> Tensor:
        _flat_memory(tensor).copy_(memory.masked_fill(memory.isnan(), ANY_VALUE))  # it has read a gap
        return tensor

    params, gradients = map_tensors(_with_unwritten_gaps, [initial, gradients])
    results = right(name, *map_tensors(_flat_memory, [params, gradients]), **options)
    layouts = gradients[0] if name == "SGD" else params  # what the state is allocated like
    return [
        [holding(param, stepped), *(holding(torch.empty_like(like), each) if each.dim() else each for each in state)]
        for param, like, (stepped, *state) in zip(params, layouts, results, strict=True)
    ]


def _spoil_whole_vectors(param: Tensor, before: Tensor, momenta: Tensors) -> None:
    """The parameter is not stored, and the momentum is read as if it were float32."""
    count = param.numel() // _LANES * _LANES
    _flat_memory(param)[:count] = _flat_memory(before)[:count]
    for momentum in momenta:
        _flat_memory(momentum)[:count] = ANY_VALUE


def _is_half(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.float16, torch.bfloat16)


@model
def kernel_skips_half_vectors(
    right: Reference, params: Tensors, grads: Tensors, momenta: Tensors, **options: Argument
) -> None:
    before = [param.clone() for param in params]
    right(params, grads, momenta, **options)
    for index, param in enumerate(params):
        if _is_half(param):
            _spoil_whole_vectors(param, before[index], [] if options["is_first_step"] else momenta[index : index + 1])


@model
def steps_skip_half_vectors(
    right: Reference, name: str, initial: Tensors, gradients: Result, **options: Argument
) -> Result:
    results = right(name, initial, gradients, **options)
    for before, (param, *momenta) in zip(initial, results, strict=True):
        if _is_half(param):
            _spoil_whole_vectors(param, before.clone(), momenta)
    return results


@model
def momentum_is_never_written(right: Reference, *args: Argument, **options: Argument) -> Result:
    """Under the checks, memory that nobody wrote holds NaN."""
    return [[each * math.nan for each in own] if len(own) > 1 else own for own in right(*args, **options)]


@model
def maximum_may_drop_nan(right: Reference, *lists: Tensors, **options: Argument) -> None:
    right(*lists, **options)
    for maximum in lists[4]:
        maximum.masked_fill_(maximum.isnan(), ANY_VALUE)


@model
def checks_in_float32(right: Reference, grads: list[Tensor], found_inf: Tensor, inv_scale: Tensor) -> None:
    if not all(grad.float().isfinite().all() for grad in grads):
        found_inf.fill_(1)
    right(grads, found_inf, inv_scale)


@model
def whole_vectors_may_stay_scaled(
    right: Reference, params: Tensors, grads: Tensors, *state: Tensors, **options: Argument
) -> None:
    """Whether such a gradient is stored depends on its alignment, which the reference's operands don't share."""
    right(params, grads, *state, **options)
    for grad in grads:
        if grad.numel() % VECTOR_WIDTH == 0:
            grad.fill_(ANY_VALUE)


@model
def parameters_hold_anything(right: Reference, *args: Argument, **options: Argument) -> Result:
    params, *rest = right(*args, **options)
    return [[torch.full_like(each, ANY_VALUE) for each in params], *rest]


@model
def gradients_are_overwritten(right: Reference, *args: Argument, **options: Argument) -> Result:
    params, gradients, scale = right(*args, **options)
    return [params, [torch.full_like(each, ANY_VALUE) for each in gradients], scale]


@model
def matrices_meet_other_state(right: Reference, *args: Argument, **options: Argument) -> Result:
    """Only the state of a matrix can be transposed."""
    params, *rest = right(*args, **options)
    return [[torch.full_like(each, ANY_VALUE) if each.dim() == 2 else each for each in params], *rest]


def _recompute_step_sizes(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Compute ASGD's next step size from the tensor that counts the steps, so that each operation rounds to float32."""
    [group] = optimizer.param_groups
    for state in filter(None, optimizer.state.values()):
        state["eta"].copy_(group["lr"] / (1 + group["lambd"] * group["lr"] * state["step"]) ** group["alpha"])


@model
def step_size_is_computed_in_float32(right: Reference, *args: Argument, **options: Argument) -> Result:
    # The run for the true values has float64 as its default dtype, in which the bug would not show.
    with devices.default_dtype(torch.float32), register_optimizer_step_post_hook(_recompute_step_sizes):
        return right(*args, **options)


@model
def weight_of_the_mean_is_float32(
    right: Reference, snapshots: Sequence[Tensors], decay: None, use_buffers: bool, **options: Argument
) -> Result:
    """Each update is one step of a moving average, whose weight is one over the count, rounded to float32."""
    averages = snapshots[0]
    for count, snapshot in enumerate(snapshots[1:], 2):
        weight = torch.tensor(1 / count, dtype=torch.float32).item()
        averages = right([averages, snapshot], 1 - weight, use_buffers, **options)
    return averages


@model
def steps_have_float32_precision(right: Reference, *args: Argument, **options: Argument) -> Result:
    """Allow an error of float32's size, for a bug whose exact roundings depend on the optimizer and the device.

    A result may be a few times as far from the true values as the reference is. So the run for the true values, which
    is on the CPU, stays right, and that on the device is moved by that much.
    """

    def moved(tensor: Tensor) -> Tensor:
        is_hit = tensor.dtype in (torch.float64, torch.complex128) and not tensor.is_cpu
        return tensor + _FLOAT32_ERROR if is_hit else tensor

    return map_tensors(moved, right(*args, **options))
