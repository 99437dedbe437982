"""Says which of a model's parameters a tensor is, or belongs to as its gradient or its optimizer's state."""

import gc
from collections.abc import Sequence
from typing import Any

import torch

from opdb.watching.copies import dense_of, tensors_in


def _owns(parameter: torch.Tensor, state: Any, wanted: set[int]) -> bool:
    """Whether the parameter, its gradient or its optimizer `state` is among the tensors whose ids are `wanted`."""
    return any(id(dense_of(each)) in wanted for each in tensors_in([parameter, parameter.grad, state]))


def _name_in_a_model(wanted: set[int]) -> str | None:
    """Search all live modules for the parameter, which is slow, and return its name in the outermost one."""
    modules = (each for each in gc.get_objects() if issubclass(type(each), torch.nn.Module))
    built = (each for each in modules if "_modules" in vars(each))
    names = (name for module in built for name, each in module.named_parameters() if _owns(each, None, wanted))
    return max(names, key=lambda name: name.count("."), default=None)


def parameter_name(tensors: Sequence[torch.Tensor], optimizer: torch.optim.Optimizer | None) -> str | None:
    """Return a name such as "decoder.weight", or else the place in the optimizer, or None if there is no parameter."""
    wanted = {id(dense_of(each)) for each in tensors}
    for number, group in enumerate(optimizer.param_groups if optimizer else ()):
        for position, parameter in enumerate(group["params"]):
            if optimizer and _owns(parameter, optimizer.state.get(parameter), wanted):
                given = group["param_names"][position] if "param_names" in group else None
                return given or _name_in_a_model({id(dense_of(parameter))}) or f"{position} of group {number}"
    return _name_in_a_model(wanted) if wanted else None
