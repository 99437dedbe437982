"""Finds the reference for an optimizer's step, and the options and state to start that reference from.

For one of torch's optimizers, the reference is its single-tensor form. For a user's, it is the one that was given to
`opdb.define_optimizer`.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property, partial
from typing import Any

import torch

from opdb.checks.answers import REFUSALS
from opdb.model.op import DeclaredOptimizer, Op
from opdb.ops.spellings import op_named
from opdb.runtime.errors import Unchecked
from opdb.tensors.arguments import replaced
from opdb.watching.aside import same_random_numbers
from opdb.watching.copies import dense_of, tensors_in
from opdb.watching.own_kernels import declared_optimizers
from reference_impls.optimizers import SPEEDUPS, one_step, single_tensor_form, step_from

_NOT_OPTIONS = ("params", "param_names")
_PROBE_STEPS = 3


class Reach(Enum):
    """What the update of one element depends on, which says into what parts a large step can be divided."""

    ELEMENT = "that element"
    TENSOR = "its parameter"  # as in Adafactor, Muon and LAMB
    ALL = "other parameters too"  # as with a norm of all gradients


def _after_a_few_steps(
    make: Callable[[list[torch.Tensor]], Any], params: Sequence[torch.Tensor], grads: Sequence[Any]
) -> Any:
    """Return an optimizer that `make` has made for copies of `params`, after a few steps."""
    optimizer = make(own := [each.clone().requires_grad_() for each in params])
    for step in range(1, _PROBE_STEPS + 1):
        for param, grad in zip(own, grads, strict=True):
            param.grad = (grad * step).sin() * 10
        optimizer.step()
    return optimizer


def _reach_of(make: Callable[[list[torch.Tensor]], Any]) -> Reach:
    """Find an optimizer's `Reach` by trial: step a matrix beside another, then alone, and then one row of it alone."""
    numbers = torch.randn(4, 8, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))

    def final(params: Sequence[torch.Tensor], grads: Sequence[torch.Tensor]) -> torch.Tensor:
        return _after_a_few_steps(make, params, grads).param_groups[0]["params"][0].detach()

    def agrees(expected: torch.Tensor, *operands: Sequence[torch.Tensor]) -> bool:
        try:
            return torch.allclose(final(*operands), expected, rtol=1e-14, atol=0)
        except (*REFUSALS, AssertionError):  # it takes only matrices
            return False

    together = final(list(numbers[:2]), list(numbers[2:]))
    if not agrees(together, [numbers[0]], [numbers[2]]):
        return Reach.ALL
    return Reach.ELEMENT if agrees(together[0], [numbers[0, 0]], [numbers[2, 0]]) else Reach.TENSOR


