"""What a training loop does with gradients and parameters, one tensor at a time."""

from collections.abc import Collection, Sequence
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
    lr = float(options["lr"])
    options = {key: value for key, value in options.items() if key not in ("foreach", "fused", "sparse", "compiler")}
    late = params[-1:] if event == "group-added" else []
    early = params[: len(params) - len(late)]
    parts = [{"params": early[index::groups], "lr": lr / (index + 1)} for index in range(groups)]
    optimizer = getattr(torch.optim, name)(parts, foreach=False, **options | {"lr": lr})
    scale, good_steps = 4.0, 0
    for step, grads in enumerate(gradients):
        if step == len(gradients) // 2:
            _change(optimizer, event, params, late)
        for index, (param, grad) in enumerate(zip(params, grads, strict=True)):
            param.grad = None if index == 0 and step in absent else grad.clone()
        if step in (overflows or ()):
            scale, good_steps = scale / 2, 0
            continue
        optimizer.step()
        scale, good_steps = (scale * 2, 0) if good_steps else (scale, 1)
    last = [grad.clone() for index, grad in enumerate(gradients[-1]) if index or len(gradients) - 1 not in absent]
    return [params, last, None if overflows is None else scale]


def _change(optimizer: torch.optim.Optimizer, event: str, params: Tensors, late: Tensors) -> None:
    if event in ("lr-changed", "lr-changed-in-place"):
        for group in optimizer.param_groups:
            group["lr"] /= 2
    elif event == "state-dropped":
        optimizer.state.pop(params[0], None)
    elif event == "state-doubled":
        for value in optimizer.state[params[1]].values():
            value.mul_(2)
    elif late:
        optimizer.add_param_group({"params": late})
