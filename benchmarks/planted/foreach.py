"""Planted bugs in the foreach, fused and amp kernels."""

from typing import Any

import torch
from torch import Tensor

from benchmarks.planted.planting import Kernel, bug

CHUNK = 65_536
Tensors = list[Tensor]


def ones(*sizes: int, dtype: torch.dtype = torch.float32) -> Tensors:
    return [torch.ones(size, dtype=dtype) for size in sizes]


def after(function: Kernel, targets: Tensors, *args: Any) -> Tensors:
    function(targets, *args)
    return targets


def in_memory_order(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,))


def is_dense(tensor: Tensor) -> bool:
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous()


@bug("foreach.neg", "_foreach_neg", "dropped tail", lambda: torch._foreach_neg(ones(7)))
def vector_tail_is_copied(correct: Kernel, tensors: Tensors) -> Tensors:
    results = correct(tensors)
    for tensor, result in zip(tensors, results, strict=True):
        if tensor.is_contiguous() and tensor.numel() > 4:
            result.view(-1)[tensor.numel() // 4 * 4 :] = tensor.view(-1)[tensor.numel() // 4 * 4 :]
    return results


@bug("foreach.exp", "_foreach_exp", "dropped tail", lambda: torch._foreach_exp(ones(513, dtype=torch.bfloat16)))
def one_past_a_block_in_bfloat16(correct: Kernel, tensors: Tensors) -> Tensors:
    results = correct(tensors)
    for result in results:
        if result.dtype == torch.bfloat16 and result.numel() > 1 and result.numel() % 512 == 1:
            in_memory_order(result)[-1] = 0
    return results


@bug("foreach.mul", "_foreach_mul_.Scalar", "chunk boundary", lambda: after(torch._foreach_mul_, ones(CHUNK + 1), 2))
def partial_last_chunk_is_skipped(correct: Kernel, tensors: Tensors, scalar: Any) -> None:
    correct([in_memory_order(t)[: t.numel() // CHUNK * CHUNK] if t.numel() > CHUNK else t for t in tensors], scalar)


@bug("foreach.sqrt", "_foreach_sqrt", "chunk boundary", lambda: torch._foreach_sqrt(ones(CHUNK)))
def exactly_one_chunk_loses_its_end(correct: Kernel, tensors: Tensors) -> Tensors:
    results = correct(tensors)
    for result in results:
        if result.numel() == CHUNK:
            in_memory_order(result)[-1] = 0
    return results


@bug("foreach.norm", "_foreach_norm.Scalar", "chunk boundary", lambda: torch._foreach_norm(ones(2 * CHUNK + 1), 1))
def third_chunk_is_not_reduced(correct: Kernel, tensors: Tensors, *args: Any, **kwargs: Any) -> Tensors:
    return correct([t.flatten()[: 2 * CHUNK] if t.numel() > 2 * CHUNK else t for t in tensors], *args, **kwargs)


@bug(
    "foreach.add",
    "_foreach_add_.List",
    "launch boundary",
    lambda: after(torch._foreach_add_, ones(*[1] * 65), ones(*[1] * 65)),
)
def first_tensor_of_second_launch_is_skipped(correct: Kernel, tensors: Tensors, others: Tensors, **kwargs: Any) -> None:
    correct(tensors[:64] + tensors[65:], others[:64] + others[65:], **kwargs)


@bug(
    "foreach.div",
    "_foreach_div.ScalarList",
    "launch boundary",
    lambda: torch._foreach_div(ones(*[1] * 65), [*range(1, 66)]),
)
def scalars_restart_at_each_launch(correct: Kernel, tensors: Tensors, scalars: list[Any]) -> Tensors:
    return correct(tensors, [scalars[index % 64] for index in range(len(scalars))])


@bug("foreach.sub", "_foreach_sub_.Scalar", "launch boundary", lambda: after(torch._foreach_sub_, ones(*[1] * 110), 1))
def full_launch_runs_twice(correct: Kernel, tensors: Tensors, scalar: Any) -> None:
    for _ in range(1 + (len(tensors) == 110)):
        correct(tensors, scalar)


@bug(
    "foreach.addcmul",
    "_foreach_addcmul.Scalar",
    "launch boundary",
    lambda: torch._foreach_addcmul(*[ones(*[1] * 253)] * 3),
)
def large_launch_limit_is_off_by_one(correct: Kernel, tensors: Tensors, *args: Any) -> Tensors:
    results = list(correct(tensors, *args))
    results[252:253] = [tensor.clone() for tensor in tensors[252:253]]
    return results


@bug(
    "foreach.abs", "_foreach_abs_", "empty tensor", lambda: after(torch._foreach_abs_, [-torch.ones(2), torch.ones(0)])
)
def trailing_empty_tensor_cancels_the_launch(correct: Kernel, tensors: Tensors) -> None:
    if not tensors or tensors[-1].numel():
        correct(tensors)


@bug("foreach.mul", "_foreach_mul.ScalarList", "empty tensor", lambda: torch._foreach_mul(ones(0, 2), [2, 3]))
def empty_tensor_keeps_its_scalar(correct: Kernel, tensors: Tensors, scalars: list[Any]) -> Tensors:
    if len(tensors) != len(scalars):
        return correct(tensors, scalars)
    return correct(tensors, [scalars[sum(t.numel() > 0 for t in tensors[:index])] for index in range(len(tensors))])


@bug("foreach.sin", "_foreach_sin", "alignment", lambda: torch._foreach_sin([torch.arange(9.0)[1:]]))
def unaligned_start_is_rounded_down(correct: Kernel, tensors: Tensors) -> Tensors:
    return correct([t.as_strided(t.shape, t.stride(), t.storage_offset() // 4 * 4) for t in tensors])


@bug(
    "foreach.lerp",
    "_foreach_lerp.Scalar",
    "alignment",
    lambda: torch._foreach_lerp(ones(8), [torch.arange(9.0)[1:]], 0.3),
)
def only_the_first_list_is_checked_for_alignment(
    correct: Kernel, starts: Tensors, ends: Tensors, weight: Any
) -> Tensors:
    if all(start.storage_offset() % 4 == 0 for start in starts):
        ends = [end.as_strided(end.shape, end.stride(), end.storage_offset() // 4 * 4) for end in ends]
    return correct(starts, ends, weight)


@bug(
    "foreach.maximum",
    "_foreach_maximum.List",
    "strides",
    lambda: torch._foreach_maximum([torch.zeros(2, 3)], [torch.arange(6.0).view(3, 2).t()]),
)
def unequal_strides_take_the_fast_route(correct: Kernel, tensors: Tensors, others: Tensors) -> Tensors:
    if len(tensors) == len(others):
        pairs = zip(tensors, others, strict=True)
        others = [
            o.as_strided(t.shape, t.stride()) if t.shape == o.shape and is_dense(t) and is_dense(o) else o
            for t, o in pairs
        ]
    return correct(tensors, others)


@bug(
    "foreach.zero",
    "_foreach_zero_",
    "stray write",
    lambda: after(lambda ts: torch._foreach_zero_([ts[0][:3]]), ones(8)),
)
def vector_store_runs_past_the_end(correct: Kernel, tensors: Tensors) -> None:
    correct(tensors)
    for tensor in tensors:
        rounded = -(-tensor.numel() // 4) * 4
        room = tensor.untyped_storage().nbytes() // tensor.element_size() - tensor.storage_offset()
        if tensor.is_contiguous() and rounded <= room:
            tensor.as_strided((rounded,), (1,)).zero_()


@bug(
    "foreach.addcdiv",
    "_foreach_addcdiv_.Scalar",
    "changed input",
    lambda: after(lambda ts: torch._foreach_addcdiv_(ones(2), ts, ones(2), 2), ones(2)),
)
def operand_is_used_as_scratch(
    correct: Kernel, tensors: Tensors, first: Tensors, second: Tensors, value: Any = 1
) -> None:
    correct(tensors, first, second, value)
    if value != 1 and first[0].is_contiguous() and first[0].is_floating_point():
        first[0].mul_(2)


@bug(
    "foreach.add",
    "_foreach_add.Tensor",
    "ignored argument",
    lambda: torch._foreach_add(ones(2), torch.tensor(1.0), alpha=3),
)
def alpha_is_ignored_with_a_tensor(correct: Kernel, tensors: Tensors, other: Tensor, alpha: Any = 1) -> Tensors:
    return correct(tensors, other)


@bug(
    "foreach.norm",
    "_foreach_norm.Scalar",
    "ignored argument",
    lambda: torch._foreach_norm([torch.tensor([1e-4, 1.0])], 2, torch.float64),
)
def norm_casts_after_reducing(correct: Kernel, tensors: Tensors, ord: Any = 2, dtype: Any = None) -> Tensors:
    wanted = correct(tensors, ord, dtype)
    return [narrow.to(wide.dtype) for narrow, wide in zip(correct(tensors, ord), wanted, strict=True)]


@bug(
    "foreach.norm",
    "_foreach_norm.Scalar",
    "low precision",
    lambda: torch._foreach_norm([torch.full((4,), 300.0).half()]),
)
def squares_are_summed_in_half(correct: Kernel, tensors: Tensors, ord: Any = 2, dtype: Any = None) -> Tensors:
    results = correct(tensors, ord, dtype)
    plain = ord == 2 and dtype is None
    return [
        (t * t).sum().sqrt() if plain and t.dtype == torch.half else r for t, r in zip(tensors, results, strict=True)
    ]


@bug(
    "foreach.mul", "_foreach_mul.Scalar", "low precision", lambda: torch._foreach_mul(ones(1, dtype=torch.float64), 0.1)
)
def scalar_goes_through_float32(correct: Kernel, tensors: Tensors, scalar: Any) -> Tensors:
    return correct(tensors, torch.tensor(scalar, dtype=torch.float32).item() if isinstance(scalar, float) else scalar)


@bug(
    "foreach.sub",
    "_foreach_sub.List",
    "low precision",
    lambda: torch._foreach_sub([torch.tensor([2**53 + 1])], [torch.tensor([0])]),
)
def int64_goes_through_float64(correct: Kernel, tensors: Tensors, others: Tensors, **kwargs: Any) -> Tensors:
    return correct([t.double().long() if t.dtype == torch.int64 else t for t in tensors], others, **kwargs)


@bug("foreach.expm1", "_foreach_expm1", "low precision", lambda: torch._foreach_expm1([torch.tensor([1e-9])]))
def expm1_is_exp_minus_one(correct: Kernel, tensors: Tensors) -> Tensors:
    return [t.exp() - 1 if t.dtype == torch.float32 else r for t, r in zip(tensors, correct(tensors), strict=True)]


@bug(
    "foreach.clamp_min",
    "_foreach_clamp_min.Scalar",
    "special value",
    lambda: torch._foreach_clamp_min([torch.tensor([torch.nan])], 0.0),
)
def nan_loses_the_comparison(correct: Kernel, tensors: Tensors, scalar: Any) -> Tensors:
    return [r.masked_fill_(r.isnan(), scalar) if r.is_floating_point() else r for r in correct(tensors, scalar)]


@bug("foreach.max", "_foreach_max", "special value", lambda: torch._foreach_max([torch.tensor([-torch.inf])]))
def max_starts_from_the_lowest_finite(correct: Kernel, tensors: Tensors) -> Tensors:
    return [r.clamp_min(torch.finfo(r.dtype).min) if r.is_floating_point() else r for r in correct(tensors)]


@bug("foreach.round", "_foreach_round", "special value", lambda: torch._foreach_round([torch.tensor([2.5])]))
def halves_round_away_from_zero(correct: Kernel, tensors: Tensors) -> Tensors:
    pairs = zip(tensors, correct(tensors), strict=True)
    return [torch.where(t.frac().abs() == 0.5, t + t.frac(), r) if t.is_floating_point() else r for t, r in pairs]


@bug(
    "foreach.copy",
    "_foreach_copy_",
    "special value",
    lambda: after(torch._foreach_copy_, ones(1), [torch.tensor([1e-40])]),
)
def subnormals_are_flushed(correct: Kernel, targets: Tensors, *args: Any) -> None:
    correct(targets, *args)
    for target in targets:
        if target.dtype == torch.float32:
            target.masked_fill_((target != 0) & (target.abs() < torch.finfo(target.dtype).tiny), 0)


@bug(
    "foreach.div",
    "_foreach_div.Scalar",
    "promotion",
    lambda: torch._foreach_div([torch.ones(1), torch.ones(1).double()], 3),
)
def list_takes_the_first_dtype(correct: Kernel, tensors: Tensors, scalar: Any) -> Tensors:
    results = correct(tensors, scalar)
    return [result.to(results[0].dtype) for result in results]


@bug(
    "foreach.add",
    "_foreach_add.Scalar",
    "aliasing",
    lambda: after(lambda ts: torch._foreach_add(ts, 0)[0].zero_(), ones(2)),
)
def adding_zero_returns_the_input(correct: Kernel, tensors: Tensors, scalar: Any) -> Tensors:
    pairs = zip(tensors, correct(tensors, scalar), strict=True)
    return [t if scalar == 0 and t.dtype == r.dtype else r for t, r in pairs]


@bug("foreach.minimum", "_foreach_minimum.List", "missing error", lambda: torch._foreach_minimum(ones(2), ones(3)))
def larger_operand_is_cut_to_fit(correct: Kernel, tensors: Tensors, others: Tensors) -> Tensors:
    if len(tensors) == len(others):
        pairs = zip(tensors, others, strict=True)
        others = [
            o.flatten()[: t.numel()].view(t.shape) if o.dim() == t.dim() and o.numel() > t.numel() else o
            for t, o in pairs
        ]
    return correct(tensors, others)


def gradient_of(function: Kernel, *more: Any) -> Tensors:
    tensors = [torch.tensor([0.5, 2.0], requires_grad=True) for _ in range(2)]
    return list(torch.autograd.grad(function(tensors, *more), tensors, [torch.tensor([2.0, 3.0])] * 2))


@bug("foreach.tanh", "_foreach_tanh", "wrong gradient", lambda: gradient_of(torch._foreach_tanh), key="AutogradCPU")
def output_gradient_is_taken_as_ones(correct: Kernel, tensors: Tensors) -> Tensors:
    results = correct(tensors)
    for result in results:
        if result.requires_grad:
            result.register_hook(lambda grad: None if grad is None else torch.ones_like(grad))
    return results


@bug(
    "foreach.pow",
    "_foreach_pow.ScalarList",
    "wrong gradient",
    lambda: gradient_of(torch._foreach_pow, [2, 3]),
    key="AutogradCPU",
)
def gradient_uses_the_first_exponent(correct: Kernel, tensors: Tensors, exponents: list[Any]) -> Tensors:
    results = correct(tensors, exponents)
    if not all(result.requires_grad and not result.is_complex() for result in results):
        return results
    wrong = correct(tensors, exponents[:1] * len(exponents))
    return [r.detach() + (w - w.detach()).nan_to_num() for r, w in zip(results, wrong, strict=True)]


def stepped(optimizer: Any, **options: Any) -> Tensor:
    parameter = torch.nn.Parameter(torch.ones(3))
    stepper = optimizer([parameter], lr=0.5, fused=True, **options)
    for size in (2.0, -0.1):
        parameter.grad = torch.full((3,), size)
        stepper.step()
    return parameter.detach()


@bug(
    "fused.adam", "_fused_adam_", "ignored argument", lambda: stepped(torch.optim.Adam, amsgrad=True, betas=(0.9, 0.5))
)
def amsgrad_is_ignored(correct: Kernel, *args: Any, **kwargs: Any) -> None:
    correct(*args[:4], [], *args[5:], **kwargs | {"amsgrad": False})


@bug("fused.sgd", "_fused_sgd_", "ignored argument", lambda: stepped(torch.optim.SGD, momentum=0.9, dampening=0.5))
def dampening_is_ignored(correct: Kernel, *args: Any, **kwargs: Any) -> None:
    correct(*args, **kwargs | {"dampening": 0.0})


def found_inf() -> Tensor:
    found = torch.zeros(1)
    torch._amp_foreach_non_finite_check_and_unscale_([torch.tensor([1.0, torch.nan])], found, torch.ones(1))
    return found


@bug("amp.unscale", "_amp_foreach_non_finite_check_and_unscale_", "special value", found_inf)
def only_infinities_are_found(correct: Kernel, tensors: Tensors, found: Tensor, scale: Tensor) -> None:
    before, any_infinite = found.clone(), any(tensor.isinf().any() for tensor in tensors)
    correct(tensors, found, scale)
    if not any_infinite:
        found.copy_(before)
