"""Each thing that the eager checks look at: a bug is planted there, and has to be reported as its kind."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import opdb
from opdb.checks import CHECKS
from opdb.engine import planning, runner
from opdb.model.op import JaggedKernel
from opdb.runtime import devices, torch_private
from opdb.runtime.errors import DeviceLost


def findings(op, check="forward", sample=None, dtype="float32", **changes):
    op = opdb.get(op).having(**changes)
    chosen = planning.named(op, CHECKS[check], dtype, sample or op.families[0].name, 0)
    assert chosen is not None
    return runner.run_sample(op, CHECKS[check], chosen)


def kinds(*args, **kwargs):
    return [finding.kind for finding in findings(*args, **kwargs)]


def rebuilt(x, **changes):
    return torch_private.make_jagged(torch_private.jagged_parts(x)._replace(**changes))


def neg_then(change):
    return lambda tensors: [change(-tensor) for tensor in tensors]


def test_a_correct_op_has_no_findings():
    assert kinds("foreach.neg", call=neg_then(lambda result: result)) == []


@pytest.mark.parametrize("name", ["neg", "exp"], ids=["exact", "rounded"])
def test_a_wrong_value_is_located(name):
    def kernel(tensors):
        results = [getattr(torch, name)(tensor) for tensor in tensors]
        results[2][1, 0, 1] = 99
        return results

    [finding] = findings(f"foreach.{name}", call=kernel)
    assert finding.kind == "wrong-value"
    assert "result[2] at index (1, 0, 1): got 99.0" in finding.message
    assert "1 of 57 elements" in finding.message


def test_a_wrong_value_of_a_jagged_result_names_its_component_and_the_allowed_error():
    def sin(x):
        result = x.sin()
        result.values()[8, 2] += 0.001
        return result

    [finding] = findings("jagged.sin", call=sin)
    assert "component[2] at index (1, 2)" in finding.message
    assert "allowed error" in finding.message


@pytest.mark.parametrize(
    "change", [lambda r: r.double(), lambda r: r.flatten(), lambda r: r.mT.contiguous().mT if r.dim() > 1 else r]
)
def test_wrong_dtype_shape_or_strides(change):
    assert kinds("foreach.neg", call=neg_then(change)) == ["wrong-metadata"]


def test_a_missing_tensor():
    assert kinds("foreach.neg", call=lambda tensors: [-tensor for tensor in tensors[:-1]]) == ["wrong-metadata"]


def test_the_sign_of_zero_counts_for_an_exact_op():
    assert kinds("foreach.neg", sample="list:values=zeros", call=lambda ts: [0 - t for t in ts]) == ["wrong-value"]


def test_nan_and_infinity_have_to_be_in_place():
    assert kinds("foreach.exp", sample="list:values=inf", call=lambda ts: [t.exp().nan_to_num() for t in ts]) == [
        "wrong-value"
    ]


@pytest.mark.parametrize(("approximate", "expected"), [("none", []), ("tanh", ["wrong-value"])])
def test_any_of_the_dense_kernels_loops_may_have_computed_an_element(approximate, expected):
    def gelu(x):  # with gaps between its rows, so that oneDNN declines it
        padded = torch.nn.functional.pad(x.values(), (0, 1))
        return rebuilt(x, values=torch.nn.functional.gelu(padded[..., :-1], approximate=approximate))

    assert kinds("jagged.gelu", sample="unary:lengths=around-256:shape=wide", call=gelu) == expected


@pytest.mark.parametrize(("release", "is_skipped"), [((2, 8), True), ((2, 11), False)])
def test_only_an_old_release_may_lack_a_jagged_kernel(release, is_skipped, monkeypatch):
    monkeypatch.setattr("opdb.model.op.torch_release", lambda: release)
    op = opdb.get("jagged.sin").having(needs=(JaggedKernel("linalg_det.default"),))
    assert ("has no jagged kernel for aten.linalg_det" in str(op.missing())) == is_skipped
    assert op.having(needs=(JaggedKernel("clone.default"),)).missing() is None


def test_an_out_argument_can_be_complex32():
    sample = "Scalar:scalar=complex:variant=out"
    assert kinds("foreach.add", "inplace", sample, "float16") == []
    assert kinds("foreach.add", "inplace", sample, "float16", out=lambda *args, out: None) == ["wrong-value"]


def test_a_dense_target_may_refuse_a_jagged_operand_that_happens_to_fit():
    def refuse(target, other):
        raise RuntimeError("no")

    assert kinds("jagged.pow", "inplace", "binary:lengths=1:other=left-per-batch", inplace=refuse) == []
    assert kinds("jagged.pow", "inplace", "binary:lengths=1:other=per-batch", inplace=refuse) == ["unexpected-error"]


def test_a_comparison_rounds_a_wider_scalar_tensor_to_the_other_operands_dtype():
    sample = "binary:other=zero-dim:other_dtype=wider"
    assert kinds("jagged.eq", sample=sample, dtype="bfloat16") == []
    assert kinds("jagged.eq", sample=sample, dtype="bfloat16", call=lambda x, y: x.double() == y) == ["wrong-value"]


def test_output_that_was_never_written_shows():
    def neg(tensors):
        torch._foreach_neg(tensors)  # freed at once, so the allocator hands out memory that holds the right answer
        return [torch.empty_like(tensor) for tensor in tensors]

    assert kinds("foreach.neg", call=neg) == ["wrong-value"]


def test_numpy_catches_a_bug_that_the_reference_shares():
    def wrong(tensors):
        return [tensor.sin() * 1.001 for tensor in tensors]

    [finding] = findings("foreach.sin", call=wrong, reference=wrong)
    assert "according to NumPy" in finding.message


def test_a_changed_input():
    assert kinds("foreach.neg", call=lambda tensors: [t.neg_().clone() for t in tensors]) == ["input-changed"]


def test_changed_offsets():
    def sin(x):
        result = rebuilt(x.sin(), offsets=x.offsets().clone())
        x.offsets()[1] -= 1
        return result

    assert "input-changed" in kinds("jagged.sin", call=sin)


def test_a_false_length_left_in_an_operands_cache():
    def total(x, **kwargs):
        result = torch.sum(x, **kwargs)
        x._metadata_cache["max_seqlen"] = torch.zeros(2, 0)
        return result

    assert kinds("jagged.sum", call=total) == ["input-changed"]


def test_a_result_that_aliases_its_input():
    assert kinds("foreach.abs", dtype="uint8", call=list) == ["wrong-metadata"]


@pytest.mark.parametrize(
    "changes", [{"max_length": 6}, {"offsets": torch.tensor([0, 5, 7, 14, 17, 19])}, {"lengths": torch.ones(5).long()}]
)
def test_wrong_ragged_structure(changes):
    assert kinds("jagged.sin", call=lambda x: rebuilt(x.sin(), **changes)) == ["wrong-metadata"]


def test_a_pointwise_result_has_to_combine_with_its_input():
    assert kinds("jagged.sin", call=lambda x: rebuilt(x.sin(), offsets=x.offsets().clone())) == ["wrong-metadata"]


def test_a_hole_that_is_read():
    def sin(x):
        return rebuilt(x, values=x.values().sin() + 0 * x.values().sum())

    assert kinds("jagged.sin", call=sin) == []
    assert kinds("jagged.sin", sample="unary:layout=holes", call=sin) == ["wrong-value"]


@pytest.mark.parametrize("step", [-1, 20])
def test_a_write_before_or_after_the_target(step):
    def neg_(tensors):
        torch._foreach_neg_(tensors)
        tensors[0].as_strided((1,), (1,), tensors[0].storage_offset() + step).neg_()

    assert kinds("foreach.neg", "inplace", inplace=neg_) == ["out-of-bounds"]


def test_a_version_that_is_not_bumped():
    assert kinds("foreach.neg", "inplace", inplace=lambda ts: [t.data.neg_() for t in ts]) == ["wrong-metadata"]


def test_an_out_variant_that_writes_nothing():
    assert kinds("foreach.neg", "inplace", "list:variant=out", out=lambda tensors, out: None) == ["wrong-value"]


def test_an_unexpected_error():
    assert kinds("foreach.neg", call=lambda tensors: 1 / 0) == ["unexpected-error"]


def test_a_missing_error():
    def add(tensors, others):
        return [a + b for a, b in zip(tensors, others, strict=False)]

    sample = "invalid:wrong=List-list-1-shorter"
    assert kinds("foreach.add", "errors", sample) == []
    assert kinds("foreach.add", "errors", sample, call=add) == ["missing-error"]


@pytest.mark.parametrize(
    ("fault", "expected"),
    [("device-side assert triggered", []), ("an illegal memory access was encountered", ["unexpected-error"])],
)
def test_of_the_faults_on_a_device_only_an_assert_is_a_refusal(fault, expected):
    def add(tensors, others):
        raise RuntimeError(f"CUDA error: {fault}\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.")

    assert kinds("foreach.add", "errors", "invalid:wrong=List-list-1-shorter", call=add) == expected


def test_a_refusal_that_comes_after_a_write():
    def add_(tensors, others):
        for a, b in zip(tensors, others, strict=True):
            a.add_(b)

    sample = "invalid:wrong=List-list-1-shorter:variant=inplace"
    assert kinds("foreach.add", "errors", sample, inplace=add_) == ["input-changed"]


def test_an_index_that_is_not_among_the_tied_ones_is_wrong():
    assert kinds("jagged.argmax", sample="reduce:values=ties") == []
    assert kinds("jagged.argmax", sample="reduce:values=ties", call=torch.argmin) == ["wrong-value"]


def with_gradient(backward):
    class Sin(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, grad):
            return backward(grad, *ctx.saved_tensors)

    return lambda tensors: [Sin.apply(tensor) for tensor in tensors]


@pytest.mark.parametrize(
    ("backward", "sample"),
    [
        (lambda grad, x: x.cos(), "list"),
        (lambda grad, x: (grad * x.cos()).half().float(), "list"),
        (lambda grad, x: grad.as_strided(x.shape, x.stride()) * x.cos(), "list:cotangent=transposed"),
        (lambda grad, x: grad.as_strided(x.shape, x.stride()) * x.cos(), "list:cotangent=strided"),
        (lambda grad, x: grad * x.detach().cos(), "list:order=2"),
    ],
)
def test_a_wrong_gradient(backward, sample):
    assert kinds("foreach.sin", "backward", sample, call=with_gradient(lambda grad, x: grad * x.cos())) == []
    assert kinds("foreach.sin", "backward", sample, call=with_gradient(backward)) == ["wrong-value"]


def test_a_gradient_of_zeros_that_has_no_memory():
    assert kinds("foreach.norm", "backward", "Scalar:sizes=one-tensor:ord=1:order=2") == []
    zeros = with_gradient(lambda grad, x: torch._efficientzerotensor(x.shape))
    assert kinds("foreach.sin", "backward", "list:sizes=one-tensor", call=zeros) == ["wrong-value"]


def test_a_result_that_autograd_lost():
    assert kinds("foreach.sin", "backward", call=lambda ts: [t.detach().sin() for t in ts]) == ["wrong-metadata"]


def test_a_forward_bug_is_blamed_on_the_forward_check():
    [finding] = findings("foreach.sin", "backward", "list:cotangent=strided", call=torch._foreach_cos)
    assert (finding.check, finding.sample) == ("forward", "list")


def test_a_backward_node_that_no_profiled_forward_op_made():
    def sin(x):
        with ThreadPoolExecutor() as other_thread:  # which the profiler doesn't see, and which has its own numbers
            return other_thread.submit(torch.sin, x).result()

    assert kinds("jagged.sin", "backward", "unary:profiled=True") == []
    assert kinds("jagged.sin", "backward", "unary:profiled=True", call=sin) == ["wrong-metadata"]


def test_putting_the_rng_back_does_not_hide_that_the_device_is_lost(monkeypatch):
    class LostGenerator:  # as CUDA's is after an assert
        def get_state(self):
            return None

        def set_state(self, state):
            raise RuntimeError("device-side assert triggered")

    monkeypatch.setattr(devices, "generators", lambda device: [LostGenerator()])
    with pytest.raises(DeviceLost), devices.comparable("cpu"):
        raise DeviceLost
