"""A sound program gets no finding and hardly an unchecked call, and behaves as it does unwatched."""

import contextlib
import gc
import runpy
import traceback
import warnings
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from watched_programs import jagged

import opdb
from opdb.comparison.compare import Comparison
from opdb.runtime.devices import torch_release

pytestmark = pytest.mark.skipif(torch_release() < (2, 11), reason="the programs need kernels that came later")
EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "watched_training" / "train.py"))


def transformer():
    return EXAMPLE["train"](2)


def embeddings_with_pooling():
    table, bags, head = nn.Embedding(50, 8, padding_idx=0), nn.EmbeddingBag(50, 8, mode="mean"), nn.Linear(32, 1)
    params = [*table.parameters(), *bags.parameters(), *head.parameters()]
    optimizer = torch.optim.Adagrad(params, foreach=True)
    for _ in range(3):
        lengths = torch.randint(1, 9, (6,))
        ids = torch.nested.nested_tensor_from_jagged(torch.randint(50, (int(lengths.sum()),)), lengths=lengths)
        rows = F.rms_norm(table(ids).detach(), (8,)) + table(ids).relu()
        padded = rows.to_padded_tensor(0.0)
        pooled = [padded.sum(1), torch.stack([each.mean(0) for each in rows.unbind()]), rows.amax(1), bags(ids)]
        optimizer.zero_grad()
        head(torch.cat(pooled, 1)).square().mean().backward()
        optimizer.step()
    return params


def mixed_precision(dtype=torch.bfloat16):
    model = nn.Sequential(nn.Linear(16, 32), nn.SiLU(), nn.LayerNorm(32), nn.Dropout(0.2), nn.Linear(32, 16))
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler("cpu", 2.0**10)
    for step in range(4):
        x = jagged((70, 5, 33), 16)
        with torch.autocast("cpu", dtype):
            loss = (model(model(x)) - x).float().square().values().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        model[0].bias.grad[0] += torch.inf if step == 0 else 0
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5, foreach=True)
        scaler.step(optimizer)
        scaler.update()
    return list(model.parameters())


def every_optimizer():
    results = []
    for name in ("SGD", "Adam", "Adadelta", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "ASGD", "Adafactor"):
        params = [torch.randn(40, 30, requires_grad=True), torch.zeros(30, requires_grad=True)]
        optimizer = getattr(torch.optim, name)(
            [{"params": params[:1]}, {"params": params[1:], "lr": 0.1}], foreach=True
        )
        for _ in range(3):
            for param in params:
                param.grad = torch.randn_like(param) * 1e-3
            optimizer.step()
        results += params
    return results


def checkpointed_with_hooks():
    layer, seen = nn.Linear(4, 4), []
    layer.weight.register_hook(lambda gradient: seen.append(gradient.clone()))
    layer.register_forward_hook(lambda *_: seen.append(torch.rand(1)))
    x = jagged().requires_grad_()
    with FlopCounterMode(display=False) as flops:
        torch._foreach_add([layer.weight], 1.0)[0] @ layer.weight
    with torch.autograd.graph.saved_tensors_hooks(lambda each: seen.append(torch.ones(1)) or each, lambda each: each):
        y = x.exp()
    y.register_hook(lambda gradient: gradient * 2)
    z = checkpoint(lambda y: F.dropout(layer(y).sin(), 0.5), y, use_reentrant=False)
    z.mul_(2).values().sum().backward()
    return seen, x.grad, flops.get_total_flops(), z._version, z.grad_fn._sequence_nr() - y.grad_fn._sequence_nr()


def inference():
    encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    with torch.inference_mode():
        x = torch.nested.nested_tensor_from_jagged(torch.randn(9, 8), torch.tensor([0, 2, 9]))
        y = (x[..., :4].abs() + 1).log()[..., None]
        return encoder(torch.randn(3, 50, 8)), y, y[1][0], x.max(-1), x._maybe_max_seqlen, y._maybe_max_seqlen


