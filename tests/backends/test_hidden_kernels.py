"""Wrong kernels that would hide behind something that a right kernel or its reference is excused for."""

from functools import partial

import numpy as np
import pytest
import torch
from kernels import components, kinds, own_registry, run  # noqa: F401

import opdb

ROWS = {"operands": {"x": "* C"}, "result": "* C", "packed": True, "max_elements": 3000}


def run_own(check="forward", **selectors):
    return run(check, "mine.op", backend=None, **selectors)


@pytest.mark.parametrize(("conventions", "expected"), [({}, set()), ({"empty": 0}, {"unexpected-error"})])
def test_a_kernel_that_states_a_value_for_an_empty_sequence_may_not_refuse_one(conventions, expected):
    limits = {"tags": "dim=ragged", "max_elements": 2000, "conventions": conventions}

    @opdb.implements("jagged.amax", backend="mine", packed=True, **limits)
    def amax(values, offsets, dim=1):
        return torch.stack([rows.amax(0) for rows in components(values, offsets)])

    assert kinds(run()) == expected


def sine_unless(is_refused):
    def reference(x, mode="plain"):
        if is_refused(x, mode):
            raise ValueError("not supported")
        return x.sin()

    return reference


@pytest.mark.parametrize("level", ["quick", "default"])
@pytest.mark.parametrize(
    ("listed", "is_refused", "tag"),
    [
        ({"options": {"mode": ["plain", "fast"]}}, lambda x, mode: mode == "fast", "mode=fast"),
        ({"sizes": {"C": [2, 4]}}, lambda x, mode: x.shape[1] == 4, "C=4"),
    ],
)
def test_a_listed_option_or_size_that_only_the_kernel_answers_fails(listed, is_refused, tag, level):
    def kernel(x, cu_seqlens, mode="plain"):
        return x * 0 if is_refused(x, mode) else x.sin()

    listed = {"options": {"mode": ["plain"]}} | listed
    opdb.define("mine.op", kernel, sine_unless(is_refused), **listed, **ROWS)
    [result] = run_own(level=level)
    assert [(each.kind, each.tags) for each in result.new_findings] == [("nothing-compared", (tag,))]
    assert "ValueError: not supported" in result.new_findings[0].message

    opdb.define("mine.op", kernel, sine_unless(is_refused), without=tag, **listed, **ROWS)
    assert [each.outcome for each in run_own(level=level)] == ["passed"]


def test_an_option_that_both_sides_refuse_is_no_finding():
    reference = sine_unless(lambda x, mode: mode == "fast")
    options = {"mode": ["plain", "fast"]}
    opdb.define("mine.op", lambda x, cu_seqlens, mode: reference(x, mode), reference, options=options, **ROWS)
    assert [each.outcome for each in run_own()] == ["passed"]


@pytest.mark.parametrize(("factor", "expected"), [(1, set()), (2, {"wrong-value"})])
def test_an_option_that_the_level_meets_only_in_refused_samples_gets_a_further_one(factor, expected):
    def kernel(x, cu_seqlens, mode):
        return x.sin() * (factor if mode == "fast" else 1)

    declared = {"options": {"mode": ["plain", "fast"]}, **ROWS}
    op = opdb.define("mine.op", kernel, sine_unless(lambda x, mode: False), **declared)
    widths = {each.call.args[0].shape[1] for each in op.samples(level="quick") if "mode=fast" in each.tags}
    opdb.define("mine.op", kernel, sine_unless(lambda x, mode: mode == "fast" and x.shape[1] in widths), **declared)
    assert kinds(run_own()) == expected


def test_an_optimizers_option_that_only_the_tested_one_takes_fails():
    def tested(params, nesterov):
        return torch.optim.SGD(params, maximize=nesterov)

    # PyTorch's refuses Nesterov's method without a momentum.
    opdb.define_optimizer(
        "mine.op", tested, torch.optim.SGD, options={"nesterov": [False, True]}, max_elements=500, without="late-steps"
    )
    [result] = run_own()
    assert [(each.kind, each.tags) for each in result.new_findings] == [("nothing-compared", ("nesterov=True",))]


@pytest.mark.parametrize(("factor", "expected"), [(1, set()), (2, {"wrong-value"})])
def test_a_reference_that_refuses_short_sequences_is_still_asked_about_long_ones(factor, expected):
    def kernel(x, cu_seqlens):
        return x.sin() * (factor if cu_seqlens.diff().min() > 100 else 1)

    # The first sequence of the simplest sample is answered, as the declaration requires.
    reference = sine_unless(lambda x, mode: len(x) != 5 and len(x) < 100)
    opdb.define("mine.op", kernel, reference, **ROWS | {"max_elements": None})
    found = run_own(level="default")
    assert found[0].compared and kinds(found) == expected


def with_backward(function, hook):
    def hooked(tensor):
        result = function(tensor)
        if result.requires_grad:
            result.register_hook(hook)
        return result

    return hooked


def overwriting(x):
    return x.exp().add_(1)  # overwrites what the gradient of exp needs


