"""In half precision a bias and truncation fit each element's tolerance, and are caught over the case."""

import numpy as np
import pytest
import torch
from kernels import components, own_registry, run  # noqa: F401

import opdb
from opdb.comparison.rounding import RoundingErrors, leaning


def rounded(x, dtype):
    return x.to(dtype)


def truncated(x, dtype):
    nearest = x.detach().to(dtype)
    toward_zero = torch.where(nearest.abs() > x.abs(), (nearest.view(torch.int16) - 1).view(dtype), nearest)
    return (toward_zero + (x - x.detach()).nan_to_num(0)).to(dtype)


def scaled(factor):
    return lambda x, dtype: (x * factor).to(dtype)


def gradient_scaled(factor):
    return lambda x, dtype: (x.detach() + factor * (x - x.detach())).to(dtype)


def register(op, finish, dtype):
    """A kernel that computes in float32, and stores through `finish`."""

    def linear(values, offsets, weight, bias=None):
        product = values.float() @ weight.float().t()
        return finish(product if bias is None else product + bias.float(), values.dtype)

    def softmax(values, offsets, dim):
        return finish(torch.cat([c.softmax(dim - 1) for c in components(values.float(), offsets)]), values.dtype)

    def total(values, offsets, dim):
        return finish(torch.stack([c.sum(0) for c in components(values.float(), offsets)]), values.dtype)

    def exp(tensors):
        return [finish(t.float().exp(), t.dtype) for t in tensors]

    kernel = {"jagged.linear": linear, "jagged.softmax": softmax, "jagged.sum": total, "foreach.exp": exp}[op]
    tags = "dim=ragged" if op == "jagged.sum" else ()
    opdb.implements(op, backend="mine", packed="jagged" in op, dtypes=dtype, tags=tags)(kernel)


def aspects(check, dtype, **selectors):
    [result] = run(check, dtypes=dtype, **selectors)
    assert result.compared
    return {(each.aspect, each.path[0]) for each in result.new_findings}


OPS = ["jagged.linear", "jagged.softmax", "jagged.sum", "foreach.exp"]


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("op", OPS)
def test_rounding_once_passes(op, dtype, seed):
    register(op, rounded, dtype)
    assert aspects("forward", dtype, seed=seed) == aspects("backward", dtype, seed=seed) == set()


@pytest.mark.parametrize("factor", [1.01, 0.99])
@pytest.mark.parametrize("op", OPS)
def test_a_bias_of_one_percent_is_caught(op, factor):
    register(op, scaled(factor), "bfloat16")
    assert ("bias", "result") in aspects("forward", "bfloat16")


@pytest.mark.parametrize("factor", [1.01, 0.99])
@pytest.mark.parametrize("op", OPS)
def test_in_gradients_too(op, factor):
    register(op, gradient_scaled(factor), "bfloat16")
    assert aspects("backward", "bfloat16") == {("bias", "gradient")}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("op", OPS)
def test_truncation_is_caught(op, dtype):
    register(op, truncated, dtype)
    assert ("truncation", "result") in aspects("forward", dtype)


@pytest.mark.parametrize(
    ("samples", "elements", "error", "is_biased"),
    [(4, 1, -0.033, False), (25, 1, 0.01, True), (6, 8, 0.01, True)],
)
def test_a_noisy_reference_excuses_only_a_few_lone_elements(samples, elements, error, is_biased):
    """As a long product in bfloat16 is: its elements are several percent off, either way."""
    true, noted = np.linspace(1, 1.5, elements), {}
    for number, sample in enumerate(opdb.get("foreach.exp").samples(dtype="bfloat16")[:samples]):
        noise = 0.04 * (-1) ** (number + np.arange(elements))
        noted[sample] = RoundingErrors()
        noted[sample].add("result", None, true * (1 + error), true * (1 + noise), true, torch.bfloat16)
    assert len(noted) == samples
    assert [each.aspect for each in leaning(noted)] == ["bias"] * is_biased


def test_a_bias_is_reported_drafted_and_then_known(njt):
    njt.plant("_foreach_exp", "return [(x.float().exp() * 1.01).to(x.dtype) for x in args[0]]")
    case = "--njt-op=foreach.exp", "--njt-check=forward", "--njt-dtype=bfloat16", "--njt-level=quick"
    first = njt.run(*case, "-v", "--njt-update-known=known.toml", "--njt-scripts=bugs")
    assert first.ret == 1
    assert "the result is biased: " in first.output
    njt.run(*case, "--njt-known=known.toml").assert_outcomes(xfailed=1)
