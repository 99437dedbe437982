"""The public functions that are built on foreach ops, called as a training loop calls them."""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from opdb.model.families import Family
from opdb.model.op import ONLY_EAGER, Accuracy, Function, Op, Torch
from opdb.ops.optimizers import copied
from opdb.runtime.dtypes import FLOATS, INEXACT
from opdb.samples import training as samples
from reference_impls import training as reference


def clipped(clip: Any, gradients: Sequence[torch.Tensor], absent: Collection[int], given: str) -> list[Any]:
    params = [torch.zeros_like(each) for each in gradients]
    for index, (param, gradient) in enumerate(zip(params, gradients, strict=True)):
        param.grad = None if index in absent else copied(gradient)
    result = clip({"list": params, "generator": (each for each in params), "tensor": params[0]}[given])
    return [result, [each.grad for each in params if each.grad is not None]]


def clip_grad_norm(
    gradients: Sequence[torch.Tensor],
    max_norm: float,
    norm_type: float,
    *,
    foreach: bool | None,
    absent: Collection[int],
    given: str,
) -> list[Any]:
    def clip(params: Any) -> torch.Tensor:
        return torch.nn.utils.clip_grad_norm_(params, max_norm, norm_type, foreach=foreach)

    return clipped(clip, gradients, absent, given)


def clip_grad_value(
    gradients: Sequence[torch.Tensor], limit: float, *, foreach: bool | None, absent: Collection[int], given: str
) -> list[Any]:
    return clipped(lambda params: torch.nn.utils.clip_grad_value_(params, limit, foreach), gradients, absent, given)[1]


def averaging_options(function: str, decay: Any) -> dict[str, Any]:
    """Return the keywords that give `AveragedModel` the "multi", "single" or "default" function."""
    swa = torch.optim.swa_utils
    if function == "multi":
        return {"multi_avg_fn": swa.get_swa_multi_avg_fn() if decay is None else swa.get_ema_multi_avg_fn(decay)}
    if function == "single":
        return {"avg_fn": swa.get_swa_avg_fn() if decay is None else swa.get_ema_avg_fn(decay)}
    return {}


def averaged_model(
    snapshots: Sequence[Sequence[torch.Tensor]], decay: float | None, use_buffers: bool, *, function: str
) -> list[torch.Tensor]:
    """The last tensor of a snapshot is a buffer, and the others are parameters."""
    model = torch.nn.ParameterList(map(copied, snapshots[0][:-1]))
    model.register_buffer("buffer", copied(snapshots[0][-1]))
    averaged = torch.optim.swa_utils.AveragedModel(model, use_buffers=use_buffers, **averaging_options(function, decay))
    for snapshot in snapshots:
        for tensor, values in zip((*model.parameters(), *model.buffers()), snapshot, strict=True):
            tensor.detach().copy_(values)
        averaged.update_parameters(model)
    return [each.detach() for each in (*averaged.module.parameters(), *averaged.module.buffers())]


def after_event(optimizer: Any, event: str, params: list[torch.Tensor], make: Any) -> Any:
    """The optimizer that goes on. `make` gives a new one."""
    import copy

    if event in ("reloaded", "loaded-in-place", "step-as-number"):
        saved = copy.deepcopy(optimizer.state_dict())
        for state in saved["state"].values() if event == "step-as-number" else ():  # as old checkpoints have it
            state.update({"step": int(state["step"])} if "step" in state else {})
        optimizer = optimizer if event == "loaded-in-place" else make()
        optimizer.load_state_dict(saved)
    for state in optimizer.state.values():
        for key, value in state.items():
            if key == "step" and event in ("integer-step", "float64-step"):
                state[key] = value.long() if event == "integer-step" else value.double()
            elif event == "state-transposed" and value.dim() == 2 and not value.is_sparse:
                state[key] = value.T.contiguous().T
    for group in optimizer.param_groups:
        if event == "lr-changed":
            group["lr"] = group["lr"] / 2
        elif event == "lr-changed-in-place":
            group["lr"].div_(2)
    if event == "state-dropped":
        optimizer.state.pop(params[0], None)
    elif event == "state-doubled":
        for value in optimizer.state[params[1]].values():
            value.mul_(2)
    elif event == "group-added":
        optimizer.add_param_group({"params": params[-1:]})
    return optimizer


