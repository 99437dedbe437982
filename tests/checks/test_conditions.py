"""Each condition catches a kernel that is wrong under it alone, and its script shows that."""

import contextlib
import importlib
import runpy
import sys
import threading

import pytest
import torch
from kernels import kinds, own_registry, run  # noqa: F401
from torch.utils._python_dispatch import _get_current_dispatch_mode

import opdb
from opdb.scripts import script_for


def conditions_of(results):
    tags = (tag for result in results for finding in result.new_findings for tag in finding.tags)
    return {tag.partition("=")[2] for tag in tags if tag.startswith("condition=")}


def is_under_function_mode():
    return torch._C._len_torch_function_stack() > 0


SHOWS = {
    "autocast": lambda x: torch.is_autocast_enabled("cpu"),
    "no-grad": lambda x: x.requires_grad and not torch.is_grad_enabled(),
    "inference-mode": lambda x: torch.is_inference_mode_enabled() and not x.is_inference(),
    "inference-tensors": lambda x: x.is_inference(),
    "anomaly-mode": lambda x: torch.is_anomaly_enabled(),
    "dispatch-mode": lambda x: _get_current_dispatch_mode() is not None and torch.is_grad_enabled(),
    "flop-counter": lambda x: _get_current_dispatch_mode() is not None and not torch.is_grad_enabled(),
    "function-mode": lambda x: is_under_function_mode(),
    "threads": lambda x: torch.get_num_threads() > 1 and threading.current_thread() is not threading.main_thread(),
    "nondeterministic": lambda x: not torch.are_deterministic_algorithms_enabled(),
    "existing-grad": lambda x: x.is_leaf and x.grad is not None,
}


@pytest.mark.parametrize("condition", SHOWS)
def test_a_kernel_that_is_wrong_under_one_mode(condition):
    @opdb.implements("foreach.neg", backend="mine")
    def neg(tensors):
        return [each * (-2 if SHOWS[condition](each) else -1) for each in tensors]

    assert kinds(run(["forward", "backward"])) == set()
    also = {"checkpoint-reentrant"} if condition == "no-grad" else set()  # whose first run is under no_grad
    assert conditions_of(run("conditions")) == {condition, *also}
    assert torch.get_num_threads() == 1


def negated(x, factor_in_anomaly_mode):
    result = -x
    if result.requires_grad:
        result.register_hook(lambda grad: grad * factor_in_anomaly_mode if torch.is_anomaly_enabled() else grad)
    return result


def test_a_gradient_that_is_nan_in_anomaly_mode_fails():
    opdb.implements("foreach.neg", backend="mine")(lambda tensors: [negated(each, torch.nan) for each in tensors])
    assert conditions_of(run("conditions", level="default")) == {"anomaly-mode"}


@pytest.mark.parametrize(("factor", "outcome"), [(1, "passed"), (2, "failed"), (torch.nan, "failed")])
def test_gradients_are_compared_where_anomaly_mode_stops_at_the_nan_in_the_holes(factor, outcome):
    opdb.implements("jagged.neg", backend="mine")(lambda x: negated(x, factor))
    [result] = run("conditions", samples="unary:layout=holes:grad=all:condition=anomaly-mode")
    assert (result.outcome, result.compared) == (outcome, 1)


def test_anomaly_mode_may_stop_at_a_masked_nan_that_the_reference_has_too():
    root = opdb.per_tensor(lambda t: t.where(t > 0, -1).sqrt().where(t > 0, 0))
    opdb.define("mine.root", root, root, like="foreach.neg")
    [result] = run("conditions", "mine.root", backend=None, samples="list:grad=all:condition=anomaly-mode")
    assert (result.outcome, result.compared) == ("passed", 1)


def test_a_right_kernel_is_compared_under_every_condition():
    opdb.implements("foreach.add", backend="mine", families="List")(
        lambda x, y, alpha=1: torch._foreach_add(x, y, alpha=alpha)
    )
    [result] = run("conditions", level="default")
    assert result.outcome == "passed" and result.compared == sum(result.samples.values()) > 20


def test_a_result_in_a_workspace_is_spoilt_by_the_next_call():
    workspace = {}

    @opdb.implements("foreach.neg", backend="mine", checks=["forward", "conditions"], dtypes="float32")
    def neg(tensors):
        with torch.inference_mode(False):
            slots = [workspace.setdefault((i, each.shape), torch.empty(each.shape)) for i, each in enumerate(tensors)]
        return [slot.copy_(-each.detach()) for slot, each in zip(slots, tensors, strict=True)]

    assert conditions_of(run("conditions", samples="*condition=result-held")) == {"result-held"}


