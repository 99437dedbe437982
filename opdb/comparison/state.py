"""An optimizer's state is matched by name, and only where both sides keep it."""

from collections.abc import Callable, Mapping
from typing import Any

import torch


def _is_by_name(result: Any) -> bool:
    """Each item is a parameter, and then its state as a dict."""
    rows = result if isinstance(result, list | tuple) else ()
    return bool(rows) and all(
        isinstance(row, list | tuple) and len(row) == 2 and isinstance(row[1], Mapping) for row in rows
    )


def _state(row: Any) -> dict[str, Any]:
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
    """Cuts either side's result down to what both have. None, unless `got` names its state."""
    if not _is_by_name(got) or not isinstance(ref, list) or len(got) != len(ref):
        return None
    names = [sorted(_state(ours).keys() & _state(theirs).keys()) for ours, theirs in zip(got, ref, strict=True)]
    return lambda result: [
        [row[0], {name: like_parameter(row[0], _state(row)[name]) for name in own}]
        for row, own in zip(result, names, strict=True)
    ]