@dataclass
class StepRules:
    """How to check the steps of one of torch's own optimizers. `DeclaredRules` adapts it to a user's."""

    owner: weakref.ref[Any]  # the optimizer; the rules are kept for as long as it lives
    op: Op
    overwrites_grad: bool = False
    _reaches: dict[str, Reach] = field(default_factory=dict)

    @property
    def optimizer(self) -> Any:
        return self.owner()

    def options(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """Return the options of a group, as the reference takes them."""
        return {name: value for name, value in group.items() if name not in _NOT_OPTIONS}

    def reference_for(self, options: dict[str, Any], params: list[torch.Tensor]) -> Any:
        return single_tensor_form(type(self.optimizer).__name__, params, options)

    def reach(self, options: dict[str, Any]) -> Reach:
        """Return what an element's update depends on under these options. The answer is cached."""
        # A warm-up starts at a rate of 0, at which any step would seem to treat each element by itself.
        # The trial runs on the CPU, so a number takes the place of each option that is a tensor.
        plain = replaced(options, torch.Tensor, lambda _: 0.5) | {"lr": 0.1}
        key = repr({name: bool(value) if type(value) in (int, float) else value for name, value in plain.items()})
        if key not in self._reaches:
            with same_random_numbers(()):
                self._reaches[key] = _reach_of(partial(self.reference_for, plain))
        return self._reaches[key]

    @property
    def takes_turns(self) -> bool:
        """Whether a step of many large parameters is checked in only some of them."""
        return Reach.TENSOR in self._reaches.values()

    def state(self, param: torch.Tensor, group: Mapping[str, Any]) -> dict[str, Any]:
        """Return the state from which the reference steps a parameter."""
        return dict(self.optimizer.state.get(param, {}))

    def compared_state(self, param: torch.Tensor) -> dict[str, Any]:
        """Return the entries of a parameter's state that are compared after the step."""
        return dict(self.optimizer.state.get(param, {}))

    def further_room(self, before: list[torch.Tensor], parameters: list[torch.Tensor]) -> Callable[[Any], Any] | None:
        """Return a function from the reference's result to extra tolerance for each element, or None for no extra."""
        return None


@dataclass(kw_only=True)
class DeclaredRules(StepRules):
    """How to check a user's optimizer, whose options and state are matched with the reference's by name."""

    declared: DeclaredOptimizer
    defaults: Sequence[Mapping[str, Any]]  # the group of a new tested optimizer, before and after some steps

    @cached_property
    def _reference(self) -> Any:
        with same_random_numbers(()):
            return _after_a_few_steps(self.declared.reference, [torch.ones(8, 6)], [torch.ones(8, 6)])

    @property
    def _reference_state(self) -> dict[str, Any]:
        return next(iter(self._reference.state.values()), {})

    def options(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """Return the learning rate, and the options that the program has changed from their defaults.

        The others needn't be passed on, since the declaration says that the two optimizers agree at their defaults.
        """
        changed = {
            name: value
            for name, value in super().options(group).items()
            if name in self.defaults[-1] and name not in (*SPEEDUPS, *self._reference_state)
            if name == "lr" or all(repr(value) != repr(each.get(name)) for each in self.defaults)
        }
        for name in changed.keys() - self._reference.param_groups[0].keys():
            raise Unchecked(f"its reference has no option {name}")
        return changed | {"lr": float(changed["lr"])} if "lr" in changed else changed

    def reference_for(self, options: dict[str, Any], params: list[torch.Tensor]) -> Any:
        return _with_options(self.declared.reference, params, options)

    def _like_reference(self, param: torch.Tensor, name: str, value: Any) -> Any:
        """Return an entry of the state in the type, dtype and shape that the reference keeps it in."""
        theirs = self._reference_state[name]
        if not torch.is_tensor(theirs):
            return type(theirs)(value) if isinstance(theirs, int | float) else value
        if not theirs.dim():
            return torch.tensor(float(value), dtype=theirs.dtype)
        return value.to(param.dtype).view_as(param) if value.numel() == param.numel() else value.to(param.dtype)

    def state(self, param: torch.Tensor, group: Mapping[str, Any]) -> dict[str, Any]:
        own = self.declared.read_state(self.optimizer, param)
        found = {name: own.get(name, group.get(name)) for name in self._reference_state} if own else {}
        for name, value in found.items():
            is_alike = self.declared.state is None or name in self.declared.state or name == "step"
            if (value is None or not is_alike) and self._reference_state[name] is not None:
                raise Unchecked(f"its reference needs the state {name}")
        return {name: self._like_reference(param, name, value) for name, value in found.items() if value is not None}

    def compared_state(self, param: torch.Tensor) -> dict[str, Any]:
        own, listed = self.declared.read_state(self.optimizer, param), self.declared.state
        names = (name for name in own if name in self._reference_state and (listed is None or name in listed))
        return {name: self._like_reference(param, name, own[name]) for name in names if own[name] is not None}

    def further_room(self, before: list[torch.Tensor], parameters: list[torch.Tensor]) -> Callable[[Any], Any] | None:
        """Allow for state that has fewer bits than its parameter: it is rounded, and the update may use it rounded."""

        def room(ref: dict[str, Any]) -> dict[str, Any]:
            stored = tensors_in([self.optimizer.state.get(each) for each in parameters])
            narrow = {each.dtype for each in map(dense_of, stored) if each.dim() and each.is_floating_point()}
            eps = max((torch.finfo(each).eps for each in narrow - {each.dtype for each in before}), default=0.0)
            error = self.declared.state_error or 0.0

            def of_state(state: torch.Tensor) -> torch.Tensor:
                return 2 * eps * state.abs() + error * state.abs().max() if state.dim() and state.numel() else state * 0

            updates = (after - start for after, start in zip(ref["parameters"], before, strict=True))
            rooms = [(4 * eps + 10 * error) * (each.abs() + each.abs().mean()) for each in updates]
            return {name: rooms if name == "parameters" else of_state(value) for name, value in ref.items()}

        return room


def _with_options(factory: Callable[..., Any], params: list[torch.Tensor], options: dict[str, Any]) -> Any:
    optimizer = factory(params)
    optimizer.param_groups[0].update(options)
    return optimizer


def _declared_step(
    factory: Callable[..., Any], name: str, params: Any, grads: Any, states: Any, options: Any, **scaling: Any
) -> Any:
    optimizer = _with_options(factory, [each.requires_grad_() for each in params], options)
    return step_from(optimizer, grads, states, **scaling)


def rules_for(optimizer: Any, example: torch.Tensor) -> StepRules | None:
    """Return the rules for an optimizer, or None if it has no reference. `example` is one of its parameters."""
    own: Any = type(optimizer)
    name = own.__name__
    if own is getattr(torch.optim, name, None) and (op := op_named(f"optim.{name.lower()}")):
        return StepRules(weakref.ref(optimizer), op.having(reference=one_step, counts=None))
    for op in declared_optimizers():
        declared, like = op.arguments.optimizer, dense_of(example).new_ones(64, 64)
        assert declared is not None
        try:
            if type(fresh := declared.tested([like.clone().requires_grad_()])) is not own:
                continue
            with same_random_numbers([str(like.device)]):
                defaults = [fresh.param_groups[0], _after_a_few_steps(declared.tested, [like], [like]).param_groups[0]]
        except (*REFUSALS, AssertionError):  # it is for other parameters, or needs options
            continue
        op = op.having(reference=partial(_declared_step, declared.reference))
        return DeclaredRules(weakref.ref(optimizer), op, declared.overwrites_grad, declared=declared, defaults=defaults)
    return None