def test_a_scalar_tensor_that_is_read_once():
    seen = []

    @opdb.implements("foreach.mul", backend="mine", families="Tensor")
    def mul(tensors, factor):
        if not seen or seen[0] is not factor:
            seen[:] = factor, factor.clone()
        return [each * seen[1] for each in tensors]

    assert "changed-in-place" in conditions_of(run("conditions"))


def test_lengths_that_are_kept_from_the_call_before():
    kept = {}

    @opdb.implements("jagged.sum", backend="mine", packed=True, tags="dim=ragged", checks=["forward", "conditions"])
    def ragged_sum(values, offsets, dim):
        own = offsets.diff().tolist()
        lengths, kept[len(values)] = kept.get(len(values), own), own
        return torch.stack([each.sum(0) for each in values.split(lengths)])

    assert conditions_of(run("conditions", samples="*second-call")) == {"second-call"}


def test_attention_that_takes_a_shortcut_where_the_key_is_the_value():
    @opdb.implements("jagged.scaled_dot_product_attention", backend="mine", families="attend")
    def attention(query, key, value):
        value = query if key is value else value
        return torch.nn.functional.scaled_dot_product_attention(query, key, value)

    assert conditions_of(run("conditions", samples="*aliased*")) == {"aliased-1-2"}


@pytest.mark.parametrize("is_lowered", [True, False])
def test_a_users_product_may_be_lowered_by_autocast_or_not(is_lowered):
    @opdb.implements("jagged.linear", backend="mine", packed=True)
    def linear(values, offsets, weight):
        with contextlib.nullcontext() if is_lowered else torch.autocast("cpu", enabled=False):
            return values @ weight.T

    [result] = run("conditions", samples="*autocast", level="default")
    assert result.outcome == "passed" and result.compared


def test_pytorchs_own_product_has_to_be_lowered(monkeypatch):
    real = torch.matmul

    def matmul(*operands):
        with torch.autocast("cpu", enabled=False):
            return real(*operands)

    monkeypatch.setattr(torch, "matmul", matmul)
    [result] = run("conditions", "jagged.matmul", None, samples="product:condition=autocast")
    assert [finding.aspect for finding in result.new_findings] == ["dtype"]


def test_a_bug_that_needs_no_condition_is_filed_under_the_simpler_check():
    opdb.implements("foreach.neg", backend="mine")(lambda tensors: [2 * each for each in tensors])
    assert {finding.check for result in run("conditions") for finding in result.findings} == {"forward"}


KERNEL = """
import torch, opdb


class Neg(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * (-2 if {forward} else -1)

    @staticmethod
    def backward(ctx, grad):
        return {backward}


@opdb.implements("foreach.neg", backend="mine")
def neg(tensors):
    return [Neg.apply(each) for each in tensors]
"""


@pytest.mark.parametrize(
    ("check", "forward", "backward", "shown"),
    [
        ("conditions", "torch.is_autocast_enabled('cpu')", "-grad", "torch.autocast("),
        ("conditions", "x.is_inference()", "-grad", "with torch.inference_mode():"),
        ("conditions", "False", "grad * (-2 if torch.is_anomaly_enabled() else -1)", "detecting_anomalies(lambda"),
        ("conditions", "False", "grad * (-2 if torch.is_grad_enabled() else -1)", "gradients_with_a_graph(outputs"),
        ("conditions", "x.grad is not None", "-grad", "with_existing_gradients(lambda"),
        ("backward", "False", "grad.neg_() if grad.is_contiguous() else -grad", "an output gradient changed"),
    ],
)
def test_the_script_sets_up_the_condition(tmp_path, monkeypatch, check, forward, backward, shown):
    (tmp_path / "conditional_kernel.py").write_text(KERNEL.format(forward=forward, backward=backward))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "conditional_kernel", raising=False)
    importlib.import_module("conditional_kernel")
    [result] = run(check, level="default" if check == "conditions" else "quick")
    script = script_for(result.case, result.new_findings[0], opdb.Settings("quick", backend="mine"))
    assert shown in script and "did not fail" not in script and "opdb" not in script, script
    (tmp_path / "script.py").write_text(script)
    with pytest.raises(AssertionError, match=r"expected|changed"):
        runpy.run_path(str(tmp_path / "script.py"))
