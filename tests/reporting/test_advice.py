"""The summary says what failing samples share and where they are wrong, and offers no way around a real bug."""

import re

import pytest
import torch
from kernels import own_registry, run  # noqa: F401

import opdb
from pytest_njt.reporting.location import where_wrong
from pytest_njt.reporting.records import finding_record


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
