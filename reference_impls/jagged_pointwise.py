"""Pointwise ops on jagged tensors: the dense op on each component."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from reference_impls.components import Components


def broadcast_part(operand: Any, index: int, jagged: Components) -> Any:
    """What component `index` of a jagged tensor meets of another operand."""
    if isinstance(operand, Components):
        if operand.lengths != jagged.lengths or operand.ndim - operand.ragged_dim != jagged.ndim - jagged.ragged_dim:
            raise ValueError("the operands are not ragged alike")
        return operand[index]
    if not isinstance(operand, Tensor) or operand.dim() == 0:
        return operand
    ragged_from_end = jagged.ragged_dim - jagged.ndim
    if operand.dim() > jagged.ndim or (operand.dim() >= -ragged_from_end and operand.shape[ragged_from_end] != 1):
        raise ValueError("only a size of 1 broadcasts over the ragged dim")
    if operand.dim() < jagged.ndim:
        return operand
    return operand.expand(len(jagged), *operand.shape[1:])[index]


def pointwise(function: Callable[..., Any]) -> Callable[..., Any]:
    """Turn a pointwise function of dense tensors into the reference of a jagged op.

    The reference takes any mix of `Components`, dense tensors and scalars, with at least one `Components`. Dense
    tensors broadcast as they would against the jagged tensor. It returns `Components`, or a tuple of them.

    Args:
        function: The function to call for each component.

    Example:
        >>> per_component(torch.mul)(Components([torch.ones(1), torch.ones(2)]), 3)
        [tensor([3.]), tensor([3., 3.])]
    """

    def over_components(*args: Any, **kwargs: Any) -> Any:
        jagged = next(each for each in (*args, *kwargs.values()) if isinstance(each, Components))
        rows = zip(*[_parts(arg, jagged) for arg in args], strict=True)
        keywords: list[dict[str, Any]] = [{} for _ in jagged]
        for name, arg in kwargs.items():
            for own, part in zip(keywords, _parts(arg, jagged), strict=True):
                own[name] = part
        results = [function(*row, **own) for row, own in zip(rows, keywords, strict=True)]
        if isinstance(results[0], tuple):
            return tuple(jagged.like(output) for output in zip(*results, strict=True))
        return jagged.like(results)

    return over_components


def _parts(operand: Any, jagged: Components) -> list[Any]:
    if operand is jagged:
        return jagged
    first = broadcast_part(operand, 0, jagged)  # which refuses an operand that doesn't fit
    if isinstance(operand, Components):
        return operand
    return [first] * len(jagged) if first is operand else list(operand.expand(len(jagged), *first.shape).unbind())
