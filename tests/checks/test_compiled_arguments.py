"""The `compile` check catches what goes wrong only in an export, on views, or with numbers that come in tensors."""

import runpy
import sys

import pytest
import torch
from kernels import own_registry, run  # noqa: F401

import opdb
from opdb.scripts import script_for


def wrong_when_exported(tensors, scalar):
    return torch._foreach_mul(tensors, scalar + torch.compiler.is_exporting())


def wrong_on_views(tensors, scalar):
    return torch._foreach_mul(tensors, scalar + (tensors[0]._base is not None and torch.compiler.is_compiling()))


def wrong_with_a_tensor(tensors, scalar):
    return torch._foreach_mul(tensors, scalar + (torch.is_tensor(scalar) and torch.compiler.is_compiling()))


def writes_its_input_when_compiled(tensors, scalar):
    products = torch._foreach_mul(tensors, scalar)
    if torch.compiler.is_compiling():
        torch._foreach_neg_(tensors)
    return products


@pytest.mark.parametrize(
    ("kernel", "pick", "kind"),
    [
        (wrong_when_exported, "compiler=export", "wrong-value"),
        (wrong_on_views, "operands=view", "wrong-value"),
        (wrong_with_a_tensor, "numbers=tensors", "wrong-value"),
        (writes_its_input_when_compiled, "operands=view-of-narrower", "input-changed"),
    ],
)
def test_a_bug_is_caught_and_gets_a_script(tmp_path, kernel, pick, kind):
    if kernel is wrong_when_exported and not hasattr(torch.compiler, "is_exporting"):
        pytest.skip("the planted bug needs torch 2.7")
    opdb.implements("foreach.mul", backend="mine", families="Scalar")(kernel)
    [result] = run("compile", samples=f"Scalar:sizes=2:{pick}")
    assert {(each.check, each.kind) for each in result.new_findings} == {("compile", kind)}
    script = script_for(result.case, result.new_findings[0], opdb.Settings("quick", backend="mine"))
    assert "did not fail" not in script and "opdb" not in script, script
    (tmp_path / "script.py").write_text(script)
    with pytest.raises(AssertionError, match=r"expected|changed"):
        runpy.run_path(str(tmp_path / "script.py"))


def test_a_number_that_a_kernel_takes_only_as_a_number_is_not_passed_as_a_tensor():
    @opdb.implements("foreach.mul", backend="mine", families="Scalar")
    def mul(tensors, scalar):
        assert not torch.is_tensor(scalar)
        return torch._foreach_mul(tensors, scalar)

    [as_tensor], [as_item] = (run("compile", samples=f"Scalar:sizes=2:numbers={way}") for way in ("tensors", "items"))
    assert (as_tensor.outcome, as_item.outcome) == ("skipped", "passed")


def test_inductor_is_skipped_without_a_cpp_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    [result] = run("compile", "foreach.add", None, level="default", samples="*compiler=inductor*")
    assert result.outcome == "skipped" and "C++ compiler" in result.skipped


def test_inductor_is_skipped_without_setuptools(monkeypatch):
    monkeypatch.setitem(sys.modules, "setuptools", None)
    [result] = run("compile", "foreach.add", None, level="default", samples="*compiler=inductor*")
    assert result.outcome == "skipped" and "setuptools" in result.skipped


def picks_of(name, axis, dtype=None, level="default"):
    return {sample.picks[axis] for sample in opdb.list_samples(name, dtype, check="compile", level=level)}


def test_one_op_on_each_path_gets_the_costly_samples_at_the_default_level():
    assert picks_of("foreach.add", "compiler") == {"aot_eager", "inductor", "export", "export-strict"}
    assert picks_of("foreach.add", "compiler", "complex64") == {"aot_eager", "inductor"}
    assert picks_of("jagged.add", "numbers") == {"python", "tensors", "items", "positional-items"}
    assert picks_of("foreach.sub", "compiler") == picks_of("foreach.add", "compiler", level="quick") == {"aot_eager"}
    assert "export" in picks_of("foreach.sub", "compiler", level="full")
