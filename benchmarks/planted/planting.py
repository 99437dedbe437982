"""Puts a faulty kernel in the place of one of PyTorch's. A planted process stays planted."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch
from torch.nested._internal import ops as jagged_ops

Kernel = Callable[..., Any]

_libraries: list[torch.library.Library] = []  # a registration lasts as long as its library


@dataclass(frozen=True)
class Bug:
    name: str
    op: str  # the database's op that should catch it
    kind: str
    plant: Callable[[], None]
    witness: Callable[[], Any]  # plain torch whose result the bug changes
    checks: tuple[str, ...] = ()  # those to run, if it takes others than the eager ones


BUGS: list[Bug] = []


def _overload(name: str) -> Any:
    return reduce(getattr, (name if "." in name else f"{name}.default").split("."), torch.ops.aten)


def _under_dispatcher(name: str, key: str, faulty: Kernel) -> None:
    original = torch.library.get_kernel(_overload(name), key)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        return faulty(partial(original.call_boxed, keys), *args, **kwargs)

    _libraries.append(torch.library.Library("aten", "IMPL"))
    _libraries[-1].impl(name, kernel, key, with_keyset=True)


def _in_jagged_table(name: str, faulty: Kernel) -> None:
    overload = _overload(name)
    original = jagged_ops.JAGGED_OPS_TABLE.get(overload)

    def fallback(*args: Any, **kwargs: Any) -> Any:
        operands = sum(isinstance(arg, torch.Tensor) for arg in args)
        pointwise = jagged_ops.jagged_unary_pointwise if operands == 1 else jagged_ops.jagged_binary_pointwise
        return pointwise(overload, *args, **kwargs)

    jagged_ops.JAGGED_OPS_TABLE[overload] = partial(faulty, original or fallback)


def bug(op: str, overload: str, kind: str, witness: Callable[[], Any], *, key: str = "CPU") -> Callable[[Kernel], None]:
    """Decorates a kernel that gets the correct one, then the overload's arguments. `key` can be "jagged"."""

    def add(faulty: Kernel) -> None:
        if key == "jagged":
            plant = partial(_in_jagged_table, overload, faulty)
        else:
            plant = partial(_under_dispatcher, overload, key, faulty)
        BUGS.append(Bug(faulty.__name__, op, kind, plant, witness))

    return add
