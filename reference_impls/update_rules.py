"""The update rule of each `torch.optim` optimizer as a formula, for one real parameter and hyperparameters as floats.

They call nothing of `torch.optim`, so its single-tensor form can be held to them too. A rule takes the parameter, its
gradient, its state and the number of the step, which starts at 1. It updates the state and returns the new parameter.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from reference_impls.optimizers import stepped

State = dict[str, Tensor]
Pair = tuple[float, float]


def _average(state: State, name: str, new: Tensor, decay: float) -> Tensor:
    """Move a moving average, which starts at zero, towards `new`, and return it."""
    state[name] = decay * state.get(name, 0) + (1 - decay) * new
    return state[name]


def _scalar(value: float, like: Tensor) -> Tensor:
    return torch.tensor(value, dtype=torch.promote_types(torch.get_default_dtype(), torch.float32), device=like.device)


def sgd(
    param: Tensor, grad: Tensor, state: State, step: int, *, lr: float, momentum: float = 0, dampening: float = 0,
    nesterov: bool = False,
) -> Tensor:  # fmt: skip
    if momentum:
        earlier = state.get("momentum_buffer")
        velocity = grad.clone() if earlier is None else momentum * earlier + (1 - dampening) * grad
        state["momentum_buffer"] = velocity
        grad = grad + momentum * velocity if nesterov else velocity
    return param - lr * grad


def adam(
    param: Tensor, grad: Tensor, state: State, step: int, *, lr: float, betas: Pair, eps: float, amsgrad: bool = False
) -> Tensor:
    mean, square = _average(state, "exp_avg", grad, betas[0]), _average(state, "exp_avg_sq", grad * grad, betas[1])
    if amsgrad:
        square = state["max_exp_avg_sq"] = torch.maximum(state.get("max_exp_avg_sq", square), square)
    return param - lr * (mean / (1 - betas[0] ** step) / ((square / (1 - betas[1] ** step)).sqrt() + eps))


def sparse_adam(param: Tensor, grad: Tensor, state: State, step: int, *, lr: float, betas: Pair, eps: float) -> Tensor:
    """An element without a gradient keeps its value and its moments. `eps` is added before the bias is corrected."""
    has_gradient = grad != 0
    for name, new, decay in (("exp_avg", grad, betas[0]), ("exp_avg_sq", grad * grad, betas[1])):
        old = state.get(name, 0)
        state[name] = _average(state, name, new, decay).where(has_gradient, old)
    rate = lr * math.sqrt(1 - betas[1] ** step) / (1 - betas[0] ** step)
    return (param - rate * (state["exp_avg"] / (state["exp_avg_sq"].sqrt() + eps))).where(has_gradient, param)


def adamax(param: Tensor, grad: Tensor, state: State, step: int, *, lr: float, betas: Pair, eps: float) -> Tensor:
    mean = _average(state, "exp_avg", grad, betas[0])
    state["exp_inf"] = (grad.abs() + eps).clamp(min=betas[1] * state.get("exp_inf", 0))
    return param - lr / (1 - betas[0] ** step) * (mean / state["exp_inf"])


def nadam(
    param: Tensor, grad: Tensor, state: State, step: int, *, lr: float, betas: Pair, eps: float, momentum_decay: float
) -> Tensor:
    now, following = (betas[0] * (1 - 0.96 ** (each * momentum_decay) / 2) for each in (step, step + 1))
    product = now * float(state.get("mu_product", 1))
    state["mu_product"] = _scalar(product, param)
    mean, square = _average(state, "exp_avg", grad, betas[0]), _average(state, "exp_avg_sq", grad * grad, betas[1])
    ahead = following / (1 - product * following) * mean + (1 - now) / (1 - product) * grad
    return param - lr * (ahead / ((square / (1 - betas[1] ** step)).sqrt() + eps))


def radam(param: Tensor, grad: Tensor, state: State, step: int, *, lr: float, betas: Pair, eps: float) -> Tensor:
    mean = _average(state, "exp_avg", grad, betas[0]) / (1 - betas[0] ** step)
    square, correction = _average(state, "exp_avg_sq", grad * grad, betas[1]), 1 - betas[1] ** step
    longest = 2 / (1 - betas[1]) - 1
    length = longest - 2 * step * betas[1] ** step / correction  # of the window that the second moment stands for
    if length <= 5:
        return param - lr * mean
    rectifier = math.sqrt((length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length))
    return param - lr * rectifier * math.sqrt(correction) * (mean / (square.sqrt() + eps))


def adagrad(
    param: Tensor, grad: Tensor, state: State, step: int, *, lr: float, eps: float, lr_decay: float,
    initial_accumulator_value: float = 0,
) -> Tensor:  # fmt: skip
    state["sum"] = state.get("sum", initial_accumulator_value) + grad * grad
    return param - lr / (1 + (step - 1) * lr_decay) * (grad / (state["sum"].sqrt() + eps))


def adadelta(param: Tensor, grad: Tensor, state: State, step: int, *, lr: float, rho: float, eps: float) -> Tensor:
    earlier = state.get("acc_delta", torch.zeros_like(param))
    change = (earlier + eps).sqrt() / (_average(state, "square_avg", grad * grad, rho) + eps).sqrt() * grad
    _average(state, "acc_delta", change * change, rho)
    return param - lr * change


def rmsprop(
    param: Tensor, grad: Tensor, state: State, step: int, *, lr: float, alpha: float, eps: float, momentum: float = 0
) -> Tensor:
    change = grad / (_average(state, "square_avg", grad * grad, alpha).sqrt() + eps)
    if momentum:
        change = state["momentum_buffer"] = momentum * state.get("momentum_buffer", 0) + change
    return param - lr * change


def rprop(param: Tensor, grad: Tensor, state: State, step: int, *, lr: float, etas: Pair, step_sizes: Pair) -> Tensor:
    trend, size = grad * state.get("prev", 0), state.get("step_size", torch.full_like(param, lr))
    state["step_size"] = torch.where(trend > 0, size * etas[1], size.where(trend == 0, size * etas[0])).clamp(
        *step_sizes
    )
    state["prev"] = grad.where(trend >= 0, 0)
    return param - state["prev"].sign() * state["step_size"]


def asgd(
    param: Tensor, grad: Tensor, state: State, step: int, *, lr: float, lambd: float, alpha: float, t0: float
) -> Tensor:
    rate, weight = float(state.get("eta", lr)), float(state.get("mu", 1))
    param = param * (1 - lambd * rate) - rate * grad
    _average(state, "ax", param, 1 - weight)
    state["eta"] = _scalar(lr / (1 + lambd * lr * step) ** alpha, param)
    state["mu"] = _scalar(1 / max(1, step - t0), param)
    return param


def _root_mean_square(tensor: Tensor) -> float:
    return math.sqrt(tensor.double().square().mean())


def adafactor(
    param: Tensor, grad: Tensor, state: State, step: int, *, lr: float, beta2_decay: float, eps: Pair, d: float,
    weight_decay: float = 0,
) -> Tensor:  # fmt: skip
    decay, square = 1 - step**beta2_decay, grad * grad
    if grad.dim() > 1:
        rows = _average(state, "row_var", square.mean(-1, keepdim=True), decay)
        columns = _average(state, "col_var", square.mean(-2, keepdim=True), decay)
        variance = rows * columns / rows.mean(-2, keepdim=True).clamp(min=eps[0])
    else:
        variance = _average(state, "variance", square, decay)
    change = grad / variance.clamp(min=eps[0] ** 2).sqrt()
    rate = max(eps[1], _root_mean_square(param)) * min(lr, step**-0.5)
    return param * (1 - lr * weight_decay) - rate / max(1, _root_mean_square(change) / d) * change


def _decaying(
    rule: Callable[..., Tensor], param: Tensor, grad: Tensor, state: State, step: int, *, weight_decay: float = 0,
    decoupled_weight_decay: bool = False, **options: Any,
) -> Tensor:  # fmt: skip
    """Apply a rule with weight decay, which either shrinks the parameter or is added to the gradient."""
    if decoupled_weight_decay:
        return rule(param * (1 - options["lr"] * weight_decay), grad, state, step, **options)
    return rule(param, grad + weight_decay * param if weight_decay else grad, state, step, **options)


RULES: dict[str, Callable[..., Tensor]] = {
    "SGD": partial(_decaying, sgd),
    "Adam": partial(_decaying, adam),
    "AdamW": partial(_decaying, adam, decoupled_weight_decay=True),
    "SparseAdam": sparse_adam,
    "Adamax": partial(_decaying, adamax),
    "NAdam": partial(_decaying, nadam),
    "RAdam": partial(_decaying, radam),
    "Adagrad": partial(_decaying, adagrad),
    "Adadelta": partial(_decaying, adadelta),
    "RMSprop": partial(_decaying, rmsprop),
    "Rprop": rprop,
    "ASGD": partial(_decaying, asgd),
    "Adafactor": adafactor,
}
# These keywords choose how PyTorch computes a step, and may not change its result.
_OF_THE_FORM = ("foreach", "fused", "capturable", "differentiable", "compiler", "default_dtype", "count_shape")


def _as_floats(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_as_floats, value))
    return value.item() if isinstance(value, Tensor) else value


def steps(
    name: str,
    initial: Sequence[Tensor],
    gradients: Sequence[Sequence[Tensor]],
    *,
    warm_up: bool = False,
    count: int = 1,
    grad_scale: Tensor | None = None,
    found_inf: Sequence[Tensor] = (),
    maximize: bool = False,
    **options: Any,
) -> list[Any]:
    """Return the parameters after a step with each list of `gradients`, their state by sorted name, and their counts.

    With `warm_up`, the rate is 0 at first and grows by `lr` with each step. The first step counts for `count` steps.
    `found_inf` has a flag for each step, which skips it.
    """
    options = {key: _as_floats(value) for key, value in options.items() if key not in _OF_THE_FORM}
    params, states = list(initial), [State() for _ in initial]
    taken = [grads for index, grads in enumerate(gradients) if not (found_inf and found_inf[index])]
    factor = (-1 if maximize else 1) / (_as_floats(grad_scale) or 1)
    for index, grads in enumerate(taken):
        step, rate = count + index if index else 1, options["lr"] * (index if warm_up else 1)
        params = [
            RULES[name](param, grad * factor, state, step, **options | {"lr": rate})
            for param, grad, state in zip(params, grads, states, strict=True)
        ]
    counts = [] if name == "SGD" else [count + len(taken) - 1] * len(params)
    return [params, [[state[key] for key in sorted(state)] for state in states], counts]


@cache
def _keywords(name: str) -> tuple[set[str], set[str]]:
    """Return the options that one of torch's optimizers takes, and those that its rule here does."""
    theirs = inspect.signature(getattr(torch.optim, name)).parameters.keys() - {"params", *_OF_THE_FORM}
    rule = getattr(RULES[name], "args", [RULES[name]])[0]
    return theirs, {*inspect.signature(rule).parameters, *inspect.signature(_decaying).parameters, "maximize"}


