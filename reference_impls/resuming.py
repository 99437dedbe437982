"""What a run that is never interrupted does: with an optimizer, a loss scaler and an averaged model."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Tensors = Sequence[Tensor]


def new_optimizer(name: str, params: list[Tensor], options: dict[str, Any], is_compiled: bool = False) -> Any:
    if params[0].device.type in ("cpu", "mps") and not is_compiled:  # they have no graphs to capture
        options = {key: value for key, value in options.items() if key != "capturable"}
    return getattr(torch.optim, name)(params, **options)


def set_counts(optimizer: Any, count: int, shape: tuple[int, ...] = ()) -> None:
    """Set each step count, in whatever type the optimizer keeps it."""
    for state in optimizer.state.values():
        if "step" in state:
            old = state["step"]
            state["step"] = old.new_full(shape, count) if isinstance(old, Tensor) else count


def _flattened(value: Any, device: torch.device) -> list[Any]:
    """Return copies of the tensors and numbers in nested lists and dicts, by sorted key."""
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, list | tuple):
        return [each for item in value for each in _flattened(item, device)]
    if isinstance(value, Tensor):  # where a single number is kept is the optimizer's choice
        return [value.detach().to(value.device if value.dim() else device, copy=True)]
    return [value] if isinstance(value, int | float) else []


def _snapshot(optimizer: Any) -> list[Any]:
    """Return the parameters, their state and the hyperparameters, each as a flat list."""
    [group] = optimizer.param_groups
    # `capturable` is left out, so that the result on a device can be compared with that on the CPU.
    params, options = group["params"], {key: group[key] for key in group.keys() - {"params", "capturable"}}
    return [_flattened(each, params[0].device) for each in (params, [optimizer.state[p] for p in params], options)]


def _step(optimizer: Any, targets: Tensors) -> None:
    """Take a step on half the squared distance from `targets`. It has a closure, since LBFGS needs one."""
    params = optimizer.param_groups[0]["params"]

    def closure() -> Tensor:
        differences = [param.detach() - target for param, target in zip(params, targets, strict=True)]
        for param, difference in zip(params, differences, strict=True):
            param.grad = difference.to_sparse() if type(optimizer).__name__ == "SparseAdam" else difference
        return torch.stack([each.abs().square().sum() for each in differences]).sum() / 2

    optimizer.step(closure)


def two_steps(
    name: str,
    initial: Tensors,
    targets: Tensors,
    *,
    count: int,
    saved: str,
    pause: Callable[[Any, str], Any] = lambda optimizer, saved: optimizer,
    **options: Any,
) -> list[Any]:
    """Return all that an optimizer holds after a step that counts for `count`, and again after one more.

    `pause` is called between the two with the optimizer and `saved`, and returns the optimizer that goes on.
    """
    optimizer = new_optimizer(name, [each.clone() for each in initial], copy.deepcopy(options))
    _step(optimizer, targets)
    set_counts(optimizer, count)
    optimizer = pause(optimizer, saved)
    halfway = _snapshot(optimizer)
    _step(optimizer, targets)
    return [halfway, _snapshot(optimizer)]


def grad_scaler(
    param: Tensor,
    gradient: Tensor,
    overflows: Sequence[bool],
    *,
    init_scale: Any,
    growth_factor: Any,
    backoff_factor: Any,
    growth_interval: Any,
    new_scale: Any = None,
    **_: Any,
) -> list[Any]:
    """Return the parameter after a step of rate 1 for each of `overflows` that is false, and the scale after each.

    The scale doesn't grow past float32's range. `new_scale` replaces it after the first step.
    """
    scale, good_steps, scales = float(init_scale), 0, []
    for index, has_overflowed in enumerate(overflows):
        param = param if has_overflowed else param - gradient
        if index == 0 and new_scale is not None:
            scale = float(new_scale)
        elif has_overflowed:
            scale, good_steps = scale * float(backoff_factor), 0
        elif (good_steps := good_steps + 1) == int(growth_interval):
            grown, good_steps = scale * float(growth_factor), 0
            scale = grown if grown <= torch.finfo(torch.float32).max else scale
        scales.append(scale)
    return [param, scales]


def late_average(average: Tensors, snapshots: Sequence[Tensors], decay: Any, *, count: int, **_: Any) -> list[Any]:
    """Return an `average` of `count` models after further `snapshots`, and the new count. No `decay` means the mean."""
    for snapshot in snapshots:
        count += 1
        weight = 1 / count if decay is None else 1 - float(decay)
        average = [old + (new - old) * weight for old, new in zip(average, snapshot, strict=True)]
    return [list(average), count]
