"""Each spelling and promise catches a function that breaks it alone, and its script shows that."""

import functools
import importlib
import runpy
import sys

import pytest
import torch
from kernels import kinds, own_registry, run  # noqa: F401

import opdb
from opdb import known
from opdb.scripts import script_for


def under(condition, op="*", backend=None):
    [result] = run("conditions", op, backend, level="default", samples=f"*condition={condition}*")
    return result


def aspects(result):
    return {finding.aspect for finding in result.new_findings}


def plant(monkeypatch, name, faulty):
    real = getattr(torch, name)
    monkeypatch.setattr(torch, name, functools.update_wrapper(functools.partial(faulty, real), real))


def undoing_its_draws(real, *args, **kwargs):
    with torch.random.fork_rng([]):
        return real(*args, **kwargs)


def from_its_own_seed(real, *args, **kwargs):
    with torch.random.fork_rng([]):
        torch.seed()
        return real(*args, **kwargs)


def sharing_the_default_generator(real, *args, generator=None, **kwargs):
    return real(*args, **kwargs)


def with_stored_elements(real, tensors, **kwargs):
    return real([each.conj() if each.is_conj() else -each if each.is_neg() else each for each in tensors], **kwargs)


FAULTS = [
    ("by-keyword", "jagged.sub", lambda real, *args, **kwargs: real(*args, *kwargs.values()), "values"),
    ("by-position", "jagged.sum", lambda real, x, *args, **kwargs: real(x, *args, **kwargs) + len(args), "values"),
    ("none-by-keyword", "jagged.prod", lambda real, *args, **k: real(*args, **k) + ("dtype" in k), "values"),
    ("no-dim-kept", "jagged.amax", lambda real, x, dim=None, **k: real(x, dim, **k) if dim else real(x), "shape"),
    (
        "tensor-for-number",
        "foreach.norm",
        lambda real, x, p=2, **k: real(x, 3 if torch.is_tensor(p) else p, **k),
        "values",
    ),
    (
        "one-dim",
        "jagged.mul",
        lambda real, x, y: real(x, -y if torch.is_tensor(y) and y.shape == (1,) else y),
        "values",
    ),
    ("inputs-kept", "foreach.neg", lambda real, x: (torch.rand(1), real(x))[1], "generator"),
    ("draws-anew", "jagged.randn_like", undoing_its_draws, "generator"),
    ("draws-anew", "jagged.randn_like", from_its_own_seed, "generator"),
    ("own-generator", "jagged.randn_like", sharing_the_default_generator, "generator"),
    ("negative-bit", "foreach.neg", with_stored_elements, "values"),
    ("conjugate-bit", "foreach.neg", with_stored_elements, "values"),
]


@pytest.mark.parametrize(("condition", "op", "faulty", "aspect"), FAULTS, ids=[each[0] for each in FAULTS])
def test_a_torch_function_that_is_wrong_under_one_condition(monkeypatch, condition, op, faulty, aspect):
    assert under(condition, op).outcome in ("passed", "xfailed", "skipped")
    plant(monkeypatch, op.replace("jagged.", "").replace("foreach.", "_foreach_"), faulty)
    assert {(each.check, each.aspect) for each in under(condition, op).new_findings} == {("conditions", aspect)}


def test_a_spelling_that_dense_tensors_have_may_not_be_refused(monkeypatch):
    def faulty(real, x, dim, is_for_dense_too):
        if torch.is_tensor(dim) and (x.is_nested or is_for_dense_too):
            raise TypeError("dim has to be an int")
        return real(x, dim)

    for is_for_dense_too, expected in ((True, set()), (False, {"call"})):
        with monkeypatch.context() as patch:
            plant(patch, "unsqueeze", lambda *args, also=is_for_dense_too: faulty(*args, also))
            assert aspects(under("tensor-for-number", "jagged.unsqueeze")) == expected


KERNEL = """
import torch, opdb

last = []


@opdb.implements("foreach.mul", backend="mine", families="Scalar")
def mul(tensors, scalar):
    before, last[:] = list(last), [tensors[0].dtype]
    results = [each * scalar for each in tensors]
    {fault}
    return results
"""


@pytest.mark.parametrize(
    ("condition", "fault", "aspect"),
    [
        ("inputs-kept", "tensors[-1].grad = None", "input-state"),
        ("inputs-kept", "tensors.reverse()", "input-state"),
        ("parameters-kept", "tensors[0].requires_grad_(False)", "input-state"),
        ("after-other-dtype", "results[0] += before == [torch.bfloat16]", "values"),
    ],
)
def test_a_kernel_that_breaks_a_promise_and_its_script(tmp_path, monkeypatch, condition, fault, aspect):
    (tmp_path / "promising_kernel.py").write_text(KERNEL.format(fault=fault))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "promising_kernel", raising=False)
    importlib.import_module("promising_kernel")
    result = under(condition, backend="mine")
    assert [(each.check, each.aspect) for each in result.new_findings[:1]] == [("conditions", aspect)]
    script = script_for(result.case, result.new_findings[0], opdb.Settings("default", backend="mine"))
    assert "did not fail" not in script and "opdb" not in script, script
    (tmp_path / "script.py").write_text(script)
    with pytest.raises(AssertionError, match=r"expected|changed"):
        runpy.run_path(str(tmp_path / "script.py"))


