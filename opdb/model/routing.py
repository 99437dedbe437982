"""What keeps a foreach call off the fast route, besides the rules that all ops share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from opdb.runtime.dtypes import DTYPES

FAST, SLOW = "fast", "slow"


@dataclass
class KernelCall:
    """A foreach op as its kernel gets it: in the overload that torch chose, with conjugate views resolved."""

    operator: Any
    arguments: dict[str, Any]  # by the schema's names, defaults included
    per_tensor_op: str | None = None  # the first op that the kernel applied to a single tensor of its lists

    @property
    def lists(self) -> list[list[torch.Tensor]]:
        sequences = (value for value in self.arguments.values() if isinstance(value, list) and value)
        return [value for value in sequences if isinstance(value[0], torch.Tensor)]

    @property
    def route(self) -> str:
        return FAST if self.per_tensor_op is None else SLOW


@dataclass(frozen=True)
class Routing:
    """What an op adds to the rules that all share."""

    dtypes: tuple[str, ...] = tuple(DTYPES)  # those with a fast kernel; none has a result of another dtype
    orders: tuple[float, ...] = ()  # those of a norm's `ord` that have one
    converts: bool = False  # each list may have a dtype of its own
    reads_cpu_scalar: bool = False  # it takes a CPU tensor without dims for the number that it holds
    # Calls that only some releases or overloads have a fast kernel for. Either route is right.
    unsettled: Callable[[KernelCall], bool] | None = None


def has_zero_dim_factor(call: KernelCall) -> bool:
    first, *factors = call.lists
    return any(tensor.dim() for tensor in first) and any(not any(t.dim() for t in factor) for factor in factors)


def mixes_float32_with_half(call: KernelCall) -> bool:
    dtypes = {tensors[0].dtype for tensors in call.lists}
    return dtypes in ({torch.float32, torch.float16}, {torch.float32, torch.bfloat16})


def raises_scalar_to_integers(call: KernelCall) -> bool:
    first = call.lists[0][0]
    return not isinstance(call.arguments["self"], list) and not (first.is_floating_point() or first.is_complex())


def counts_nonzeros(call: KernelCall) -> bool:
    return bool(call.arguments["ord"] == 0)


def changes_memory_format(call: KernelCall) -> bool:
    return call.arguments["memory_format"] not in (None, torch.preserve_format)
