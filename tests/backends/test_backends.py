"""`opdb.implements`: correct kernels pass, planted bugs are caught, and bad registrations are refused."""

import pytest
import torch
from kernels import components, kinds, own_registry, run  # noqa: F401

import opdb
from opdb.engine.selection import select_cases


def implements(name, **options):
    return opdb.implements(name, backend="mine", **options)


def neg(tensors):
    return [-t for t in tensors]


def softmax(values, offsets, dim):
    out = torch.empty_like(values)
    for start, end in zip(offsets[:-1].tolist(), offsets[1:].tolist(), strict=True):
        out[start:end] = values[start:end].softmax(dim - 1)
    return out


def collected(**selectors):
    return select_cases(opdb.Settings(backend="mine"), devices=["cpu"], **selectors)


def samples(name, dtype="float32", **choices):
    return opdb.get(name, "mine").samples(dtype, **choices)


def test_the_obvious_kernels_pass_all_that_runs_by_default():
    assert implements("foreach.neg")(neg) is neg
    implements("jagged.softmax", packed=True, dtypes=[torch.float32])(softmax)
    results = opdb.run(backend="mine", devices="cpu", level="quick")
    assert {result.outcome for result in results} == {"passed"}
    assert {(result.case.op, result.case.check) for result in results} == {
        *(("foreach.neg", check) for check in ("forward", "backward", "errors", "conditions", "fuzz")),
        *(("jagged.softmax", check) for check in ("forward", "backward", "conditions", "fuzz")),
    }


def add(tensors, other, alpha=1):
    return [t + alpha * o for t, o in zip(tensors, other, strict=True)]


def running_sum(values, offsets, dim):
    sums = (sum(part.float(), values.new_zeros(values.shape[1:]).float()) for part in components(values, offsets))
    return torch.stack(list(sums)).to(values.dtype)


def two_pass_layer_norm(values, offsets, shape, weight=1, bias=0, eps=1e-5):
    centred = values.float() - values.float().mean(-1, keepdim=True)
    return (centred / (centred.square().mean(-1, keepdim=True) + eps).sqrt() * weight + bias).to(values.dtype)


@pytest.mark.parametrize(
    ("name", "kernel", "options"),
    [
        ("foreach.add", add, {"families": "List"}),
        ("jagged.sum", running_sum, {"packed": True, "tags": "dim=ragged"}),
        ("jagged.layer_norm", two_pass_layer_norm, {"packed": True, "tags": "over=last"}),
    ],
)
def test_a_kernel_that_rounds_differently_passes(name, kernel, options):
    implements(name, dtypes="bfloat16", **options)(kernel)
    assert kinds(run(["forward", "backward"], dtypes="bfloat16")) == set()


def test_tiles_find_a_bug_that_the_usual_sizes_miss():
    def drops_one(tensors):
        return [t.clone() if t.numel() == 2 * 48 + 1 else -t for t in tensors]

    implements("foreach.neg")(drops_one)
    assert kinds(run()) == set()
    implements("foreach.neg", tiles=48)(drops_one)
    assert kinds(run()) == {"wrong-value"}
    assert {47, 48, 49, 97} <= {len(sample.call.args[0].shapes) for sample in samples("foreach.neg")}


def test_tiles_are_lengths_and_widths():
    implements("jagged.softmax", packed=True, tiles=[48])(softmax)
    operands = [sample.call.args[0] for sample in samples("jagged.softmax", level="quick")]
    assert {47, 48, 49, 97} <= {max(each.ragged.lengths) for each in operands}
    assert {47, 48, 49, 97} <= {each.regular[-1] for each in operands if each.regular}


def test_a_packed_kernel_gets_contiguous_buffers_from_row_0_unless_it_asks():
    seen = set()

    def spy(values, offsets, dim):
        seen.add((values.is_contiguous(), int(offsets[0]), int(offsets[-1]) == len(values), dim > 0))
        return softmax(values, offsets, dim)

    implements("jagged.softmax", packed=True)(spy)
    assert kinds(run()) == set()
    assert seen == {(True, 0, True, True)}
    implements("jagged.softmax", packed=True, layouts=["contiguous", "strided", "offset-start"])(spy)
    assert kinds(run()) == set()
    assert {(False, 0, True, True), (True, 2, True, True)} <= seen


