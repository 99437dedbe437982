"""`opdb.define_optimizer`, and optimizer state that is matched by name."""

from functools import partial

import pytest
import torch
from kernels import kinds, own_registry, run  # noqa: F401

import opdb

CHEAP = {"max_elements": 2000, "without": "late-steps", "tags": "steps=6"}


class Adam(torch.optim.Optimizer):
    """Keeps its state in another order than PyTorch's, with a Python number for the step, and one entry more."""

    def __init__(self, params, lr=1e-3, weight_decay=0.0, bug=None):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})
        self.bug, self.steps, self.first_lr = bug, 0, {}

    def load_state_dict(self, saved):
        super().load_state_dict(saved | {"state": {}} if self.bug == "forgets" else saved)

    @torch.no_grad()
    def step(self):
        self.steps += 1
        for index, group in enumerate(self.param_groups):
            lr = self.param_groups[0 if self.bug == "one-group" else index]["lr"]
            lr = self.first_lr.setdefault(index, lr) if self.bug == "cached-lr" else lr
            for param in group["params"]:
                if param.grad is not None or self.bug == "missing-is-zero":
                    self.update(param, torch.zeros_like(param) if param.grad is None else param.grad, lr, group)

    def update(self, param, grad, lr, group):
        state = self.state[param]
        grad = grad + group["weight_decay"] * param * (self.bug != "no-decay")
        sign = -1 if self.bug == "state" else 1
        state["own"], state["step"] = torch.ones(3), state.get("step", 0) + 1
        state["exp_avg_sq"] = 0.999 * state.get("exp_avg_sq", 0) + 0.001 * grad * grad
        state["exp_avg"] = 0.9 * state.get("exp_avg", 0) + 0.1 * grad * sign
        step = max(each.get("step", 0) for each in self.state.values()) if self.bug == "shared-step" else state["step"]
        param -= (
            lr * sign * state["exp_avg"] / (1 - 0.9**step) / ((state["exp_avg_sq"] / (1 - 0.999**step)).sqrt() + 1e-8)
        )
        if self.bug == "float32":
            param.copy_(param.float())


def results(bug=None, reference=torch.optim.Adam, **declared):
    options = {"weight_decay": [0.0, 0.1]}
    opdb.define_optimizer("mine.adam", partial(Adam, bug=bug), reference, options=options, **CHEAP, **declared)
    return run((), "mine.adam", backend=None, level="default", fuzz=3)


def test_a_right_optimizer_passes():
    assert {result.outcome for result in results()} == {"passed"}


@pytest.mark.parametrize(
    ("bug", "tag"),
    [
        ("forgets", "event=reloaded"),
        ("cached-lr", "event=lr-changed"),
        ("one-group", "groups=2|groups=differing"),
        ("no-decay", "weight_decay=0.1"),
        ("missing-is-zero", None),
        ("shared-step", None),
        ("state", None),
    ],
)
def test_a_planted_bug_fails(bug, tag):
    found = results(bug)
    assert kinds(found) == {"wrong-value"}
    assert tag is None or all(set(tag.split("|")) & set(each.tags) for result in found for each in result.new_findings)


@pytest.mark.parametrize(("bug", "expected"), [(None, set()), ("float32", {"wrong-value"})])
def test_float64_parameters_are_held_to_their_own_precision(bug, expected):
    opdb.define_optimizer("mine.adam", partial(Adam, bug=bug), torch.optim.Adam, dtypes="float64", **CHEAP)
    assert kinds(run("forward", "mine.adam", backend=None, dtypes="float64")) == expected


def test_state_that_means_something_else_can_be_left_out():
    assert kinds(results("state", state=["step", "exp_avg_sq"])) == set()


def test_a_fault_in_loading_shows_though_the_reference_shares_it():
    assert kinds(results("forgets", partial(Adam, bug="forgets"))) == {"wrong-value"}


def test_an_option_that_a_side_lacks_gets_a_message_at_once():
    with pytest.raises(opdb.UsageError, match=r"the tested optimizer of mine\.adam .*'eps'"):
        opdb.define_optimizer("mine.adam", Adam, torch.optim.Adam, options={"eps": [1e-3]})


@pytest.mark.parametrize(("factor", "expected"), [(1, set()), (2, {"wrong-value"})])
def test_a_backend_names_its_state_in_any_order(factor, expected):
    @opdb.implements("optim.adam", backend="mine", dtypes="float32", families="foreach", max_elements=2000)
    def adam(name, initial, gradients, foreach, lr, maximize, weight_decay, betas, eps, amsgrad, capturable):
        params = [each.clone() for each in initial]
        optimizer = torch.optim.Adam(params, float(lr), betas, eps, weight_decay, amsgrad, maximize=maximize)
        for grads in gradients:
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad.clone()
            optimizer.step()
        states = [optimizer.state[param] for param in params]
        return [
            [param, {"own": param + 1, "step": int(state["step"]), "exp_avg": state["exp_avg"] * factor}]
            for param, state in zip(params, states, strict=True)
        ]

    assert kinds(run()) == expected
