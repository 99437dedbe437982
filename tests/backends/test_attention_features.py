"""The features of `varlen.attention`: a right kernel passes, mistakes fail, and no kernel gets what it lacks."""

import math

import pytest
import torch
from kernels import kinds, own_registry, run  # noqa: F401
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import opdb
from reference_impls import varlen

SMALL = 6000
DECLARED = ["value_head_size", "lse_gradient"]


def rows_of(cache, table, sequence, length, bug):
    """Looks up each key's slot, where the reference joins whole pages."""
    size, places = cache.shape[1], torch.arange(length)
    if bug == "page-of-16":
        size = min(size, 16)
    width = -(-length // size) if bug == "table-stride" else table.shape[1]
    numbers = table.flatten()[sequence * width + (places // size).clamp(max=table.shape[1] - 1)]
    if bug == "consecutive-pages":
        numbers = (table[sequence, 0] + places // size) % len(cache)
    return cache[numbers, places % size]


def served(bug=None):
    """Written another way than the reference, and as kernels are: in float32, with a maximum and a denominator."""

    def attention(
        q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
        alibi_slopes=None, sinks=None, return_softmax_lse=False, block_table=None, seqused_k=None,
    ):  # fmt: skip
        assert (seqused_k is None) != (cu_seqlens_k is None)
        heads, results, sums = q.shape[1], [], []
        shared = torch.arange(heads) // (heads // k.shape[-2])
        scale = softmax_scale or (v if bug == "scale-of-values" else q).shape[-1] ** -0.5
        lengths = (cu_seqlens_k.diff() if seqused_k is None else seqused_k).tolist()
        for sequence, (queries, length) in enumerate(zip(q.split(cu_seqlens_q.diff().tolist()), lengths, strict=True)):
            if block_table is None:
                keys, values = (each.narrow(0, int(cu_seqlens_k[sequence]), length) for each in (k, v))
            else:
                keys, values = (rows_of(each, block_table, sequence, length, bug) for each in (k, v))
            keys, values = (each.float()[:, shared].transpose(0, 1) for each in (keys, values))
            scores = ((queries.float() * scale).transpose(0, 1) @ keys.mT).float()
            ahead = torch.arange(length) - torch.arange(length - len(queries), length)[:, None]

            bias = 0
            if alibi_slopes is not None:
                slopes = alibi_slopes if alibi_slopes.dim() == 1 else alibi_slopes[sequence * (bug != "first-slopes")]
                distance = (ahead + (length - len(queries)) * (bug == "alibi-top-left")).abs()
                if causal or bug == "alibi-signed":  # as flash-attn has it: the same but for a constant in each row
                    distance = -torch.arange(length)
                bias = -slopes[shared if bug == "slope-of-key-head" else slice(None), None, None] * distance
            if bug == "alibi-before-cap":
                scores, bias = scores + bias, 0
            if softcap:
                cap = softcap * (scale if bug == "cap-before-scale" else 1)
                capped = cap * (2 * torch.sigmoid(2 * scores / cap) - 1)
                scores = capped.detach() + scores - scores.detach() if bug == "cap-gradient" else capped
            uncapped = scores
            scores = scores + bias

            left, right = (
                math.inf if side < 0 or (bug == "long-window" and side >= max(lengths)) else side
                for side in window_size
            )
            scores = scores.masked_fill((ahead < -left) | (ahead > (0 if causal else right)), -math.inf)
            top = torch.cat([scores, torch.full((heads, len(queries), 1), -1e30)], 2).amax(2).detach()
            sink = torch.full((heads, 1), -math.inf) if sinks is None else sinks.float()[:, None]
            sink = {"scaled-sink": sink * scale, "sink-gradient": sink.detach()}.get(bug, sink)
            top = top if bug == "sink-above-maximum" else top.maximum(sink.detach())
            weights = (scores - top[..., None]).exp()
            total = weights.sum(2) + (sink - top).exp()
            is_blind, total = total == 0, total.where(total != 0, 1)
            divisor = total
            if bug == "backward-without-sink":
                divisor = total.detach() * (1 + (weights - weights.detach()).sum(2) / weights.sum(2).detach().clamp(1))
            if bug == "values-as-wide-as-keys":
                values = values * (torch.arange(values.shape[2]) < q.shape[2])
            if bug == "value-gradient":
                values = values.where(torch.arange(values.shape[2]) < q.shape[2], values.detach())
            rounded = weights + (weights.to(q.dtype) - weights).detach()  # their gradient stays in float32
            rows = rounded @ values / divisor[..., None]
            if bug == "whole-pages" and length:  # it loads all of the last page, and gives the rest a weight of 0
                rows = rows + 0 * v[block_table[sequence, (length - 1) // v.shape[1]]].sum()
            results.append(rows.transpose(0, 1))

            lse = top + total.log()
            if bug == "lse-without-sink":
                lse = scores.logsumexp(2)
            if bug == "lse-without-alibi":
                lse = uncapped.masked_fill(scores.isinf(), -math.inf).logsumexp(2)
            lse = {"lse-in-base-2": lse / math.log(2), "lse-gradient": lse.detach() + 0 * lse}.get(bug, lse)
            sums.append(lse.masked_fill(is_blind, {"lse-of-nothing": 0, "plus": math.inf}.get(bug, -math.inf)))
        result = torch.cat(results).to(q.dtype)
        return (result, torch.cat(sums, 1).float()) if return_softmax_lse else result

    return attention


def register(kernel, dtypes="float32", **options):
    opdb.implements("varlen.attention", backend="mine", dtypes=dtypes, **{"max_elements": SMALL} | options)(kernel)


def some_planned(tag, **choices):
    """The names of the first samples with a tag that a run has. The others would only cost time."""
    return [each.name for each in opdb.get("varlen.attention", "mine").samples(**choices) if tag in each.tags][:8]


def tags_taken():
    return set().union(*(each.tags for each in opdb.get("varlen.attention", "mine").samples(level="quick")))


@pytest.mark.parametrize(("dtype", "infinity"), [("float32", None), ("bfloat16", "plus")])
def test_a_right_kernel_passes(dtype, infinity):
    register(served(infinity), dtype, features=DECLARED, families=["features", "paged"])
    found = run(["forward", "backward", "conditions"], dtypes=dtype)
    assert kinds(found) == set()
    assert [result.outcome for result in found] == ["passed"] * 3


def test_a_gradient_that_cancels_has_room_for_its_rounding():
    register(served())
    one_key = [
        "varlen:window_size=itself:softmax_scale=large",
        "varlen:heads=1:head_size=64:window_size=itself:grad=not-2",
    ]
    assert kinds(run("backward", samples=one_key)) == set()
    register(served("cap-gradient"))
    assert kinds(run("backward", samples="features:softmax_scale=large:softcap=30.0")) == {"wrong-value"}


def test_a_right_kernel_may_return_a_float32_log_sum_exp_beside_a_result_that_autocast_lowered():
    def lowered(q, k, v, cu_seqlens_q, cu_seqlens_k, return_lse=False):
        operands = (each.bfloat16() if torch.is_autocast_enabled("cpu") else each for each in (q, k, v))
        return served()(*operands, cu_seqlens_q, cu_seqlens_k, return_softmax_lse=return_lse)

    register(lowered)
    assert kinds(run("conditions", samples="features:return_softmax_lse=True:condition=autocast")) == set()


@pytest.mark.parametrize(
    ("bug", "needed"),
    [
        ("long-window", "window_size=as-long-as-keys"),
        ("cap-before-scale", "softcap"),
        ("alibi-before-cap", "alibi_slopes"),
        ("alibi-top-left", "alibi_slopes"),
        ("alibi-signed", "alibi_slopes"),
        ("first-slopes", "alibi_slopes=per-sequence"),
        ("slope-of-key-head", "fewer-key-heads"),
        ("scaled-sink", "sinks"),
        ("sink-above-maximum", "sinks=large"),
        ("lse-in-base-2", "return_softmax_lse"),
        ("lse-without-sink", "sinks"),
        ("lse-without-alibi", "alibi_slopes"),
        ("lse-of-nothing", "sees-no-key"),
        ("scale-of-values", "value_head_size"),
        ("values-as-wide-as-keys", "value_head_size=larger"),
        ("consecutive-pages", "block_table"),
        ("table-stride", "block_table"),
        ("page-of-16", "page_size=48"),
        ("whole-pages", "values=nan-unused"),
    ],
)
def test_a_planted_bug_fails(bug, needed):
    is_paged = needed in ("block_table", "page_size=48", "values=nan-unused")
    family = "varlen" if bug == "long-window" else "paged" if is_paged else "features"
    register(served(bug), features=DECLARED, families=family, max_elements=20_000 if is_paged else SMALL)
    assert kinds(run(samples=some_planned(needed))) == {"wrong-value"}


@pytest.mark.parametrize(
    ("bug", "needed"),
    [
        ("cap-gradient", "softcap"),
        ("sink-gradient", "sinks=learned"),
        ("backward-without-sink", "sinks=constant"),
        ("lse-gradient", "return_softmax_lse"),
        ("value-gradient", "value_head_size=larger"),
    ],
)
def test_a_planted_bug_in_the_gradients_fails(bug, needed):
    register(served(bug), features=DECLARED, families="features")
    found = run("backward", samples=some_planned(needed, check="backward", level="quick"))
    assert kinds(found) == {"wrong-value"}
    assert {finding.check for finding in found[0].new_findings} == {"backward"}


def test_a_log_sum_exp_gets_no_gradient_unless_the_kernel_declares_one():
    register(served("lse-gradient"), families="features", max_elements=2000)
    forward, backward = run(["forward", "backward"])
    assert (forward.outcome, backward.outcome) == ("passed", "passed")
    assert backward.left_out["no lse_gradient"]


def test_a_kernel_gets_no_feature_that_it_does_not_ask_for_and_the_run_says_so():
    def passes_on(q, k, v, cu_seqlens_q, cu_seqlens_k, **options):
        assert set(options) <= {"causal", "softmax_scale", "window_size"} and q.shape[2] == v.shape[2]
        return served()(q, k, v, cu_seqlens_q, cu_seqlens_k, **options)

    register(passes_on)
    [result] = run()
    assert result.outcome == "passed"
    assert {"no block_table", "no softcap", "no alibi_slopes"} <= set(result.left_out)
    assert {each.family for each in opdb.list_samples("varlen.attention", level="quick")} == {"varlen"}
    register(passes_on, features="softcap")
    assert "softcap" in tags_taken()


def test_the_names_of_other_libraries_ask_for_features_too():
    def sglang(q, k, v, cu_seqlens_q, cache_seqlens, page_table, logit_cap, s_aux=None, return_lse=False):
        options = {"softcap": logit_cap, "sinks": s_aux, "return_softmax_lse": return_lse}
        return served()(q, k, v, cu_seqlens_q, None, block_table=page_table, seqused_k=cache_seqlens, **options)

    register(sglang)
    assert kinds(run()) == set()
    tags = tags_taken()
    assert {"softcap", "softcap=absent", "sinks", "return_softmax_lse", "block_table=shared-prefix"} <= tags
    assert not tags & {"family=varlen", "family=features", "alibi_slopes", "seqused_k=absent"}


def test_a_paged_kernel_without_seqused_k_gets_offsets():
    def flash(q, k, v, cu_seqlens_q, cu_seqlens_k, block_table=None):
        assert block_table is None or k.shape[1] == 256
        return served()(q, k, v, cu_seqlens_q, cu_seqlens_k, block_table=block_table)

    register(flash, without="small-pages", families="paged", max_elements=100_000)
    assert kinds(run()) == set()
    assert {"seqused_k=absent", "page_size=256"} <= tags_taken()


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile", "ignore:return_lse is deprecated")
def test_the_reference_agrees_with_flex_attention():
    torch.manual_seed(0)
    q, k, v = torch.randn(5, 4, 16), torch.randn(9, 2, 16), torch.randn(9, 2, 32)
    slopes, sinks = torch.rand(4), torch.randn(4)

    def score(value, batch, head, row, column):
        return 1.5 * torch.tanh(value / 1.5) - slopes[head] * (row + 4 - column).abs()

    mask = create_block_mask(lambda b, h, row, column: (column >= row + 1) & (column <= row + 5), 1, 1, 5, 9, "cpu")
    operands = (each.transpose(0, 1)[None] for each in (q, k, v))
    [expected], [lse] = flex_attention(*operands, score, mask, enable_gqa=True, return_lse=True)
    expected = expected * torch.sigmoid(lse - sinks[:, None])[..., None]

    table = torch.tensor([[2, 0, 1]])
    caches = (torch.cat([each, each[:3] * torch.nan]).view(3, 4, 2, -1)[[1, 2, 0]] for each in (k, v))
    options = {"window_size": (3, 1), "softcap": 1.5, "alibi_slopes": slopes, "sinks": sinks, "block_table": table}
    got = varlen.attention(
        q, *caches, torch.tensor([0, 5]), None, 5, 9, return_softmax_lse=True, seqused_k=torch.tensor([9]), **options
    )
    torch.testing.assert_close(got, (expected.transpose(0, 1), torch.logaddexp(lse, sinks[:, None])))
