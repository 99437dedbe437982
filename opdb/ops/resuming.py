"""What keeps state through a run, saved and loaded on the way: an optimizer, a loss scaler and an averaged model."""

import io
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opdb.model.op import Accuracy
from opdb.ops.hyperparameters import of_a_training_loop
from opdb.ops.training import averaging_options
from opdb.runtime.dtypes import FLOATS
from opdb.samples import resuming as samples
from reference_impls import resuming as reference
from reference_impls.resuming import two_steps


def reloaded(holder: Any, saved: str, make: Callable[[], Any]) -> Any:
    """Save an object or its state dict, and return the object that it is loaded into. `make` gives a new one."""
    file = io.BytesIO()
    torch.save(holder if saved == "whole" else holder.state_dict(), file)
    file.seek(0)
    loaded = torch.load(file, weights_only=saved != "whole")
    if saved == "whole":
        return loaded
    holder = holder if saved == "in-place" else make()
    holder.load_state_dict(loaded)
    return holder


def _reloaded_optimizer(optimizer: Any, saved: str) -> Any:
    """A new optimizer has the default hyperparameters, so the others have to come from the file."""
    return reloaded(optimizer, saved, lambda: type(optimizer)(optimizer.param_groups[0]["params"]))


def resumed(*args: Any, **options: Any) -> list[Any]:
    return two_steps(*args, pause=_reloaded_optimizer, **options)


def grad_scaler(
    initial: torch.Tensor,
    gradient: torch.Tensor,
    overflows: Sequence[bool],
    *,
    fused: bool,
    saved: str,
    new_scale: Any = None,
    **options: Any,
) -> list[Any]:
    """The scaler is saved after the third step, when it is on the way to its next growth."""
    param, scales = initial.clone(), []
    optimizer = torch.optim.SGD([param], lr=1.0, fused=fused)
    scaler = torch.amp.GradScaler(param.device.type, **options)
    for index, has_overflowed in enumerate(overflows):
        if index == 3 and saved != "never":
            scaler = reloaded(scaler, saved, lambda: torch.amp.GradScaler(param.device.type))
        param.grad = scaler.scale(gradient + torch.inf if has_overflowed else gradient)
        scaler.step(optimizer)
        scaler.update(None if index else new_scale)
        scales.append(scaler.get_scale())
    return [param, scales]


def late_average(
    average: Sequence[torch.Tensor],
    snapshots: Sequence[Sequence[torch.Tensor]],
    decay: Any,
    *,
    count: int,
    function: str,
    saved: str,
) -> list[Any]:
    def make() -> Any:
        blank = torch.nn.ParameterList(map(torch.ones_like, average))
        return torch.optim.swa_utils.AveragedModel(blank, average[0].device, **averaging_options(function, decay))

    averaged = make()
    averaged.update_parameters(torch.nn.ParameterList(average))
    averaged.n_averaged.fill_(count)
    averaged = reloaded(averaged, saved, make)
    for snapshot in snapshots:
        averaged.update_parameters(torch.nn.ParameterList(snapshot))
    return [[each.detach() for each in averaged.parameters()], int(averaged.n_averaged)]


resuming_db = [
    of_a_training_loop(
        "resumed",
        resumed,
        two_steps,
        *samples.resumed,
        accuracy=Accuracy.EXACT,
        dtypes=(*FLOATS, "complex64"),
        lead_dtype="bfloat16",
        # Muon computes in bfloat16, which matters only where a device is compared with the CPU.
        coarsest=torch.bfloat16,
    ),
    of_a_training_loop(
        "grad_scaler",
        grad_scaler,
        reference.grad_scaler,
        samples.grad_scaler,
        accuracy=Accuracy.EXACT,
        dtypes=("float32",),
    ),
    of_a_training_loop("late_average", late_average, reference.late_average, samples.late_average),
]
