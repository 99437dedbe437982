"""The conditions that checkpoint a call catch a kernel that is wrong when it runs again, and blame no right one."""

import runpy

import pytest
import torch
from kernels import kinds, own_registry, run  # noqa: F401

import opdb
from opdb.scripts import script_for

CHECKPOINTS = "*condition=checkpoint*"


def exp_that_differs_in_backward(x):
    return torch.exp(x * (2 if torch._C._current_graph_task_id() != -1 else 1))


def conditions_of(findings):
    return {tag.removeprefix("condition=") for each in findings for tag in each.tags if tag.startswith("condition=")}


def test_a_kernel_that_differs_when_it_runs_again_is_caught_and_gets_a_script(tmp_path):
    opdb.implements("jagged.sin", backend="mine")(lambda x: torch.sin(exp_that_differs_in_backward(x).log()))
    [result] = run("conditions", samples=CHECKPOINTS)
    assert conditions_of(result.new_findings) == {"checkpoint", "checkpoint-reentrant", "checkpoint-built"}
    script = script_for(result.case, result.new_findings[-1], opdb.Settings("quick", backend="mine"))
    assert "checkpointed_from_buffers(" in script and "did not fail" not in script and "opdb" not in script, script
    (tmp_path / "script.py").write_text(script)
    with pytest.raises(AssertionError, match="expected"):
        runpy.run_path(str(tmp_path / "script.py"))


def test_a_right_kernel_is_compared():
    opdb.implements("jagged.sin", backend="mine")(lambda x: torch.sin(x))
    [result] = run("conditions", samples=CHECKPOINTS)
    assert (result.outcome, result.compared) == ("passed", 3)


def by_way_of_a_new_batch(x):
    sines = torch.nested.as_nested_tensor(
        list(x.values().split(x.offsets().diff().tolist())), layout=torch.jagged
    ).sin()
    return torch.nested.nested_tensor_from_jagged(sines.values(), x.offsets())


@pytest.mark.parametrize("kernel", [by_way_of_a_new_batch, lambda x: x.detach().sin()])
def test_a_kernel_is_not_blamed_for_what_pytorch_cannot_checkpoint(kernel):
    opdb.implements("jagged.sin", backend="mine")(kernel)
    assert kinds(run("conditions", samples=CHECKPOINTS)) == set()


def test_a_constructor_is_checkpointed_with_a_layer_that_saves_its_result():
    [result] = run("conditions", "jagged.as_nested_tensor", None, level="default", samples=CHECKPOINTS)
    assert result.outcome == "xfailed"
    assert {each.known for each in result.findings} == {"checkpoint-makes-another-ragged-size"}
