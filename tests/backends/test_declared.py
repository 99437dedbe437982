"""`opdb.define` with shapes, and the conventions that an author can state."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from kernels import components, kinds, own_registry, run  # noqa: F401

import opdb


def verdict(kernel, reference, checks="forward", level="default", **declared):
    opdb.define("mine.op", kernel, reference, **{"max_elements": 5000} | declared)
    return kinds(run(checks, "mine.op", backend=None, level=level, fuzz=10))


def pool_one(x, weight):
    return (x @ weight).sum(0)


def pool(bug=None):
    def kernel(x, cu_seqlens, weight):
        lengths, projected = cu_seqlens.diff(), x @ (weight.detach() + 0 * weight if bug == "gradient" else weight)
        owner = torch.repeat_interleave(lengths)
        if bug == "empty":
            owner = torch.repeat_interleave(lengths[lengths > 0])
        if bug == "int32" and cu_seqlens.dtype == torch.int32:
            owner = owner.flip(0)
        if bug == "tile":
            projected = projected * (torch.arange(len(x)) - cu_seqlens[owner] < 128)[:, None]
        if bug == "leak":
            return (torch.arange(len(lengths))[:, None] == owner).to(x.dtype) @ projected
        return projected.new_zeros(len(lengths), weight.shape[1]).index_add(0, owner, projected)

    return kernel


POOL = {"operands": {"x": "* C", "weight": "C D"}, "result": "B D", "packed": True}


def test_a_right_packed_kernel_passes_every_check():
    assert verdict(pool(), pool_one, (), "quick", **POOL) == set()
    outcomes = {each.case.check: each.outcome for each in run(["backward", "fuzz"], "mine.op", backend=None, fuzz=10)}
    assert outcomes == {"backward": "passed", "fuzz": "passed"}


@pytest.mark.parametrize("bug", ["empty", "int32", "tile", "leak", "gradient"])
def test_the_shapes_alone_give_the_hostile_samples(bug):
    assert verdict(pool(bug), pool_one, "backward" if bug == "gradient" else "forward", **POOL) == {"wrong-value"}


@pytest.mark.parametrize(("reads_holes", "expected"), [(False, set()), (True, {"wrong-value"})])
def test_a_kernel_on_jagged_tensors_gets_holes(reads_holes, expected):
    def kernel(x):
        starts = x.offsets()
        ends = starts[1:] if reads_holes or x.lengths() is None else starts[:-1] + x.lengths()
        return torch.stack([x.values()[start:end].sum(0) for start, end in zip(starts, ends, strict=False)])

    assert verdict(kernel, lambda x: x.sum(0), operands={"x": "* C"}, result="C") == expected


@pytest.mark.parametrize(("bug", "expected"), [(0, set()), (1, {"wrong-value"})])
def test_indices_ranges_rows_for_each_sequence_and_several_results(bug, expected):
    def scan(tokens, table, decay, state):
        assert tokens.dtype == torch.int32 and ((decay >= 0.25) & (decay <= 0.5)).all()
        rows = [state]
        for token, factor in zip(tokens, decay, strict=True):
            rows.append(rows[-1] * factor + table[token])
        return torch.stack(rows)[1:], rows[-1]

    def kernel(tokens, offsets, table, decay, state):
        parts = zip(components(tokens, offsets), components(decay, offsets), state, strict=True)
        outputs, finals = zip(*(scan(own, table, factors, first) for own, factors, first in parts), strict=True)
        return torch.cat(outputs), torch.stack(finals).roll(bug, 0)

    operands = {
        "tokens": opdb.indices("*", "V", "int32"),
        "table": "V D",
        "decay": opdb.within("*", 0.25, 0.5),
        "state": "B D",
    }
    declared = {"operands": operands, "result": ["* D", "B D"], "packed": True, "max_elements": 300}
    assert verdict(kernel, scan, ["forward", "backward"], "quick", **declared) == expected


def test_each_size_and_option_is_tried():
    seen = set()

    def kernel(x, cu_seqlens, max_seqlen, mode):
        assert max_seqlen == cu_seqlens.diff().max()
        seen.add((x.shape[1], mode))
        return -x

    declared = {"operands": {"x": "* W"}, "result": "* W", "sizes": {"W": [2, 4]}, "options": {"mode": [None, "a"]}}
    assert verdict(kernel, lambda x, mode: -x, packed=True, **declared) == set()
    assert seen == {(2, None), (2, "a"), (4, None), (4, "a")}


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"operands": {"x": "C *", "weight": "C D"}}, "only that can be ragged"),
        ({"operands": {"x": "* C", "weight": ("C", "D")}}, "is a string"),
        ({"operands": {"x": "* C", "weight": "C D%2"}}, "is no name, number"),
        ({"operands": {"x": "* C", "weight": "D C"}}, "raises RuntimeError.* on one sequence"),
        ({"operands": {"x": "* C", "weight": "C D", "bias": "D"}}, "would be called with"),
        ({"operands": {"x": "* C", "weight": opdb.indices("C D", "V")}}, "size to stay below"),
        ({"result": "* D"}, "but result declares"),
        ({"result": "B E"}, "size in the result"),
        ({"result": None}, "the shape of the result"),
        ({"sizes": {"W": [2]}}, "name in sizes"),
        ({"sizes": {"D": [0]}}, "whole numbers"),
        ({"options": {"mode": "silu"}}, "a list of the values"),
        ({"options": {"mode": [1]}}, "would be called with"),
        ({"conventions": {"emtpy": 0}}, "empty"),
        ({"max_elements": 1}, "leave nothing"),
        ({"checks": "backwards"}, "backward"),
        ({"checks": []}, "nothing would run"),
        ({"like": "jagged.sum"}, "not both"),
    ],
)
def test_a_wrong_declaration_gets_a_message_at_once(wrong, message):
    with pytest.raises(opdb.UsageError, match=message):
        opdb.define("mine.op", pool(), pool_one, **POOL | wrong)
    assert not opdb.list_ops("mine.*")


def segment_max(empty):
    def kernel(values, offsets, dim=1):
        parts = components(values, offsets)
        return torch.stack([each.amax(0) if len(each) else each.new_full(each.shape[1:], empty) for each in parts])

    return kernel


@pytest.mark.parametrize("stated", [0, -math.inf])
@pytest.mark.parametrize("given", [0, -math.inf])
def test_a_kernel_is_held_to_its_value_for_an_empty_segment(stated, given):
    expected, conventions = set() if stated == given else {"wrong-value"}, {"empty": stated}
    limits = {"packed": True, "dtypes": "float32", "max_elements": 2000, "conventions": conventions}
    opdb.implements("jagged.amax", backend="mine", tags="dim=ragged", **limits)(segment_max(given))
    assert kinds(run(level="default")) == expected
    kernel = partial(segment_max(given), dim=1)
    assert verdict(kernel, lambda x: x.amax(0), operands={"x": "* C"}, result="C", **limits) == expected


@pytest.mark.parametrize(
    ("conventions", "given", "expected"),
    [({}, 0, {"wrong-value"}), ({"masked": 0}, 0, set()), ({"masked": 0}, math.nan, {"wrong-value"})],
)
def test_a_kernel_is_held_to_its_softmax_of_minus_infinity(conventions, given, expected):
    def one(rows, dim):
        return rows.softmax(dim).masked_fill((rows == -math.inf).all(dim, keepdim=True), given)

    @opdb.implements("jagged.softmax", backend="mine", packed=True, max_elements=2000, conventions=conventions)
    def softmax(values, offsets, dim):
        return torch.cat([one(rows, dim - 1) for rows in components(values, offsets)])

    assert kinds(run(level="default")) == expected


@pytest.mark.parametrize(
    ("conventions", "factor", "expected"),
    [({}, 1, {"wrong-value"}), ({"overflow": True}, 1, set()), ({"overflow": True}, 1.01, {"wrong-value"})],
)
def test_a_formula_may_overflow_where_its_author_says_so_but_not_be_wrong(conventions, factor, expected):
    limits = {"dtypes": "float32", "max_elements": 2000, "tags": "values=extreme", "conventions": conventions}
    opdb.implements("foreach.neg", backend="mine", **limits)(lambda tensors: [t * 4 / -4 * factor for t in tensors])
    assert kinds(run(level="default")) == expected


SINE = {"operands": {"x": "* C"}, "result": "* C", "packed": True, "max_elements": 500}
SINES = {"torch": torch.sin, "numpy": lambda x: torch.tensor(np.sin(x.numpy()))}


def detached_sine(x, cu_seqlens):
    return x.detach().sin()


@pytest.mark.parametrize("checks", [None, "backward"])
@pytest.mark.parametrize("reference", SINES)
def test_a_kernel_that_has_lost_autograd_fails(reference, checks):
    opdb.define("mine.op", detached_sine, SINES[reference], checks=checks, **SINE)
    [result] = run("backward", "mine.op", backend=None)
    assert {each.aspect for each in result.new_findings} == {"requires-grad"}
    assert "checks=" in result.new_findings[0].message


def test_checks_can_say_that_a_kernel_is_forward_only():
    opdb.define("mine.op", detached_sine, torch.sin, checks=["forward", "conditions", "fuzz"], **SINE)
    outcomes = {each.case.check: each.outcome for each in run((), "mine.op", backend=None, fuzz=10)}
    assert outcomes == dict.fromkeys(["forward", "conditions", "fuzz"], "passed")


def test_checks_goes_with_like_too():
    sines = opdb.per_tensor(lambda t: t.detach().sin())
    opdb.define("mine.op", sines, opdb.per_tensor(torch.sin), like="foreach.sin", checks="forward")
    assert [each.case.check for each in run((), "mine.op", backend=None)] == ["forward"]


def test_a_step_function_needs_no_gradient():
    opdb.define("mine.op", lambda x, cu_seqlens: (x > 0).to(x.dtype), lambda x: (x > 0).to(x.dtype), **SINE)
    assert [each.outcome for each in run("backward", "mine.op", backend=None)] == ["skipped"]


def test_a_backward_that_raises_fails_though_autograd_cannot_differentiate_the_reference():
    def reference(x):
        return x.exp().add_(1)  # overwrites what the gradient of exp needs

    def kernel(x, cu_seqlens):
        result = x.exp() + 1
        if result.requires_grad:
            result.register_hook(lambda gradient: gradient.view(-1, 1009))
        return result

    assert verdict(kernel, reference, "backward", "quick", **SINE) == {"unexpected-error"}


@pytest.mark.parametrize(("lost", "expected"), [(0, set()), (1, {"wrong-value"})])
def test_a_float32_gradient_may_be_a_running_sum_over_thousands_of_rows_but_not_lose_one(lost, expected):
    def kernel(x, cu_seqlens, bias):
        spread = bias.expand(len(x), -1)
        if spread.requires_grad:
            total = lambda rows: torch.tensor(np.cumsum(rows[lost:].numpy(), 0)[-1])  # noqa: E731
            spread.register_hook(lambda rows: torch.cat([total(rows)[None], 0 * rows[1:]]))
        return torch.stack([rows.sum(0) for rows in components(x + spread, cu_seqlens)])

    declared = {"operands": {"x": "* C", "bias": "C"}, "result": "C", "sizes": {"C": 35}, "packed": True}
    opdb.define("mine.op", kernel, lambda x, bias: (x + bias).sum(0), **declared)
    assert kinds(run("backward", "mine.op", backend=None, level="default", samples="*cotangent=positive")) == expected


def test_a_gradient_that_sums_nothing_gets_no_room_for_a_running_sum():
    def kernel(x, cu_seqlens):
        return x.detach() + (x - x.detach()) * (1 + 5e-5 * (len(x) > 4096))

    opdb.define("mine.op", kernel, torch.clone, **SINE | {"max_elements": None})
    found = run("backward", "mine.op", backend=None, level="default", samples="*cotangent=positive")
    assert kinds(found) == {"wrong-value"}
