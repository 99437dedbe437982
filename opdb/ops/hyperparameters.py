"""Every form of each optimizer's step, held to its formula: with unusual hyperparameters, and late in a run."""

from collections.abc import Sequence
from typing import Any

import torch

from opdb.model.families import Family
from opdb.model.op import ONLY_EAGER, Accuracy, Function, Op
from opdb.ops.training import clipped
from opdb.samples import hyperparameters as samples
from reference_impls import training, update_rules
from reference_impls.resuming import new_optimizer, set_counts


def parameters_and_state(optimizer: Any) -> list[Any]:
    """Return the parameters, the state of each by sorted name, and their step counts as integers."""
    params = optimizer.param_groups[0]["params"]
    states = [{key: value for key, value in optimizer.state[each].items() if value is not None} for each in params]
    counts = [int(state.pop("step")) for state in states if "step" in state]
    tensors = [[state[key].to_dense().to(params[0].device) for key in sorted(state)] for state in states]
    return [[each.detach() for each in params], tensors, counts]


def steps(
    name: str,
    initial: Sequence[torch.Tensor],
    gradients: Sequence[Sequence[torch.Tensor]],
    *,
    compiler: str | None = None,
    default_dtype: str = "float32",
    warm_up: bool = False,
    count: int = 1,
    count_shape: tuple[int, ...] = (),
    grad_scale: torch.Tensor | None = None,
    found_inf: Sequence[torch.Tensor] = (),
    **options: Any,
) -> list[Any]:
    """Step copies of the parameters. `update_rules.steps` explains the arguments and the result."""
    params, usual_dtype = [each.clone() for each in initial], torch.get_default_dtype()
    torch.set_default_dtype(getattr(torch, default_dtype))
    try:
        own_rate = {"lr": options["lr"].clone()} if warm_up else {}
        optimizer = new_optimizer(name, params, options | own_rate, compiler is not None)
        step = optimizer.step if compiler is None else torch.compile(optimizer.step, backend=compiler)
        for index, grads in enumerate(gradients):
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad.to_sparse() if name == "SparseAdam" else grad.clone()
            if warm_up:  # in place, as a scheduler does it
                optimizer.param_groups[0]["lr"].copy_(options["lr"] * index)
            if grad_scale is not None or found_inf:  # as GradScaler hands them over
                optimizer.grad_scale, optimizer.found_inf = grad_scale, found_inf[index] if found_inf else None
            step()
            if index == 0 and (count > 1 or count_shape):
                set_counts(optimizer, count, count_shape)
    finally:
        torch.set_default_dtype(usual_dtype)
        if compiler is not None:
            torch.compiler.reset()
    return parameters_and_state(optimizer)


def clipping(
    gradients: Sequence[torch.Tensor], limit: Any, norm_type: Any, *, foreach: bool, compiler: str | None
) -> Any:
    """Clip by norm, or by value if there is no `norm_type`."""

    def clip(params: list[torch.Tensor]) -> Any:
        if norm_type is None:
            return torch.nn.utils.clip_grad_value_(params, limit, foreach)
        return torch.nn.utils.clip_grad_norm_(params, limit, norm_type, foreach=foreach)

    try:
        return clipped(clip if compiler is None else torch.compile(clip, backend=compiler), gradients, (), "list")
    finally:
        if compiler is not None:
            torch.compiler.reset()


def of_a_training_loop(
    name: str,
    call: Function,
    reference: Function,
    *families: Family,
    accuracy: Accuracy = Accuracy.ELEMENTWISE,
    cost: float = 60,
    **fields: Any,
) -> Op:
    """Return an op with only the `forward` check. With the usual `cost`, the quick level leaves it out."""
    fields = {"dtypes": ("float16", "bfloat16", "float32"), "costs": {"forward": cost}, **fields}
    op = Op(f"train.{name}", call, reference, families, accuracy)
    return op.having(without_checks=(*ONLY_EAGER, "conditions", "fuzz"), **fields)


hyperparameter_db = [
    of_a_training_loop("step_at_limits", steps, update_rules.steps, *samples.at_limits, dtypes=("float16", "float32")),
    of_a_training_loop(
        "step_with_tensors", steps, update_rules.steps, *samples.with_tensors, dtypes=("bfloat16", "float32")
    ),
    of_a_training_loop("late_step", steps, update_rules.steps, *samples.late, lead_dtype="bfloat16"),
    of_a_training_loop(
        "compiled_hyperparameters", steps, update_rules.steps, *samples.compiled, cost=1500, dtypes=("float32",)
    ),
    of_a_training_loop(
        "clip_at_limits", clipping, training.clipping, samples.clipping, accuracy=Accuracy.REDUCTION, ties=True
    ),
]
