"""Gradients where the reference has none, and where they are a choice."""

import numpy as np
import pytest
import torch
from kernels import components, kinds, own_registry, run  # noqa: F401

import opdb


def sine_with(derivative):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * derivative(*ctx.saved_tensors)

    return opdb.per_tensor(Sine.apply)


def wrong_at_the_end(x):
    slopes = x.cos().contiguous()
    slopes.view(-1)[512:513] += 1
    return slopes


REFERENCES = {
    "numpy": lambda t: torch.as_tensor(np.sin(t.numpy())),
    "detached": lambda t: torch.as_tensor(np.sin(t.numpy(force=True))),
}
DERIVATIVES = {"right": torch.cos, "steep": lambda x: 1000, "2%": lambda x: 1.02 * x.cos(), "tail": wrong_at_the_end}


@pytest.mark.parametrize("derivative", DERIVATIVES)
@pytest.mark.parametrize("reference", REFERENCES)
def test_finite_differences_stand_in_for_a_reference_without_autograd(reference, derivative):
    opdb.define(
        "mine.sin", sine_with(DERIVATIVES[derivative]), opdb.per_tensor(REFERENCES[reference]), like="foreach.sin"
    )
    [result] = run("backward", "mine.sin", backend=None, samples=["list", "list:sizes=block", "list:layout=transposed"])
    assert result.compared == 3
    assert {each.aspect for each in result.findings} == (set() if derivative == "right" else {"gradient"})


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "complex64"])
def test_finite_differences_raise_no_alarm_at_kinks_or_in_other_dtypes(dtype):
    def reference(t):
        wide = t.detach().to(torch.promote_types(t.dtype, torch.float64))
        return torch.as_tensor(np.abs(wide.numpy(force=True))).to(t.dtype.to_real())

    opdb.define("mine.abs", opdb.per_tensor(torch.abs), opdb.per_tensor(reference), like="foreach.abs")
    [result] = run("backward", "mine.abs", backend=None, dtypes=dtype)
    assert (result.findings, result.compared > 5) == ([], True)


def test_a_reference_that_gives_no_slopes_either_is_not_green():
    reference = opdb.per_tensor(lambda t: t.detach().float().sin())
    opdb.define("mine.sin", sine_with(lambda x: 1000), reference, like="foreach.sin")
    [result] = run("backward", "mine.sin", backend=None, samples="list")
    assert (result.outcome, result.compared) == ("skipped", 0)
    assert "no float64 result" in result.skipped


SHARES = {
    "equal": lambda tied: tied / tied.sum(0),
    "first": lambda tied: tied * (tied.cumsum(0) == 1),
    "last": lambda tied: tied * (tied.cumsum(0) == tied.sum(0)),
    "rising": lambda tied: tied * tied.cumsum(0) / (tied * tied.cumsum(0)).sum(0),
    "wrong: each gets all": lambda tied: tied,
    "wrong: none gets any": lambda tied: tied * (tied.sum(0) == 1),
    "wrong: half each": lambda tied: tied / tied.sum(0).clamp(max=2),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("share", SHARES)
def test_the_shares_of_a_tie_have_to_add_up(share, dtype):
    @opdb.implements("jagged.amax", backend="mine", packed=True, tags="dim=ragged", without="empty-component")
    def amax(values, offsets, dim):
        def one(rows):
            top = rows.detach().amax(0)
            return top + (SHARES[share]((rows == top).float()) * (rows - rows.detach())).sum(0).to(rows.dtype)

        return torch.stack([one(rows) for rows in components(values, offsets)])

    assert kinds(run("backward", dtypes=dtype)) == ({"wrong-value"} if share.startswith("wrong") else set())


@pytest.mark.parametrize(("share", "is_right"), [(0.0, True), (0.3, True), (1.0, True), (None, False)])
def test_a_tie_between_two_operands(share, is_right):
    @opdb.implements("foreach.maximum", backend="mine", families="List", dtypes="float32")
    def maximum(tensors, others):
        def one(a, b):
            weights = (1.0, 1.0) if share is None else (share, 1 - share)
            tied = a.detach() + weights[0] * (a - a.detach()) + weights[1] * (b - b.detach())
            return torch.where(a == b, tied, torch.maximum(a, b))

        return list(map(one, tensors, others))

    assert bool(kinds(run("backward", samples="List:values=ties"))) != is_right


def test_a_share_may_be_rounded_to_a_narrower_operands_dtype():
    sample = "List:sizes=empty-last:align=3:values=ties:other=narrower"
    assert not kinds(run("backward", "foreach.maximum", backend=None, samples=sample, seed=1))


def test_an_op_that_raises_only_under_the_profiler_fails(monkeypatch):
    def sin(x, real=torch.sin):
        if torch.autograd._profiler_enabled():
            raise RuntimeError("no room for the event")
        return real(x)

    monkeypatch.setattr(torch, "sin", sin)
    assert kinds(run("backward", "jagged.sin", backend=None, samples="unary")) == set()
    assert kinds(run("backward", "jagged.sin", backend=None, samples="unary:profiled=True")) == {"unexpected-error"}


@pytest.mark.parametrize(
    ("name", "sample"), [("neg", "unary"), ("tanh", "unary"), ("add", "binary"), ("mul", "scalar")]
)
def test_an_op_may_not_lose_the_complex_gradient_that_it_has(monkeypatch, name, sample):
    def needs_conj(*args, real=getattr(torch, name), **kwargs):  # noqa: B008
        result = real(*args, **kwargs)
        if result.is_nested and result.requires_grad:
            result.register_hook(lambda gradient: gradient.conj().conj())
        return result

    def found():
        return kinds(run("backward", f"jagged.{name}", backend=None, dtypes="complex64", samples=sample))

    assert found() == set()
    monkeypatch.setattr(torch, name, needs_conj)
    assert found() == {"unexpected-error"}
