"""The training loop that a user's optimizer and its reference both run.

Standalone scripts hold a copy of this code, so it needs nothing but torch.
"""

import inspect
import io
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

# A usual learning rate moves a parameter by less than its rounding.
LEARNING_RATE = 0.0625
GRAD_SCALE = 4.0
OVERFLOWING_STEP = 1


def state_of(
    optimizer: Any, param: torch.Tensor, read: Callable[..., Any] | None = None, has_stepped: bool = False
) -> dict[str, Any]:
    """Return the tensors and numbers that an optimizer keeps for a parameter, with tensor subclasses dequantised.

    `read` is the user's `read_state`. It isn't asked about a parameter that has neither state nor a step behind it.
    """
    state = optimizer.state.get(param, {})
    if read is not None and (state or has_stepped):
        state = read(optimizer, param)
    plain: dict[str, Any] = {}
    for name, value in state.items():
        if isinstance(value, torch.Tensor):
            is_wrapped = type(value).dequantize is not torch.Tensor.dequantize
            plain[str(name)] = value.dequantize() if is_wrapped or value.is_quantized else value
        elif isinstance(value, int | float):
            plain[str(name)] = value
    return plain


def is_rounded(name: str, value: Any, param: torch.Tensor, is_quantised: bool) -> bool:
    """Whether a state entry has a number for each element of its parameter, in fewer bits than float32 has."""
    if name == "step" or not isinstance(value, torch.Tensor) or not value.is_floating_point():
        return False
    return (value.dim() > 0 or param.dim() == 0) and (is_quantised or value.element_size() < 4)


