"""PyTorch's entries excuse only PyTorch, and only the errors that they describe, on any release."""

import pytest
import torch
from kernels import kinds, own_registry, run  # noqa: F401
from torch.nested._internal import ops as jagged_ops

import opdb
from opdb import known
from opdb.model.op import Backend
from opdb.model.results import Case

BIAS_GRADIENT = ("--njt-op=jagged.add", "--njt-check=backward", "--njt-dtype=float32", "--njt-tag=dense-full-rank")


def test_a_new_error_on_an_unmeasured_release_fails_and_shows_the_near_entry(njt, monkeypatch):
    def lookup(func, *args, found=jagged_ops.lookup_jagged, **kwargs):
        is_sum = func is torch.ops.aten.sum.dim_IntList and torch._C._current_autograd_node() is not None
        if is_sum and args[0].size(0) > 1 and args[0]._ragged_idx in (args[1] or ()) and 0 not in args[1]:
            raise RuntimeError("the workspace of the reduction is too small")
        return found(func, *args, **kwargs)

    monkeypatch.setattr("opdb.engine.runner.torch_release", lambda: (2, 99))
    monkeypatch.setattr(jagged_ops, "lookup_jagged", lookup)
    failed = njt.run(*BIAS_GRADIENT, "--njt-device=cpu", "-v")
    new = [each for each in failed.findings if "workspace" in each["message"]]
    assert failed.ret == 1 and new and not any(each["known"] for each in new)
    issue, expected = next(pair for each in new for pair in each.get("near", ()))
    assert expected.startswith("RuntimeError: ")
    assert f"near the known issue {issue} (" in failed.output and f"which expects {expected}" in failed.output
    assert "but for its message, it would be the known issue" in failed.output


@pytest.mark.parametrize(
    ("error", "tags", "near"),
    [
        (RuntimeError("new words"), "family=list", (("x", "RuntimeError: old words"),)),
        (KeyError("new words"), "family=list", ()),
        (RuntimeError("new words"), "family=other", ()),
    ],
)
def test_an_entry_is_near_if_only_the_message_differs(tmp_path, error, tags, near):
    @opdb.implements("foreach.neg", backend="mine")
    def neg(tensors):
        raise error

    lines = 'id = "x"', 'title = "x"', 'backend = "mine"', f'tags = "{tags}"'
    pins = 'raises = ["RuntimeError: old words", "ValueError: others"]'
    (tmp_path / "known.toml").write_text("\n".join(["[[issue]]", *lines, pins]))
    [result] = run(samples="list", known=tmp_path / "known.toml")
    assert [each.near for each in result.new_findings] == [near]


def double_with_the_holes(x):
    x.values().mul_(2)
    return x


@pytest.mark.parametrize("name", ["jagged.doubled", "mine.doubled"])
def test_a_users_op_does_not_inherit_a_bug_by_its_name(name):
    reference = opdb.per_component(lambda rows: rows * 2)
    opdb.define(name, lambda x: x * 2, reference, like="jagged.sigmoid", inplace=double_with_the_holes)
    [result] = run("inplace", name, backend=None, level="default")
    assert "unused-rows" in {each.aspect for each in result.new_findings}
    assert result.findings == result.new_findings


@pytest.mark.parametrize("check", ["forward", "inplace", "backward", "meta", "conditions"])
def test_every_name_of_a_users_op_gets_the_same_shipped_entries(check):
    def entries(name, backend=None):
        op = opdb.Op(name, torch.neg, torch.neg, ())
        owner = op.owner if backend is None else Backend(backend, op)
        return [rule.issue for rule in known.load().rules(Case(name, check), (2, 13), owner)]

    usual = entries("mine.x")
    assert all(issue.type == "unsupported" for issue in usual)
    for namespace in {op.name.partition(".")[0] for op in opdb.list_ops()}:
        assert entries(f"{namespace}.x") == entries(f"{namespace}.x", "cuda-host") == usual
    assert entries("myforeach.add") == usual


FAILING_TEST = """
    import opdb

    CASES = opdb.cases("jagged.sum", devices="cpu", dtypes="float32", tags="holes")

    @{cases}
    def test_mine(case):
        assert False
"""


def test_pytorchs_bugs_excuse_a_users_test_only_if_it_asks(njt):
    njt.write("test_mine.py", FAILING_TEST.format(cases="CASES"))
    plain = njt.run(report=False)
    assert set(plain.result.parseoutcomes()) - {"warnings"} == {"failed"}
    assert "PyTorch has known issues on this sample" in plain.output

    njt.write("test_mine.py", FAILING_TEST.format(cases="CASES.xfail_pytorch_bugs()"))
    assert njt.run(report=False).result.parseoutcomes()["xfailed"]
