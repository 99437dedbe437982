"""`varlen.attention`: a right kernel passes, and each of the usual mistakes fails."""

import math

import pytest
import torch
from kernels import kinds, own_registry, run  # noqa: F401

import opdb
from reference_impls import varlen

SMALL = 3000


def one_matrix(bug=None):
    """Written another way than the reference: one matrix of scores for the whole batch."""

    def attention(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale=None, causal=False,
        window_size=(-1, -1),
    ):  # fmt: skip
        assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
        queries, keys = cu_seqlens_q.diff(), cu_seqlens_k.diff()
        assert (max_seqlen_q, max_seqlen_k) == (queries.max(), keys.max())
        of_q, of_k = torch.repeat_interleave(queries), torch.repeat_interleave(keys)
        row, column = torch.arange(len(q)) - cu_seqlens_q[of_q], torch.arange(len(k)) - cu_seqlens_k[of_k]
        ahead = column - (row + (keys - queries)[of_q] * (bug != "top-left"))[:, None]
        left, right = window_size[0], 0 if causal else window_size[1]
        sees = (of_q[:, None] == of_k) & ((right < 0) | (ahead <= right))
        sees &= (left < 0) | (ahead >= -left + (bug == "window"))
        if bug == "tile":
            sees &= (column < keys[of_k] // 32 * 32) | (keys[of_k] < 32)
        if bug == "short-cache":
            sees &= column < max(max_seqlen_q, 128)
        if bug == "strides":
            v = v.as_strided(v.shape, torch.empty(v.shape).stride())
        heads = torch.arange(q.shape[1])
        shared = heads % k.shape[1] if bug == "groups" else heads // (q.shape[1] // k.shape[1])
        q32, k32, v32 = q.float(), k.float()[:, shared], v.float()[:, shared]
        if bug == "key-gradient":
            k32 = torch.where(heads[:, None] % (q.shape[1] // k.shape[1]) == 0, k32, k32.detach())
        # Each pair is masked before it is multiplied, or a NaN would reach other sequences.
        pairs = sees[:, :, None, None]
        scale = q.shape[2] ** -0.5 if softmax_scale is None or bug == "scale" else softmax_scale
        scores = (q32[:, None].where(pairs, 0) * k32.where(pairs, 0)).sum(3, keepdim=True) * scale
        weights = scores.where(pairs, -1e30).softmax(1)
        if bug != "no-key":
            weights, v32 = weights.where(pairs, 0), v32 if bug == "leak" else v32.where(pairs, 0)
        else:
            v32 = v32.nan_to_num(0, 0, 0)
        return (weights * v32).sum(1).to(q.dtype)

    return attention


def results(kernel, checks="forward", dtype="float32", **options):
    opdb.implements("varlen.attention", backend="mine", dtypes=dtype, **{"max_elements": SMALL} | options)(kernel)
    return run(checks, dtypes=dtype, level="default")


def tags_of(found):
    return set.intersection(*(set(each.tags) for result in found for each in result.new_findings))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_right_kernel_passes(dtype):
    found = results(one_matrix(), ["forward", "backward"], dtype)
    assert kinds(found) == set()
    assert [result.outcome for result in found] == ["passed", "passed"]


@pytest.mark.parametrize(
    ("bug", "options", "shared_tag"),
    [
        ("top-left", {}, "other-key-lengths"),
        ("window", {}, None),
        ("tile", {"max_elements": 20_000, "tags": "lengths=around-32"}, None),
        ("short-cache", {"max_elements": 20_000, "tags": "keys=decoding"}, None),
        ("strides", {}, "layout=packed"),
        ("groups", {}, "heads=grouped"),
        ("scale", {}, None),
        ("no-key", {"tags": "values=ordinary"}, "sees-no-key"),
        ("leak", {"without": "values=nan"}, "values=inf"),
        ("leak", {"without": "values=inf"}, "values=nan"),
    ],
)
def test_a_planted_bug_fails(bug, options, shared_tag):
    found = results(one_matrix(bug), **options)
    assert kinds(found) == {"wrong-value"}
    assert shared_tag is None or shared_tag in tags_of(found)


def test_a_gradient_that_misses_the_other_heads_of_a_group_fails():
    forward, backward = results(
        one_matrix("key-gradient"), ["forward", "backward"], tags="heads=grouped", max_elements=1500
    )
    assert (forward.outcome, backward.outcome) == ("passed", "failed")


def test_a_kernel_gets_only_the_arguments_that_it_names():
    def self_attention(q, k, v, cu_seqlens, max_seqlen, causal):
        return one_matrix()(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, causal=causal)

    [result] = results(self_attention)
    assert result.outcome == "passed"
    tags = set().union(*(sample.tags for sample in opdb.get("varlen.attention", "mine").samples()))
    assert {"causal=True", "causal=False"} <= tags
    assert not tags & {"other-key-lengths", "window_size=left", "softmax_scale=0.2"}


def test_the_reference_aligns_the_last_query_with_the_last_key():
    def means(queries, keys, **options):
        values = torch.arange(1.0, keys + 1).view(-1, 1, 1)
        ends = torch.tensor([0, queries]), torch.tensor([0, keys])
        got = varlen.attention(torch.zeros(queries, 1, 1), values, values, *ends, queries, keys, **options)
        return pytest.approx(got.flatten().tolist())

    assert means(2, 4, causal=True) == [2, 2.5]
    assert means(4, 2, causal=True) == [0, 0, 1, 1.5]
    assert means(2, 4, window_size=(1, 0)) == [2.5, 3.5]
    assert means(2, 0) == [0, 0]


def test_a_packed_kernel_can_ask_for_the_longest_length():
    def padded_sum(short):
        def kernel(values, offsets, max_seqlen, dim):
            return torch.stack([rows[: max_seqlen - short].sum(0) for rows in values.split(offsets.diff().tolist())])

        opdb.implements("jagged.sum", backend="mine", packed=True, tags="dim=ragged", max_elements=SMALL)(kernel)
        return kinds(run())

    assert (padded_sum(0), padded_sum(1)) == (set(), {"wrong-value"})


@pytest.mark.parametrize(("factor", "expected"), [(1, set()), (1.1, {"wrong-value"})])
def test_a_packed_attention_kernel_gets_only_rows_of_heads(factor, expected):
    @opdb.implements("jagged.scaled_dot_product_attention", backend="mine", packed=True, max_elements=SMALL)
    def attention(q, q_offsets, k, k_offsets, v, v_offsets):
        assert q.dim() == 3 and len(q) == q_offsets[-1]
        parts = (x.split(o.diff().tolist()) for x, o in ((q, q_offsets), (k, k_offsets), (v, v_offsets)))
        scale = factor / math.sqrt(q.shape[-1])
        weigh = lambda q, k: (torch.einsum("qhd,khd->hqk", q, k) * scale).softmax(-1)  # noqa: E731
        return torch.cat([torch.einsum("hqk,khd->qhd", weigh(q, k), v) for q, k, v in zip(*parts, strict=True)])

    assert kinds(run(["forward", "backward"])) == expected


@pytest.mark.parametrize(("without", "expected"), [((), {"unexpected-error"}), ("condition=autocast", set())])
def test_a_kernel_that_cannot_run_under_autocast_can_say_so(without, expected):
    def attention(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k):
        assert not torch.is_autocast_enabled("cpu")
        return one_matrix()(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)

    found = results(attention, "conditions", without=without)
    assert kinds(found) == expected and found[0].compared