def has_rule(name: str, group: dict[str, Any]) -> bool:
    """Whether `one_step` can take a parameter group's step, which it then does for each dense element by itself."""
    if name not in RULES or RULES[name] in (adafactor, sparse_adam):
        return False
    theirs, ours = _keywords(name)
    return not any(group.get(key) for key in theirs - ours)


def options_of(name: str, group: dict[str, Any]) -> dict[str, Any]:
    """Return a parameter group's options as `one_step` takes them, without such keys as a scheduler's `initial_lr`."""
    theirs, ours = _keywords(name)
    return {key: _as_floats(group[key]) for key in sorted(theirs & ours & group.keys())}


def one_step(
    name: str,
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    states: Sequence[dict[str, Any]],
    options: dict[str, Any],
    grad_scale: float | None = None,
) -> dict[str, Any]:
    """Return the parameters, and their state by name, after one step from the given state."""
    options, new_states = dict(options), {}
    factor = (-1 if options.pop("maximize", False) else 1) / (grad_scale or 1)
    for param, grad, old in zip(params, grads, states, strict=True):
        state = {key: value for key, value in old.items() if value is not None}
        step = round(float(state.pop("step", 0))) + 1
        moved = RULES[name](param, grad * factor, state, step, **options)
        new_states[moved] = state if name == "SGD" else state | {"step": torch.tensor(step)}
    return stepped(list(new_states), new_states)