@pytest.mark.parametrize("condition", ["after-other-arguments", "after-refusal"])
def test_a_kernel_that_remembers_the_call_before(condition):
    last = []

    @opdb.implements("foreach.add", backend="mine", families="List")
    def add(tensors, others, alpha=1):
        before, last[:] = list(last), ["refused"]
        results = torch._foreach_add(tensors, others, alpha=alpha)
        last[:] = [alpha]
        is_stale = before == ["refused"] if condition == "after-refusal" else before not in ([], last)
        last[:] = [] if is_stale else last
        return [each + is_stale for each in results]

    assert {(each.check, each.aspect) for each in under(condition, backend="mine").new_findings} == {
        ("conditions", "values")
    }


def test_a_users_kernel_may_draw_random_numbers_and_gets_no_other_spelling():
    opdb.implements("foreach.neg", backend="mine")(lambda xs, /: (torch.rand(1), [-each for each in xs])[1])
    [result] = run("conditions", level="default")
    assert result.outcome == "passed" and under("inputs-kept", backend="mine").compared


@pytest.mark.parametrize(
    ("op", "sample", "shown"),
    [
        ("jagged.flatten", "merge:condition=tensor-for-number-0", "torch.flatten(x, torch.tensor(2"),
        ("jagged.sin", "unary:condition=negative-bit", "on_operands_with_bit(torch.sin"),
    ],
)
def test_the_script_has_the_spelling(njt, op, sample, shown):
    done = njt.run(f"njt::{op}::conditions[cpu-float32]", "--njt-sample", sample, "--runxfail", "--njt-scripts=scripts")
    [script] = (njt.path / "scripts").glob("*.py")
    assert done.ret == 1 and shown in script.read_text() and "did not fail" not in script.read_text()


def last_tied_index(x, dim, keepdim=False):
    return torch.stack([len(each) - 1 - each.flip(0).argmax(0, keepdim) for each in x.unbind()])


def test_only_pytorch_has_to_return_the_first_tied_index(monkeypatch):
    sample = "reduce:values=ties"
    opdb.implements("jagged.argmax", backend="mine", tags="dim=ragged")(last_tied_index)
    assert kinds(run(samples=sample)) == set()
    monkeypatch.setattr(torch, "argmax", last_tied_index)
    assert kinds(run("forward", "jagged.argmax", None, samples=sample)) == {"wrong-value"}


def test_only_pytorch_has_to_share_the_gradient_of_amax_evenly(monkeypatch):
    def amax(x, dim, keepdim=False):
        return x.max(dim, keepdim).values

    sample = "reduce:values=ties:dim=last"
    opdb.implements("jagged.amax", backend="mine", tags="dim=last")(amax)
    assert kinds(run("backward", samples=sample)) == set()
    monkeypatch.setattr(torch, "amax", amax)
    assert kinds(run("backward", "jagged.amax", None, samples=sample)) == {"wrong-value"}


def test_only_pytorch_has_to_return_a_contiguous_tensor_itself(monkeypatch):
    opdb.implements("jagged.contiguous", backend="mine")(lambda x: x.clone())
    assert kinds(run(samples="copy")) == set()
    monkeypatch.setattr(torch.Tensor, "contiguous", lambda x: x.clone(memory_format=torch.contiguous_format))
    assert aspects(run("forward", "jagged.contiguous", None, samples="copy")[0]) == {"aliasing"}


def test_no_shipped_entry_calls_a_backward_pass_that_raises_unsupported():
    for issue in known.load().issues:
        for selector in (each for each in issue.selectors if "backward" in each.checks):
            assert issue.type == "bug" or selector.aspects == ("call",), issue.id
            if issue.effect == "missing-feature" and selector.aspects == ("backward",):
                assert not any("*" in name for name in selector.ops), issue.id


def test_an_op_that_loses_its_complex_derivative_fails(monkeypatch):
    def neg(x, real=torch.neg):
        result = real(x)
        if result.requires_grad and result.is_nested:
            result.register_hook(torch.conj)
        return result

    monkeypatch.setattr(torch, "neg", neg)
    assert aspects(run("backward", "jagged.neg", None, dtypes="complex64", samples="unary")[0]) == {"backward"}


def test_a_backend_may_lack_a_derivative_that_pytorch_lacks():
    opdb.implements("jagged.sum", backend="mine", tags="dim=last")(lambda x, dim: x.sum(dim))
    [result] = run("backward", samples="reduce:dim=last")
    assert result.samples["unsupported"] == 1 and not result.findings
