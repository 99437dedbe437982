"""The summary says what failing samples share and where they are wrong, and offers no way around a real bug."""

import re

import pytest
import torch
from kernels import components, own_registry, run  # noqa: F401

import opdb
from pytest_njt.reporting.location import where_wrong
from pytest_njt.reporting.records import finding_record
from reference_impls import varlen


def spoilt(tensor, part, value=12345):
    flat = tensor.flatten().clone()
    flat[part] = value
    return flat.view(tensor.shape)


def location(results):
    findings = [each for result in results for each in result.new_findings if each.spans]
    assert findings
    return where_wrong([finding_record(each, "forward") for each in findings])


@pytest.mark.parametrize(
    ("part", "words"),
    [
        (lambda number: slice(65_536, None), "from index 65,536 on"),
        (lambda number: slice(-3, None), "in the last 3 elements of each tensor"),
        (lambda number: slice(1), "only at index 0"),
        (lambda number: slice(None if number == 0 else 0), "only in tensor 0"),
        (lambda number: slice(None if number >= 30 else 0), "from tensor 30 on"),
    ],
)
def test_where_a_list_is_wrong(part, words):
    opdb.implements("foreach.neg", backend="mine")(lambda ts: [spoilt(-t, part(n)) for n, t in enumerate(ts)])
    assert words in location(run(level="default")).split("; ")


def test_nothing_is_said_of_elements_that_are_wrong_all_over():
    opdb.implements("foreach.neg", backend="mine")(lambda ts: [spoilt(t, slice(None)) for t in ts])
    assert location(run()) == ""


@pytest.mark.parametrize(
    ("rows", "columns", "words"),
    [
        (lambda offsets: slice(offsets[1]), slice(None), "only in component 0"),
        (lambda offsets: offsets[1:][offsets.diff() > 0] - 1, slice(None), "in the last row of each tensor"),
        (lambda offsets: slice(None), slice(-1, None), "in the last column of each tensor"),
    ],
)
def test_where_a_jagged_result_is_wrong(rows, columns, words):
    @opdb.implements("jagged.neg", backend="mine", packed=True, layouts="contiguous", tags="ndim=3")
    def neg(values, offsets):
        result = -values
        result[rows(offsets), columns] = 12345
        return result

    assert words in location(run(level="default")).split("; ")


def summary(njt, op, *options):
    failed = njt.run("--njt-backend=mine", f"--njt-op={op}", "--njt-check=forward", "--njt-dtype=float32", *options)
    assert failed.ret == 1
    return failed.output.partition("njt summary")[2]


@pytest.mark.parametrize("level", ["quick", "default"])
@pytest.mark.parametrize("unwritten", [0, torch.nan])
def test_a_bug_past_the_first_chunk_is_located_and_not_advised_away(njt, level, unwritten):
    @opdb.implements("foreach.neg", backend="mine", devices="cpu")
    def neg(tensors):
        return [spoilt(-t, slice(65_536, None), unwritten) if t.is_floating_point() else -t for t in tensors]

    shown = summary(njt, "foreach.neg", f"--njt-level={level}")
    assert re.search(r"wrong elements: .*index 65,536.*\n(.*\n)*All .* share the tag .*chunk-boundary", shown)
    assert "without=" not in shown and "conventions=" not in shown


@pytest.mark.parametrize(("wrong", "is_convention"), [(torch.inf, True), (1.0, False)])
def test_a_convention_is_offered_only_if_it_would_give_the_wrong_value(njt, wrong, is_convention):
    @opdb.implements("foreach.neg", backend="mine", devices="cpu", tags="values=ordinary|values=big")
    def neg(tensors):
        return [(-t).masked_fill(t.abs() > 1e6, wrong) if t.is_floating_point() else -t for t in tensors]

    shown = summary(njt, "foreach.neg")
    assert "share the tag values=big" in shown
    assert ('conventions={"overflow": True}' in shown) == ('without="values=big"' in shown) == is_convention


def spoilt_rows(tensor, rows):
    return tensor.index_fill(0, torch.arange(len(tensor))[rows], 12345)


def positions(offsets):
    """Of each row of a packed buffer, in its sequence."""
    return torch.arange(offsets[-1]) - offsets[:-1].repeat_interleave(offsets.diff())


PACKED = {"operands": {"x": "* C"}, "packed": True, "max_elements": 5000}


@pytest.mark.parametrize("check", ["forward", "backward"])
@pytest.mark.parametrize(
    ("rows", "words"),
    [
        (lambda offsets: slice(*offsets[1:3]) if len(offsets) > 2 else slice(0), "only in sequence 1"),
        (lambda offsets: offsets[1:][offsets.diff() > 0] - 1, "in the last row of each sequence"),
        (lambda offsets: positions(offsets) >= 16, "from row 16 of each sequence on"),
    ],
)
def test_a_packed_result_or_gradient_is_located_by_sequence(rows, words, check):
    def kernel(x, cu_seqlens):
        if check == "forward":
            return spoilt_rows(-x, rows(cu_seqlens))
        result = -x
        if result.requires_grad:
            result.register_hook(lambda gradient: spoilt_rows(gradient, rows(cu_seqlens)))
        return result

    opdb.define("mine.op", kernel, torch.neg, result="* C", **PACKED)
    assert words in location(run(check, "mine.op", backend=None)).split("; ")


def test_of_several_packed_results_the_wrong_one_and_its_sequence_are_named():
    def kernel(x, cu_seqlens):
        return -x, spoilt_rows(torch.stack([each.sum(0) for each in components(x, cu_seqlens)]), slice(1))

    opdb.define("mine.op", kernel, lambda x: (-x, x.sum(0)), result=["* C", "C"], **PACKED)
    assert {"only in tensor 1", "only in sequence 0"} <= set(location(run(ops="mine.op", backend=None)).split("; "))


def test_varlen_attention_is_located_by_the_sequences_of_its_queries():
    @opdb.implements("varlen.attention", backend="mine", dtypes="float32", max_elements=5000, without="nonfinite")
    def attention(q, k, v, cu_seqlens_q, cu_seqlens_k):
        return spoilt_rows(varlen.attention(q, k, v, cu_seqlens_q, cu_seqlens_k, 0, 0), positions(cu_seqlens_q) == 0)

    assert "only in row 0 of each sequence" in location(run()).split("; ")


def test_no_convention_is_offered_where_an_empty_sequence_spoils_its_packed_neighbour(njt):
    def kernel(x, cu_seqlens):
        return spoilt_rows(-x, slice(int((cu_seqlens.diff() == 0).any())))

    opdb.define("mine.op", kernel, torch.neg, result="* C", **PACKED)
    failed = njt.run("--njt-op=mine.op", "--njt-check=forward")
    assert "share the tag empty-component" in failed.output
    assert "conventions=" not in failed.output
