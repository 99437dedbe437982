"""`opdb.define` with operands that have their own dtype, are constants, are written, or are optional."""

import numpy as np
import pytest
import torch
from kernels import components, kinds, own_registry, run  # noqa: F401

import opdb


def findings(kernel, reference, checks="forward", dtype="float32", level="quick", **declared):
    opdb.define("mine.op", kernel, reference, **{"max_elements": 700, "dtypes": dtype} | declared)
    results = run(checks, "mine.op", backend=None, dtypes=dtype, level=level, fuzz=5)
    if not kinds(results):
        assert {each.outcome for each in results} == {"passed"}
    return [finding for result in results for finding in result.new_findings]


def subjects(found):
    """What the messages start with."""
    return {each.message.partition(" at index")[0] for each in found}


class Backward(torch.autograd.Function):
    """Gives `result`, and sends `rule(output gradient)` to the operands."""

    @staticmethod
    def forward(ctx, result, rule, *operands):
        ctx.rule = rule
        return result.clone()

    @staticmethod
    def backward(ctx, gradient):
        return None, None, *ctx.rule(gradient)


ROWS = {"result": "* C", "packed": True}


@pytest.mark.parametrize("is_wrong", [False, True])
def test_an_operand_keeps_its_own_dtype(is_wrong):
    def kernel(x, cu_seqlens, scale):
        assert (x.dtype, scale.dtype) == (torch.bfloat16, torch.float32)
        return x.float() * (scale.bfloat16() if is_wrong else scale)

    operands = {"x": "* C", "scale": opdb.operand("C", dtype=torch.float32)}
    found = findings(kernel, torch.mul, "forward", "bfloat16", operands=operands, **ROWS)
    assert subjects(found) == ({"result"} if is_wrong else set())


@pytest.mark.parametrize(
    ("dtype", "read_as", "checks"),
    [("float8_e4m3fn", "float8_e4m3fn", ()), ("float8_e4m3fn", "float8_e5m2", "forward"), ("int8", "uint8", "forward")],
)
def test_quantised_operands(dtype, read_as, checks):
    def kernel(x, cu_seqlens, scale):
        assert x.dtype == getattr(torch, dtype)
        return x.view(getattr(torch, read_as)).float() * scale

    operands = {"x": opdb.operand("* C", dtype=dtype), "scale": "C"}
    found = findings(kernel, lambda x, scale: x.to(scale.dtype) * scale, checks, operands=operands, **ROWS)
    assert subjects(found) == (set() if read_as == dtype else {"result"})


@pytest.mark.parametrize(("factor", "expected"), [(1.001, set()), (1.25, {"result"})])
def test_a_float8_result_may_round_to_a_neighbour_and_no_further(factor, expected):
    def quantise(x, factor=1):
        return (x * factor).clamp(-448, 448).to(torch.float8_e4m3fn)

    found = findings(lambda x, offsets: quantise(x, factor), quantise, operands={"x": "* C"}, **ROWS)
    assert subjects(found) == expected


def test_only_the_scale_of_a_quantised_result_has_a_gradient():
    def quantise(x):
        scale = x.abs().sum(1, keepdim=True) + 1
        return (x / scale).to(torch.float8_e4m3fn), scale

    declared = {"operands": {"x": "* C"}, "result": ["* C", "* 1"], "packed": True, "level": "default"}
    assert not findings(lambda x, offsets: quantise(x), quantise, "backward", **declared)


@pytest.mark.parametrize(("slope", "expected"), [(1, set()), (1.01, {"the gradient of x"})])
def test_a_float8_cache_makes_no_room_for_wrong_gradients(slope, expected):
    def reference(x, cache, slope=1):
        cache.copy_(x.detach().clamp(-448, 448))
        return x.detach() + (x - x.detach()) * slope

    operands = {"x": "* C", "cache": opdb.operand("* C", dtype="float8_e4m3fn", written=True)}
    kernel = lambda x, offsets, cache: reference(x, cache, slope)  # noqa: E731
    assert subjects(findings(kernel, reference, "backward", operands=operands, **ROWS)) == expected


def gated(rule):
    return lambda x, cu_seqlens, gate: Backward.apply(x.detach() * gate.detach(), lambda g: rule(g, x, gate), x, gate)


@pytest.mark.parametrize(("grad", "expected"), [(False, set()), (True, {"the gradient of gate"})])
def test_only_a_constant_may_get_no_gradient(grad, expected):
    kernel = gated(lambda gradient, x, gate: (gradient * gate.detach(), None))
    operands = {"x": "* C", "gate": opdb.operand("C", grad=grad)}
    assert subjects(findings(kernel, torch.mul, "backward", operands=operands, **ROWS)) == expected


@pytest.mark.parametrize(
    ("rule", "reference", "expected"),
    [
        (lambda g, x, gate: (g * gate.detach(), None), lambda x, gate: x * gate.detach(), set()),
        (lambda g, x, gate: (g * gate.detach(), (g * x.detach()).sum(0)), lambda x, gate: x * gate.detach(), {"gate"}),
        (lambda g, x, gate: (None, None), lambda x, gate: x * gate.detach(), {"x"}),
        # Here `detach` is only the way to NumPy, so finite differences decide.
        (
            lambda g, x, gate: (g * gate.detach(), None),
            lambda x, gate: torch.tensor(x.detach().numpy() * gate.detach().numpy()),
            {"gate"},
        ),
    ],
)
def test_a_reference_that_detaches_on_purpose_decides(rule, reference, expected):
    found = findings(gated(rule), reference, "backward", operands={"x": "* C", "gate": "C"}, max_elements=150, **ROWS)
    assert {each.operand for each in found} == expected


