"""Recipes, their names, how they are built, and how few of them cover many choices."""

import pickle
from itertools import combinations, product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import opdb
from opdb import strategies
from opdb.checks import CHECKS
from opdb.comparison.structure import leaves, to_components
from opdb.engine import planning
from opdb.model.families import FRAGILE, Option
from opdb.samples.covering import Covering, Strength
from opdb.tensors.builder import Builder

quick = settings(max_examples=40, derandomize=True, database=None, deadline=None)
FORWARD = CHECKS["forward"]
some_samples = st.one_of(
    *(
        strategies.samples(op, dtype).map(lambda sample, op=op: (opdb.get(op), sample))
        for op in ("foreach.add", "jagged.mul", "jagged.sum")
        for dtype in ("int8", "bfloat16", "complex64")
    )
)


@quick
@given(st.lists(st.lists(st.booleans(), max_size=4), min_size=2, max_size=5))
def test_every_pair_is_covered_by_a_row_that_nothing_fragile_masks(fragilities):
    axes = [
        [Option(f"{a}.{o}", None, frozenset([FRAGILE] * flag)) for o, flag in enumerate([False, *flags])]
        for a, flags in enumerate(fragilities)
    ]
    rows = list(Covering(axes, [], set, "salt").rows(Strength.PAIRS))
    for pair in (set(pair) for first, second in combinations(axes, 2) for pair in product(first, second)):
        assert any(pair <= row and not any(option.traits for option in row - pair) for row in rows)


@quick
@given(some_samples)
def test_a_name_gives_back_its_sample(drawn):
    op, sample = drawn
    assert not set(sample.name) & set(", *?[]'\"")
    again = planning.named(op, FORWARD, sample.dtype, sample.name, sample.seed)
    assert (repr(again.call), again.tags) == (repr(sample.call), sample.tags)
    assert pickle.loads(pickle.dumps(sample)) == sample


@quick
@given(some_samples)
def test_the_op_and_its_reference_get_the_same_numbers(drawn):
    _, sample = drawn
    under_test, plain = opdb.build(sample), Builder(sample, for_reference=True).build()
    torch.testing.assert_close(
        leaves(to_components(under_test.tensors)), leaves(plain.tensors), rtol=0, atol=0, equal_nan=True
    )


def test_a_reference_that_writes_its_operands_spoils_no_later_sample():
    sample = planning.named(opdb.get("foreach.neg"), FORWARD, "float32", "list", 0)
    for _ in range(2):
        [tensors] = Builder(sample, for_reference=True, read_as=lambda dtype: dtype).build().args
        assert tensors[0].all()
        tensors[0].zero_()


def test_another_seed_gives_other_numbers():
    op = opdb.get("foreach.neg")
    first, again, other = (opdb.build(planning.named(op, FORWARD, "float32", "list", s)).args[0][0] for s in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@pytest.mark.parametrize("name", ["foreach.neg", "jagged.softmax"])
@pytest.mark.parametrize("dtype", ["float32", "int16"])
def test_each_level_holds_the_one_below(name, dtype):
    few, usual, every = (
        set(planning.curated(opdb.get(name), FORWARD, dtype, level, 0)) for level in ("quick", "default", "full")
    )
    assert few <= usual < every


def test_below_the_full_level_lighter_samples_stand_in_for_one_that_needs_much_memory():
    def huge_batches(level):
        samples = planning.curated(opdb.get("jagged.sum"), FORWARD, "float32", level, 0)
        return {(s.picks["shape"], s.picks["cache"]) for s in samples if s.picks["lengths"] == "huge-batch"}

    assert huge_batches("default") == {("wide", "both"), ("3d", "none")}
    assert huge_batches("full") == {("wide", "both"), ("3d", "none"), ("wide", "none")}


@pytest.mark.parametrize(
    ("name", "tags"),
    [
        (
            "foreach.add",
            "empty-tensor all-empty zero-dim vector-tail chunk-boundary launch-boundary unaligned mixed-dtypes"
            " mixed-devices aliased transposed channels-last strided expanded negative nonfinite",
        ),
        (
            "jagged.sum",
            "holes transposed offset-start empty-component all-empty batch-1 cached-max cached-min int32-offsets view"
            " ndim=2 ndim=5 shape=coinciding spelling=negative nonfinite",
        ),
    ],
)
def test_the_default_level_has_the_hostile_kinds(name, tags):
    samples = planning.curated(opdb.get(name), FORWARD, "float32", "default", 0)
    assert set(tags.split()) <= set().union(*(sample.tags for sample in samples))
