"""Checks an optimizer's step, one parameter group at a time, against the reference's step from the same state.

The reference of torch's fused and foreach forms is the single-tensor form. All three share much of their code, so each
is also held to the optimizer's formula.
"""

import re
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from opdb.known.models.training import LAST_FLOAT32_COUNT
from opdb.model.findings import Finding
from opdb.ops.spellings import Bound
from opdb.runtime import torch_hooks
from opdb.runtime.errors import Unchecked
from opdb.watching import parts, shards
from opdb.watching.calls import WatchedCall, require_apart
from opdb.watching.copies import require_data, tensors_in
from opdb.watching.facts import are_finite
from opdb.watching.parts import Copier, Part, Windows
from opdb.watching.pooling import PooledCall, rows_that_fit
from opdb.watching.recorded import OWN_REFERENCE, RecordedCall
from opdb.watching.script import Repro
from opdb.watching.step_rules import Reach, StepRules
from reference_impls import update_rules
from reference_impls.optimizers import stepped

# In float16 a moment underflows with ordinary gradients, and at which step depends on the order of the operations.
_FORMULA_DTYPES = (torch.bfloat16, torch.float32, torch.float64)
_FORMULA_ELEMENTS = parts.ELEMENTS // 16  # the formula is for bugs in a step's logic, which any element shows
_OF_A_PARAMETER = re.compile(r"result \((?:parameters\)\[(\d+)\]|(.*) of parameter (\d+)\))")


def with_gradients(group: dict[str, Any]) -> list[torch.Tensor]:
    return [param for param in group["params"] if param.grad is not None]


def is_fast(group: dict[str, Any]) -> bool:
    """Whether a group takes a fused or foreach step. On an accelerator, foreach is the default."""
    is_default = group.get("foreach", False) is None and not all(param.is_cpu for param in group["params"])
    return bool(group.get("fused") or group.get("foreach") or is_default)


def has_other_form(rules: StepRules, group: dict[str, Any]) -> bool:
    """Whether the group's step is other code than the optimizer that `rules` take as its reference."""
    return is_fast(group) or not rules.op.is_pytorchs


def has_formula(rules: StepRules, group: dict[str, Any]) -> bool:
    """Whether the group's step can be held to `update_rules`, element by element, for some of its parameters."""
    if not rules.op.is_pytorchs or not any(each.dtype in _FORMULA_DTYPES for each in group["params"]):
        return False
    return update_rules.has_rule(type(rules.optimizer).__name__, group)


def is_watched(rules: StepRules | None, group: dict[str, Any]) -> bool:
    """Whether a group's step is checked, or else listed as unchecked. `rules` is None if the optimizer has none."""
    return is_fast(group) if rules is None else has_other_form(rules, group) or has_formula(rules, group)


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
    default_dtype: torch.dtype = torch.float32,
) -> dict:
    torch.set_default_dtype(default_dtype)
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
        """`result` has each parameter's state after the step, or is None if that is to be read from the optimizer."""
        states = result or shards.local(list(map(self.rules.compared_state, self.parameters)))
        return stepped(self.bound.args[1], dict(zip(self.bound.args[1], states, strict=True)))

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