def with_its_strides(tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy that keeps the gaps between the elements too, which `clone` doesn't."""
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


class TrainingLoop:
    """One optimizer on copies of the parameters. `plan` says what happens at which step: see `optimizer_samples`."""

    def __init__(
        self, make: Callable[..., Any], initial: Sequence[torch.Tensor], plan: dict[str, Any], options: dict[str, Any]
    ) -> None:
        self.make, self.plan, self.options = make, plan, options
        self.params = [torch.nn.Parameter(with_its_strides(each)) for each in initial]
        self.changed_gradients = [0] * len(initial)  # for each parameter, the number of steps that changed its `.grad`
        self.stepped: set[int] = set()  # the parameters that have had a gradient
        self.factor = 0.0 if plan["warm_up"] else 1.0  # what a scheduler would multiply the learning rates by
        self.rates: list[float | None] = []
        self.group_count = 1 if plan["loop"] == "group-added" else plan["groups"]
        self.optimizer = self.new_optimizer()

    def group(self, index: int) -> dict[str, Any]:
        params = self.params[index :: self.plan["groups"]]
        if not (index and self.plan["second_group"]):
            return {"params": params}
        # A group may spell an option in another way than the constructor does, as "beta1" and "beta2" for `betas`.
        # So its keys are taken from an optimizer that was constructed with the options.
        stand_ins = [torch.nn.Parameter(each.detach().clone()) for each in params]
        return self.make(stand_ins, **self.options | self.plan["second_group"]).param_groups[0] | {"params": params}

    def new_optimizer(self) -> Any:
        groups = [self.group(index) for index in range(self.group_count)]
        optimizer = self.make(self.params if self.plan["groups"] == 1 else groups, **self.options)
        self.rates = []
        self.adopt_new_groups(optimizer)
        return optimizer

    def adopt_new_groups(self, optimizer: Any) -> None:
        """Give each group that is new a learning rate of its own."""
        for group in optimizer.param_groups[len(self.rates) :]:
            given = group.get("lr")
            if not isinstance(given, float | torch.Tensor):
                self.rates.append(None)
                continue
            self.rates.append((float(given) if "lr" in self.options else LEARNING_RATE) / (len(self.rates) + 1))
            if isinstance(given, torch.Tensor):  # the other groups and later samples may hold the same tensor
                group["lr"] = given.clone()
            elif self.plan["tensor_lr"]:
                is_double = any(each.dtype in (torch.float64, torch.complex128) for each in self.params)
                group["lr"] = torch.zeros((), dtype=torch.float64 if is_double else torch.float32)
        self.schedule(optimizer, self.factor)

    def schedule(self, optimizer: Any, factor: float) -> None:
        """Set the learning rates as PyTorch's schedulers do, which fill a tensor and replace a float."""
        self.factor = factor
        for group, rate in zip(optimizer.param_groups, self.rates, strict=False):
            if rate is not None and isinstance(group["lr"], torch.Tensor):
                group["lr"].fill_(rate * factor)
            elif rate is not None:
                group["lr"] = rate * factor

    def halfway(self) -> None:
        if self.plan["event"] == "reloaded":
            checkpoint = io.BytesIO()
            torch.save(self.optimizer.state_dict(), checkpoint)
            self.optimizer = self.new_optimizer()
            self.optimizer.load_state_dict(torch.load(io.BytesIO(checkpoint.getvalue()), weights_only=False))
        if self.plan["event"] == "lr-changed":
            self.schedule(self.optimizer, 0.5)
        if self.plan["loop"] == "group-added":
            self.optimizer.add_param_group(self.group(1))
            self.group_count = 2
            self.adopt_new_groups(self.optimizer)

    def set_gradients(self, gradients: Sequence[torch.Tensor | None]) -> None:
        for param, gradient in zip(self.params, gradients, strict=True):
            if self.plan["loop"] == "grad-reused" and gradient is not None and param.grad is not None:
                param.grad.copy_(gradient)  # as after `zero_grad(set_to_none=False)`
            else:
                param.grad = None if gradient is None else with_its_strides(gradient)

    def step_with_closure(self, gradients: Sequence[torch.Tensor | None]) -> None:
        losses = []

        def closure() -> torch.Tensor:
            losses.append(torch.ones((), requires_grad=True) * 2)
            losses[-1].backward()  # raises if `step` has left gradients disabled
            self.set_gradients(gradients)
            return losses[-1]

        try:
            self.optimizer.step(closure)
        except (AssertionError, RuntimeError, ValueError):
            if losses:
                raise
            self.set_gradients(gradients)  # it has refused the closure without calling it, which it may
            self.optimizer.step()

    def step_with_grad_scaler(self, gradients: Sequence[torch.Tensor | None], has_overflowed: bool) -> None:
        """Hand over what GradScaler does to an optimizer that unscales the gradients, and skips a step, by itself."""
        scale, device = torch.inf if has_overflowed else GRAD_SCALE, self.params[0].device
        self.set_gradients([None if each is None else each * scale for each in gradients])
        self.optimizer.grad_scale = torch.tensor(GRAD_SCALE, dtype=torch.float32, device=device)
        self.optimizer.found_inf = torch.tensor(has_overflowed, dtype=torch.float32, device=device)
        self.optimizer.step()
        del self.optimizer.grad_scale, self.optimizer.found_inf

    def takes(self, keyword: str) -> bool:
        return keyword in inspect.signature(self.optimizer.step).parameters

    def step(self, number: int, given: Sequence[torch.Tensor], is_reference: bool) -> None:
        plan = self.plan
        if number and number == plan["warm_up"]:
            self.schedule(self.optimizer, 1.0)
        if number == (plan["warm_up"] + plan["steps"]) // 2:
            self.halfway()
        gradients = [
            None if (index == 1 and number in plan["absent"]) or index % plan["groups"] >= self.group_count else each
            for index, each in enumerate(given)
        ]
        has_overflowed = plan["loop"] == "grad-scaler" and number == OVERFLOWING_STEP
        if not has_overflowed:
            self.stepped.update(index for index, each in enumerate(gradients) if each is not None)
        loop = "plain" if is_reference else plan["loop"]
        unscales = loop == "grad-scaler" and getattr(self.optimizer, "_step_supports_amp_scaling", False)
        if unscales and not self.takes("grad_scaler"):
            self.step_with_grad_scaler(gradients, has_overflowed)
            return  # it may leave the unscaled gradients in `.grad`
        if has_overflowed:
            return
        if loop == "closure" and self.takes("closure"):
            self.step_with_closure(gradients)
        else:
            self.set_gradients(gradients)
            self.optimizer.step()
        for index, (param, gradient) in enumerate(zip(self.params, gradients, strict=True)):
            if not is_reference and gradient is not None:
                self.changed_gradients[index] += param.grad is None or not torch.equal(param.grad, gradient)


def run_tested(
    make: Callable[..., Any],
    read: Callable[..., Any] | None,
    names: Collection[str] | None,
    is_quantised: bool,
    initial: Sequence[torch.Tensor],
    gradients: Sequence[Sequence[torch.Tensor]],
    plan: dict[str, Any],
    /,
    **options: Any,
) -> dict[str, Any]:
    """Return the tested optimizer's final parameters and state, and what it did on the way.

    "after_step" has, for each step from the last of the warm-up on, each parameter's state entries that are rounded.
    "narrow_state" has the eps of each entry that is less precise than its parameter, whether it is compared or not.
    """
    loop = TrainingLoop(make, initial, plan, options)

    narrow_state: dict[str, float] = {}

    def state(index: int) -> dict[str, Any]:
        param = loop.params[index]
        whole = state_of(loop.optimizer, param, read, index in loop.stepped)
        for name, value in whole.items():
            if is_rounded(name, value, param, False) and value.dtype != param.dtype:
                narrow_state[name] = torch.finfo(value.dtype).eps
        return {name: value for name, value in whole.items() if names is None or name in names}

    after_step = []
    rounded_names: list[set[str]] = [set() for _ in initial]
    for number in range(plan["steps"]):
        try:
            loop.step(number, gradients[number % len(gradients)], is_reference=False)
        except TypeError as error:
            if not plan["tensor_lr"]:
                raise
            raise NotImplementedError("it takes no tensor as its learning rate") from error
        if number + 1 < plan["warm_up"]:
            continue
        rounded = []
        for index, (param, own) in enumerate(zip(loop.params, rounded_names, strict=True)):
            entries = state(index) if index in loop.stepped else {}
            # A name stays in the set, because `load_state_dict` widens the state to the parameter's dtype.
            own.update(name for name, value in entries.items() if is_rounded(name, value, param, is_quantised))
            rounded.append({name: value.detach().clone() for name, value in entries.items() if name in own})
        after_step.append(rounded)
    kept = (each for own in loop.optimizer.state.values() if isinstance(own, dict) for each in own.values())
    tensors = [each for each in kept if isinstance(each, torch.Tensor)]
    return {
        "parameters": [param.detach() for param in loop.params],
        "state": [state(index) for index in range(len(initial))],
        "after_step": after_step,
        "narrow_state": narrow_state,
        "looks_quantised": any(type(each) is not torch.Tensor or each.element_size() == 1 for each in tensors),
        "changed_gradients": loop.changed_gradients,
    }


def run_reference(
    make: Callable[..., Any],
    initial: Sequence[torch.Tensor],
    gradients: Sequence[Sequence[torch.Tensor]],
    plan: dict[str, Any],
    /,
    **options: Any,
) -> dict[str, Any]:
    """Return the reference's final parameters and state.

    It is never saved and loaded, nor given a closure, a scaled gradient or a tensor for its learning rate. None of
    those may change the result, and two forms of one class would share a fault in them.

    The comparison may put a function in `plan["observer"]`. That is called after the warm-up and after each later
    step, with the optimizer, the parameters and their state, and it may overwrite the state.
    """
    plain = {"event": plan["event"].replace("reloaded", "none"), "tensor_lr": False}
    loop = TrainingLoop(make, initial, plan | plain | {"loop": plan["loop"].replace("grad-reused", "plain")}, options)
    for number in range(plan["steps"]):
        loop.step(number, gradients[number % len(gradients)], is_reference=True)
        if "observer" in plan and number + 1 >= plan["warm_up"]:
            plan["observer"](loop.optimizer, loop.params, [state_of(loop.optimizer, each) for each in loop.params])
    return {
        "parameters": [param.detach() for param in loop.params],
        "state": [state_of(loop.optimizer, param) for param in loop.params],
    }
