"""Bugs of the compiler."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opdb.comparison.structure import map_tensors
from opdb.known.wrong_references import Reference, model
from opdb.model.types import Argument, Result


@model
def views_are_read_after_the_write(right: Reference, *args: Argument, **kwargs: Argument) -> Result:
    """The `compile` check adds 1 to the integers that the float32 operands are views of, and the op sees that."""
    integers = torch.int16 if "operands=view-of-narrower" in right.tags else torch.int64

    def written(tensor: Tensor) -> Tensor:
        return (tensor.float().view(integers) + 1).view(torch.float32).to(tensor.dtype)

    is_list_of_tensors = (isinstance(each, list) and isinstance(each[0], Tensor) for each in args)
    late = [
        map_tensors(written, each) if is_read else each for each, is_read in zip(args, is_list_of_tensors, strict=True)
    ]
    return right(*late, **kwargs)


@model
def outputs_are_computed_after_the_writes(right: Reference, run: Any, inputs: Any, held: Any) -> Result:
    """For a watched graph, which `run` runs. The first run writes its inputs, and the second only copies of them."""
    right(run, inputs, held)
    return right(run, *map_tensors(torch.clone, [inputs, held]))


class _WithoutAlpha(TorchFunctionMode):
    """Drops `alpha` from the calls of the functions with these names, if their second operand has this type."""

    def __init__(self, names: tuple[str, ...], operand: type) -> None:
        super().__init__()
        self._names, self._operand = names, operand

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_hit = getattr(func, "__name__", "").strip("_") in self._names and isinstance(args[-1], self._operand)
        return func(*args, **{key: value for key, value in (kwargs or {}).items() if not (is_hit and key == "alpha")})


@model
def graph_drops_alpha_of_a_float(right: Reference, *args: Argument) -> Result:
    with _WithoutAlpha(("add", "sub"), float):
        return right(*args)


@model
def graph_drops_alpha_of_foreach_sub(right: Reference, *args: Argument) -> Result:
    with _WithoutAlpha(("foreach_sub",), list):
        return right(*args)
