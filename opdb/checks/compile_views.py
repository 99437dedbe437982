"""A call on views that the graph makes, of tensors that it goes on to write.

`as_bases` runs before the graph, `call_on_views` in it, and `with_writes_undone` after it. The three together do what
the plain call does, so the usual reference serves. Standalone scripts get a copy of them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from opdb.runtime.torch_private import is_jagged, jagged_parts
from opdb.tensors.arguments import found_in, replaced


class Base(NamedTuple):
    """Stands for a floating-point tensor that is a view of `tensor`."""

    tensor: torch.Tensor  # integers with the same bits, or the same floats with one more dim
    dtype: torch.dtype  # of the view
    structure: tuple  # for the buffer of a jagged tensor, the constructor's other arguments


def as_base(tensor: torch.Tensor, width: float | None) -> Any:
    """Return a `Base` for a dense tensor of floats, and any other tensor as it is.

    The base's integers are `width` times as wide as the floats, or just as wide where the tensor's shape allows no
    other view. With None, the base keeps the dtype.
    """
    if tensor.is_nested or not tensor.is_floating_point():
        return tensor
    if width is None:
        return Base(tensor.unsqueeze(0), tensor.dtype, ())
    size = int(tensor.element_size() * width)
    fits = tensor.dim() > 0 and tensor.is_contiguous() and tensor.stride(-1) == 1 and 1 <= size <= 8
    if not fits or (width > 1 and tensor.shape[-1] % 2 == 1):
        size = tensor.element_size()
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[size]
    return Base(tensor.view(integers), tensor.dtype, ())


def as_view(base: Base) -> torch.Tensor:
    view = base.tensor[0] if base.tensor.dtype == base.dtype else base.tensor.view(base.dtype)
    return torch.nested.nested_tensor_from_jagged(view, *base.structure) if base.structure else view


def as_bases(args: Any, kwargs: Any, width: float | None) -> Any:
    """Return the graph's inputs: the arguments with a `Base` for each tensor of floats, in the same memory."""

    def base_of(tensor: torch.Tensor) -> Any:
        values, *structure = jagged_parts(tensor) if is_jagged(tensor) else [tensor]
        is_odd = width == 2 and values.storage_offset() % 2 == 1
        base = as_base(values, 1 if is_odd else width)
        return Base(base.tensor.detach(), base.dtype, tuple(structure)) if isinstance(base, Base) else tensor

    return (*replaced([args, kwargs], torch.Tensor, base_of), width)


def write_to(bases: list[Base], step: int) -> None:
    """Change every element of the bases. A `step` of -1 exactly undoes one of 1."""
    tensors = [each.tensor for each in bases]
    if tensors and tensors[0].is_floating_point():
        torch._foreach_mul_(tensors, 2.0**step)
    elif tensors:
        torch._foreach_add_(tensors, step)


def call_on_views(function: Callable, inputs: Any) -> Any:
    """Call the op on views of the bases, write to the bases, and return views of the op's results."""
    args, kwargs, width = inputs
    result = function(*replaced(args, Base, as_view), **replaced(kwargs, Base, as_view))
    write_to(found_in([args, kwargs], Base), 1)
    return replaced(result, torch.Tensor, lambda each: as_base(each, width))


def with_writes_undone(inputs: Any, result: Any) -> Any:
    """Undo the graph's write to the bases, and return the op's results. A write that was lost leaves them changed."""
    write_to(found_in(inputs, Base), -1)
    return replaced(result, Base, as_view)
