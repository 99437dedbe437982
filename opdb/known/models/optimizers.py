"""Bugs of the fused optimizers: as kernels, which write their arguments, and as steps of `torch.optim`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from opdb.comparison.compare import ANY_VALUE
from opdb.comparison.structure import map_tensors
from opdb.known.wrong_references import Reference, model
from opdb.model.types import Argument, Result

Tensors = Sequence[Tensor]

_LANES = 16  # half-precision numbers in a CPU vector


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
def gradients_are_overwritten(right: Reference, *args: Argument, **options: Argument) -> Result:
    params, gradients, scale = right(*args, **options)
    return [params, [torch.full_like(each, ANY_VALUE) for each in gradients], scale]


@model
def matrices_meet_other_state(right: Reference, *args: Argument, **options: Argument) -> Result:
    """Only the state of a matrix can be transposed."""
    params, *rest = right(*args, **options)
    return [[torch.full_like(each, ANY_VALUE) if each.dim() == 2 else each for each in params], *rest]