@pytest.mark.parametrize(
    "program",
    [transformer, embeddings_with_pooling, mixed_precision, every_optimizer, checkpointed_with_hooks, inference],
)
def test_a_sound_program(program):
    outcomes = []
    for context in (contextlib.nullcontext(), opdb.watch(check_all=True)):
        torch.manual_seed(0)
        with context as watched:
            outcomes.append([program(), torch.rand(3)])
    opdb.assert_close(*outcomes, rtol=0, atol=0)
    assert (watched.findings, watched.unchecked_by_reason) == ([], {})
    assert watched.compared >= 8
    assert watched.gradients_compared >= 4 or program in (every_optimizer, inference)


def test_warnings_and_tracebacks_name_the_same_lines():
    def program():
        x = jagged()
        for _ in range(3):
            torch.tensor(torch.ones(2))
            warnings.warn("once", stacklevel=1)
            x.sin()
        F.layer_norm(x, (5,))

    told = []
    for context in (contextlib.nullcontext(), opdb.watch()):
        with warnings.catch_warnings(record=True) as caught, pytest.raises(RuntimeError) as raised:
            warnings.simplefilter("default")
            with context:
                program()
        told.append([[(each.filename, each.lineno) for each in caught], traceback.format_tb(raised.tb)])
    assert told[0] == told[1]
    assert len(told[0][0]) == 2


def test_a_fault_of_ours_leaves_the_call_unchecked_and_no_more(monkeypatch):
    x = jagged().requires_grad_()
    with opdb.watch() as watched:
        y = x.sin()
        monkeypatch.setattr(Comparison, "findings", lambda *args: 1 / 0)
        y.values().sum().backward()
    opdb.assert_close(x.grad, x.cos())
    fault = "a fault in pytest-njt: ZeroDivisionError: division by zero"
    assert watched.unchecked_by_reason == {("jagged.values", fault): 1, ("jagged.sin", f"gradient: {fault}"): 1}
    assert (watched.findings, watched.compared, watched.gradients_compared) == ([], 1, 0)


def test_calls_without_a_reference_are_listed_by_op():
    x, shared = jagged(), torch.ones(4)
    with opdb.watch() as watched:
        for _ in range(7):
            x.apply_(abs)
            torch._foreach_add_([shared[:3]], [shared[3:].expand(3)])
            torch._foreach_mul_([shared, shared], 2)
    assert watched.unchecked == {"jagged.apply": 7, "foreach.mul": 7}


def test_nothing_of_the_programs_is_kept_and_torch_is_left_as_it_was():
    before = dict(vars(torch.nested)), dict(vars(nn.MultiheadAttention))
    gc.disable()
    try:
        with opdb.watch() as watched:
            x = torch.ones(5, 2, requires_grad=True) * 2
            y = torch.nested.nested_tensor_from_jagged(x, torch.tensor([0, 2, 5])).sin()
            alive = [weakref.ref(x), weakref.ref(y)]
            del x, y
            assert [each() for each in alive] == [None, None]
    finally:
        gc.enable()
    assert watched.compared == 2
    assert (dict(vars(torch.nested)), dict(vars(nn.MultiheadAttention))) == before
    assert not torch._C._len_torch_function_stack()


@pytest.mark.parametrize(
    "op", [op for op in opdb.list_ops() if not op.missing() and not op.coverage.light], ids=lambda op: op.name
)
def test_the_databases_own_samples_get_no_finding_that_the_checks_do_not_have(op):
    """Which holds each spelling to its reference."""
    if op.call is None or op.name.startswith(("train.", "optim.")):
        pytest.skip("the programs above have these")
    samples = [
        each
        for each in opdb.list_samples(op, dtype=op.coverage.lead_dtype, level="quick")
        if "large" not in each.traits
    ]
    compared = 0
    for sample in samples[:: len(samples) // 6 + 1]:
        built = sample.build()
        with contextlib.suppress(RuntimeError, ValueError, AssertionError), opdb.watch() as watched:
            op(*built.args, **built.kwargs)
        compared += watched.compared
        assert [each for each in watched.findings if not each.known] == [], sample
        assert not any("fault" in reason for _, reason in watched.unchecked_by_reason), sample
    assert compared or op.name in ("jagged.jagged_to_padded_dense", "jagged.padded_dense_to_jagged")
