"""Which weights a call of attention has dropped. Its result doesn't say, but calls with the same random numbers do."""

from typing import Any

import torch

from opdb.comparison.structure import components_of
from opdb.runtime import torch_private
from opdb.runtime.errors import Unchecked

_MOST_CALLS = 32


def kept_weights(
    random_state: torch.Tensor, operands: tuple[Any, Any, Any], dtype: torch.dtype, **options: Any
) -> list[torch.Tensor]:
    """For each component, as [heads, queries, keys]. `random_state` is the CPU generator's from before the call.

    With equal scores, and values that are rows of an identity matrix, the result is as many columns of the weights.
    """
    query, key, value = (
        torch_private.with_values(each, torch.zeros_like(torch_private.jagged_parts(each).values, dtype=dtype))
        for each in operands
    )
    components = components_of(value, check_cache=False)
    width, longest = components[0].shape[-1], max(each.shape[-2] for each in components)
    if longest > width * _MOST_CALLS:
        raise Unchecked("too large")
    columns, after = [], torch.get_rng_state()
    try:
        for first in range(0, longest, width):
            for each in components:
                each.zero_()[..., first : first + width, :].diagonal(0, -2, -1).fill_(1)
            torch.set_rng_state(random_state)
            result = torch.nn.functional.scaled_dot_product_attention(query, key, value, **options)
            columns.append(components_of(result, check_cache=False))
    finally:
        torch.set_rng_state(after)
    return [torch.cat(own, -1)[..., : each.shape[-2]] != 0 for each, *own in zip(components, *columns, strict=True)]
