"""The tolerance rule passes kernels that round differently, and none that is less precise than it has to be."""

import pytest
import torch

import opdb
from opdb.checks import CHECKS
from opdb.engine import planning, runner
from opdb.model.op import Backend


def wrong_samples(op, dtype, call, *names):
    op = opdb.get(op).having(call=call, owner=Backend("test", opdb.get(op)))
    samples = [planning.named(op, CHECKS["forward"], dtype, name, seed) for name in names for seed in range(3)]
    return {sample.name for sample in samples if runner.run_sample(op, CHECKS["forward"], sample)}


def running_sum(accumulator):
    def total(x, dim):
        return torch.stack([sum(component.to(accumulator)) for component in x.unbind()]).to(x.dtype)

    return total


SUMS = ("reduce:lengths=around-1024", "reduce:lengths=around-256:values=offset")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_cancellation_after_a_rounded_product_is_no_alarm(dtype):
    def add(tensors, others, alpha):
        return [tensor + alpha * other for tensor, other in zip(tensors, others, strict=True)]

    assert not wrong_samples("foreach.add", dtype, add, "List:sizes=vector-block", "List:sizes=chunks")


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_running_sum_in_float32_is_no_alarm(dtype):
    assert not wrong_samples("jagged.sum", dtype, running_sum(torch.float32), *SUMS)


@pytest.mark.parametrize(("dtype", "accumulator"), [("bfloat16", torch.bfloat16), ("float64", torch.float32)])
def test_a_narrow_accumulator_is_caught(dtype, accumulator):
    assert wrong_samples("jagged.sum", dtype, running_sum(accumulator), *SUMS) == set(SUMS)


@pytest.mark.parametrize(("ulps", "caught"), [(3, False), (300, True)])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_few_ulps_pass_and_many_do_not(dtype, ulps, caught):
    def tanh(tensors):
        return [tensor.tanh() * (1 + ulps * torch.finfo(tensor.dtype).eps) for tensor in tensors]

    assert bool(wrong_samples("foreach.tanh", dtype, tanh, "list")) == caught


def test_integers_are_exact():
    def mul(tensors, scalar):
        return [(tensor.double() * scalar).long() for tensor in tensors]

    assert wrong_samples("foreach.mul", "int64", mul, "Scalar", "Scalar:values=big") == {"Scalar:values=big"}


@pytest.mark.parametrize(("extra", "outcome"), [(0.0, "passed"), (1e-6, "failed")])
def test_what_a_fused_multiply_add_leaves_of_terms_that_cancel(extra, outcome):
    def fused(x):
        return (0.125 * x.double() / 3 - (0.125 * x / 3).double()).float() + extra

    op = opdb.define("mine.cancels", fused, lambda x: x - x, operands={"x": opdb.within("N C", -2, 2)}, result="N C")
    [result] = opdb.run(op, "forward", devices="cpu", level="quick")
    assert result.outcome == outcome
