"""Bugs of the compiler."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opdb.comparison.structure import map_tensors
from opdb.known.wrong_references import Reference, model
from opdb.model.types import Argument, Result
from opdb.tensors.arguments import found_in


def _written(right: Reference, tensor: Tensor) -> Tensor:
    """Return a float32 operand as it is once the `compile` check has written to the base that it is a view of."""
    if "operands=view" in right.tags:
        return tensor * 2
    by_view = {"narrower": torch.int16, "bits": torch.int32, "wider": torch.int64}
    [integers] = (dtype for view, dtype in by_view.items() if f"operands=view-of-{view}" in right.tags)
    return (
        (tensor.float().flatten().contiguous().view(integers) + 1).view(torch.float32).to(tensor.dtype).view_as(tensor)
    )


@model
def result_misses_the_undoing(right: Reference, *args: Argument, **kwargs: Argument) -> Result:
    """The check undoes the graph's write afterwards, which a view would follow."""
    for operand in (each for each in found_in(args, Tensor) if each.is_floating_point()):
        operand.copy_(_written(right, operand))
    return right(*args, **kwargs)


@model
def views_are_read_after_the_write(right: Reference, *args: Argument, **kwargs: Argument) -> Result:
    written = partial(_written, right)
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
