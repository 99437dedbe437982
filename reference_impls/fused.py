"""The fused optimizer steps and AMP's unscaling, as arithmetic on one parameter at a time.

Half-precision operands are worked on in float32, and rounded once when they are stored.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

Tensors = Sequence[Tensor]


def _widened(tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point():
        raise TypeError(f"expected a floating-point tensor, got {tensor.dtype}")
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _gradients(
    params: Tensors, grads: Tensors, maximize: bool, grad_scale: Tensor | None, found_inf: Tensor | None
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """(index, parameter, the gradient to descend along). A scaled gradient is stored unscaled."""
    if [param.shape for param in params] != [grad.shape for grad in grads]:
        raise ValueError("each parameter needs one gradient, of its own shape")
    if found_inf is not None and found_inf.item():
        return
    scale = None if grad_scale is None else grad_scale.item()
    for index, (param, stored) in enumerate(zip(params, grads, strict=True)):
        grad = _widened(stored)
        if scale is not None:
            grad = grad / scale
            stored.copy_(grad)
        yield index, _widened(param), -grad if maximize else grad


def adam(
    params: Tensors,
    grads: Tensors,
    exp_avgs: Tensors,
    exp_avg_sqs: Tensors,
    max_exp_avg_sqs: Tensors,
    state_steps: Tensors,
    *,
    lr: float | Tensor,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
    decoupled: bool = False,
) -> None:
    lr = float(lr)
    for index, param, grad in _gradients(params, grads, maximize, grad_scale, found_inf):
        if weight_decay and decoupled:
            param = param * (1 - lr * weight_decay)
        elif weight_decay:
            grad = grad + weight_decay * param
        mean = beta1 * _widened(exp_avgs[index]) + (1 - beta1) * grad
        square = beta2 * _widened(exp_avg_sqs[index]) + (1 - beta2) * grad * grad
        exp_avgs[index].copy_(mean)
        exp_avg_sqs[index].copy_(square)
        if amsgrad:
            square = torch.maximum(square, _widened(max_exp_avg_sqs[index]))
            max_exp_avg_sqs[index].copy_(square)
        step = state_steps[index].item()
        mean, square = mean / (1 - beta1**step), square / (1 - beta2**step)
        params[index].copy_(param - lr * mean / (square.sqrt() + eps))


def sgd(
    params: Tensors,
    grads: Tensors,
    momentum_buffers: Tensors,
    *,
    weight_decay: float,
    momentum: float,
    lr: float | Tensor,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    lr = float(lr)
    for index, param, grad in _gradients(params, grads, maximize, grad_scale, found_inf):
        if weight_decay:
            grad = grad + weight_decay * param
        if momentum:
            velocity = grad if is_first_step else momentum * _widened(momentum_buffers[index]) + (1 - dampening) * grad
            momentum_buffers[index].copy_(velocity)
            grad = grad + momentum * velocity if nesterov else velocity
        params[index].copy_(param - lr * grad)


def adagrad(
    params: Tensors,
    grads: Tensors,
    state_sums: Tensors,
    state_steps: Tensors,
    *,
    lr: float | Tensor,
    lr_decay: float,
    weight_decay: float,
    eps: float,
    maximize: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    lr = float(lr)
    for index, param, grad in _gradients(params, grads, maximize, grad_scale, found_inf):
        if weight_decay:
            grad = grad + weight_decay * param
        total = _widened(state_sums[index]) + grad * grad
        state_sums[index].copy_(total)
        decayed_lr = lr / (1 + (state_steps[index].item() - 1) * lr_decay)
        params[index].copy_(param - decayed_lr * grad / (total.sqrt() + eps))


def unscale(grads: Tensors, found_inf: Tensor, inv_scale: Tensor) -> None:
    """`found_inf` is set if a scaled gradient isn't finite, and never cleared."""
    if found_inf.numel() != 1 or inv_scale.numel() != 1:
        raise ValueError("found_inf and inv_scale hold one number each")
    factor = inv_scale.item()
    for grad in grads:
        if not grad.isfinite().all():
            found_inf.fill_(1)
        grad.copy_(_widened(grad) * factor)
