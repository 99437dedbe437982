"""The bugs of `training`, as they show in a watched program's single step, or in one of its routines.

A step's reference takes the optimizer's name, its parameters, gradients and states, and the group's options. It returns
the parameters and their state by name, as in "exp_avg of parameter 0". `reference_impls/routines.py` has the others.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opdb.known.models.training import LAST_FLOAT32_COUNT
from opdb.known.wrong_references import Reference, model
from opdb.model.types import Argument, Result

Tensors = Sequence[Tensor]


@model
def watched_step_is_nan_where_it_divides_by_zero(right: Reference, *args: Any, **scaling: Argument) -> Result:
    result = right(*args, **scaling)
    # The run for the true values is in float64, which keeps an `eps` that float16 rounds to 0.
    for index, param in enumerate(result["parameters"]):
        param.masked_fill_(result[f"exp_avg_sq of parameter {index}"].sqrt() + args[-1]["eps"] == 0, math.nan)
    return result


@model
def watched_step_is_nan_where_the_second_moment_is_zero(right: Reference, *args: Any, **scaling: Argument) -> Result:
    result = right(*args, **scaling)
    for index, param in enumerate(result["parameters"] if args[-1]["lr"] == 0 else ()):
        param.masked_fill_(result[f"exp_avg_sq of parameter {index}"] == 0, math.nan)
    return result


@model
def watched_first_beta_is_rounded(
    right: Reference, name: str, params: Tensors, grads: Tensors, states: Any, options: Any, **scaling: Argument
) -> Result:
    """Only the moving average takes the rounded beta. The step starts from the average that gives the same result."""
    beta, second_beta = options["betas"]
    rounded = torch.tensor(beta).bfloat16().item()
    unaveraged = right(name, params, grads, states, options | {"betas": (0.0, second_beta)}, **scaling)
    moved = []
    for index, state in enumerate(states):
        old, new = state.get("exp_avg", 0), unaveraged[f"exp_avg of parameter {index}"]
        moved.append(state | {"exp_avg": (rounded * old + (beta - rounded) * new) / beta})
    return right(name, params, grads, moved, options, **scaling)


@model
def watched_count_stops(right: Reference, *args: Argument, **scaling: Argument) -> Result:
    result = right(*args, **scaling)
    return result | {key: each.clamp(max=LAST_FLOAT32_COUNT) for key, each in result.items() if key.startswith("step ")}


@model
def watched_schedule_is_rounded(right: Reference, *args: Argument, **scaling: Argument) -> Result:
    """ASGD's foreach form computes `eta` from a float32 tensor, so there only `mu` is rounded."""
    result, rounded = right(*args, **scaling), ("mu ", "eta ") if "single-tensor" in right.tags else ("mu ",)
    dtype = torch.get_default_dtype()
    return result | {key: each.to(dtype).to(each) for key, each in result.items() if key.startswith(rounded)}


@model
def factor_is_kept_in_the_gradients_dtype(right: Reference, gradients: Tensors, max_norm: float, norm: float) -> Result:
    dtype = torch.float16 if "norm-in-float16" in right.tags else torch.float32
    factor = (max_norm / (torch.tensor(norm, dtype=torch.float64).to(dtype) + 1e-6)).clamp(max=1).item()
    return [each * factor for each in gradients]


@model
def gradients_become_zeros(right: Reference, gradients: Tensors, max_norm: float, norm: float) -> Result:
    return right(gradients, max_norm, math.inf)


@model
def watched_gradients_are_multiplied_by_infinity(right: Reference, gradients: Tensors, *args: Argument) -> Result:
    return [each * math.inf for each in gradients]


@model
def each_holder_unscales_the_gradient(
    right: Reference, gradients: Tensors, scale: float, holders: Sequence[int]
) -> Result:
    once = right(gradients, scale, holders)
    return [each / scale ** (count - 1) for each, count in zip(once, holders, strict=True)]


@model
def single_numbers_take_the_parameters_dtype(right: Reference, states: Any, dtypes: Sequence[torch.dtype]) -> Result:
    def cast(state: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
        return {key: each if key == "step" or dtype.is_complex else each.to(dtype) for key, each in state.items()}

    return right(list(map(cast, states, dtypes)), dtypes)
