"""Finds and replaces the tensors in a call's arguments or results, however deeply they are nested.

Standalone scripts get a copy of these functions, and Dynamo traces them, so they use only plain Python and torch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch


def replaced(value: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """Return a copy of nested lists, tuples and dicts, with `change(item)` in place of each item of the type `kind`."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, dict):
        return {name: replaced(item, kind, change) for name, item in value.items()}
    if isinstance(value, list):
        return [replaced(item, kind, change) for item in value]
    if not isinstance(value, tuple) or isinstance(value, torch.Size):
        return value
    items = [replaced(item, kind, change) for item in value]
    return type(value)(*items) if hasattr(value, "_make") else tuple(items)


def found_in(value: Any, kind: Any) -> list[Any]:
    """Return the items of the type `kind` in nested lists, tuples and dicts."""
    if isinstance(value, kind):
        return [value]
    items = list(value.values()) if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else []
    return [each for item in items for each in found_in(item, kind)]


class TensorAt(NamedTuple):
    """Stands for a tensor that `without_tensors` has taken out."""

    position: int


def without_tensors(value: Any) -> tuple[Any, list[torch.Tensor]]:
    """Return `value` with a `TensorAt` in place of each tensor, and those tensors, each of them once."""
    tensors = {id(each): each for each in found_in(value, torch.Tensor)}
    positions = {key: position for position, key in enumerate(tensors)}
    return replaced(value, torch.Tensor, lambda each: TensorAt(positions[id(each)])), list(tensors.values())


def with_tensors(outline: Any, tensors: Any) -> Any:
    """Put `tensors` into the places that `without_tensors` has left."""
    return replaced(outline, TensorAt, lambda place: tensors[place.position])
