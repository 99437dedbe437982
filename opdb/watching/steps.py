"""Checks an optimizer's step, one parameter group at a time, against the reference's step from the same state."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from opdb.model.findings import Finding
from opdb.ops.spellings import Bound
from opdb.runtime import torch_hooks
from opdb.runtime.errors import Unchecked
from opdb.watching import parts, shards
from opdb.watching.calls import WatchedCall, require_apart
from opdb.watching.copies import require_data, tensors_in
from opdb.watching.parts import Copier, Part, Windows
from opdb.watching.recorded import RecordedCall
from opdb.watching.script import Repro
from opdb.watching.step_rules import Reach, StepRules
from reference_impls.optimizers import stepped

_OF_A_PARAMETER = re.compile(r"result \((?:parameters\)\[(\d+)\]|(.*) of parameter (\d+)\))")


def with_gradients(group: dict[str, Any]) -> list[torch.Tensor]:
    return [param for param in group["params"] if param.grad is not None]


def is_fast(group: dict[str, Any]) -> bool:
    """Whether a group takes a fused or foreach step. On an accelerator, foreach is the default."""
    is_default = group.get("foreach", False) is None and not all(param.is_cpu for param in group["params"])
    return bool(group.get("fused") or group.get("foreach") or is_default)


def is_skipped(optimizer: Any) -> bool:
    """Whether a `GradScaler` has found an overflow, and leaves it to this fused optimizer to skip the step."""
    return (found_inf := getattr(optimizer, "found_inf", None)) is not None and bool(found_inf.item())


# Repeats the program's step with one of torch's optimizers. A finding's script holds a copy of this function.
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


@dataclass
class WatchedStep(WatchedCall):
    """The step of one parameter group that is being checked."""

    rules: StepRules = field(kw_only=True)
    parameters: list[torch.Tensor] = field(kw_only=True)  # as the optimizer has them, so perhaps DTensors

    @property
    def check(self) -> str:
        return "forward"

    @property
    def updated(self) -> list[torch.Tensor]:
        return self.parameters

    def outputs(self, result: Any) -> Any:
        states = {shards.local(each): shards.local(self.rules.compared_state(each)) for each in self.parameters}
        return stepped(self.bound.args[1], states)

    def held_to(self, recorded: RecordedCall) -> list[Finding]:
        """Compare only the state entries that the optimizer has, because a skipped step may or may not create them."""
        return super().held_to(replace(recorded, pick=lambda ref: {key: ref[key] for key in ref if key in self.got}))

    def side_effects(self) -> Iterator[Finding]:
        for finding in super().side_effects():
            yield replace(finding, message="the step changed its .grad") if finding.argument == 2 else finding

    def for_user(self, finding: Finding) -> Finding:
        finding = super().for_user(finding)
        message = _OF_A_PARAMETER.sub(lambda found: f"after the step, its {found[2] or 'value'}", finding.message, 1)
        return replace(finding, message=message)

    def concerns(self, finding: Finding) -> list[torch.Tensor]:
        found = _OF_A_PARAMETER.match(finding.message)
        return [self.parameters[int(found[1] or found[3])]] if found else super().concerns(finding)


def _in_turn(params: list[torch.Tensor], checked: Collection[int], turn: int) -> list[torch.Tensor]:
    """Return the parameters to check in this step, which are about a quarter of a large group.

    Those that have never been checked go first. After that, each `turn` takes the next batch.
    """
    waiting = [each for each in params if id(each) not in checked] or params
    most = max(sum(each.numel() for each in params) // 4, 16 * parts.ELEMENTS)
    batches = list(parts.batches_of([each.numel() for each in waiting], most))
    return [waiting[index] for index in batches[turn % len(batches) if waiting is params else 0]]


def before_step(
    rules: StepRules, group: dict[str, Any], turn: int, checked: Collection[int], unstarted: Collection[int]
) -> WatchedStep:
    """Copy what is needed to check one group's step, which is about to be taken.

    `checked` has the ids of the parameters that have had an update compared. `unstarted` has those whose steps so far
    were all skipped by a `GradScaler`, which count as having no state.
    """
    optimizer, parameters = rules.optimizer, with_gradients(group)
    if group.get("differentiable") or torch_hooks.has_own_hooks(optimizer):
        raise Unchecked("no reference for a step that has hooks or is differentiable")
    for tensor in tensors_in([parameters, [each.grad for each in parameters]]):
        require_data(tensor)
    options = rules.options(group)
    reach = rules.reach(options)
    if reach is Reach.ALL and len(optimizer.param_groups) > 1:
        raise Unchecked("no reference for a step that ties several groups together")
    if reach is not Reach.ELEMENT and any(map(torch_hooks.is_sharded, parameters)):
        raise Unchecked("no reference where DTensors have to be redistributed")
    parameters = _in_turn(parameters, checked, turn) if reach is Reach.TENSOR else parameters

    states = [{} if id(each) in unstarted else rules.state(each, group) for each in parameters]
    rows = [list(tensors_in([each, each.grad, state])) for each, state in zip(parameters, states, strict=True)]
    shards.require_alike(rows)
    params, grads, states, rows = shards.local([parameters, [each.grad for each in parameters], states, rows])
    require_apart(list(tensors_in([params, states])), grads)
    scale = getattr(optimizer, "grad_scale", None)
    scaling = {"grad_scale": None if scale is None else scale.item(), "found_inf": is_skipped(optimizer)}
    bound = Bound((type(optimizer).__name__, params, grads, states, options), scaling)
    copier = Copier(Windows.of(rows, turn) if reach is Reach.ELEMENT else Part())

    was_skipped = any(id(each) in unstarted for each in parameters)
    tags = [name for name in ("fused", "nesterov", "momentum") if group.get(name)]
    copies = copier.copy(bound.args)
    recorded = RecordedCall.of(rules.op, copies, scaling, tags=[*tags, *["first-step-skipped"] * was_skipped])
    recorded.further_room = rules.further_room(copies[1], parameters)
    repro = Repro(step_as_given, copies, scaling | {"after_a_skipped_step": was_skipped})
    # The step may write the gradients too: with a `GradScaler`, a fused step unscales them in place.
    targets: list[Any] = [params, states, options, grads if scale is not None or rules.overwrites_grad else []]
    own_repro = repro if rules.op.is_pytorchs else None
    return WatchedStep(recorded, copier, bound, own_repro, targets, rules=rules, parameters=parameters)