@pytest.mark.parametrize(
    ("one", "expected"),
    [
        (lambda x: x.exp() + 1, set()),
        (with_backward(lambda x: x.exp() + 1, lambda gradient: gradient.view(1009, 1013)), {"unexpected-error"}),
        (overwriting, {"unexpected-error"}),
    ],
)
def test_a_reference_that_works_in_place_does_not_excuse_a_backward_that_raises(one, expected):
    limits = {"like": "foreach.exp", "max_elements": 100, "without": "order=2"}
    opdb.define("mine.op", opdb.per_tensor(one), opdb.per_tensor(overwriting), **limits)
    assert kinds(run_own("backward")) == expected


@pytest.mark.parametrize("is_backend", [False, True])
@pytest.mark.parametrize(("kept", "expected"), [(None, set()), (65_536, {"wrong-value"})])
def test_a_backward_kernel_meets_a_tensor_of_several_chunks(kept, expected, is_backend):
    def first_elements(gradient):
        return gradient * (torch.arange(gradient.numel()).view(gradient.shape) < (kept or torch.inf))

    kernel = opdb.per_tensor(with_backward(torch.neg, first_elements))
    if is_backend:
        opdb.implements("foreach.neg", backend="mine")(kernel)
    else:
        opdb.define("mine.op", kernel, opdb.per_tensor(torch.neg), like="foreach.neg", without="order=2")
    assert kinds((run if is_backend else run_own)("backward", level="default")) == expected


@pytest.mark.parametrize(("factor", "expected"), [(1, set()), (0, {"wrong-value"})])
def test_a_large_result_makes_no_room_for_errors_in_a_small_one(factor, expected):
    def kernel(x, cu_seqlens):
        small = x.sigmoid()
        small[:1, :1] *= factor
        return x + 500, small

    declared = ROWS | {"result": ["* C", "* C"], "dtypes": "bfloat16"}
    opdb.define("mine.op", kernel, lambda x: (x + 500, x.sigmoid()), **declared)
    assert kinds(run_own(dtypes="bfloat16", level="default")) == expected


@pytest.mark.parametrize(("writes", "expected"), [(False, set()), (True, {"input-changed"})])
def test_a_condition_that_both_sides_refuse_does_not_excuse_a_changed_input(writes, expected):
    def sine(x, cu_seqlens=None, *, writes=False):
        if not torch.is_autocast_enabled("cpu"):
            return x.sin()
        if writes:
            x.data.add_(1)
        raise RuntimeError("not under autocast")

    opdb.define("mine.op", partial(sine, writes=writes), lambda x: sine(x), **ROWS)
    assert kinds(run_own("conditions", samples="declared:condition=autocast")) == expected


def in_float32(function, *, converts_back=False):
    """A reference that autograd can't differentiate, and that is too coarse for finite differences."""

    def reference(x):
        result = torch.tensor(function(x.detach().numpy().astype(np.float32)))
        return result.to(x.dtype) if converts_back else result

    return reference


@pytest.mark.parametrize("converts_back", [False, True])
@pytest.mark.parametrize(
    ("kernel", "kind"),
    [
        (lambda x, cu_seqlens: x.detach().sin() + 7 * (x - x.detach()), "nothing-compared"),
        (lambda x, cu_seqlens: x.sin(), "nothing-compared"),  # and no wrong value, which would blame the kernel
        (lambda x, cu_seqlens: x.detach().sin(), "wrong-metadata"),
    ],
    ids=["wrong", "right", "untracked"],
)
def test_a_reference_that_gives_no_gradient_by_any_means_does_not_pass_a_kernels(kernel, kind, converts_back):
    opdb.define("mine.op", kernel, in_float32(np.sin, converts_back=converts_back), **ROWS | {"max_elements": 150})
    assert kinds(run_own("backward", level="default")) == {kind}


def test_a_step_function_in_float32_still_needs_no_gradient():
    opdb.define(
        "mine.op", lambda x, cu_seqlens: x.detach().floor(), in_float32(np.floor), **ROWS | {"max_elements": 150}
    )
    assert [each.outcome for each in run_own("backward", level="default")] == ["skipped"]


@pytest.mark.parametrize(("extra", "expected"), [(0, set()), (1, {"out-of-bounds"})])
def test_a_copy_that_runs_past_the_end_of_both_tensors_is_seen(extra, expected):
    @opdb.implements("foreach.copy", backend="mine", variant="inplace", layouts="contiguous", tags="source=same")
    def copy(targets, sources, non_blocking=False):
        for target, source in zip(targets, sources, strict=True):
            span = (target.numel() + extra,), (1,)
            target.as_strided(*span).copy_(source.as_strided(*span))

    assert kinds(run("inplace", samples="List")) == expected


@pytest.mark.parametrize("dtype", ["float16", "int8"])
@pytest.mark.parametrize(("edge", "expected"), [(-1, set()), (4096, {"wrong-value"})])
def test_the_edge_of_a_vector_loop_is_met_in_place_in_every_dtype(edge, expected, dtype):
    @opdb.implements("foreach.neg", backend="mine", variant="inplace")
    def neg(tensors):
        for each in tensors:
            is_lost = each.numel() == edge and each.data_ptr() % (4 * each.element_size()) == 0
            (each[:-4] if is_lost else each).neg_()

    assert kinds(run("inplace", dtypes=dtype, level="default")) == expected
