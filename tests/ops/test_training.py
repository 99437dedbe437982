"""The functions of a training loop, and what people write with jagged tensors: each sees a bug of its own."""

import pytest
import torch
from kernels import kinds, own_registry, run  # noqa: F401
from torch.optim import swa_utils


def clips_each_gradient_alone(real):
    def clip(params, *args, **kwargs):
        params = [params] if isinstance(params, torch.Tensor) else list(params)
        return max(real(each, *args, **kwargs) for each in params)

    return clip


def loses_the_step_count(real):
    def load(optimizer, saved):
        real(optimizer, saved)
        for state in optimizer.state.values():
            state["step"].zero_()

    return load


def keeps_the_first_rate(real):
    def step(optimizer):
        for group in optimizer.param_groups:
            group["lr"] = group.setdefault("first_lr", group["lr"]) if group["foreach"] else group["lr"]
        return real(optimizer)

    return step


def drops_the_bias(real):
    return lambda layer, x: torch.nn.functional.linear(x, layer.weight) if x.is_nested else real(layer, x)


PLANTED = [
    ("train.clip_grad_norm", torch.nn.utils, "clip_grad_norm_", clips_each_gradient_alone),
    ("train.clip_grad_value", torch, "_foreach_clamp_max_", lambda real: lambda tensors, limit: None),
    ("train.total_norm", torch, "_foreach_norm", lambda real: lambda tensors, order: real(tensors[:3], order)),
    ("train.averaged_model", swa_utils, "get_ema_multi_avg_fn", lambda real: lambda decay: real(1 - decay)),
    ("train.adam", torch.optim.Adam, "load_state_dict", loses_the_step_count),
    ("train.rmsprop", torch.optim.RMSprop, "step", keeps_the_first_rate),
    (
        "train.adamax",
        torch,
        "_amp_foreach_non_finite_check_and_unscale_",
        lambda real: lambda g, _, s: real(g, s * 0, s),
    ),
    ("train.compiled_step", torch, "compile", lambda real: lambda step, backend: lambda: None),
    ("jagged.nn_layer", torch.nn.Linear, "forward", drops_the_bias),
    (
        "jagged.native_layer_norm",
        torch,
        "native_layer_norm",
        lambda real: lambda *args: (*real(*args)[:2], real(*args)[1]),
    ),
]


@pytest.mark.parametrize(("op", "owner", "name", "spoil"), PLANTED, ids=[each[0] for each in PLANTED])
def test_a_planted_bug_is_caught(monkeypatch, op, owner, name, spoil):
    monkeypatch.setattr(owner, name, spoil(getattr(owner, name)))
    assert "wrong-value" in kinds(run(ops=op, backend=None, level="default"))


def test_attention_and_out_would_be_held_to_their_references(monkeypatch):
    """Torch refuses both today, so the right answers come from here."""

    def attention(layer, query, key, value, need_weights):
        rows = [real(layer, *(each[None] for each in parts))[0][0] for parts in zip(query, key, value, strict=True)]
        return [torch.nested.nested_tensor_from_jagged(torch.cat(rows) * factor, query.offsets())]

    def neg(x, out=None):
        return -x if out is None else out.copy_(x * -factor)

    real = torch.nn.MultiheadAttention.forward
    monkeypatch.setattr(torch.nn.MultiheadAttention, "forward", attention)
    monkeypatch.setattr(torch, "neg", neg)
    for factor, expected in ((1, set()), (2, {"wrong-value"})):  # noqa: B007
        assert kinds(run(ops="jagged.multihead_attention", backend=None, samples="attend*")) == expected
        assert kinds(run("inplace", "jagged.into", None, samples="into:function=neg")) == expected
