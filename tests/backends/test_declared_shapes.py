"""`opdb.define` with derived sizes, several sets of lengths, no ragged dim, and results for the whole batch."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from kernels import components, kinds, own_registry, run  # noqa: F401

import opdb


def verdict(kernel, reference, checks="forward", level="quick", **declared):
    opdb.define("mine.op", kernel, reference, **{"max_elements": 1500} | declared)
    results = run(checks, "mine.op", backend=None, level=level, fuzz=5)
    if not (found := kinds(results)):
        assert {each.outcome for each in results} == {"passed"}
    return found


def rotate(x, cos):
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos[:, None], -second * cos[:, None]], -1).flatten(1)


@pytest.mark.parametrize(("widest", "expected"), [(1000, set()), (16, {"wrong-value"})])
def test_derived_sizes(widest, expected):
    def kernel(x, offsets, cos):
        assert 2 * cos.shape[1] == x.shape[2]
        return rotate(x, cos * (torch.arange(cos.shape[1]) < widest))

    declared = {"operands": {"x": "* H D", "cos": "* D/2"}, "result": "* H*D", "packed": True, "max_elements": 8000}
    assert verdict(kernel, rotate, **declared) == expected


def test_sizes_are_chosen_to_divide_and_go_to_parameters_of_their_name():
    seen = set()

    def grouped(x, scale, G):
        seen.add((x.shape[-1], G))
        return x * scale.repeat_interleave(G)

    assert verdict(grouped, grouped, operands={"x": "N C", "scale": "C/G"}, result="N C") == set()
    assert all(columns % size == 0 for columns, size in seen) and len({size for _, size in seen}) > 1


def attend_one(q, k):
    return (q @ k.T).tanh() @ k


def attend(bug=None):
    def kernel(q, k, cu_seqlens_k, cu_seqlens_q, max_seqlen_q, max_seqlen_k):
        assert (max_seqlen_q, max_seqlen_k) == (cu_seqlens_q.diff().max(), cu_seqlens_k.diff().max())
        pairs = zip(components(q, cu_seqlens_q), components(k, cu_seqlens_k), strict=True)
        if bug == "longest":
            pairs = ((a, b[:max_seqlen_q]) for a, b in pairs)
        if bug == "more-queries":
            pairs = ((a * (len(a) <= len(b) or not len(b)), b) for a, b in pairs)
        return torch.cat([attend_one(a, b) + (bug == "no-keys" and not len(b)) for a, b in pairs])

    return kernel


TWO_SETS = {"operands": {"q": "*q D", "k": "*k D"}, "result": "*q D", "without": "values=inf"}


@pytest.mark.parametrize("bug", [None, "longest", "more-queries", "no-keys"])
def test_two_sets_of_lengths(bug):
    checks, expected = ("forward", {"wrong-value"}) if bug else ((), set())
    assert verdict(attend(bug), attend_one, checks, packed=True, **TWO_SETS) == expected


def test_two_sets_of_lengths_by_position_and_as_jagged_tensors():
    def packed(q, first, k, second):
        return torch.cat(list(map(attend_one, components(q, first), components(k, second))))

    def jagged(q, k):
        return torch.nested.nested_tensor_from_jagged(
            packed(q.values(), q.offsets(), k.values(), k.offsets()), q.offsets()
        )

    assert verdict(packed, attend_one, packed=True, **TWO_SETS) == set()
    assert verdict(jagged, attend_one, layouts="contiguous", **TWO_SETS) == set()


def test_a_reference_that_needs_keys_still_gets_sequences_without_queries():
    def reference(q, k):
        return q + k.amax(0)

    def kernel(q, q_offsets, k, k_offsets):
        return torch.cat(list(map(reference, components(q, q_offsets), components(k, k_offsets))))

    samples = opdb.define("mine.op", kernel, reference, packed=True, **TWO_SETS).samples()
    assert any("empty-component" in each.tags for each in samples)
    assert not any("empty-k" in each.tags for each in samples)


@pytest.mark.parametrize(("rows", "expected"), [(1000, set()), (32, {"wrong-value"})])
def test_no_ragged_dim(rows, expected):
    def kernel(a, b):
        return a[:, :rows] @ b[:rows]

    checks = "forward" if expected else ()
    assert verdict(kernel, torch.mm, checks, operands={"a": "M K", "b": "K N"}, result="M N") == expected


@pytest.mark.parametrize(("leaks", "expected"), [(False, set()), (True, {"wrong-value"})])
def test_the_rows_of_a_dense_batch_stay_apart(leaks, expected):
    def kernel(x):
        return (torch.eye(len(x)) @ x if leaks else x).cumsum(1)

    checks = "forward" if leaks else ["forward", "backward"]
    assert verdict(kernel, lambda x: x.cumsum(0), checks, operands={"x": "B T"}, result="B T") == expected


LOSS = {
    "operands": {"logits": "* V", "target": opdb.indices("*", "V", ignored=-100)},
    "result": "",
    "packed": True,
    "whole_batch": True,
}


def mean_loss(logits, target):
    return F.cross_entropy(logits, target)


@pytest.mark.parametrize("bug", [None, "counts-ignored", "mean-of-means"])
def test_one_loss_for_the_whole_batch(bug):
    def kernel(logits, target, cu_seqlens):
        losses, counted = F.cross_entropy(logits, target, reduction="none"), target != -100
        if bug == "mean-of-means":
            pairs = zip(components(losses, cu_seqlens), components(counted, cu_seqlens), strict=True)
            return torch.stack([each.sum() / own.sum().clamp(1) for each, own in pairs]).mean()
        return losses.sum() / max(len(target) if bug else counted.sum(), 1)

    assert verdict(kernel, mean_loss, "forward" if bug else (), **LOSS) == ({"wrong-value"} if bug else set())


@pytest.mark.parametrize(("stated", "expected"), [(0, set()), (1, {"wrong-value"})])
def test_a_convention_gives_the_loss_of_no_rows(stated, expected):
    def kernel(logits, target):
        return mean_loss(logits, target) if len(target) else logits.sum()

    assert verdict(kernel, mean_loss, conventions={"empty": stated}, **LOSS) == expected


def test_a_reference_for_the_whole_batch_may_take_the_offsets_of_a_jagged_operand():
    def reference(x, offsets):
        return x - x.mean(0), offsets.diff().long()

    def kernel(x):
        centred = x.values() - x.values().mean(0)
        return torch.nested.nested_tensor_from_jagged(centred, x.offsets()), x.offsets().diff().long()

    declared = {"operands": {"x": "* C"}, "result": ["* C", "B"], "whole_batch": True}
    assert verdict(kernel, reference, layouts="contiguous", **declared) == set()
    assert verdict(kernel, reference, **declared) != set()  # with holes, its mean is wrong


def scaled(x, cu_seqlens, causal, sm_scale=1.0):
    return x * sm_scale


SCALED = {"operands": {"x": "* C"}, "result": "* C", "packed": True, "options": {"causal": [False, True]}}


def test_a_parameter_that_no_sample_sets_is_an_error_until_it_is_fixed():
    with pytest.raises(opdb.UsageError, match=r"no sample sets the parameter 'sm_scale'.*'causal'.*partial"):
        opdb.define("mine.op", scaled, lambda x, causal: x, **SCALED)
    assert verdict(partial(scaled, sm_scale=2.0), lambda x, causal: 2 * x, **SCALED) == set()


def test_so_it_is_for_an_op_that_is_like_another():
    def add(tensors, other, alpha=1, scale=1):
        raise NotImplementedError("it is only registered")

    with pytest.raises(opdb.UsageError, match=r"the parameter 'scale' .* is 'alpha'"):
        opdb.define("mine.op", add, add, like="foreach.add")
    assert opdb.define("mine.op", partial(add, scale=2), add, like="foreach.add").name == "mine.op"


def test_an_option_that_the_kernel_spells_otherwise_gets_the_nearest_name():
    with pytest.raises(opdb.UsageError, match="did you mean 'is_causal'"):
        opdb.define("mine.op", lambda x, offsets, scale=1, is_causal=False: x, lambda x, causal: x, **SCALED)
    with pytest.raises(opdb.UsageError, match="nearest name to 'is_causal' is 'causal'"):
        opdb.define("mine.op", lambda x, offsets, is_causal=False, **others: x, lambda x, causal: x, **SCALED)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"operands": {"q": "*q H * D", "k": "*k D"}}, "without spaces"),
        ({"operands": {"q": "*q D**2", "k": "*k D"}}, "is no name, number"),
        ({"operands": {"q": "*q D", "k": "*k D/0"}}, "no values were found"),
        ({"operands": {"q": "*q D", "k": "*k D/2"}, "sizes": {"D": [4, 5]}}, "D=5"),
        ({"operands": {"q": "*q D", "k": opdb.operand("*k D", optional=True)}}, "one has to be there"),
        ({"operands": {"q": "*q D", "k": "*k D", "v": "*v D", "w": "*w D"}}, "would be called with"),
        ({"operands": {}}, "operands is empty"),
        ({"result": "*qq D"}, r"did you mean '\*q'"),
        ({"result": "*k D"}, "but result declares"),
    ],
)
def test_a_wrong_shape_gets_a_message_at_once(wrong, message):
    with pytest.raises(opdb.UsageError, match=message):
        opdb.define("mine.op", attend(), attend_one, packed=True, **TWO_SETS | wrong)
