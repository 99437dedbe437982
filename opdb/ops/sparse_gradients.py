"""What a training loop calls on sparse gradients, as a backward pass leaves them: uncoalesced, and sharing memory."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from opdb.model.op import Torch
from opdb.ops.hyperparameters import of_a_training_loop, parameters_and_state
from opdb.samples import sparse_gradients as samples
from reference_impls import sparse_gradients as reference
from reference_impls.sparse_gradients import loss_of

Tensors = Sequence[torch.Tensor]


def _parameters(tables: Tensors) -> list[Any]:
    return [torch.nn.Parameter(each.clone()) for each in tables]


def _dense_gradients(params: list[Any]) -> list[torch.Tensor]:
    return [each.grad.to_dense() for each in params]


def unscale(source: str, tables: Tensors, upstream: torch.Tensor, *, scale: float, overflows: bool) -> list[Any]:
    params = _parameters(tables)
    scaler = torch.amp.GradScaler(upstream.device.type, scale)
    scaler.scale(loss_of(source, params, upstream * torch.inf if overflows else upstream, sparse=True)).backward()
    scaler.unscale_(torch.optim.SGD(params))
    scaler.update()
    return [None if overflows else _dense_gradients(params), scaler.get_scale()]


def clip(source: str, tables: Tensors, upstream: torch.Tensor, *, by: str, limit: float, foreach: bool) -> list[Any]:
    params = _parameters(tables)
    loss_of(source, params, upstream, sparse=True).backward()
    if by == "value":
        torch.nn.utils.clip_grad_value_(params, limit, foreach)
    elif by == "norm":
        torch.nn.utils.clip_grad_norm_(params, limit, foreach=foreach)
    else:
        torch.nn.utils.clip_grads_with_norm_(params, limit, upstream.new_tensor(4 * limit), foreach)
    return _dense_gradients(params)


def accumulate(source: str, tables: Tensors, upstreams: Tensors, rows: Tensors, *, between: str) -> list[Any]:
    params, (first, second) = _parameters(tables), (each.clone() for each in rows)
    loss_of(source, params, upstreams[0], first, sparse=True).backward()
    if between == "refill":  # the second batch is copied into the tensor that held the first
        second = first.copy_(second)
    elif between == "module-zero":
        torch.nn.ParameterList(params).zero_grad(set_to_none=False)
    elif between != "nothing":
        torch.optim.SGD(params, foreach=between == "foreach-zero").zero_grad(set_to_none=between == "none")
    loss_of(source, params, upstreams[1], second, sparse=True).backward()
    return _dense_gradients(params)


def step(source: str, tables: Tensors, upstreams: Tensors, name: str, **options: Any) -> list[Any]:
    params = _parameters(tables)
    optimizer = getattr(torch.optim, name)(params, **options)
    for upstream in upstreams:
        optimizer.zero_grad()
        loss_of(source, params, upstream, sparse=True).backward()
        optimizer.step()
    return parameters_and_state(optimizer)


def foreach(source: str, tables: Tensors, upstream: torch.Tensor, function: str, *arguments: Any) -> list[Any]:
    params = _parameters(tables)
    loss_of(source, params, upstream, sparse=True).backward()
    grads = [each.grad for each in params]
    if function == "add_to_tables":
        results = [each.detach() for each in params]
        torch._foreach_add_(results, grads, alpha=arguments[0])
    else:
        results = getattr(torch, f"_foreach_{function}")(grads, *arguments)
    return [None if function.endswith("_") else [each.to_dense() for each in results], _dense_gradients(params)]


_sparse = partial(of_a_training_loop, dtypes=("bfloat16", "float32"))

sparse_gradient_db = [
    _sparse("sparse_unscale", unscale, reference.unscale, samples.unscale, dtypes=("float32",)),
    _sparse("sparse_clip", clip, reference.clip, samples.clip, needs=(Torch("nn.utils.clip_grads_with_norm_"),)),
    _sparse("sparse_accumulate", accumulate, reference.accumulate, samples.accumulate),
    _sparse("sparse_step", step, reference.step, *samples.steps, dtypes=("float32",)),
    _sparse("sparse_foreach", foreach, reference.foreach, samples.foreach, dtypes=("float32",)),
]
