"""Planted bugs in the jagged ops."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nested._internal.nested_tensor import NestedTensor
from torch.nested._internal.ops import extract_kwargs

from benchmarks.planted import planting
from benchmarks.planted.planting import Kernel

bug = partial(planting.bug, key="jagged")


def jagged(*lengths: int, width: int = 2, dtype: torch.dtype = torch.float32, grad: bool = False) -> Any:
    parts = [torch.arange(1.0, length * width + 1).view(length, width).to(dtype) for length in lengths]
    return torch.nested.nested_tensor(parts, layout=torch.jagged, requires_grad=grad)


def with_holes() -> Any:
    values = torch.arange(24.0).view(6, 2, 2)
    return torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 3, 6]), torch.tensor([2, 1]))


def like(x: Any, values: Tensor | None = None, **changes: Any) -> Any:
    return NestedTensor(x._values if values is None else values, **extract_kwargs(x) | changes)


def is_ragged(x: Any, dims: Any) -> bool:
    dims = [dims] if isinstance(dims, int) else dims or []
    return [dim % x.dim() for dim in dims] == [1] and x._ragged_idx == 1 and x._lengths is None


def rows_from(x: Any, position: int) -> Tensor:
    """Marks the buffer's rows that are at least so far into their component."""
    mask = torch.zeros(len(x._values), dtype=torch.bool)
    for start, end in zip(x._offsets[:-1], x._offsets[1:], strict=True):
        mask[start + position : end] = True
    return mask.view(-1, *[1] * (x._values.dim() - 1))


@bug("jagged.sum", "sum.dim_IntList", "dropped tail", lambda: jagged(1025, 1).sum(1))
def rows_past_1024_are_not_summed(correct: Kernel, x: Any, dims: Any, *args: Any, **kwargs: Any) -> Any:
    return correct(
        like(x, x._values.masked_fill(rows_from(x, 1024), 0)) if is_ragged(x, dims) else x, dims, *args, **kwargs
    )


@bug("jagged.softmax", "_softmax", "tile boundary", lambda: jagged(128, 1).softmax(1))
def tile_of_exactly_128_rows_loses_one(correct: Kernel, x: Any, dim: int, *args: Any) -> Any:
    result = correct(x, dim, *args)
    if is_ragged(x, dim) and x._offsets.diff().max() == 128:
        result._values.masked_fill_(rows_from(x, 127), 0)
    return result


@bug("jagged.relu", "relu", "dropped tail", lambda: (-jagged(2, width=33)).relu())
def columns_past_a_warp_are_copied(correct: Kernel, x: Any) -> Any:
    result = correct(x)
    if x._ragged_idx == 1 and x.dim() > 2:
        result._values[..., 32:] = x._values[..., 32:]
    return result


@bug("jagged.amax", "amax", "special value", lambda: (-jagged(2, 1)).amax(1))
def maximum_pads_with_zero(correct: Kernel, x: Any, dims: Any = (), *args: Any) -> Any:
    result = correct(x, dims, *args)
    if is_ragged(x, dims):
        short = x._offsets.diff() < x._offsets.diff().max()
        result[short] = torch.maximum(result[short], result.new_zeros(()))
    return result


@bug("jagged.sum", "sum.dim_IntList", "empty component", lambda: jagged(2, 0, 1).sum(1))
def empty_component_repeats_the_one_before(correct: Kernel, x: Any, dims: Any, *args: Any, **kwargs: Any) -> Any:
    result = correct(x, dims, *args, **kwargs)
    if is_ragged(x, dims):
        for index in (x._offsets.diff() == 0).nonzero().flatten().tolist():
            result[index] = result[max(index - 1, 0)]
    return result


@bug("jagged.mean", "mean.dim", "ignored length", lambda: jagged(3, 1).mean(1))
def mean_divides_by_the_longest(correct: Kernel, x: Any, dims: Any, *args: Any, **kwargs: Any) -> Any:
    result = correct(x, dims, *args, **kwargs)
    if not is_ragged(x, dims):
        return result
    lengths = x._offsets.diff().view(-1, *[1] * (result.dim() - 1))
    return (result * lengths / lengths.max()).to(result.dtype)


@bug("jagged.sum", "sum.dim_IntList", "low precision", lambda: jagged(600, dtype=torch.bfloat16).sum(1))
def running_sum_in_bfloat16(correct: Kernel, x: Any, dims: Any, *args: Any, **kwargs: Any) -> Any:
    result = correct(x, dims, *args, **kwargs)
    if is_ragged(x, dims) and result.dtype == x.dtype == torch.bfloat16:
        for index, (start, end) in enumerate(zip(x._offsets[:-1], x._offsets[1:], strict=True)):
            result[index] = sum(x._values[start:end])
    return result


