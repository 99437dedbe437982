"""Masks for the test that an infinite output gradient in one sequence doesn't reach the gradients of the others.

Inside that sequence a kernel may skip what it masks, or multiply it by zero, and 0 * inf is NaN. So the gradients of
that sequence are undefined, and so are those of the operands that all sequences share, such as a weight.
"""

from collections.abc import Sequence
from typing import Any

import torch

from opdb.comparison.structure import each_result, map_tensors
from opdb.model.recipes import OneSequence
from opdb.model.types import Result


def _mask(value: torch.Tensor | Sequence[torch.Tensor], rows: range | None) -> Result:
    """Return a mask like `value` that is true in `rows`, or everywhere if that is None.

    For a list of components, `rows` counts components.
    """
    if not isinstance(value, torch.Tensor):
        return [_mask(each, None if rows is None or index in rows else range(0)) for index, each in enumerate(value)]
    mask = torch.full_like(value, rows is None, dtype=torch.bool)
    if rows:
        mask[rows.start : rows.stop] = True
    return mask


def in_results(ref: Result, rows: Sequence[range]) -> Result:
    """Return masks like the results `ref`, true where the output gradient is infinite. `rows` has a range for each."""
    return [_mask(result, own) for result, own in zip(each_result(ref), rows, strict=True)]


def in_gradients(gradients: Sequence[Any], arguments: Sequence[int | str], sequence: OneSequence) -> Result:
    """Return masks like the gradients of these arguments, true where the infinity is allowed to spread."""
    return [_mask(own, sequence.arguments.get(name)) for own, name in zip(gradients, arguments, strict=True)]


def as_undefined(gradients: Result, masks: Result) -> Result:
    """Return the reference's gradients with NaN, which accepts any value, wherever the masks are true.

    An infinity is kept, so that a kernel which turns it into a finite number still fails.
    """
    return map_tensors(lambda own, mask: own.masked_fill(mask & ~own.isinf(), torch.nan), gradients, masks)
