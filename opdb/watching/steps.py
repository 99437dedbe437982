"""The step of a fused or foreach optimizer, one parameter group at a time, held to its single-tensor form."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import torch

from opdb.model.findings import Finding
from opdb.model.op import Op
from opdb.ops.spellings import Bound, op_named
from opdb.runtime import torch_hooks
from opdb.runtime.errors import Unchecked
from opdb.watching.calls import WatchedCall, choose, require_apart
from opdb.watching.copies import Copier, Part, tensors_in
from opdb.watching.recorded import RecordedCall
from opdb.watching.script import Repro
from reference_impls.optimizers import one_step, stepped


def name_of(optimizer: torch.optim.Optimizer) -> str:
    return f"optim.{type(optimizer).__name__.lower()}"


def fast_groups(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    """On an accelerator, foreach is the default."""

    def is_fast(group: dict[str, Any]) -> bool:
        is_default = group.get("foreach", False) is None and not all(param.is_cpu for param in group["params"])
        is_asked = group.get("fused") or group.get("foreach")
        return bool(is_asked or is_default) and any(param.grad is not None for param in group["params"])

    return list(filter(is_fast, optimizer.param_groups))


def step_as_given(
    name: str,
    params: list,
    grads: list,
    states: list,
    options: dict,
    grad_scale: float | None = None,
    found_inf: bool = False,
    after_a_skipped_step: bool = False,
) -> dict:
    optimizer = getattr(torch.optim, name)([{"params": params, **options}])
    for param, grad, state in zip(params, grads, states, strict=True):
        param.grad = grad
        optimizer.state[param].update(state)
    for is_skipped in [True] * after_a_skipped_step + [found_inf]:
        if options.get("fused"):  # as GradScaler hands them over
            optimizer.found_inf = torch.tensor(float(is_skipped), device=params[0].device)
            optimizer.grad_scale = grad_scale and torch.tensor(grad_scale, device=params[0].device)
        optimizer.step()
    return stepped(params, optimizer.state)


class WatchedStep(WatchedCall):
    optimizer: Any

    @property
    def check(self) -> str:
        return "forward"

    def outputs(self, result: Any) -> Any:
        return stepped(self.bound.args[1], self.optimizer.state)

    def held_to(self, recorded: RecordedCall) -> list[Finding]:
        """A skipped step may set up state or not, so only the entries that the optimizer has are compared."""
        return super().held_to(replace(recorded, pick=lambda ref: {key: ref[key] for key in ref if key in self.got}))

    def side_effects(self) -> Iterator[Finding]:
        for finding in super().side_effects():
            yield replace(finding, message="changed a parameter's .grad") if finding.argument == 2 else finding


def is_skipped(optimizer: Any) -> bool:
    """By a `GradScaler`, which leaves that to a fused optimizer."""
    return (found_inf := getattr(optimizer, "found_inf", None)) is not None and bool(found_inf.item())


def before_step(optimizer: Any, group: dict[str, Any], turn: int, unstarted: Collection[int]) -> WatchedStep:
    """`unstarted` are the ids of the parameters whose only steps were skipped: they count as having no state."""
    op: Op | None = op_named(name_of(optimizer))
    if op is None or type(optimizer) is not getattr(torch.optim, type(optimizer).__name__, None):
        raise Unchecked("no reference for its step as a whole")
    if group.get("differentiable") or torch_hooks.has_own_hooks(optimizer):
        raise Unchecked("no reference for a step that has hooks or is differentiable")
    params = [param for param in group["params"] if param.grad is not None]
    chosen, count = choose([param.numel() for param in params], turn), len(params)
    params = params if chosen is None else [params[index] for index in chosen]
    states = [{} if id(param) in unstarted else dict(optimizer.state.get(param, {})) for param in params]
    grads, scale = [param.grad for param in params], getattr(optimizer, "grad_scale", None)
    options = {name: value for name, value in group.items() if name not in ("params", "param_names")}
    scaling = {"grad_scale": None if scale is None else scale.item(), "found_inf": is_skipped(optimizer)}
    bound, copier = Bound((type(optimizer).__name__, params, grads, states, options), scaling), Copier()
    targets = [params, states, [] if scale is None else grads]  # a scaled gradient is stored unscaled
    require_apart(list(tensors_in([params, states])), grads)
    was_skipped = any(id(param) in unstarted for param in params)
    tags = {name for name in ("fused", "nesterov", "momentum") if group.get(name)} | {
        *["first-step-skipped"] * was_skipped
    }
    script_kwargs = scaling | {"after_a_skipped_step": was_skipped}
    recorded = RecordedCall.of(op.having(reference=one_step, counts=None), copier.copy(bound.args), scaling, tags=tags)
    step = WatchedStep(recorded, copier, bound, Repro(step_as_given, recorded.args, script_kwargs), targets)
    step.optimizer, copier.part = optimizer, None if chosen is None else Part(chosen, count)
    return step
