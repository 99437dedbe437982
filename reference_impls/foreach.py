"""The foreach ops: the dense op, applied to one list element at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Any]


def each(function: Function) -> Function:
    """Turn a function of tensors into a function of tensor lists, as the reference of a foreach op has to be.

    Positional arguments that are lists are taken element by element, and need the same length, which can't be 0.
    All other arguments go to every call.

    Args:
        function: The function to call for each position in the lists.

    Example:
        >>> per_tensor(torch.add)([torch.ones(1), torch.zeros(2)], 10)
        [tensor([11.]), tensor([10., 10.])]
    """

    def over_lists(*args: Any, **kwargs: Any) -> list[Tensor]:
        counts = {len(arg) for arg in args if isinstance(arg, list)}
        if len(counts) != 1 or 0 in counts:
            raise ValueError(f"the lists need one length, and not 0: {sorted(counts)}")
        [count] = counts
        columns = [arg if isinstance(arg, list) else [arg] * count for arg in args]
        return [function(*row, **kwargs) for row in zip(*columns, strict=True)]

    return over_lists


def each_with_value(function: Function) -> Function:
    """For addcmul and addcdiv, whose factor is a scalar, a list of them, or a tensor that holds such a list."""
    over_lists = each(lambda tensor, first, second, value: function(tensor, first, second, value=value))

    def with_value(tensors: Sequence[Tensor], first: Any, second: Any, value: Any = 1) -> list[Tensor]:
        if isinstance(value, Tensor):
            if value.dim() != 1:
                raise ValueError("a tensor of scalars has one dim")
            value = value.tolist()
        return over_lists(tensors, first, second, value)

    return with_value


def scaled_last(combine: Function, headroom: int = 1) -> Function:
    """addcmul or addcdiv as `tensor + value * combine(first, second)`, with half precision worked on in float32.

    With a `headroom`, a power of two, it works on numbers that are so many times smaller. Then a step may pass the
    largest float, as one inside a fused multiply-add may.
    """

    def times(factor: float, tensor: Tensor) -> Tensor:
        """Part by part, since a complex product would make NaN of an infinity."""
        return torch.complex(tensor.real * factor, tensor.imag * factor) if tensor.is_complex() else tensor * factor

    def dense(tensor: Tensor, first: Tensor, second: Tensor, value: Any) -> Tensor:
        working = torch.promote_types(tensor.dtype, torch.float32)
        combined = combine(times(1 / headroom, first.to(working)), second.to(working))
        total = torch.add(times(1 / headroom, tensor.to(working)), combined, alpha=value * 1)  # alpha takes no bool
        return times(headroom, total).to(tensor.dtype)

    return each_with_value(dense)


def norm(tensor: Tensor, ord: float = 2, dtype: torch.dtype | None = None) -> Tensor:
    return torch.linalg.vector_norm(tensor, ord, dtype=dtype)


def powsum(tensor: Tensor, ord: float = 2, dtype: torch.dtype | None = None) -> Tensor:
    """A norm without its root."""
    tensor = tensor.to(dtype or tensor.dtype)
    if not (tensor.is_floating_point() or tensor.is_complex()):
        raise RuntimeError(f"powsum is not implemented for {tensor.dtype}")
    working = torch.promote_types(tensor.dtype, torch.float32)
    return tensor.to(working).abs().pow(ord).sum().to(tensor.dtype.to_real())


def copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return target.clone().copy_(source)


def zero(tensor: Tensor) -> Tensor:
    return tensor.clone().zero_()
