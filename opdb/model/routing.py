"""Each foreach op's own conditions for the fast route. `opdb.checks.routes` has the conditions that all share.

On the fast route, one kernel handles the whole list. The slow route calls a dense op on each tensor. The functions at
the end of this module are values for `Routing.unsettled`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from opdb.runtime.dtypes import DTYPES

FAST, SLOW = "fast", "slow"


@dataclass
class KernelCall:
    """A foreach call as its kernel gets it: in the overload that torch chose, with conjugate views resolved."""

    operator: Any
    arguments: dict[str, Any]  # by the schema's names, defaults included
    per_tensor_op: str | None = None  # the first op that the kernel applied to a single tensor of its lists

    @property
    def lists(self) -> list[list[torch.Tensor]]:
        """The arguments that are lists of tensors, in order."""
        sequences = (value for value in self.arguments.values() if isinstance(value, list) and value)
        return [value for value in sequences if isinstance(value[0], torch.Tensor)]

    @property
    def route(self) -> str:
        return FAST if self.per_tensor_op is None else SLOW


@dataclass(frozen=True)
class Routing:
    """One op's conditions for the fast route, beyond those that all foreach ops share."""

    dtypes: tuple[str, ...] = tuple(DTYPES)  # the dtypes with a fast kernel, which never promotes its result
    orders: tuple[float, ...] = ()  # the values of a norm's `ord` that have a fast kernel
    converts: bool = False  # each list may have a dtype of its own
    reads_cpu_scalar: bool = False  # the fast kernel accepts a 0-dim CPU tensor as its scalar
    # Returns true for a call that only some releases or overloads have a fast kernel for. Either route is then right.
    unsettled: Callable[[KernelCall], bool] | None = None


def has_zero_dim_factor(call: KernelCall) -> bool:
    """Return whether a later list has only 0-dim tensors, which are broadcast over those of the first."""
    first, *factors = call.lists
    return any(tensor.dim() for tensor in first) and any(not any(t.dim() for t in factor) for factor in factors)


def mixes_float32_with_half(call: KernelCall) -> bool:
    dtypes = {tensors[0].dtype for tensors in call.lists}
    return dtypes in ({torch.float32, torch.float16}, {torch.float32, torch.bfloat16})


def raises_scalar_to_integers(call: KernelCall) -> bool:
    """Return whether the call is `pow(scalar, tensors)` with integer or boolean tensors."""
    first = call.lists[0][0]
    return not isinstance(call.arguments["self"], list) and not (first.is_floating_point() or first.is_complex())


def counts_nonzeros(call: KernelCall) -> bool:
    return bool(call.arguments["ord"] == 0)


def changes_memory_format(call: KernelCall) -> bool:
    return call.arguments["memory_format"] not in (None, torch.preserve_format)