@dataclass
class GroupStep:
    """The step that one parameter group is about to take. Its methods copy what is needed to check it."""

    rules: StepRules
    group: dict[str, Any]
    unstarted: Collection[int]  # the ids of the parameters whose steps so far were all skipped by a `GradScaler`

    def _operands(self, parameters: list[torch.Tensor]) -> list[Any]:
        """Return the parameters, their gradients and their states. An unstarted one counts as having no state."""
        states = [{} if id(each) in self.unstarted else self.rules.state(each, self.group) for each in parameters]
        return [parameters, [each.grad for each in parameters], states]

    def _reach(self) -> Reach:
        """Return what an element's update depends on. Raise `Unchecked` if the step has no reference."""
        optimizer, parameters = self.rules.optimizer, with_gradients(self.group)
        if self.group.get("differentiable") or torch_hooks.has_own_hooks(optimizer):
            raise Unchecked("no reference for a step that has hooks or is differentiable")
        for tensor in tensors_in([parameters, [each.grad for each in parameters]]):
            require_data(tensor)
        reach = self.rules.reach(self.rules.options(self.group))
        if reach is Reach.ALL and (len(optimizer.param_groups) > 1 or any(map(torch_hooks.is_sharded, parameters))):
            raise Unchecked("no reference for a step that ties several groups or ranks together")
        return reach

    @cached_property
    def needing_other_ranks(self) -> list[torch.Tensor]:
        """The parameters that are DTensors, and whose update this rank can't compute from its own shards."""
        sharded = [each for each in with_gradients(self.group) if torch_hooks.is_sharded(each)]
        if sharded and self.rules.reach(self.rules.options(self.group)) is not Reach.ELEMENT:
            return sharded
        rows = _rows(self._operands(sharded))
        return [each for each, row in zip(sharded, rows, strict=True) if not shards.is_alike(row)]

    def on_this_rank(self, turn: int, checked: Collection[int]) -> list[WatchedCall]:
        """Return one `WatchedStep` for each reference. `checked` has the ids of the parameters that have had a turn."""
        reach, pooled = self._reach(), set(map(id, self.needing_other_ranks))
        parameters = [each for each in with_gradients(self.group) if id(each) not in pooled]
        parameters = _in_turn(parameters, checked, turn) if reach is Reach.TENSOR else parameters
        found: list[WatchedCall] = []
        if has_other_form(self.rules, self.group):
            operands = shards.local(self._operands(parameters))
            part = Windows.of(_rows(operands), turn) if reach is Reach.ELEMENT else Part()
            found.append(self._watched(parameters, operands, part))
        parameters = [each for each in parameters if each.dtype in _FORMULA_DTYPES]
        if parameters and has_formula(self.rules, self.group) and not is_skipped(self.rules.optimizer):
            operands = shards.local(self._operands(parameters))
            step = self._watched(parameters, operands, Windows.of(_rows(operands), turn, _FORMULA_ELEMENTS))
            # How an infinity spreads depends on the order of the formula's steps.
            if all(are_finite(step.recorded.copies)):  # type: ignore[arg-type]
                found.append(replace(step, recorded=self._by_formula(step.recorded)))
        if not found:
            raise Unchecked("no reference for its single-tensor form on these values")
        return found

    def pooled(self, name: Hashable, turn: int) -> PooledCall:
        """Return this rank's share of the step of some of the parameters that need other ranks."""
        self._reach()
        parameters = self.needing_other_ranks
        parameters = [parameters[index] for index in rows_that_fit(_rows(self._operands(parameters)), turn)]
        return PooledCall(
            name,
            [*self._operands(parameters), self.rules.options(self.group)],
            lambda full: self._watched(parameters, full[:3], Part(), full[3]),
            lambda _: list(map(self.rules.compared_state, parameters)),
        )

    def _watched(
        self, parameters: list[torch.Tensor], operands: list[Any], part: Part, options: dict[str, Any] | None = None
    ) -> WatchedStep:
        """Copy a `part` of `operands`, which are those of `parameters` as plain tensors."""
        rules, group, (params, grads, states) = self.rules, self.group, operands
        options = rules.options(group) if options is None else options
        require_apart(list(tensors_in([params, states])), grads)
        scale = getattr(rules.optimizer, "grad_scale", None)
        scaling = {"grad_scale": None if scale is None else scale.item(), "found_inf": is_skipped(rules.optimizer)}
        bound, copier = Bound((type(rules.optimizer).__name__, params, grads, states, options), scaling), Copier(part)

        was_skipped = any(id(each) in self.unstarted for each in parameters)
        tags = [name for name in ("fused", "capturable", "nesterov", "momentum") if group.get(name)]
        copies = copier.copy(bound.args)
        # The single-tensor form computes some of its schedules in the default dtype, and so is no better than that.
        is_coarse = rules.op.is_pytorchs and torch.get_default_dtype().itemsize < 4
        op = rules.op.having(coarsest=torch.get_default_dtype()) if is_coarse else rules.op
        recorded = RecordedCall.of(op, copies, scaling, tags=[*tags, *["first-step-skipped"] * was_skipped])
        recorded.further_room = rules.further_room(copies[1], parameters)
        settings = {"after_a_skipped_step": was_skipped, "default_dtype": torch.get_default_dtype()}
        repro = Repro(step_as_given, copies, scaling | settings) if rules.op.is_pytorchs else None
        # The step may write the gradients too: with a `GradScaler`, a fused step unscales them in place.
        targets: list[Any] = [params, states, options, grads if scale is not None or rules.overwrites_grad else []]
        return WatchedStep(recorded, copier, bound, repro, targets, rules=rules, parameters=parameters)

    def _by_formula(self, call: RecordedCall) -> RecordedCall:
        """Return the recorded step with the formula as its reference, and tags for the known bugs that this shows."""
        name, params, grads, states, options = call.args
        facts = {
            "single-tensor": not is_fast(self.group),
            "tensor-betas": any(map(torch.is_tensor, options.get("betas", ()))),
            "count=past-float32": any(each.get("step", 0) >= LAST_FLOAT32_COUNT for each in states),
            f"default_dtype={str(torch.get_default_dtype()).removeprefix('torch.')}": True,
        }
        # The optimizers keep counts and schedules in float32, whatever the parameter's dtype.
        op = call.op.having(reference=update_rules.one_step, coarsest=torch.float32)
        args = name, params, grads, states, update_rules.options_of(name, options)
        by_formula = replace(call, op=op, args=args, kwargs={"grad_scale": call.kwargs["grad_scale"]}, casts=True)
        return by_formula.tagged(OWN_REFERENCE, *(tag for tag, holds in facts.items() if holds))


def _rows(operands: Sequence[Sequence[Any]]) -> list[list[torch.Tensor]]:
    """Return for each parameter the tensors that are combined element by element: it, its gradient and its state."""
    return [list(tensors_in(each)) for each in zip(*operands, strict=True)]
