"""What a training loop does with gradients and parameters, one tensor at a time."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

Tensors = Sequence[Tensor]


def _present(tensors: Tensors, absent: Collection[int]) -> list[Tensor]:
    return [each for index, each in enumerate(tensors) if index not in absent]


def total_norm(tensors: Tensors, norm_type: float = 2.0, **_: Any) -> Tensor:
    """An empty tensor adds nothing to it."""
    if not tensors:
        return torch.tensor(0.0)
    norms = [torch.linalg.vector_norm(each if each.numel() else each.new_zeros(1), norm_type) for each in tensors]
    return torch.linalg.vector_norm(torch.stack([each.to(norms[0].device) for each in norms]), norm_type)


def clip_grad_norm(
    gradients: Tensors, max_norm: float, norm_type: float = 2.0, *, absent: Collection[int] = (), **_: Any
) -> list[Any]:
    """The norm from before, and the gradients that there are."""
    present = _present(gradients, absent)
    norm = total_norm(present, norm_type)
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)
    return [norm, [each.clone().mul_(factor.to(each.device)) for each in present]]


def clip_grad_value(gradients: Tensors, limit: float, *, absent: Collection[int] = (), **_: Any) -> list[Tensor]:
    return [each.clamp(-limit, limit) for each in _present(gradients, absent)]


def clipping(gradients: Tensors, limit: Any, norm_type: Any, **_: Any) -> list[Any]:
    """Clip by norm, or by value if there is no `norm_type`. Both numbers may be tensors."""
    if norm_type is None:
        return [None, clip_grad_value(gradients, float(limit))]
    return clip_grad_norm(gradients, float(limit), float(norm_type))


def averaged_model(snapshots: Sequence[Tensors], decay: float | None, use_buffers: bool, **_: Any) -> list[Tensor]:
    """Each tensor's moving average, or without a decay its mean. The last tensor is a buffer."""
    averages = [each.clone() for each in snapshots[0]]
    for count, snapshot in enumerate(snapshots[1:], 2):
        weight = 1 / count if decay is None else 1 - decay
        averages = [old + (new - old) * weight for old, new in zip(averages, snapshot, strict=True)]
    return averages if use_buffers else [*averages[:-1], snapshots[-1][-1].clone()]


def train(
    name: str,
    initial: Tensors,
    gradients: Sequence[Tensors],
    *,
    event: str = "none",
    groups: int = 1,
    absent: Collection[int] = (),
    overflows: Collection[int] | None = None,
    **options: Any,
) -> list[Any]:
    """The parameters after the steps of the single-tensor form, the last gradients, and a loss scaler's scale.

    The `event` comes halfway. Saving the state, loading it or storing it in another way changes nothing.
    """
    params = [tensor.clone() for tensor in initial]
    options = {key: value for key, value in options.items() if key not in ("foreach", "fused", "sparse", "compiler")}

    def optimizer_of(index: int, group: int) -> torch.optim.Optimizer:
        rate = float(options["lr"]) / (group + 1)
        return getattr(torch.optim, name)([params[index]], foreach=False, **options | {"lr": rate})

    # Each parameter has one of its own.
    optimizers = [optimizer_of(index, index % groups) for index in range(len(params) - (event == "group-added"))]
    scale, good_steps = 4.0, 0
    for step, grads in enumerate(gradients):
        if step == len(gradients) // 2:
            _change(optimizers, event, optimizer_of)
        for index, (param, grad) in enumerate(zip(params, grads, strict=True)):
            param.grad = None if index == 0 and step in absent else grad.clone()
        if step in (overflows or ()):
            scale, good_steps = scale / 2, 0
            continue
        for optimizer in optimizers:
            optimizer.step()
        scale, good_steps = (scale * 2, 0) if good_steps else (scale, 1)
    last = [grad.clone() for index, grad in enumerate(gradients[-1]) if index or len(gradients) - 1 not in absent]
    return [params, last, None if overflows is None else scale]


def _change(
    optimizers: list[torch.optim.Optimizer], event: str, optimizer_of: Callable[[int, int], torch.optim.Optimizer]
) -> None:
    if event in ("lr-changed", "lr-changed-in-place"):
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] /= 2
    elif event == "state-dropped":
        optimizers[0] = optimizer_of(0, 0)
    elif event == "state-doubled":
        for value in next(iter(optimizers[1].state.values())).values():
            value.mul_(2)
    elif event == "group-added":
        optimizers.append(optimizer_of(len(optimizers), 0))
