"""Planted bugs that need a corner of the input, or that lie under the functions of a training loop."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.planted.foreach import Tensors, after
from benchmarks.planted.jagged import is_ragged, jagged, like
from benchmarks.planted.planting import Kernel, bug


def halves(*numbers: float) -> Tensors:
    return [torch.tensor(numbers, dtype=torch.float16)]


def gradient(function: Callable[[Any], Any], x: Any, fill: float = 1.0) -> Any:
    result = function(x.requires_grad_())
    cotangent = torch.full_like(result, fill)
    return [torch.autograd.grad(result, x, cotangent)[0], cotangent]


@bug(
    "foreach.addcmul",
    "_foreach_addcmul.Scalar",
    "16-bit step",
    lambda: torch._foreach_addcmul(halves(0), halves(300), halves(300), 0.01),
)
def the_product_is_a_float16(correct: Kernel, tensors: Tensors, left: Tensors, right: Tensors, *args: Any) -> Tensors:
    results = correct(tensors, left, right, *args)
    for result, a, b in zip(results, left, right, strict=True):
        if result.dtype == a.dtype == b.dtype == torch.float16 and a.shape == b.shape == result.shape:
            overflows = (a * b).isinf() & a.isfinite() & b.isfinite() & result.isfinite()
            result.masked_fill_(overflows, torch.inf)
    return results


@bug("foreach.lerp", "_foreach_lerp.Scalar", "16-bit step", lambda: torch._foreach_lerp(halves(-4e4), halves(4e4), 0.3))
def the_difference_is_a_float16(correct: Kernel, starts: Tensors, ends: Tensors, weight: Any) -> Tensors:
    results = correct(starts, ends, weight)
    for result, start, end in zip(results, starts, ends, strict=True):
        if result.dtype == torch.float16 and start.shape == end.shape:
            result.masked_fill_((end - start).isinf() & (start.abs() < 6e4) & (end.abs() < 6e4), torch.inf)
    return results


def bias_gradient() -> Any:
    x, weight = torch.ones_like(jagged(1500, dtype=torch.bfloat16)), torch.ones(1, 2, dtype=torch.bfloat16)
    return gradient(lambda bias: F.linear(x, weight, bias), torch.ones(1, dtype=torch.bfloat16))[0]


@bug("jagged.linear", "linear_backward", "16-bit step", bias_gradient, key="jagged")
def the_bias_gradient_is_summed_in_half(correct: Kernel, x: Any, grad: Any, *args: Any) -> Any:
    *others, bias = correct(x, grad, *args)
    if bias is not None and bias.element_size() == 2 and len(grad._values) > 1024:
        bias = sum(grad._values.reshape(-1, len(bias)))
    return *others, bias


@bug(
    "jagged.relu",
    "threshold_backward",
    "special backward",
    lambda: gradient(torch.relu, (-jagged(2)).detach(), torch.inf)[0],
    key="jagged",
)
def the_mask_is_a_factor(correct: Kernel, grad: Any, x: Any, threshold: float) -> Any:
    return like(x, grad._values * (x._values > threshold))


@bug(
    "jagged.tanh",
    "tanh_backward",
    "special backward",
    lambda: gradient(torch.tanh, jagged(2))[1],
    key="jagged",
)
def the_output_gradient_is_its_workspace(correct: Kernel, grad: Any, result: Any) -> Any:
    own = correct(grad, result)
    if grad._values.is_contiguous() and not grad.requires_grad:
        grad._values.copy_(own._values)
    return own


def softmax_behind_a_mask() -> Any:
    x = jagged(70, 1)
    x._values[:64] = -torch.inf
    return x.softmax(1)


@bug("jagged.softmax", "_softmax", "special values", softmax_behind_a_mask, key="jagged")
def a_masked_first_tile_gives_nan(correct: Kernel, x: Any, dim: int, *args: Any) -> Any:
    result = correct(x, dim, *args)
    for start, end in zip(x._offsets[:-1], x._offsets[1:], strict=True) if is_ragged(x, dim) else ():
        if end - start > 64:
            result._values[start:end].masked_fill_(x._values[start : start + 64].isneginf().all(0), torch.nan)
    return result


def gradient_of_a_zero_norm() -> Any:
    return gradient(lambda x: torch._foreach_norm([x])[0], torch.zeros(2))[0]


@bug("foreach.norm", "_foreach_norm.Scalar", "special backward", gradient_of_a_zero_norm, key="AutogradCPU")
def a_zero_norm_divides_its_gradient(correct: Kernel, tensors: Tensors, *args: Any, **kwargs: Any) -> Tensors:
    results = zip(correct(tensors, *args, **kwargs), tensors, strict=True)
    return [norm + t.abs().square().sum().sqrt() if t.requires_grad and not t.any() else norm for norm, t in results]


def behind_a_frozen_tensor() -> bool:
    return torch._foreach_exp([torch.ones(2), torch.ones(2, requires_grad=True)])[1].requires_grad


@bug("foreach.exp", "_foreach_exp", "uneven list", behind_a_frozen_tensor, key="AutogradCPU")
def the_first_tensor_decides_on_gradients(correct: Kernel, tensors: Tensors) -> Tensors:
    with torch.set_grad_enabled(torch.is_grad_enabled() and all(each.requires_grad for each in tensors[:1])):
        return correct(tensors)


@bug(
    "foreach.copy",
    "_foreach_copy_",
    "uneven list",
    lambda: after(torch._foreach_copy_, [*halves(0), torch.zeros(1)], [torch.full((1,), 0.1)] * 2),
)
def sources_go_through_the_first_dtype(correct: Kernel, targets: Tensors, sources: Tensors, *args: Any) -> None:
    is_mixed = len(targets) > 1 and (targets[0].dtype, targets[1].dtype) == (torch.float16, torch.float32)
    correct(targets, [each.half() for each in sources] if is_mixed else sources, *args)


@bug("jagged.mean", "mean.dim", "many narrow rows", lambda: jagged(4100).mean(-1), key="jagged")
def narrow_rows_past_4096_are_zero(correct: Kernel, x: Any, *args: Any, **kwargs: Any) -> Any:
    result = correct(x, *args, **kwargs)
    if result.is_nested and x.dim() == 3 and x._values.shape[1] <= 2:
        result._values[4096:] = 0
    return result


@bug(
    "jagged.masked_select",
    "masked_select",
    "aliasing",
    lambda: (x := jagged(3, width=1).squeeze(-1)).masked_select(x > 1)._values.data_ptr() == x._values.data_ptr(),
    key="jagged",
)
def a_batch_of_one_is_packed_in_place(correct: Kernel, x: Any, mask: Any) -> Any:
    result = correct(x, mask)
    if len(x._offsets) > 2 or not x._values.is_contiguous():
        return result
    return like(result, x._values.view(-1)[: result._values.numel()].copy_(result._values))


def clipped() -> Tensor:
    param = torch.zeros(2)
    param.grad = torch.ones(2)
    torch.nn.utils.clip_grad_norm_([param], 9.0)
    return param.grad


@bug("train.clip_grad_norm", "_foreach_mul_.Tensor", "training", clipped)
def a_factor_of_one_is_taken_for_a_flag(correct: Kernel, tensors: Tensors, factor: Tensor) -> None:
    correct(tensors, factor * 0 if factor == 1 else factor)
