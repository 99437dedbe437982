"""An infinite output gradient in one sequence, which must not reach the gradients of the others.

Inside that sequence a kernel may multiply what it masks by zero, which gives NaN, or skip it. So its gradients are
undefined, and so are those of the operands that all sequences share, such as a weight.
"""

from collections.abc import Sequence
from typing import Any

import torch

from opdb.comparison.structure import each_result, map_tensors
from opdb.model.recipes import OneSequence
from opdb.model.types import Result


def _mask(value: torch.Tensor | Sequence[torch.Tensor], rows: range | None) -> Result:
    """For a dense tensor or a list of components: true in these rows or components, and without any, everywhere."""
    if not isinstance(value, torch.Tensor):
        return [_mask(each, None if rows is None or index in rows else range(0)) for index, each in enumerate(value)]
    mask = torch.full_like(value, rows is None, dtype=torch.bool)
    if rows:
        mask[rows.start : rows.stop] = True
    return mask


def in_results(ref: Result, rows: Sequence[range]) -> Result:
    """Masks like the reference's results, true where the output gradient is infinite. `rows` has a range for each."""
    return [_mask(result, own) for result, own in zip(each_result(ref), rows, strict=True)]


def in_gradients(gradients: Sequence[Any], arguments: Sequence[int | str], sequence: OneSequence) -> Result:
    """Masks like the gradients of these arguments, true where the infinity may spread to."""
    return [_mask(own, sequence.arguments.get(name)) for own, name in zip(gradients, arguments, strict=True)]


def as_undefined(gradients: Result, masks: Result) -> Result:
    """The reference's gradients with NaN under the masks. An infinity stays, so that no kernel may swallow it."""
    return map_tensors(lambda own, mask: own.masked_fill(mask & ~own.isinf(), torch.nan), gradients, masks)
