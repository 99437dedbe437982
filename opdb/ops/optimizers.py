"""The `torch.optim` optimizers, with `foreach=True` or `fused=True`, against their single-tensor form."""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from opdb.model.families import Axis, axis, option
from opdb.model.op import ONLY_EAGER, Op, Torch
from opdb.model.types import Argument
from opdb.runtime.dtypes import FLOATS, INEXACT
from opdb.samples import optimizers as samples
from opdb.samples.optimizers import BETAS, CAPTURABLE, EPS, WEIGHT_DECAY, flag
from reference_impls import optimizers as reference


def copied(tensor: torch.Tensor) -> torch.Tensor:
    """With its strides, gaps included."""
    if hasattr(tensor, "placements"):  # a DTensor with uneven shards would come back replicated
        return tensor.clone()
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def optimize(
    name: str,
    initial: Sequence[torch.Tensor],
    gradients: Sequence[Sequence[torch.Tensor]],
    *,
    absent: Collection[tuple[int, int]] = (),
    grad_scale: float | None = None,
    found_inf: Sequence[bool] | None = None,
    **options: Argument,
) -> list[list[torch.Tensor]]:
    """Steps copies of the parameters. Gives, for each, its final value and then its state in the order of the keys."""
    params = list(map(copied, initial))
    device = params[0].device
    if any(param.device.type in ("cpu", "mps") for param in params):  # they have no graphs to capture
        options.pop("capturable", None)
    optimizer = getattr(torch.optim, name)(params, **options)
    for step, grads in enumerate(gradients):
        for index, (param, grad) in enumerate(zip(params, grads, strict=True)):
            param.grad = None if (step, index) in absent else copied(grad)
        # As GradScaler hands them over.
        if grad_scale is not None:
            optimizer.grad_scale = torch.tensor(grad_scale, device=device)
        if found_inf is not None:
            optimizer.found_inf = torch.tensor(float(found_inf[step]), device=device)
        optimizer.step()
    return [
        [param, *(value.to(param.device) for _, value in sorted(optimizer.state[param].items()) if value is not None)]
        for param in params
    ]


def _step_counts(result: list[list[torch.Tensor]]) -> list[torch.Tensor]:
    """The state that is one whole number, for a parameter that is more than one."""
    numbers = (each for param, *state in result if param.dim() for each in state if not each.dim())
    return [each for each in numbers if float(each).is_integer()]


def optimizer(
    name: str,
    *axes: Axis,
    lr: float = 0.375,
    fused: bool = False,
    slow_start: bool = False,
    takes_empty: bool = True,
    **fields: Any,
) -> Op:
    families = [samples.foreach(name, lr, *axes, slow_start=slow_start, takes_empty=takes_empty)]
    families += [samples.fused(name, lr, *axes)] * fused
    return Op(f"optim.{name.lower()}", optimize, reference.optimize, tuple(families)).having(
        without_checks=ONLY_EAGER,
        needs=(Torch(f"optim.{name}"),),
        counts=_step_counts,
        costs={"forward": 4},
        **{"dtypes": INEXACT, **fields},
    )


_MOMENTUM = axis(
    "momentum",
    option("none", {}),
    option("plain", {"momentum": 0.6}),
    option("dampened", {"momentum": 0.6, "dampening": 0.3}),
    option("nesterov", {"momentum": 0.6, "nesterov": True}),
)
_DECOUPLED = flag("decoupled_weight_decay")

optimizer_db = [
    optimizer("SGD", WEIGHT_DECAY, _MOMENTUM, fused=True),
    optimizer("Adam", WEIGHT_DECAY, BETAS, EPS, flag("amsgrad"), CAPTURABLE, fused=True),
    optimizer("AdamW", WEIGHT_DECAY, BETAS, EPS, flag("amsgrad"), CAPTURABLE, fused=True, light=True),
    optimizer(
        "Adagrad", WEIGHT_DECAY, EPS, axis("lr_decay", 0.0, 0.3), axis("initial_accumulator_value", 0.0, 2.0),
        fused=True,
    ),
    optimizer("Adadelta", WEIGHT_DECAY, axis("rho", 0.6, 0.0), axis("eps", 0.25, 0.05), CAPTURABLE, lr=0.625),
    optimizer("Adamax", WEIGHT_DECAY, BETAS, EPS, CAPTURABLE),
    optimizer("NAdam", WEIGHT_DECAY, BETAS, EPS, axis("momentum_decay", 0.004, 5.0), _DECOUPLED, CAPTURABLE),
    optimizer("RAdam", WEIGHT_DECAY, BETAS, EPS, _DECOUPLED, CAPTURABLE, slow_start=True),
    optimizer(
        "RMSprop", WEIGHT_DECAY, axis("alpha", 0.75, 0.875), EPS, axis("momentum", 0.0, 0.5), flag("centered"),
        CAPTURABLE, lr=0.1875,
    ),
    optimizer(
        "Rprop", axis("etas", option("usual", (0.5, 1.2)), option("wide", (0.25, 2.0))),
        axis("step_sizes", option("free", (1e-3, 50)), option("clamped", (0.25, 0.4))), CAPTURABLE,
    ),
    optimizer(
        "ASGD", WEIGHT_DECAY, axis("lambd", 1e-4, 0.5), axis("alpha", 0.75, 2.0), axis("t0", 1e6, 0.0), CAPTURABLE,
    ),
    optimizer(
        "Adafactor", WEIGHT_DECAY, axis("beta2_decay", -0.8, -2.0), axis("d", 1.0, 2.0),
        axis("eps", option("usual", (None, 1e-3)), option("large", (1.5, 3.0))), lr=0.25, dtypes=FLOATS,
        takes_empty=False,  # it divides by the number of elements
        autocast="either",  # it multiplies matrices
    ),
]  # fmt: skip
