"""The CUDA kernels that `benchmarks.ptx_detection` plants bugs in, each with plain torch that launches it.

A witness calls its kernel on a sweep of sizes, alignments and list lengths, and shares no input with the suite. It
tells a change that does harm from one that makes no difference.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

Witness = Callable[[], Iterator[object]]

_SIZES = (*range(1, 10), 511, 512, 513, 1024, 1027, 1536, 1540, 2047, 2048, 2049, 4100, 65535, 65536, 65537, 140_000)
_LENGTHS = ((1,), (3, 1, 4), (2, 0, 5, 0), (31, 32, 33), (64, 65, 127, 128, 129, 300), (2,) * 70)


class Target(NamedTuple):
    op: str
    dtype: str
    kernel: str  # a regular expression. The first kernel that the witness launches, and whose mangled name has it.
    witness: Witness


def _lists(count: int, dtype: torch.dtype = torch.float32) -> Iterator[list[list[Tensor]]]:
    """So many lists of positive tensors, aligned and not."""
    for sizes in (_SIZES, (4,) * 130):
        for start in (0, 1):
            yield [[(torch.rand(start + size) + 0.5).to("cuda", dtype)[start:] for size in sizes] for _ in range(count)]


def _on_lists(count: int, call: Callable[..., object], dtype: torch.dtype = torch.float32) -> Witness:
    return lambda: ((call(*lists), lists) for lists in _lists(count, dtype))


def _divided(tensors: list[Tensor]) -> object:
    return torch._foreach_div(tensors, [3] * len(tensors))


def _steps(params: list[Tensor]) -> list[Tensor]:
    return [torch.full((), 3.0, device="cuda") for _ in params]


def _adam(params: list[Tensor], *others: list[Tensor]) -> None:
    options = {"lr": 0.1, "beta1": 0.5, "beta2": 0.75, "weight_decay": 0.1, "eps": 0.01}
    torch._fused_adam_(params, *others, [], _steps(params), **options, amsgrad=False, maximize=False)


def _sgd(*lists: list[Tensor]) -> None:
    options = {"weight_decay": 0.1, "momentum": 0.5, "lr": 0.1, "dampening": 0.25}
    torch._fused_sgd_(*lists, **options, nesterov=False, maximize=False, is_first_step=False)


def _unscale(grads: list[Tensor]) -> Tensor:
    found_inf = torch.zeros(1, device="cuda")
    grads[-1][-1] = torch.inf
    torch._amp_foreach_non_finite_check_and_unscale_(grads, found_inf, torch.full((1,), 0.5, device="cuda"))
    return found_inf


def _on_jagged(
    call: Callable[[Tensor], object], *widths: tuple[int, ...], dtype: torch.dtype = torch.float32
) -> Witness:
    def witness() -> Iterator[object]:
        for lengths in _LENGTHS:
            for width in widths or ((1,), (2,), (7,), (32,), (33,), (64,), (130,)):
                parts = [torch.randn(length, *width) for length in lengths]
                yield call(torch.nested.nested_tensor(parts, layout=torch.jagged, device="cuda", dtype=dtype))

    return witness


def _unpadded(x: Tensor) -> Tensor:
    return torch.ops.aten._padded_dense_to_jagged_forward(x.to_padded_tensor(0), [x.offsets()], len(x.values()))


def _attended(x: Tensor) -> list[Tensor]:
    if min(map(len, x.unbind())) == 0:  # the fused kernels take no empty sequence
        return []
    heads = x.transpose(1, 2)
    return [scaled_dot_product_attention(heads, heads, heads, is_causal=causal).values() for causal in (False, True)]


_FOREACH = "multi_tensor_apply_kernel"

TARGETS = [
    Target("foreach.neg", "float32", _FOREACH, _on_lists(1, torch._foreach_neg)),
    Target("foreach.sqrt", "float16", _FOREACH, _on_lists(1, torch._foreach_sqrt_, torch.float16)),
    Target("foreach.add", "float32", _FOREACH, _on_lists(2, torch._foreach_add)),
    Target("foreach.mul", "bfloat16", _FOREACH, _on_lists(1, lambda x: torch._foreach_mul_(x, 3), torch.bfloat16)),
    Target("foreach.div", "float64", _FOREACH, _on_lists(1, _divided, torch.float64)),
    Target("foreach.addcmul", "float32", _FOREACH, _on_lists(3, torch._foreach_addcmul_)),
    Target("foreach.lerp", "float32", _FOREACH, _on_lists(3, torch._foreach_lerp)),
    Target("foreach.copy", "float16", _FOREACH, _on_lists(2, torch._foreach_copy_, torch.float16)),
    Target("foreach.norm", "float32", _FOREACH, _on_lists(1, torch._foreach_norm)),
    Target("foreach.norm", "float32", "lpnorm_cleanup", _on_lists(1, torch._foreach_norm)),
    Target("foreach.max", "float32", _FOREACH, _on_lists(1, torch._foreach_max)),
    Target("fused.adam", "float32", _FOREACH, _on_lists(4, _adam)),
    Target("fused.sgd", "float32", _FOREACH, _on_lists(3, _sgd)),
    Target("amp.unscale", "float32", _FOREACH, _on_lists(1, _unscale)),
    Target("jagged.to_padded_tensor", "float32", "jagged_dense", _on_jagged(lambda x: x.to_padded_tensor(-1))),
    Target("jagged.padded_dense_to_jagged", "float32", "jagged_output_kernel", _on_jagged(_unpadded)),
    Target("jagged.softmax", "float32", "softmax_warp", _on_jagged(lambda x: x.softmax(2).values(), (7,), (8,))),
    Target("jagged.scaled_dot_product_attention", "float32", "fmha_cutlassF", _on_jagged(_attended, (2, 8), (1, 64))),
    Target(
        "jagged.scaled_dot_product_attention",
        "float16",
        "flash_fwd_kernel",
        _on_jagged(_attended, (2, 8), (1, 24), dtype=torch.float16),
    ),
]  # fmt: skip
