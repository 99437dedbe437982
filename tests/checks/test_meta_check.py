"""The `meta` check catches tensors without data that misdescribe the real call."""

from dataclasses import replace

import pytest
import torch

from opdb.engine import registry, runner, selection
from opdb.model.results import Case, Settings

KINDS = ("meta", "fake", "symbolic")


@pytest.fixture
def run(monkeypatch):
    """Runs the meta case of an op, with some of its fields replaced."""

    def run(name, *samples, **fields):
        op = replace(registry.get(name), **fields)
        with monkeypatch.context() as patch:
            patch.setattr(registry, "get", lambda *_: op)
            return runner.run_case(Case(name, "meta"), Settings(samples=samples))

    return run


def has_no_data(tensor):
    return (tensor.values() if tensor.is_nested else tensor).untyped_storage().device.type == "meta"


@pytest.mark.parametrize("name", ["foreach.neg", "jagged.cos"])
def test_a_right_op_passes(run, name):
    result = run(name)
    assert result.outcome == "passed"
    assert result.samples["passed"] >= 3


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("fact", "mistake"),
    [
        ("dtype", lambda x: x.double()),
        ("shape", lambda x: x[1:]),
        ("strides", lambda x: x.t().contiguous().t()),
        ("the memory of", lambda x: x),
    ],
)
def test_a_misdescribed_result_is_caught(run, kind, fact, mistake):
    def neg(tensors):
        return [mistake(x) if has_no_data(x) else -x for x in tensors]

    finding = run("foreach.neg", f"list:sizes=3x4:tensors={kind}", call=neg).findings[0]
    assert (finding.check, finding.kind) == ("meta", "wrong-metadata")
    assert f"on {kind} tensors, result[0] has {fact}" in finding.message


@pytest.mark.parametrize("kind", KINDS)
def test_a_result_with_another_ragged_size_is_caught(run, kind):
    def cos(x):
        if not has_no_data(x):
            return x.cos()
        return torch.nested.nested_tensor_from_jagged(x.values().cos(), x.offsets().clone())

    assert run("jagged.cos", f"unary:make=view:tensors={kind}").outcome == "passed"
    [finding] = run("jagged.cos", f"unary:make=view:tensors={kind}", call=cos).findings
    assert "has the ragged size of no operand" in finding.message


def test_a_fake_view_that_lost_its_base_is_caught(run, monkeypatch):
    mode = torch._subclasses.FakeTensorMode
    real = mode.from_tensor
    monkeypatch.setattr(mode, "from_tensor", lambda self, tensor, **options: real(self, tensor.data, **options))
    [finding] = run("jagged.cos", "unary:make=view:tensors=fake").findings
    assert "operand[0] base" in finding.message


def test_reading_data_turns_the_case_red(njt):
    njt.plant("_foreach_neg", "[bool(x.sum()) for x in args[0]]\nreturn real(*args, **kwargs)")
    done = njt.run("--njt-op=foreach.neg", "--njt-check=meta", "--njt-device=cpu", "--njt-level=quick")
    done.assert_outcomes(failed=1)
    assert {finding["kind"] for finding in done.findings} == {"unexpected-error"}


def test_an_eager_bug_is_reported_as_one(run):
    result = run("jagged.cos", "unary", call=lambda x: x.cos().double())
    assert [(finding.check, finding.kind) for finding in result.findings] == [("forward", "wrong-metadata")]


def test_the_default_level_fakes_a_jagged_view_with_symbolic_sizes():
    samples = selection.samples_of(Case("jagged.sum", "meta"))
    assert {sample.picks["tensors"] for sample in samples} == set(KINDS)
    assert any({"view", "tensors=symbolic"} <= sample.tags for sample in samples)
