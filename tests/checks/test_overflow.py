"""An infinite output gradient in one sequence may spread inside it, and must not reach the others."""

import numpy as np
import pytest
import torch
from kernels import components, kinds, own_registry, run  # noqa: F401

import opdb
from opdb.scripts import script_for
from reference_impls import varlen

INFINITE = "*cotangent=infinite*"


class WithBackward(torch.autograd.Function):
    """Gives `result`, and sends `backward(output gradient)` to x."""

    @staticmethod
    def forward(ctx, result, backward, x):
        ctx.rule = backward
        return result.clone()

    @staticmethod
    def backward(ctx, gradient):
        return None, None, ctx.rule(gradient)


def gradient_of(name="mine.op", backend=None):
    [result] = run("backward", name, backend=backend, level="default", samples=INFINITE)
    assert result.compared
    return result


def pool(backward):
    def kernel(x, cu_seqlens):
        sums = torch.stack([rows.sum(0) for rows in components(x.detach(), cu_seqlens)])
        return WithBackward.apply(sums, lambda gradient: backward(gradient, cu_seqlens.diff()), x)

    return kernel


def repeated(gradient, lengths):
    return gradient.repeat_interleave(lengths, 0)


def by_a_mask(gradient, lengths):
    return repeated(torch.eye(len(lengths)), lengths) @ gradient


def leaking(direction):
    """Each row also reads its neighbour's output gradient, and multiplies that by zero."""
    return lambda gradient, lengths: repeated(gradient, lengths) + 0 * repeated(gradient, lengths).roll(direction, 0)


BACKWARDS = {
    "right": repeated,
    "mask": by_a_mask,
    "into the next": leaking(1),
    "into the one before": leaking(-1),
    "swallowed": lambda gradient, lengths: repeated(gradient.nan_to_num(0, 0, 0), lengths),
}
POOL = {"operands": {"x": "* C"}, "result": "C", "packed": True}


@pytest.mark.parametrize("backward", BACKWARDS)
def test_a_declared_op(backward):
    opdb.define("mine.op", pool(BACKWARDS[backward]), lambda x: x.sum(0), **POOL)
    assert kinds([gradient_of()]) == (set() if backward == "right" else {"wrong-value"})


@pytest.mark.parametrize("backward", ["right", "mask"])
def test_a_reference_in_numpy_sees_a_leak_too(backward):
    opdb.define("mine.op", pool(BACKWARDS[backward]), lambda x: torch.tensor(np.sum(x.numpy(), 0)), **POOL)
    assert kinds([gradient_of()]) == (set() if backward == "right" else {"wrong-value"})


def test_a_leak_gets_a_script_that_fails():
    opdb.define("mine.op", pool(by_a_mask), lambda x: x.sum(0), **POOL)
    result = gradient_of()
    assert "inf" in (script := script_for(result.case, result.new_findings[0], opdb.Settings()))
    assert "did not fail" not in script, script


@pytest.mark.parametrize("packed", [True, False])
def test_a_kernel_may_multiply_by_a_mask_inside_a_sequence_and_in_a_shared_operand(packed):
    def one_sequence(x, tokens, table, state):
        return x.where(x > 0, 0) + table[tokens], state.where(state > 0, 0)

    def with_masks(x, tokens, table, state):
        return x * (x > 0) + torch.eye(len(table))[tokens] @ table, state * (state > 0)

    def on_buffers(x, cu_seqlens, tokens, table, state):
        return with_masks(x, tokens, table, state)

    def on_jagged(x, tokens, table, state):
        rows, last = with_masks(x.values(), tokens.values(), table, state)
        return torch.nested.nested_tensor_from_jagged(rows, x.offsets()), last

    operands = {"x": "* C", "tokens": opdb.indices("*", 40), "table": "40 C", "state": "B C"}
    kernel = on_buffers if packed else on_jagged
    opdb.define("mine.op", kernel, one_sequence, operands=operands, result=["* C", "B C"], packed=packed)
    assert gradient_of().outcome == "passed"


def with_leak(result, leaks):
    """The same result, whose backward pass adds to each row zero times the output gradient of the row before."""
    return WithBackward.apply(result.detach(), lambda each: each + 0 * each.roll(1, 0) if leaks else each, result)


@pytest.mark.parametrize("leaks", [False, True])
def test_varlen_attention(leaks):
    @opdb.implements("varlen.attention", backend="mine", dtypes="float32")
    def attention(q, k, v, cu_seqlens_q, cu_seqlens_k, causal=False):
        return with_leak(varlen.attention(q, k, v, cu_seqlens_q, cu_seqlens_k, 0, 0, causal=causal), leaks)

    assert kinds([gradient_of("varlen.attention", "mine")]) == ({"wrong-value"} if leaks else set())


@pytest.mark.parametrize("leaks", [False, True])
def test_causal_attention_on_jagged_tensors(leaks):
    name = "jagged.scaled_dot_product_attention"

    @opdb.implements(name, backend="mine", packed=True, dtypes="float32", families="causal")
    def attention(q, q_offsets, k, k_offsets, v, v_offsets, is_causal):
        def attend(q, k, v):
            scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[2] ** 0.5
            weights = scores.exp() * torch.ones(len(q), len(k)).tril()
            return torch.einsum("hqk,khd->qhd", weights / weights.sum(2, keepdim=True), v)

        parts = components(q, q_offsets), components(k, k_offsets), components(v, v_offsets)
        return with_leak(torch.cat(list(map(attend, *parts))), leaks)

    assert kinds([gradient_of(name, "mine")]) == ({"wrong-value"} if leaks else set())