def test_a_dense_result_stays_dense_even_with_as_many_rows_as_the_buffer():
    implements("jagged.sum", packed=True, tags="dim=ragged")(running_sum)
    assert kinds(run(samples="reduce:lengths=single-rows")) == set()
    x = torch.nested.nested_tensor_from_jagged(torch.ones(2, 3), torch.tensor([0, 1, 2]))
    assert not opdb.get("jagged.sum", "mine")(x, 1).is_nested


def test_a_buffer_with_too_many_rows_is_a_finding():
    implements("jagged.neg", packed=True)(lambda values, offsets: torch.cat([-values, values]))
    assert kinds(run()) == {"wrong-metadata"}


@pytest.mark.parametrize(
    ("kernel", "jagged_operands"),
    [
        (lambda values, offsets, other, alpha=1: values + alpha * other, 1),
        (lambda v, o, other, alpha=1: v + alpha * other, 1),
        (lambda values, offsets, other, other_offsets: values + other, 2),
    ],
)
def test_offsets_never_land_in_another_parameter(kernel, jagged_operands):
    implements("jagged.add", packed=True)(kernel)
    built = [sample.build().args for sample in samples("jagged.add", level="quick")]
    assert {sum(getattr(each, "is_nested", False) for each in args) for args in built} == {jagged_operands}
    assert all(args[0].is_nested for args in built)


def test_calls_that_the_signature_cannot_take_are_left_out():
    implements("foreach.add", families="List")(lambda tensors, other: add(tensors, other))
    taken = samples("foreach.add")
    assert {sample.picks["alpha"] for sample in taken} == {"absent"}
    usual = {sample.picks["sizes"] for sample in opdb.list_samples("foreach.add") if sample.family == "List"}
    assert {sample.picks["sizes"] for sample in taken} == usual


def test_declarations_narrow_the_cases_and_samples():
    implements("foreach.neg", dtypes=["bf16", torch.float16], layouts="contiguous", without="nonfinite")(neg)
    assert {case.dtype for case in collected()} == {"bfloat16", "float16"}
    op = opdb.get("foreach.neg", "mine")
    assert op.coverage.lead_dtype in op.dtypes
    for sample in op.samples():
        [tensors] = sample.build().args
        assert all(t.is_contiguous() and t.dtype == tensors[0].dtype and t.isfinite().all() for t in tensors)
    implements("foreach.abs", devices="cuda")(neg)
    assert {case.op for case in collected()} == {"foreach.neg"}


def test_variants_merge_and_pytorch_never_stands_in(monkeypatch):
    @implements("foreach.neg", variant="inplace", dtypes="float32")
    def neg_(tensors):
        for tensor in tensors:
            tensor.neg_()

    assert {case.check for case in collected()} == {"inplace", "errors", "conditions", "fuzz"}
    implements("foreach.neg")(neg)
    assert opdb.get("foreach.neg", "mine").variants == ("functional", "inplace")
    assert samples("foreach.neg", "int64") and not samples("foreach.neg", "int64", check="inplace")
    for name in ("_foreach_neg", "_foreach_neg_"):
        monkeypatch.setattr(torch, name, None)
    assert kinds(run(())) == set()


def test_each_overload_can_have_its_own_kernel():
    implements("foreach.mul", families="Scalar")(lambda tensors, scalar: [t * scalar for t in tensors])
    implements("foreach.mul", families="List")(lambda tensors, others: [t.clone() for t in tensors])
    [result] = run()
    assert {finding.sample.partition(":")[0] for finding in result.findings} == {"List"}
    assert result.samples["passed"] > 10


