"""A watch on CUDA: a GPU's, or the emulator's under `pytest-njt emulate`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from watched_programs import found, wrong_kernel

import opdb

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def batch(lengths=(9, 33, 2)):
    rows = torch.randn(sum(lengths), 16, generator=torch.Generator().manual_seed(0)).cuda()
    offsets = torch.tensor([0, *lengths]).cumsum(0).cuda()
    return torch.nested.nested_tensor_from_jagged(rows, offsets, min_seqlen=min(lengths), max_seqlen=max(lengths))


def train(dtype):
    torch.manual_seed(0)
    layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(4)).cuda()
    optimizer = torch.optim.AdamW(layers.parameters(), fused=True)
    scaler = torch.amp.GradScaler("cuda", 2.0**24, backoff_factor=2.0**-8)  # the first step overflows float16
    for _ in range(3):
        with torch.autocast("cuda", dtype):
            x = batch()
            query, key, value = (each(x).unflatten(-1, (2, 8)).transpose(1, 2) for each in layers[:3])
            heads = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(-2)
            loss = layers[3](heads).values().float().square().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(layers.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    return [each.detach().cpu() for each in layers.parameters()], scaler.get_scale()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_mixed_precision_training_is_checked_and_left_as_it_was(dtype):
    alone = train(dtype)
    with opdb.watch() as watched:
        opdb.assert_close(train(dtype), alone, rtol=0, atol=0)
    assert (found(watched), watched.parameters_compared) == ([], 8)
    assert {reason for _, reason in watched.unchecked_by_reason} <= {"gradient: its gradient has overflowed"}
    attention = "jagged.scaled_dot_product_attention"
    seen = {(case.op, case.check) for case in watched.compared_by_case if case.device == "cuda"}
    assert seen >= {
        (attention, "forward"),
        (attention, "backward"),
        ("optim.adamw", "forward"),
        ("amp.unscale", "inplace"),
    }


def test_wrong_attention_in_half_precision():
    def doubling(real, x, *dims):
        return real(x * 1.1, *dims)

    heads = batch().half().unflatten(-1, (2, 8)).transpose(1, 2)
    with wrong_kernel(torch.ops.aten.transpose.int, doubling), opdb.watch() as watched:
        F.scaled_dot_product_attention(heads, heads, heads)
    assert found(watched) == ["jagged.scaled_dot_product_attention"]


def test_a_wrong_fused_step_of_a_large_parameter(monkeypatch):
    real, weight = torch._fused_adamw_, nn.Parameter(torch.ones(700, 400, device="cuda"))
    monkeypatch.setattr(torch, "_fused_adamw_", lambda *lists, **options: real(*lists, **options | {"eps": 0.01}))
    weight.grad = torch.ones_like(weight)
    with opdb.watch() as watched:
        torch.optim.AdamW([weight], lr=0.1, fused=True).step()
    assert (found(watched), watched.findings[0].parameter) == (["optim.adamw"], "0 of group 0")


def test_a_reentrant_checkpoint_is_seen_from_the_devices_own_thread():
    x = batch()
    with wrong_kernel(torch.ops.aten.tanh_backward.default), opdb.watch() as watched:
        squashed = lambda rows: torch.nested.nested_tensor_from_jagged(rows, x.offsets()).tanh().values()  # noqa: E731
        checkpoint(squashed, x.values().detach().requires_grad_(), use_reentrant=True).sum().backward()
    assert found(watched) == ["jagged.tanh"]


@pytest.mark.parametrize(
    ("dtype", "options", "bug"),
    [
        (torch.float32, {"foreach": True}, None),
        (torch.float64, {"foreach": True}, "cuda-capturable-bias-correction-in-float32"),
        (torch.float32, {"foreach": False, "lr": 0.0}, "adam-divides-by-a-rate-of-zero"),
    ],
)
def test_a_capturable_step_with_tensors_for_its_betas(dtype, options, bug):
    param = torch.ones(3, dtype=dtype, device="cuda")
    param.grad = torch.tensor([0.0, 0.3, -7.0]).to(param)
    betas = tuple(torch.tensor([0.9, 0.999], device="cuda")) if dtype == torch.float32 else (0.9, 0.999)
    with opdb.watch() as watched:
        torch.optim.Adam([param], **{"lr": 0.1} | options, betas=betas, capturable=True).step()
    assert len(found(watched)) == bool(bug) and [each.known for each in watched.findings] == [bug] * bool(bug)
    assert watched.parameters_compared == 1
