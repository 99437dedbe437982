"""What it means to compute a result in place."""

from typing import Any

import torch
from torch import Tensor


def store(targets: Any, results: Any) -> Any:
    """Write results into their targets, which can neither grow nor take a dtype of a higher category."""
    if not isinstance(targets, Tensor):
        for target, result in zip(targets, results, strict=True):
            store(target, result)
        return targets
    if results.shape != targets.shape or not torch.can_cast(results.dtype, targets.dtype):
        raise RuntimeError(f"a {results.dtype} {results.shape} doesn't fit in a {targets.dtype} {targets.shape}")
    return targets.copy_(results)
