"""A call whose Python numbers reach the graph as 0-dim tensors, as a learning rate does that changes at each step.

`as_tensors` runs before the graph, and one of the two `call_with_` functions in it. Standalone scripts get a copy of
them.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from opdb.tensors.arguments import replaced


class Number(NamedTuple):
    """Stands for a Python number."""

    tensor: torch.Tensor  # 0-dim, on the CPU


def as_number(value: Any) -> Any:
    """Return a `Number` for an int or a float, in the default dtype if that holds it exactly. A flag stays as it is."""
    if isinstance(value, bool):
        return value
    tensor = torch.tensor(value)
    return Number(tensor if tensor.item() == value else torch.tensor(value, dtype=torch.float64))


def as_tensors(args: Any, kwargs: Any, keys: Collection[int | str]) -> Any:
    """Return the graph's inputs: the arguments, with a `Number` for each number at these positions and keywords."""

    def converted(key: int | str, value: Any) -> Any:
        return replaced(value, (int, float), as_number) if key in keys else value

    return [converted(*each) for each in enumerate(args)], {key: converted(key, each) for key, each in kwargs.items()}


def call_with_tensors(function: Callable, inputs: Any) -> Any:
    args, kwargs = replaced(inputs, Number, lambda number: number.tensor)
    return function(*args, **kwargs)


def call_with_items(function: Callable, inputs: Any) -> Any:
    args, kwargs = replaced(inputs, Number, lambda number: number.tensor.item())
    return function(*args, **kwargs)
