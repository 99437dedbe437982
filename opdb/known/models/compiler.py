"""Bugs of the compiler."""

import torch
from torch import Tensor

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
