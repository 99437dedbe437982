"""An optimizer of one's own, held to another over a few steps of a training loop."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from opdb.backends.shapes import option_axes
from opdb.model.families import LARGE, RARE, Axis, Family, Picks, axis, option, require
from opdb.model.op import Function
from opdb.model.recipes import ORDINARY, Call, TensorList, Values
from opdb.model.tags import CHUNK

# Matrices come first, since some optimizers take nothing else.
_AXES = (
    axis(
        "sizes",
        option("matrices", ((4, 5), (7, 3), (2, 6))),
        option("small", ((4, 5), (7,), (3, 1, 2), (2, 3, 2, 2))),
        option("vector-tails", tuple((size,) for size in (17, 1, 3, 4, 5, 33, 67))),
        option("block", ((7, 73), (32, 16), (27, 19))),
        option("chunks", ((3, 2), (CHUNK // 4 + 5, 4), (5, 3)), LARGE),
        option("long-list", tuple((2, 1 + index % 7) for index in range(113)), LARGE, RARE),
        free="shapes",
    ),
    axis("layout", "contiguous", "transposed"),
    axis("steps", 6, 1, 12),
    axis("groups", 1, 2),
    # The steps at which the second parameter has no gradient.
    axis("absent", option("never", ()), option("always", range(12)), option("at-first", (0, 1)), option("once", (2,))),
    axis("event", "none", "lr-changed", "reloaded", key=True),
)


def stepped(
    make: Function,
    kept_state: Collection[str] | None,
    initial: Sequence[torch.Tensor],
    gradients: Sequence[Sequence[torch.Tensor]],
    plan: dict[str, Any],
    /,
    **options: Any,
) -> list[Any]:
    """For each parameter: its final value, and its state by name."""
    import copy

    params = [torch.nn.Parameter(each.clone()) for each in initial]

    def fresh() -> Any:
        count = plan["groups"]
        optimizer = make(params if count == 1 else [{"params": params[i::count]} for i in range(count)], **options)
        for index, group in enumerate(optimizer.param_groups):
            if isinstance(group.get("lr"), float):  # a usual default moves a parameter by less than its rounding
                group["lr"] = (group["lr"] if "lr" in options else 0.0625) / (index + 1)
        return optimizer

    optimizer = fresh()
    for step, grads in enumerate(gradients):
        if step == len(gradients) // 2 and plan["event"] == "reloaded":
            saved, optimizer = copy.deepcopy(optimizer.state_dict()), fresh()
            optimizer.load_state_dict(saved)
        for group in optimizer.param_groups if step == len(gradients) // 2 and plan["event"] == "lr-changed" else ():
            group["lr"] = group["lr"] and group["lr"] / 2
        for index, (param, grad) in enumerate(zip(params, grads, strict=True)):
            param.grad = None if index == 1 and step in plan["absent"] else grad.clone()
        optimizer.step()
    states = [optimizer.state.get(param, {}) for param in params]
    return [
        [param.detach(), {name: value for name, value in state.items() if kept_state is None or name in kept_state}]
        for param, state in zip(params, states, strict=True)
    ]


def uninterrupted(run: Function, initial: Any, gradients: Any, plan: dict[str, Any], /, **options: Any) -> Any:
    """Saving and loading must change nothing. Two forms of one class would share a fault in it."""
    return run(initial, gradients, plan | {"event": plan["event"].replace("reloaded", "none")}, **options)


def own_axes(options: Mapping[str, Any] | None) -> dict[str, Axis]:
    """Return an axis for each of the optimizer's options, by keyword."""
    return option_axes(options, ["dtype", "values", "family", *(each.name for each in _AXES)])


def family(own: Mapping[str, Axis]) -> Family:

    def make(p: Picks) -> Call:
        require(len(p.sizes) > 1 or (p.groups == 1 and not p.absent))
        require(all(shape and all(shape) for shape in p.sizes))
        # Clear of zero, where only the rounding of the steps would be left of a parameter.
        params = TensorList(p.sizes, layouts=(p.layout,), values=Values("ordinary", (1.5, 2.5)))
        gradients = [TensorList(p.sizes, layouts=(p.layout,), values=ORDINARY)] * p.steps
        plan = {"groups": p.groups, "absent": tuple(p.absent), "event": p.event}
        is_idle = p.groups == 2 and len(p.sizes) < 4 and any(step < p.steps for step in p.absent)
        keywords = {name: getattr(p, each.name) for name, each in own.items()}
        return Call((params, gradients, plan), keywords, labels=("group-without-gradients",) * is_idle)

    return Family("steps", (*_AXES, *own.values()), make)
