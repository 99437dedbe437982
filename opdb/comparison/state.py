"""Matches the state of a user's optimizer with its reference's, by name.

Two implementations needn't keep the same state, so only the entries that both have are compared.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch


def _is_by_name(result: Any) -> bool:
    """Whether `result` is a list of pairs, each with a parameter and a dict of its state."""
    rows = result if isinstance(result, list | tuple) else ()
    return bool(rows) and all(
        isinstance(row, list | tuple) and len(row) == 2 and isinstance(row[1], Mapping) for row in rows
    )


def _state(row: Any) -> dict[str, Any]:
    """Return the tensors and numbers of one parameter's state, by name. `row` has the parameter and then its state."""
    state = row[1] if isinstance(row[-1], Mapping) else dict(zip(getattr(row, "names", ()), row[1:], strict=False))
    return {str(name): value for name, value in state.items() if isinstance(value, torch.Tensor | int | float)}


def like_parameter(param: torch.Tensor, value: Any) -> torch.Tensor:
    """Return a state entry in its parameter's dtype, device and shape, since those are each implementation's choice."""
    tensor = torch.as_tensor(value).detach().to(param.device)
    if tensor.dim() == 0 and param.dim():
        return tensor.to(torch.float32)
    tensor = tensor.reshape(param.shape) if tensor.numel() == param.numel() else tensor
    return tensor.to(param.dtype) if tensor.is_complex() == param.is_complex() else tensor


def common_state(got: Any, ref: Any) -> Callable[[Any], Any] | None:
    """Return a function that reduces either result to its parameters and the state entries that both results have.

    Return None unless `got` gives its state by name, and has as many parameters as `ref`.
    """
    if not _is_by_name(got) or not isinstance(ref, list) or len(got) != len(ref):
        return None
    names = [sorted(_state(ours).keys() & _state(theirs).keys()) for ours, theirs in zip(got, ref, strict=True)]
    return lambda result: [
        [row[0], {name: like_parameter(row[0], _state(row)[name]) for name in own}]
        for row, own in zip(result, names, strict=True)
    ]
