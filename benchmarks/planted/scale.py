"""Planted bugs that need the sizes or the values of a real training run."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.planted.corners import gradient
from benchmarks.planted.foreach import Tensors
from benchmarks.planted.jagged import is_ragged, jagged
from benchmarks.planted.planting import Kernel, bug
from opdb.checks.modes import with_racing_threads

COUNTED_BY_16_BITS = 65_536


def packed(values: Tensor, *offsets: int) -> Any:
    return torch.nested.nested_tensor_from_jagged(values, torch.tensor(offsets), max_seqlen=offsets[1])


def sum_of_a_million_tenths() -> Tensor:
    return packed(torch.full((10**6, 1), 0.1), 0, 10**6).sum(1)


@bug("jagged.sum", "sum.dim_IntList", "millions", sum_of_a_million_tenths, key="jagged")
def millions_of_rows_are_one_running_sum(correct: Kernel, x: Any, dims: Any, *args: Any, **kwargs: Any) -> Any:
    result = correct(x, dims, *args, **kwargs)
    if is_ragged(x, dims) and x.dtype == result.dtype == torch.float32 and len(x._values) > 100_000:
        rows = x._values[x._offsets[0] : x._offsets[1]].detach().numpy()
        result[0] = torch.from_numpy(rows.cumsum(0)[-1])
    return result


@bug(
    "foreach.norm",
    "_foreach_norm.Scalar",
    "squares overflow",
    lambda: torch._foreach_norm([torch.tensor([3e19])], torch.inf),
)
def the_infinity_norm_compares_squares(correct: Kernel, tensors: Tensors, ord: float = 2, **kwargs: Any) -> Tensors:
    results = correct(tensors, ord, **kwargs)
    if ord != torch.inf:
        return results
    return [each.masked_fill(each.square().isinf() & (each.dtype == torch.float32), torch.inf) for each in results]


def clipped_from_the_largest_floats() -> Tensor:
    param = torch.zeros(1)
    param.grad = torch.tensor([3e38])
    torch.nn.utils.clip_grad_norm_([param], 1.0, torch.inf)
    return param.grad


@bug("train.clip_grad_norm", "_foreach_mul_.Tensor", "squares overflow", clipped_from_the_largest_floats)
def a_subnormal_factor_is_flushed(correct: Kernel, tensors: Tensors, factor: Tensor) -> None:
    correct(tensors, factor * (factor.float() >= torch.finfo(torch.float32).tiny))


def padded_huge_batch() -> Tensor:
    count = COUNTED_BY_16_BITS + 1
    return packed(torch.ones(count, 1), *range(count + 1)).to_padded_tensor(0.0)[-1]


@bug("jagged.to_padded_tensor", "to_padded_tensor", "past 16 bits", padded_huge_batch, key="jagged")
def sequences_past_the_grid_stay_padding(correct: Kernel, x: Any, padding: float, *args: Any) -> Tensor:
    result = correct(x, padding, *args)
    if len(result) > COUNTED_BY_16_BITS:
        result[COUNTED_BY_16_BITS:] = padding
    return result


@bug("jagged.argmax", "argmax", "past 16 bits", lambda: jagged(COUNTED_BY_16_BITS + 5).argmax(1), key="jagged")
def the_row_index_has_16_bits(correct: Kernel, x: Any, *args: Any, **kwargs: Any) -> Any:
    result = correct(x, *args, **kwargs)
    return result % COUNTED_BY_16_BITS if not result.is_nested and result.dim() else result


@bug(
    "foreach.floor",
    "_foreach_floor",
    "past 16 bits",
    lambda: torch._foreach_floor([torch.tensor([0.5])] * (COUNTED_BY_16_BITS + 1))[-1],
)
def tensors_past_65536_are_copied(correct: Kernel, tensors: Tensors) -> Tensors:
    return [*correct(tensors[:COUNTED_BY_16_BITS]), *(each.clone() for each in tensors[COUNTED_BY_16_BITS:])]


def float16_bias_gradient() -> Any:
    x, weight = torch.ones_like(jagged(3000, dtype=torch.float16)), torch.ones(1, 2, dtype=torch.float16)
    return gradient(lambda bias: F.linear(x, weight, bias), torch.ones(1, dtype=torch.float16))[0]


@bug("jagged.linear", "linear_backward", "long half sum", float16_bias_gradient, key="jagged")
def the_bias_gradient_is_summed_in_float16(correct: Kernel, x: Any, grad: Any, *args: Any) -> Any:
    *others, bias = correct(x, grad, *args)
    if bias is not None and bias.dtype == torch.float16 and len(grad._values) > 2048:
        bias = sum(grad._values.reshape(-1, len(bias)))
    return *others, bias


def put_by_racing_threads() -> Any:
    places = torch.zeros(40_000, dtype=torch.long)
    return with_racing_threads(lambda: jagged(1).index_put((places, places), torch.ones(()), True), [])


@bug("jagged.index_put", "index_put", "colliding indices", put_by_racing_threads, key="jagged")
def threads_overwrite_each_others_sums(correct: Kernel, x: Any, indices: Any, values: Tensor, *args: Any) -> Any:
    """As if each thread added its share of the indices to the old values, and the last one to finish won."""
    threads, count = torch.get_num_threads(), len(indices[0])
    if threads == 1 or torch.are_deterministic_algorithms_enabled() or count < 32_768:
        return correct(x, indices, values, *args)
    share = slice(count // threads)
    return correct(x, [each[share] for each in indices], values[share] if values.dim() else values, *args)