def train(
    name: str,
    initial: Sequence[torch.Tensor],
    gradients: Sequence[Sequence[torch.Tensor]],
    *,
    event: str = "none",
    groups: int = 1,
    absent: Collection[int] = (),
    overflows: Collection[int] | None = None,
    sparse: bool = False,
    **options: Any,
) -> list[Any]:
    """With `overflows`, the steps at which a gradient is infinite, it steps through a `GradScaler`."""
    params = list(map(copied, initial))
    early = params[:-1] if event == "group-added" else params

    def make() -> Any:
        parts = [{"params": early[index::groups], "lr": options["lr"] / (index + 1)} for index in range(groups)]
        return getattr(torch.optim, name)(parts, **options)

    optimizer, device = make(), params[0].device
    scaler = torch.amp.GradScaler(device.type, 4.0, growth_interval=2, enabled=overflows is not None)
    for step, grads in enumerate(gradients):
        if step == len(gradients) // 2:
            optimizer = after_event(optimizer, event, params, make)
        scaled = [scaler.scale(copied(each)) for each in grads]
        if step in (overflows or ()):
            scaled[1] = scaled[1].masked_fill(scaled[1] == scaled[1].max(), torch.inf)
        for index, (param, grad) in enumerate(zip(params, scaled, strict=True)):
            param.grad = None if index == 0 and step in absent else grad.to_sparse() if sparse else grad
        scaler.step(optimizer)
        scaler.update()
    last = [each.grad.to_dense() for each in params if each.grad is not None]
    return [params, last, None if overflows is None else scaler.get_scale()]


def compiled_steps(
    name: str,
    initial: Sequence[torch.Tensor],
    gradients: Sequence[Sequence[torch.Tensor]],
    compiler: str,
    **options: Any,
) -> list[Any]:
    params = list(map(copied, initial))
    compiled_step = torch.compile(getattr(torch.optim, name)(params, **options).step, backend=compiler)
    for param in params:
        param.grad = torch.zeros_like(param)
    try:
        for grads in gradients:
            for param, grad in zip(params, grads, strict=True):
                param.grad.copy_(grad)  # type: ignore[union-attr]
            compiled_step()
    finally:
        torch.compiler.reset()
    return [params, [each.grad for each in params], None]


def utility(name: str, call: Function, family: Family, accuracy: Accuracy, **fields: Any) -> Op:
    fields = {"dtypes": INEXACT, "without_checks": ONLY_EAGER, **fields}
    return Op(f"train.{name}", call, getattr(reference, name), (family,), accuracy).having(**fields)


def stepping(name: str, call: Function, *families: Family, **fields: Any) -> Op:
    """`optim.*` has the optimizers' options, dtypes and conditions."""
    fields = {"dtypes": ("float32", "complex64"), "without_checks": (*ONLY_EAGER, "conditions", "fuzz"), **fields}
    return Op(f"train.{name}", call, reference.train, families, Accuracy.MATMUL).having(**fields)


def optimizer(name: str, *forms: str, sparse: bool = False, more: tuple[Family, ...] = (), **options: Any) -> Op:
    families = (samples.interrupted(name, form, sparse=sparse and form == "foreach", **options) for form in forms)
    dtypes = ("float32",) if name == "Adafactor" else ("float32", "complex64")
    return stepping(name.lower(), train, *families, *more, needs=(Torch(f"optim.{name}"),), dtypes=dtypes, light=True)


_NESTEROV = samples.interrupted("SGD", "foreach", momentum=0.5, nesterov=True)

training_db = [
    utility("clip_grad_norm", clip_grad_norm, samples.clip_grad_norm, Accuracy.REDUCTION),
    utility("clip_grad_value", clip_grad_value, samples.clip_grad_value, Accuracy.EXACT, dtypes=FLOATS, ties=True),
    utility("total_norm", Torch("nn.utils.get_total_norm"), samples.total_norm, Accuracy.REDUCTION),
    utility(
        "averaged_model",
        averaged_model,
        samples.averaged_model,
        Accuracy.ELEMENTWISE,
        light=True,
    ),
    optimizer("SGD", "foreach", "fused", sparse=True, momentum=0.5, more=(_NESTEROV,)),
    optimizer("Adam", "foreach", "fused", betas=(0.6, 0.9)),
    optimizer("AdamW", "foreach", "fused", betas=(0.6, 0.9), amsgrad=True),
    optimizer("Adagrad", "foreach", "fused", sparse=True, lr_decay=0.25),
    *(optimizer(name, "foreach", betas=(0.6, 0.9)) for name in ("Adamax", "NAdam", "RAdam")),
    optimizer("RMSprop", "foreach", alpha=0.75, momentum=0.5),
    optimizer("Adadelta", "foreach", eps=0.25),
    *(optimizer(name, "foreach") for name in ("Rprop", "ASGD", "Adafactor")),
    stepping("compiled_step", compiled_steps, samples.compiled_step, costs={"forward": 60}),
]
