"""Bugs that show only in what surrounds a step: unusual hyperparameters, long runs, checkpoints, sparse gradients."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import swa_utils

from benchmarks.planted.planting import BUGS, Bug, Kernel, bug


def in_python(op: str, owner: Any, name: str, kind: str, witness: Callable[[], Any]) -> Callable[[Kernel], None]:
    """Decorates a function that takes the place of `owner.name`, and gets the correct one before its arguments."""

    def add(faulty: Kernel) -> None:
        def plant() -> None:
            correct = getattr(owner, name)
            setattr(owner, name, lambda *args, **kwargs: faulty(correct, *args, **kwargs))

        BUGS.append(Bug(faulty.__name__, op, kind, plant, witness))

    return add


def stepped(name: str, dtype: torch.dtype = torch.float32, count: int = 0, **options: Any) -> Any:
    """Return an optimizer after two steps, the first of which counts for `count` more."""
    param = torch.ones(2, dtype=dtype)
    param.grad = torch.ones_like(param)
    optimizer = getattr(torch.optim, name)([param], **options)
    optimizer.step()
    for state in optimizer.state.values():
        state["step"] += count
    optimizer.step()
    return optimizer


def held(optimizer: Any) -> list[Any]:
    [group] = optimizer.param_groups
    return [group["params"], group["lr"], [list(state.values()) for state in optimizer.state.values()]]


@in_python("train.step_at_limits", torch.optim.RMSprop, "step", "limit", lambda: held(stepped("RMSprop", lr=0.0)))
def step_is_skipped_at_a_rate_of_zero(correct: Kernel, optimizer: Any) -> None:
    if optimizer.param_groups[0]["lr"] != 0:
        correct(optimizer)


@bug("fused.adam", "_fused_adam_", "limit", lambda: held(stepped("Adam", lr=0.0, fused=True)))
def kernel_returns_early_at_a_rate_of_zero(correct: Kernel, *args: Any, **kwargs: Any) -> None:
    if kwargs["lr"] != 0:
        correct(*args, **kwargs)


@in_python(
    "train.step_with_tensors", torch.optim.Adadelta, "step", "tensor for a number",
    lambda: held(stepped("Adadelta", rho=torch.tensor(0.75))),
)  # fmt: skip
def tensor_decay_is_squared_in_place(correct: Kernel, optimizer: Any) -> None:
    correct(optimizer)
    decay = optimizer.param_groups[0]["rho"]
    decay *= decay  # a float in the group stays as it is


def skipped_by_a_flag_with_one_dim() -> Tensor:
    param = torch.ones(2)
    options: dict[str, Any] = dict.fromkeys(("nesterov", "maximize", "is_first_step"), False)
    options |= {"weight_decay": 0.0, "momentum": 0.0, "dampening": 0.0, "found_inf": torch.ones(1)}
    torch._fused_sgd_([param], [torch.ones(2)], [], lr=1.0, **options)
    return param


@bug("fused.sgd", "_fused_sgd_", "one dim", skipped_by_a_flag_with_one_dim)
def flag_with_one_dim_is_ignored(correct: Kernel, *args: Any, found_inf: Tensor | None = None, **kwargs: Any) -> None:
    correct(*args, found_inf=None if found_inf is None or found_inf.dim() else found_inf, **kwargs)


def _round_counts(optimizer: Any) -> None:
    for param, state in optimizer.state.items():
        state["step"].copy_(state["step"].to(param.real.dtype))


@in_python(
    "train.late_step", torch.optim.Adamax, "step", "late step", lambda: held(stepped("Adamax", torch.bfloat16, 255))
)
def steps_are_counted_in_the_parameters_dtype(correct: Kernel, optimizer: Any) -> None:
    correct(optimizer)
    _round_counts(optimizer)


def resumed() -> list[Any]:
    optimizer = stepped("AdamW", torch.bfloat16, 255)
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    return held(optimizer)


@in_python("train.resumed", torch.optim.AdamW, "load_state_dict", "checkpoint", resumed)
def loading_rounds_the_step_count(correct: Kernel, optimizer: Any, saved: Any) -> None:
    correct(optimizer, saved)
    _round_counts(optimizer)


def resumed_scaler() -> list[float]:
    scaler = torch.amp.GradScaler("cpu")
    scaler.load_state_dict(scaler.state_dict() | {"_growth_tracker": 7})
    return list(scaler.state_dict().values())


@in_python("train.grad_scaler", torch.amp.GradScaler, "load_state_dict", "checkpoint", resumed_scaler)
def loading_forgets_the_steps_since_the_scale_grew(correct: Kernel, scaler: Any, saved: Any) -> None:
    correct(scaler, saved | {"_growth_tracker": 0})


def late_mean() -> Tensor:
    average = torch.zeros(1, dtype=torch.float16)
    return swa_utils.get_swa_avg_fn()(average, average + 100, torch.tensor(70_000))


@in_python("train.late_average", swa_utils, "get_swa_avg_fn", "late step", late_mean)
def models_are_counted_in_the_parameters_dtype(correct: Kernel) -> Kernel:
    return lambda average, new, count: correct()(average, new, count.to(average.dtype))


def stepped_on_one_row_twice() -> Tensor:
    table = torch.ones(2, 1, requires_grad=True)
    torch.nn.functional.embedding(torch.tensor([0, 0]), table, sparse=True).sum().backward()
    torch.optim.Adagrad([table]).step()
    return table.detach()


@in_python("train.sparse_step", Tensor, "coalesce", "sparse gradient", stepped_on_one_row_twice)
def gradient_is_taken_to_be_coalesced(correct: Kernel, gradient: Tensor) -> Tensor:
    return gradient
