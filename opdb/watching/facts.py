"""Cheap facts about a call's operands, which tell a new kind of call from a repeat. They are read at every call."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from opdb.model.tags import operand_tags
from opdb.runtime import torch_private
from opdb.runtime.dtypes import is_float8, is_inexact
from opdb.watching.copies import JaggedCopy, dense_of, lack_of_data, tensors_in


def _layout(tensor: torch.Tensor) -> Hashable:
    dense = dense_of(tensor)
    is_contiguous = dense.layout == torch.strided and not dense.is_nested and dense.is_contiguous()
    common = dense.dtype, dense.device, dense.dim(), is_contiguous, tensor.requires_grad
    if not torch_private.is_jagged(tensor):
        return common
    parts = torch_private.jagged_parts(tensor)
    return *common, parts.ragged_dim, parts.lengths is None, parts.max_length is None


def layouts(operands: Sequence[Any]) -> Hashable:
    """Return the dtypes, devices and memory layouts that occur in each operand."""
    return tuple(frozenset(map(_layout, tensors_in(each))) for each in operands)


def are_finite(tensors: Sequence[torch.Tensor]) -> list[bool]:
    """Return for each dense tensor whether it has no NaN or infinity. It reads each element once."""

    def digest(tensor: torch.Tensor) -> torch.Tensor:
        """Return a number that is finite if the tensor is. A sum is fastest, but would overflow in float16."""
        if tensor.dtype != torch.float16:
            return (tensor.float() if is_float8(tensor.dtype) else tensor).sum().abs()
        least, most = tensor.aminmax()
        return least / 2 + most / 2

    inexact = [each for each in tensors if is_inexact(each.dtype) and each.numel()]
    digests = [digest(each.detach()) for each in inexact]  # all are queued before a GPU is waited for
    wrong = {id(each) for each, number in zip(inexact, digests, strict=True) if not math.isfinite(number)}
    return [id(each) not in wrong for each in tensors]


def of_data(operands: Sequence[Any], *, reads_values: bool) -> Hashable:
    """Return a summary of the operands' data. A call with a new summary is checked, even if its line has been.

    The summary has the size of the largest operand within a factor of four, whether any operand holds a NaN or an
    infinity (if `reads_values`), and the tags of each jagged one, such as "holes" and "empty-component".
    """
    tensors = [each for each in tensors_in(operands) if lack_of_data(each) is None]
    jagged = (JaggedCopy.viewing(each).recipe for each in tensors if torch_private.is_jagged(each))
    dense = list(map(dense_of, tensors))
    size = max((each.numel() for each in dense), default=0).bit_length() // 2
    return size, not reads_values or all(are_finite(dense)), *(frozenset(operand_tags(each)) for each in jagged)