def test_an_in_place_kernel_that_writes_past_its_tensor_is_caught():
    @implements("foreach.neg", variant="inplace", layouts="contiguous")
    def in_fours(tensors):
        for tensor in tensors:
            tensor.as_strided((-(-tensor.numel() // 4) * 4,), (1,)).neg_()

    assert "out-of-bounds" in kinds(run("inplace"))


def test_an_unpacked_kernel_has_to_refuse_invalid_calls():
    implements("foreach.add", families="List")(lambda tensors, other: list(map(torch.add, tensors, other)))
    assert kinds(run("errors")) == {"missing-error"}


@pytest.mark.parametrize(
    "kernel",
    [
        lambda tensors: [-t.detach() for t in tensors],
        lambda tensors: [torch.neg(t, out=torch.empty_like(t)) for t in tensors],
    ],
)
def test_a_kernel_without_gradients_skips_backward_unless_it_claims_them(kernel):
    implements("foreach.neg")(kernel)
    assert [result.outcome for result in run("backward")] == ["skipped"]
    implements("foreach.neg", checks=["forward", "backward"])(kernel)
    assert [result.outcome for result in run("backward")] == ["failed"]


def test_checks_sets_what_runs():
    implements("foreach.neg", checks=["forward", "meta"])(neg)
    assert {case.check for case in collected()} == {"forward", "meta"}


def test_pytorchs_bugs_dont_excuse_a_backends():
    selection = {"ops": "jagged.sin", "samples": "unary:layout=holes"}
    assert [result.outcome for result in run("inplace", backend=None, **selection)] == ["xfailed"]
    implements("jagged.sin", variant="inplace")(lambda x: x.values().sin_())
    assert kinds(run("inplace", **selection)) == {"out-of-bounds"}


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("foreach.nge", {}, "did you mean 'foreach.neg'"),
        (neg, {}, "takes the name of an op"),
        ("foreach.neg", {"backend": ""}, "backend takes a name"),
        ("foreach.neg", {"variant": "in-place"}, "did you mean 'inplace'"),
        ("foreach.norm", {"variant": "inplace"}, "unknown variant of foreach.norm"),
        ("foreach.neg", {"dtypes": ["flaot32"]}, "did you mean 'float32'"),
        ("foreach.neg", {"dtypes": []}, "dtypes is empty"),
        ("foreach.neg", {"devices": "gpu"}, "unknown device 'gpu'"),
        ("foreach.neg", {"layouts": "contigous"}, "did you mean 'contiguous'"),
        ("foreach.neg", {"tiles": [0]}, "tiles takes whole numbers"),
        ("foreach.neg", {"checks": "backwards"}, "did you mean 'backward'"),
        ("foreach.neg", {"checks": "fuzz"}, "list one of those too"),
        ("foreach.add", {"families": "list"}, "unknown family of foreach.add"),
        ("foreach.neg", {"without": "values=nans"}, "did you mean 'values=nan'"),
        ("foreach.neg", {"tags": "holes"}, "takes no sample"),
        ("foreach.neg", {"packed": True}, "takes none"),
        ("jagged.softmax", {"packed": True, "layouts": "holes"}, "can't describe holes"),
        ("jagged.softmax", {"packed": True, "second_order": True}, "needs packed=False"),
        ("jagged.softmax", {"packed": True}, r"would be called with \(values, offsets, 1\)"),
    ],
)
def test_a_bad_registration_is_refused(name, options, message):
    with pytest.raises(opdb.UsageError, match=message):
        opdb.implements(name, **{"backend": "mine"} | options)(neg)
    with pytest.raises(opdb.UsageError, match="unknown backend"):
        opdb.list_ops(backend="mine")


def test_a_backend_loads_from_an_entry_point(njt):
    njt.write("site/theirs-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: theirs\nVersion: 1\n")
    njt.write("site/theirs-1.dist-info/entry_points.txt", "[opdb.backends]\ntheirs = their_kernels\n")
    njt.write(
        "site/their_kernels.py",
        "import opdb\nopdb.implements('foreach.neg', backend='theirs')(lambda tensors: [t.abs() for t in tensors])",
    )
    njt.pytester.syspathinsert(njt.path / "site")
    result = njt.run("--njt-backend=theirs", "--njt-sample=list", "--njt-check=forward", "--njt-dtype=float32")
    assert {case["op"] for case in result.cases.values()} == {"foreach.neg"}
    assert {finding["kind"] for finding in result.findings} == {"wrong-value"}