@bug("jagged.softmax", "_softmax", "low precision", lambda: (jagged(2) * 100).softmax(2))
def softmax_keeps_its_maximum(correct: Kernel, x: Any, dim: int, *args: Any) -> Any:
    result = correct(x, dim, *args)
    if dim % x.dim() == x.dim() - 1 != x._ragged_idx and x.dtype == torch.float32:
        return like(result, x._values.exp() / x._values.exp().sum(-1, keepdim=True))
    return result


@bug("jagged.layer_norm", "native_layer_norm", "low precision", lambda: F.layer_norm(jagged(2) / 3 + 1e4, (2,)))
def variance_in_one_pass(correct: Kernel, x: Any, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    result, *statistics = correct(x, shape, weight, bias, eps)
    if x.dtype == torch.float32 and len(shape) == 1 and weight is None and bias is None:
        mean = x._values.mean(-1, keepdim=True)
        variance = (x._values.square().mean(-1, keepdim=True) - mean.square()).clamp_min(0)
        result = like(result, (x._values - mean) / (variance + eps).sqrt())
    return result, *statistics


@bug("jagged.layer_norm", "native_layer_norm", "ignored argument", lambda: F.layer_norm(jagged(2), (2,), eps=1.0))
def eps_is_ignored(correct: Kernel, x: Any, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    return correct(x, shape, weight, bias, 1e-5)


@bug(
    "jagged.linear",
    "linear",
    "ignored argument",
    lambda: F.linear(jagged(2).unsqueeze(2), torch.ones(1, 2), torch.ones(1)),
)
def bias_is_lost_beyond_three_dims(correct: Kernel, x: Any, weight: Tensor, bias: Any = None) -> Any:
    return correct(x, weight, bias if x.dim() <= 3 else None)


@bug(
    "jagged.to_padded_tensor",
    "to_padded_tensor",
    "ignored argument",
    lambda: jagged(2, 1, dtype=torch.int32).to_padded_tensor(7),
)
def integers_are_padded_with_zero(correct: Kernel, x: Any, padding: float, *args: Any) -> Any:
    return correct(x, padding if x.dtype.is_floating_point else 0.0, *args)


@bug(
    "jagged.index_put",
    "index_put_",
    "ignored argument",
    lambda: jagged(2, 1).index_put_([torch.tensor([0]), torch.tensor([0])], torch.ones(1, 2), True),
)
def accumulate_is_ignored(correct: Kernel, x: Any, indices: Any, values: Tensor, accumulate: bool = False) -> Any:
    return correct(x, indices, values)


@bug("jagged.cos", "cos", "hole is read", lambda: with_holes().cos())
def result_forgets_its_lengths(correct: Kernel, x: Any) -> Any:
    return like(correct(x), lengths=None)


@bug("jagged.contiguous", "clone", "hole is read", lambda: with_holes().contiguous())
def packing_ignores_the_offsets(correct: Kernel, x: Any, **kwargs: Any) -> Any:
    result = correct(x, **kwargs)
    if x._lengths is not None and result._lengths is None:
        result._values.copy_(x._values[: len(result._values)])
    return result


@bug("jagged.transpose", "transpose.int", "hole is read", lambda: with_holes().transpose(1, 2))
def transposing_drops_the_lengths(correct: Kernel, x: Any, *dims: int) -> Any:
    return like(correct(x, *dims), lengths=None)


@bug("jagged.chunk", "chunk", "stale length cache", lambda: [part._max_seqlen for part in jagged(3, 1).chunk(2, 0)])
def batch_chunks_keep_the_cache(correct: Kernel, x: Any, *args: Any) -> Any:
    return [like(part, _metadata_cache=x._metadata_cache) for part in correct(x, *args)]


@bug("jagged.sigmoid", "sigmoid", "stale length cache", lambda: jagged(3, 1).sigmoid()._max_seqlen)
def cached_lengths_are_swapped(correct: Kernel, x: Any) -> Any:
    names = {"min_seqlen": "max_seqlen", "max_seqlen": "min_seqlen"}
    return like(correct(x), _metadata_cache={names[name]: held for name, held in x._metadata_cache.items()})


def int32_offsets() -> Any:
    return torch.nested.nested_tensor_from_jagged(torch.ones(3, 2), torch.tensor([0, 2, 3], dtype=torch.int32))


@bug("jagged.prod", "prod.dim_int", "index dtype", lambda: (int32_offsets() * 2).prod(1))
def int32_offsets_are_misread(correct: Kernel, x: Any, dim: int, *args: Any, **kwargs: Any) -> Any:
    if x._offsets.dtype == torch.int32 and is_ragged(x, dim):
        x = like(x, offsets=x._offsets // 2 * 2)
    return correct(x, dim, *args, **kwargs)


@bug("jagged.mul", "mul.Tensor", "coinciding sizes", lambda: jagged(2, 1) * torch.tensor([1.0, 2.0]))
def vector_as_long_as_the_batch_scales_components(correct: Kernel, x: Any, other: Any) -> Any:
    is_vector = type(other) is Tensor and isinstance(x, NestedTensor) and other.shape == x.shape[:1]
    return correct(x, other.view(-1, *[1] * (x.dim() - 1)) if is_vector else other)


@bug("jagged.sub", "sub.Tensor", "operand order", lambda: torch.ones(2) - jagged(2, 1))
def dense_left_operand_is_moved_right(correct: Kernel, a: Any, b: Any, **kwargs: Any) -> Any:
    return correct(a, b, **kwargs) if isinstance(a, NestedTensor) else correct(b, a, **kwargs)


def written_through(view: Kernel) -> Any:
    x = jagged(2, 1)
    view(x).zero_()
    return x


@bug("jagged.unsqueeze", "unsqueeze", "aliasing", lambda: written_through(lambda x: x.unsqueeze(2)))
def view_is_a_copy(correct: Kernel, x: Any, dim: int) -> Any:
    result = correct(x, dim)
    return like(result, result._values.clone())


@bug("jagged.add", "add.Tensor", "missing error", lambda: jagged(2, 1) + jagged(1, 2))
def equal_row_counts_pass_for_equal_lengths(correct: Kernel, a: Any, b: Any, **kwargs: Any) -> Any:
    if isinstance(a, NestedTensor) and isinstance(b, NestedTensor) and a._values.shape == b._values.shape:
        b = like(a, b._values)
    return correct(a, b, **kwargs)


def linear_gradients(*, bias_only: bool = False) -> Any:
    weight, bias = torch.ones(2, 2, requires_grad=not bias_only), torch.ones(2, requires_grad=True)
    result = F.linear(jagged(2, 1), weight, bias).values()
    return torch.autograd.grad(result, [bias] if bias_only else [weight, bias], torch.arange(6.0).view(3, 2))


@bug("jagged.linear", "linear_backward", "wrong gradient", partial(linear_gradients, bias_only=True))
def bias_gradient_follows_the_weights_mask(correct: Kernel, x: Any, grad: Any, weight: Tensor, mask: Any) -> Any:
    *others, bias = correct(x, grad, weight, mask)
    return *others, bias if mask[1] or bias is None else torch.zeros_like(bias)


@bug("jagged.linear", "linear_backward", "wrong gradient", linear_gradients)
def square_weight_gradient_is_transposed(correct: Kernel, *args: Any) -> Any:
    x, weight, bias = correct(*args)
    return x, weight.t() if weight is not None and weight.shape == weight.shape[::-1] else weight, bias


def strided_gradient() -> Any:
    x = jagged(2, 1, grad=True)
    return torch.autograd.grad(F.silu(x), x, like(x, torch.arange(6.0).view(2, 3).t()))


@bug("jagged.silu", "silu_backward", "wrong gradient", strided_gradient)
def output_gradient_is_taken_as_contiguous(correct: Kernel, grad: Any, x: Any) -> Any:
    values = grad._values
    if 0 not in values.stride() and x._values.is_contiguous():
        grad = like(grad, values.as_strided(values.shape, x._values.stride()))
    return correct(grad, x)


def embedding_gradient() -> Any:
    weight = torch.ones(2, 1, requires_grad=True)
    indices = torch.nested.nested_tensor([torch.tensor([0, 1]), torch.tensor([1])], layout=torch.jagged)
    return torch.autograd.grad(F.embedding(indices, weight, padding_idx=0).values().sum(), weight)


@bug("jagged.embedding", "embedding_dense_backward", "wrong gradient", embedding_gradient)
def padding_row_gets_a_gradient(correct: Kernel, grad: Any, indices: Any, count: int, padding: int, scale: bool) -> Any:
    return correct(grad, indices, count, -1, scale)