def test_a_kernel_that_detaches_as_its_reference_does_has_not_lost_autograd():
    operands = {"x": "* C", "gate": "C"}
    kernel, reference = (lambda x, offsets, gate: x * gate.detach()), (lambda x, gate: x * gate.detach())
    assert not findings(kernel, reference, "backward", operands=operands, **ROWS)


def running_sum(x, state):
    y = x.cumsum(0) * state
    state += x.sum(0)
    return y


def running_sums(bug=None):
    def kernel(x, cu_seqlens, state):
        parts, before = components(x, cu_seqlens), state.detach().clone()
        y = torch.cat([rows.cumsum(0) * own for rows, own in zip(parts, before, strict=True)])
        # Through NumPy, so that autograd and the version counter see as little as they do of a real kernel.
        for rows, own in zip(parts, state.detach().numpy(), strict=True):
            if bug != "unwritten":
                own[...] = (0 if bug == "empty" and not len(rows) else own) + rows.detach().numpy().sum(0)
        if bug == "past-the-end":
            state.as_strided((1,), (1,), state.storage_offset() + state.numel()).zero_()
        if bug == "input":
            x.detach().zero_()
        return y.detach() + (y - y.detach()) * 2 if bug == "gradient" else y

    return kernel


STATEFUL = {"operands": {"x": "* C", "state": opdb.operand("B C", written=True)}, **ROWS}


def test_a_right_kernel_with_state_passes_every_check():
    assert not findings(running_sums(), running_sum, (), **STATEFUL)


@pytest.mark.parametrize(
    ("bug", "words"),
    [
        ("unwritten", "state after the call at index"),
        ("empty", "state after the call at index"),
        ("past-the-end", "no tensor of state"),
        ("input", "elements of x"),
        ("gradient", "the gradient of x at index"),
    ],
)
def test_a_kernel_with_state_is_caught(bug, words):
    found = findings(running_sums(bug), running_sum, "backward" if bug == "gradient" else "forward", **STATEFUL)
    assert any(words in each.message for each in found)


def test_finite_differences_leave_a_constant_state_out():
    def reference(x, state):
        y = torch.tensor(np.cumsum(x.numpy(), 0) * state.numpy())
        state += x.sum(0)
        return y

    assert not findings(running_sums(), reference, "backward", **STATEFUL | {"max_elements": 150})


@pytest.mark.parametrize(("slope", "expected"), [(3, set()), (1, {"the gradient of x"})])
def test_gradients_flow_back_from_a_written_operand_that_asks_for_them(slope, expected):
    def kernel(x, cu_seqlens):
        x.copy_(Backward.apply(x.detach() * 3, lambda gradient: (gradient * slope,), x))

    operands = {"x": opdb.operand("* C", written=True, grad=True)}
    found = findings(kernel, lambda x: x.mul_(3), ["forward", "backward"], operands=operands, packed=True)
    assert subjects(found) == expected


@pytest.mark.parametrize(("writes_holes", "expected"), [(False, set()), (True, {"out-of-bounds"})])
def test_a_written_jagged_operand(writes_holes, expected):
    def kernel(x):
        lengths = x.offsets().diff() if writes_holes or x.lengths() is None else x.lengths()
        for start, length in zip(x.offsets(), lengths, strict=False):
            x.values()[start : start + length].neg_()

    found = findings(kernel, torch.Tensor.neg_, operands={"x": opdb.operand("* C", written=True)})
    assert {each.kind for each in found} == expected


@pytest.mark.parametrize(("first", "expected"), [(0, set()), (1, {"counts after the call"})])
def test_all_sequences_write_a_state_that_they_share(first, expected):
    def count(ids, counts):
        counts += ids.bincount(minlength=len(counts))

    operands = {"ids": opdb.indices("*", "V"), "counts": opdb.operand("V", dtype="int32", written=True)}
    kernel = lambda ids, offsets, counts: count(ids[offsets[first] :], counts)  # noqa: E731
    assert subjects(findings(kernel, count, operands=operands, packed=True)) == expected


@pytest.mark.parametrize(("scratch", "expected"), [(True, set()), (False, {"input-changed"})])
def test_only_scratch_may_be_overwritten(scratch, expected):
    def kernel(x, cu_seqlens):
        y = -x
        x.detach().numpy()[...] = 7
        return y

    operands = {"x": opdb.operand("* C", scratch=scratch)}
    found = findings(kernel, torch.neg, () if scratch else "forward", operands=operands, **ROWS)
    assert {each.kind for each in found} == expected


@pytest.mark.parametrize("wrong_if_given", [None, False, True])
def test_an_optional_operand_is_given_and_left_out(wrong_if_given):
    def reference(x, bias):
        return x + (0 if bias is None else bias)

    def kernel(x, cu_seqlens, bias=None):
        return reference(x, bias) + (wrong_if_given is (bias is not None))

    operands = {"x": "* C", "bias": opdb.operand("C", optional=True)}
    found = findings(kernel, reference, () if wrong_if_given is None else "forward", operands=operands, **ROWS)
    expected = set() if wrong_if_given is None else {not wrong_if_given}
    assert {"bias=None" in each.tags for each in found} == expected


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: opdb.operand("C", dtype="float8_e4m3"), "float8_e4m3fn"),
        (lambda: opdb.operand("C", dtype="float8_e5m2", grad=True), "gets no gradient"),
        (lambda: opdb.operand("C", written=True, scratch=True), "can't be both"),
        (lambda: opdb.operand("C", optional="yes"), "True or False"),
        (lambda: opdb.indices("C", 5, "uint8", ignored=-100), "uint8 can hold"),
    ],
)
def test_a_wrong_operand_gets_a_message(declare, message):
    with pytest.raises(opdb.UsageError, match=message):
        declare()
