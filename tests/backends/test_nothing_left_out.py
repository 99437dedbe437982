"""A parameter that no sample sets, and a tile that no sample crosses, are errors that say what to do."""

from functools import partial

import pytest
import torch
from kernels import kinds, own_registry, run  # noqa: F401

import opdb
from reference_impls import varlen

attention = partial(opdb.implements, "varlen.attention", backend="mine", dtypes="float32", max_elements=2000)


def refusal(register, kernel):
    with pytest.raises(opdb.UsageError) as caught:
        register(kernel)
    return str(caught.value)


def suggested(message):
    """The options in an error's last line."""
    return eval(f"dict({message.splitlines()[-1]})")


@pytest.mark.parametrize(("right_side", "expected"), [(0, set()), (1, {"wrong-value"})])
def test_the_options_that_the_error_suggests_get_the_parameters_tested(right_side, expected):
    def kernel(q, k, v, cu_seqlens_q, cu_seqlens_k, dropout_p=0.0, sm_scale=None, is_causal=False, num_warps=4):
        assert (dropout_p, num_warps) == (0.0, 4)
        window = (-1, right_side if is_causal else -1)
        return varlen.attention(q, k, v, cu_seqlens_q, cu_seqlens_k, 0, 0, sm_scale, window_size=window)

    message = refusal(attention(), kernel)
    assert "is_causal: the nearest name is 'causal'" in message
    options = suggested(message)
    assert options == {
        "rename": {"sm_scale": "softmax_scale", "is_causal": "causal"},
        "fixed": ["dropout_p", "num_warps"],
    }
    attention(**options)(kernel)
    assert kinds(run()) == expected


def test_the_signature_of_vllms_flash_attention_needs_only_the_suggested_line():
    def flash_attn_varlen_func(
        q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, cu_seqlens_k=None, seqused_k=None, q_v=None, dropout_p=0.0,
        softmax_scale=None, causal=False, window_size=None, softcap=0.0, alibi_slopes=None, deterministic=False,
        return_attn_probs=False, block_table=None, return_softmax_lse=False, out=None, scheduler_metadata=None,
        q_descale=None, k_descale=None, v_descale=None, num_splits=0, fa_version=2, s_aux=None,
    ):  # fmt: skip
        lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        scores = softmax_scale, causal, window_size or (-1, -1), softcap, alibi_slopes, s_aux
        return varlen.attention(q, k, v, *lengths, *scores, return_softmax_lse, block_table, seqused_k)

    options = suggested(refusal(attention(), flash_attn_varlen_func))
    assert list(options) == ["fixed"] and len(options["fixed"]) == 11
    attention(**options, max_elements=5000)(flash_attn_varlen_func)
    [result] = run()
    assert result.outcome == "passed"
    assert {name for name in result.left_out if name.startswith("no ")} == {"no value_head_size"}


def test_a_required_parameter_is_not_given_another_argument_by_its_position():
    def kernel(q, k, v, cu_seqlens_q, cu_seqlens_k, is_causal): ...

    assert suggested(refusal(attention(), kernel)) == {"rename": {"is_causal": "causal"}}
    attention()(lambda query, key, value, cu_q, cu_k, max_q, max_k: None)


def test_required_parameters_that_the_op_lacks_are_asked_for_their_values():
    def kernel(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, q_descale, num_splits=1): ...

    options = suggested(refusal(attention(), kernel))
    assert options == {"fixed": {"q_descale": ..., "num_splits": 1}}
    assert "needs a value for 'q_descale'" in refusal(attention(**options), kernel)


def test_a_flag_that_is_on_by_default_is_turned_off_for_the_other_samples():
    @attention()
    def kernel(q, k, v, cu_seqlens_q, cu_seqlens_k, causal=True):
        return varlen.attention(q, k, v, cu_seqlens_q, cu_seqlens_k, 0, 0, causal=causal)

    assert kinds(run()) == set()


