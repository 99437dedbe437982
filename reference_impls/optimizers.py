"""Several steps of a `torch.optim` optimizer in its single-tensor form, which loops over the parameters."""

import inspect
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

SPEEDUPS = ("foreach", "fused", "capturable")


class WithState(list[Tensor]):
    """A parameter, then its state in the order of the `names`."""

    def __init__(self, param: Tensor, state: dict[str, Tensor | None]) -> None:
        kept = {name: value for name, value in sorted(state.items()) if value is not None}
        # Where a step count is kept is each implementation's choice.
        super().__init__([param, *(value.to(param.device) for value in kept.values())])
        self.names = list(kept)


def optimize(
    name: str,
    initial: Sequence[Tensor],
    gradients: Sequence[Sequence[Tensor]],
    *,
    absent: Collection[tuple[int, int]] = (),
    grad_scale: float | None = None,
    found_inf: Sequence[bool] | None = None,
    **options: Any,
) -> list[WithState]:
    """For each parameter: its final value, then its state in the order of the keys.

    `gradients` and `found_inf` have an entry per step. `absent` lists the (step, parameter) that have no gradient.
    """
    params = [tensor.clone() for tensor in initial]
    options = {key: value for key, value in options.items() if key not in SPEEDUPS} | {"lr": float(options["lr"])}
    optimizer = getattr(torch.optim, name)(params, foreach=False, **options)
    for step, grads in enumerate(gradients):
        if found_inf is not None and found_inf[step]:
            continue
        for index, (param, grad) in enumerate(zip(params, grads, strict=True)):
            param.grad = None if (step, index) in absent else grad / (grad_scale or 1)
        optimizer.step()
    return [WithState(param, optimizer.state[param]) for param in params]


def one_step(
    name: str,
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    states: Sequence[dict[str, Any]],
    options: dict[str, Any],
    grad_scale: float | None = None,
    found_inf: bool = False,
) -> dict[str, Any]:
    """One parameter group's step from a given state. No hook hears of it."""
    return step_from(single_tensor_form(name, params, options), grads, states, grad_scale, found_inf)


def single_tensor_form(name: str, params: Sequence[Tensor], options: dict[str, Any]) -> Any:
    group = options | dict.fromkeys(SPEEDUPS, False) | {"params": params, "lr": float(options["lr"])}
    return getattr(torch.optim, name)([group])


def step_from(
    optimizer: Any,
    grads: Sequence[Tensor],
    states: Sequence[dict[str, Any]],
    grad_scale: float | None = None,
    found_inf: bool = False,
) -> dict[str, Any]:
    """Give a new optimizer these gradients and this state, and return its parameters and state after one step."""
    [params] = (group["params"] for group in optimizer.param_groups)
    for param, grad, state in zip(params, grads, states, strict=True):
        param.grad = grad / (grad_scale or 1)
        optimizer.state[param].update(state)
    if not found_inf:
        with torch.no_grad():
            inspect.unwrap(type(optimizer).step)(optimizer)
    return stepped(params, optimizer.state)


def stepped(params: Sequence[Tensor], states: Any) -> dict[str, Any]:
    """The parameters, and their state by name. A step count is given as an integer, since it has to be exact."""
    result: dict[str, Any] = {"parameters": list(params)}
    for index, param in enumerate(params):
        for key, value in states.get(param, {}).items():
            if isinstance(value, Tensor):
                result[f"{key} of parameter {index}"] = (value.long().reshape(()) if key == "step" else value).to(
                    param.device
                )
    return result
