"""Planted bugs that show only in another spelling of a call, or that break a promise other than its values."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nested._internal import ops as jagged_ops

from benchmarks.planted.foreach import Tensors, ones
from benchmarks.planted.jagged import bug as jagged_bug
from benchmarks.planted.jagged import is_ragged, jagged, like
from benchmarks.planted.planting import BUGS, Bug, Kernel, bug

_before: dict[str, Any] = {}  # what a faulty kernel remembers of its last call


def in_torch_function(name: str, kind: str, witness: Callable[[], Any]) -> Callable[[Kernel], None]:
    """Decorates a kernel that gets a jagged call of `torch.NAME` as it was spelt, before torch parses its arguments."""

    def plant(faulty: Kernel) -> None:
        original = jagged_ops.jagged_torch_function

        def torch_function(function: Any, *args: Any, **kwargs: Any) -> Any:
            if function is not getattr(torch, name):
                return original(function, *args, **kwargs)
            with torch._C.DisableTorchFunctionSubclass():
                return faulty(function, *args, **kwargs)

        jagged_ops.jagged_torch_function = torch_function  # type: ignore[assignment]

    return lambda faulty: BUGS.append(Bug(faulty.__name__, f"jagged.{name}", kind, partial(plant, faulty), witness))


def _difference_by_keyword() -> Any:
    x = jagged(2, 1)
    return torch.sub(other=x, input=2 * x)


@in_torch_function("sub", "spelling", _difference_by_keyword)
def keywords_are_taken_in_their_order(correct: Kernel, *args: Any, **kwargs: Any) -> Any:
    operands = [kwargs.pop(name) for name in list(kwargs) if name != "alpha"]
    return correct(*args, *operands, **kwargs)


@in_torch_function("add", "spelling", lambda: torch.add(jagged(2, 1), 1, alpha=torch.tensor(3)))  # type: ignore[call-overload]
def tensor_alpha_is_dropped(correct: Kernel, *args: Any, alpha: Any = 1, **kwargs: Any) -> Any:
    return correct(*args, **kwargs, alpha=1 if isinstance(alpha, Tensor) else alpha)


@jagged_bug("jagged.sum", "sum.dim_IntList", "spelling", lambda: jagged(2, 1).sum(dim=None, keepdim=True))
def dim_none_forgets_keepdim(correct: Kernel, x: Any, dims: Any, *args: Any, **kwargs: Any) -> Any:
    return correct(x, dims, **kwargs) if dims is None else correct(x, dims, *args, **kwargs)


def _step_with_a_scale_of_one_dim() -> Tensors:
    params, off = ones(2), dict.fromkeys(("nesterov", "maximize", "is_first_step"), False)
    options: dict[str, Any] = {"weight_decay": 0.0, "momentum": 0.0, "lr": 1.0, "dampening": 0.0, **off}
    torch._fused_sgd_(params, ones(2), [], grad_scale=torch.tensor([4.0]), **options)
    return params


@bug("fused.sgd", "_fused_sgd_", "spelling", _step_with_a_scale_of_one_dim)
def scale_with_one_dim_is_ignored(correct: Kernel, *args: Any, grad_scale: Any = None, **kwargs: Any) -> None:
    correct(*args, **kwargs, grad_scale=None if grad_scale is None or grad_scale.dim() else grad_scale)


@jagged_bug("jagged.argmax", "argmax", "documented choice", lambda: (0 * jagged(3, 2)).argmax(1))
def last_tied_index_comes_back(correct: Kernel, x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    first = correct(x, dim, keepdim)
    parts = x._values.tensor_split(x._offsets.tolist())[1:-1]
    if not is_ragged(x, dim) or not all(map(len, parts)):
        return first
    return torch.stack([len(part) - 1 - part.flip(0).argmax(0, keepdim) for part in parts])


@jagged_bug(
    "jagged.chunk", "chunk", "documented choice", lambda: [part.values() for part in jagged(1, width=7).chunk(3, 2)]
)
def chunks_are_evened_out(correct: Kernel, x: Any, chunks: int, dim: int = 0) -> Any:
    pieces = correct(x, chunks, dim)
    if dim % x.dim() == 0 or len(pieces) != chunks or x._values.requires_grad:
        return pieces
    return [like(x, each) for each in x._values.tensor_split(chunks, dim % x.dim() - 1)]


def _drawn_twice() -> Tensor:
    return torch.rand_like(jagged(9)).values() == torch.rand_like(jagged(9)).values()


@jagged_bug("jagged.rand_like", "rand_like", "generator", _drawn_twice)
def generator_is_not_advanced(correct: Kernel, *args: Any, **kwargs: Any) -> Any:
    with torch.random.fork_rng([]):
        return correct(*args, **kwargs)


def _masks_agree() -> Tensor:
    first, second = torch.native_dropout(jagged(99, 99), 0.5, True)[1].unbind()
    return (first == second).all()


@jagged_bug("jagged.native_dropout", "native_dropout", "generator", _masks_agree)
def components_share_a_dropout_mask(correct: Kernel, x: Any, p: float, train: bool) -> Any:
    output, mask = correct(x, p, train)
    first, second = (*mask._values.tensor_split(x._offsets.tolist())[1:-1], mask._values[:0])[:2]
    if not train or p == 1:
        return output, mask
    second[: len(first)] = first[: len(second)]
    return like(x, x._values * mask._values * (1 / (1 - p))), mask


def _generator_is_kept() -> Tensor:
    before = torch.get_rng_state()
    torch._foreach_norm(ones(2))
    return (torch.get_rng_state() == before).all()


@bug("foreach.norm", "_foreach_norm.Scalar", "generator", _generator_is_kept)
def norm_draws_a_random_number(correct: Kernel, *args: Any, **kwargs: Any) -> Tensors:
    torch.rand(1)
    return correct(*args, **kwargs)


def _gradient_after_zeroing() -> Tensor | None:
    [param] = ones(2)
    param.grad = torch.ones(2)
    torch._foreach_zero_([param])
    return param.grad


@bug("foreach.zero", "_foreach_zero_", "other inputs", _gradient_after_zeroing)
def zero_clears_the_gradients_too(correct: Kernel, tensors: Tensors) -> None:
    correct([*tensors, *(each.grad for each in tensors if each.is_leaf and each.grad is not None)])


def _scaled_after_bfloat16() -> Tensors:
    torch._foreach_mul(ones(2, dtype=torch.bfloat16), 1.7)
    return list(torch._foreach_mul(ones(2), 1.7))


@bug("foreach.mul", "_foreach_mul.Scalar", "earlier call", _scaled_after_bfloat16)
def scalar_stays_in_the_last_dtype(correct: Kernel, tensors: Tensors, scalar: Any) -> Tensors:
    key, dtypes = (repr(scalar), [each.shape for each in tensors]), {each.dtype for each in tensors}
    is_stale = _before.get("mul") == (key, {torch.bfloat16}) and dtypes == {torch.float32} and type(scalar) is float
    _before["mul"] = key, dtypes
    return correct(tensors, torch.tensor(scalar).bfloat16().item() if is_stale else scalar)


def _cast_of_conjugates() -> Any:
    return torch.nested.nested_tensor_from_jagged(torch.tensor([1j, 2j]).conj(), torch.tensor([0, 2])).cdouble()


@jagged_bug("jagged.to", "_to_copy", "conjugate bit", _cast_of_conjugates)
def cast_drops_the_conjugate_bit(correct: Kernel, x: Any, **kwargs: Any) -> Any:
    result = correct(x, **kwargs)
    return like(result, result._values.conj_physical()) if x._values.is_conj() else result