@pytest.mark.parametrize(("power", "expected"), [(1, set()), (2, {"wrong-value"})])
def test_any_op_takes_renamed_and_fixed_parameters(power, expected):
    def add(tensors, power, other, a=1):
        return [t + a**power * o for t, o in zip(tensors, other, strict=True)]

    register = partial(opdb.implements, "foreach.add", backend="mine", families="List", dtypes="float32")
    assert "a: the nearest name is 'alpha'" in refusal(register(fixed={"power": power}), add)
    register(fixed={"power": power}, rename={"a": "alpha"}, max_elements=2000, tags="values=ordinary")(add)
    assert kinds(run()) == expected


def test_a_packed_kernel_takes_them_too():
    def softmax(values, block, offsets, max_seqlen, dim):
        assert block == 64 and max_seqlen == offsets.diff().max()
        return torch.cat([rows.softmax(dim - 1) for rows in values.split(offsets.diff().tolist())])

    opdb.implements("jagged.softmax", backend="mine", packed=True, fixed={"block": 64}, max_elements=2000)(softmax)
    assert kinds(run()) == set()


def test_what_the_author_has_settled_is_no_error():
    def add(tensors, other, alpha=1, block=64, out=None): ...

    register = partial(opdb.implements, "foreach.add", backend="mine")
    register(tags="alpha=absent")(partial(add, block=32, out=None))
    assert "block" in refusal(register(), partial(add, out=None))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fixed": "blok"}, "did you mean 'block'"),
        ({"fixed": 3}, "fixed takes names or a dict"),
        ({"fixed": "v"}, "has no default to keep"),
        ({"fixed": {"causal": True}}, "can only be fixed at its default"),
        ({"rename": {"blok": "causal"}}, "did you mean 'block'"),
        ({"rename": ["block"]}, "rename takes a dict"),
        ({"rename": {"block": "causal"}}, "two parameters named 'causal'"),
        ({"rename": {"block": "sofcap"}}, "block: the nearest name is 'softcap'"),
        ({"rename": {"block": "seqused_k"}}, "need another parameter too"),
        ({"rename": {"block": "softcap"}, "fixed": "block"}, "both renamed and fixed"),
        ({"fixed": "block", "features": "value_head"}, "did you mean 'value_head_size'"),
        ({"fixed": "block", "features": "sinks"}, "takes no such keyword"),
    ],
)
def test_a_bad_option_is_refused(options, message):
    def kernel(q, k, v, cu_seqlens_q, cu_seqlens_k, causal=False, block=64): ...

    with pytest.raises(opdb.UsageError, match=message):
        attention(**options)(kernel)


def one_tile(tensors):
    return [torch.where(torch.arange(t.numel()).view(t.shape) < 3000, -t, t) for t in tensors]


def test_a_limit_that_drops_all_samples_of_a_tile_is_an_error_that_gives_a_limit_which_works():
    register = partial(opdb.implements, "foreach.neg", backend="mine", dtypes="float32", tiles=[8, 3000])
    message = refusal(register(max_elements=4096), one_tile)
    assert message.startswith("tiles=3000") and "Raise max_elements to 15001 or more" in message
    assert "left out by without" in refusal(register(without="sizes=tile-3000"), one_tile)
    assert "tiles=100 " in refusal(register(tiles=100, max_elements=450), one_tile)  # only a list of 101 tensors fits
    register(max_elements=15_001)(one_tile)
    assert kinds(run()) == {"wrong-value"}


def test_samples_that_fit_in_one_tile_are_not_enough():
    declare = partial(opdb.define, "mine.sine", reference=torch.sin, operands={"x": "*"}, result="*", packed=True)
    sine = lambda x, cu_seqlens: x.sin()  # noqa: E731
    assert "Raise max_elements to" in refusal(partial(declare, tiles=5000, max_elements=5006), sine)
    declare(sine, tiles=5000, max_elements=5007)
