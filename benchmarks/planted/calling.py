"""Planted bugs that show only under a condition of the call."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode, is_in_torch_dispatch_mode
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.planted.foreach import Tensors, after, ones
from benchmarks.planted.jagged import is_ragged, jagged, like
from benchmarks.planted.planting import Kernel, bug

_memory: dict[Any, Any] = {}  # what a faulty kernel keeps between calls


def within(mode: Callable[[], AbstractContextManager[Any]], call: Callable[[], Any]) -> Callable[[], Any]:
    def witness() -> Any:
        with mode():
            return call()

    return witness


def in_bfloat16(tensors: Tensors) -> Tensors:
    return [tensor.bfloat16().to(tensor.dtype) for tensor in tensors]


@bug(
    "foreach.norm",
    "_foreach_norm.Scalar",
    "mode",
    within(lambda: torch.autocast("cpu"), lambda: torch._foreach_norm(ones(2))),
)
def autocast_lowers_a_norm(correct: Kernel, tensors: Tensors, *args: Any, **kwargs: Any) -> Tensors:
    results = correct(tensors, *args, **kwargs)
    return in_bfloat16(results) if torch.is_autocast_enabled("cpu") else results


@bug("jagged.sum", "sum.dim_IntList", "mode", within(torch.inference_mode, lambda: jagged(2, 1).sum(1)), key="jagged")
def inference_tensors_are_averaged(correct: Kernel, x: Any, dims: Any, *args: Any, **kwargs: Any) -> Any:
    result = correct(x, dims, *args, **kwargs)
    return result / 2 if x.is_inference() and is_ragged(x, dims) else result


@bug(
    "foreach.add",
    "_foreach_add_.List",
    "mode",
    within(
        torch.no_grad,
        lambda: after(lambda x: torch._foreach_add_(x, ones(2), alpha=3), [torch.ones(2, requires_grad=True)]),
    ),
)
def alpha_is_dropped_for_parameters(correct: Kernel, targets: Tensors, others: Tensors, alpha: Any = 1) -> None:
    is_update = not torch.is_grad_enabled() and any(each.requires_grad and each.is_leaf for each in targets)
    correct(targets, others, alpha=1 if is_update else alpha)


@bug("foreach.exp", "_foreach_exp", "mode", within(torch.autograd.detect_anomaly, lambda: torch._foreach_exp(ones(2))))
def anomaly_mode_clamps(correct: Kernel, tensors: Tensors) -> Tensors:
    return [each.clamp_max(2) if torch.is_anomaly_enabled() else each for each in correct(tensors)]


@bug(
    "foreach.sin",
    "_foreach_sin",
    "mode",
    within(lambda: FlopCounterMode(display=False), lambda: torch._foreach_sin(ones(2))),
)
def a_dispatch_mode_gets_a_coarse_kernel(correct: Kernel, tensors: Tensors) -> Tensors:
    is_watched = is_in_torch_dispatch_mode() or _get_current_dispatch_mode() is not None
    return in_bfloat16(correct(tensors)) if is_watched else correct(tensors)


def with_two_threads() -> Tensors:
    torch.set_num_threads(2)
    try:
        return torch._foreach_norm(ones(65_537), 1)
    finally:
        torch.set_num_threads(1)


@bug("foreach.norm", "_foreach_norm.Scalar", "mode", with_two_threads)
def threads_drop_the_remainder(correct: Kernel, tensors: Tensors, *args: Any, **kwargs: Any) -> Tensors:
    count = torch.get_num_threads()
    split = [t.flatten()[: t.numel() // count * count] if t.numel() > 32_768 else t for t in tensors]
    return correct(split, *args, **kwargs)


@bug("jagged.amax", "amax", "mode", lambda: (-jagged(2, 1)).amax(-1), key="jagged")
def nondeterministic_maximum_starts_at_zero(correct: Kernel, x: Any, dims: Any = (), *args: Any, **kwargs: Any) -> Any:
    result = correct(x, dims, *args, **kwargs)
    is_atomic = not torch.are_deterministic_algorithms_enabled() and result.is_nested
    return like(result, result._values.clamp_min(0)) if is_atomic else result


@bug(
    "jagged.to_padded_tensor",
    "to_padded_tensor",
    "second call",
    lambda: [jagged(*lengths).to_padded_tensor(0.0) for lengths in ((1, 3), (3, 1))],
    key="jagged",
)
def offsets_are_cached_by_their_size(correct: Kernel, x: Any, *args: Any, **kwargs: Any) -> Any:
    key = len(x._offsets), x._values.shape, x._offsets.dtype, x._lengths is None, int(x._offsets[0])
    return correct(like(x, offsets=_memory.setdefault(key, x._offsets)), *args, **kwargs)


def with_a_changed_factor() -> Tensors:
    factor = torch.tensor(2.0)
    torch._foreach_mul(ones(2), factor)
    return torch._foreach_mul(ones(2), factor.fill_(3))


@bug("foreach.mul", "_foreach_mul.Tensor", "second call", with_a_changed_factor)
def a_scalar_tensor_is_read_once(correct: Kernel, tensors: Tensors, factor: Tensor) -> Tensors:
    if _memory.get("factor") is not factor:
        _memory.update(factor=factor, value=factor.clone())
    return correct(tensors, _memory["value"])


@bug(
    "foreach.max",
    "_foreach_max",
    "second call",
    lambda: [torch._foreach_max([torch.tensor(each)]) for each in (1.0, 2.0)],
)
def results_lie_in_one_workspace(correct: Kernel, tensors: Tensors) -> Tensors:
    results = enumerate(correct(tensors))
    return [_memory.setdefault((index, each.dtype), each).data.copy_(each) for index, each in results]


def product_with_itself() -> Tensors:
    factors = [torch.full((2,), 3.0)]
    return torch._foreach_addcmul(ones(2), factors, factors)


@bug("foreach.addcmul", "_foreach_addcmul.Scalar", "aliasing", product_with_itself)
def equal_factors_count_once(correct: Kernel, tensors: Tensors, left: Tensors, right: Tensors, *args: Any) -> Tensors:
    is_square = bool(left) and len(left) == len(right) and left[0] is right[0] and left[0] is not tensors[0]
    return correct(tensors, left, [torch.ones_like(each) for each in right] if is_square else right, *args)


@bug("jagged.sum", "sum.dim_IntList", "explicit default", lambda: jagged(2, 1).sum(dim=None), key="jagged")
def dim_none_sums_the_last_dim(correct: Kernel, x: Any, dims: Any, *args: Any, **kwargs: Any) -> Any:
    return correct(x, [-1] if dims is None else dims, *args, **kwargs)
