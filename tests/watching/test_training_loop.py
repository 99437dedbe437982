"""A watch holds each form of a step to its formula, and checks clipping, unscaling and loading as a whole."""

import copy
import importlib
import runpy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from watched_programs import found, here, packed

import opdb

OPTIONS = {
    "SGD": {"lr": 0.05, "momentum": 0.9, "dampening": 0.1, "weight_decay": 0.01},
    "Adam": {"amsgrad": True, "weight_decay": 0.01},
    "AdamW": {"lr": torch.tensor(0.01), "maximize": True},
    "Adagrad": {"lr_decay": 0.1},
    "Adadelta": {},
    "Adamax": {},
    "NAdam": {"weight_decay": 0.1, "decoupled_weight_decay": True},
    "RAdam": {},
    "RMSprop": {"momentum": 0.9},
    "Rprop": {},
    "ASGD": {"t0": 2},
}


def trained(name, dtype, steps, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(40, 16), nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 40)).to(dtype)
    optimizer = getattr(torch.optim, name)(model.parameters(), **copy.deepcopy(OPTIONS[name]) | options)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 3, 1))
    with opdb.watch(check_all=True) as watched:
        for _ in range(steps):
            tokens = torch.randint(40, (8,))
            optimizer.zero_grad()
            F.cross_entropy(model(tokens), tokens).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=False)
            optimizer.step()
            scheduler.step()
    return watched


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("name", OPTIONS)
def test_a_sound_run_of_each_single_tensor_form_is_compared_and_agrees(name, dtype):
    watched = trained(name, dtype, 7)
    assert (found(watched), watched.unchecked_by_reason) == ([], {})
    assert (watched.compared, watched.parameters_compared) == (14, 5)


@pytest.mark.parametrize("foreach", [False, True])
def test_a_bug_that_all_forms_of_a_step_share(monkeypatch, foreach):
    module = importlib.import_module("torch.optim.adamax")
    real = module.adamax
    monkeypatch.setattr(module, "adamax", lambda *args, **kwargs: real(*args, **kwargs | {"beta1": 0.8}))
    assert [(each.op, each.known) for each in trained("Adamax", torch.float32, 2, foreach=foreach).findings] == [
        ("optim.adamax", None)
    ]


def test_a_step_without_a_formula_is_not_counted():
    param = torch.ones(3)
    param.grad = torch.ones(3)
    with opdb.watch() as watched:
        torch.optim.RMSprop([param], centered=True).step()
    assert (watched.compared, watched.parameters) == (0, 0)


def test_adafactors_closure_runs_before_its_gradients_are_copied():
    param = torch.full((3, 4), 2.0)
    optimizer = torch.optim.Adafactor([param], lr=0.3, foreach=True)
    with opdb.watch() as watched:
        for _ in range(2):
            optimizer.step(lambda: setattr(param, "grad", param - 1))
    assert (found(watched), watched.compared_by_case[opdb.Case("optim.adafactor", "forward")]) == ([], 2)


def with_gradients(*gradients):
    params = [torch.zeros_like(each) for each in gradients]
    for param, gradient in zip(params, gradients, strict=True):
        param.grad = gradient
    return params


@pytest.mark.parametrize("size", [5, 600_000])
def test_clipping_that_leaves_a_gradient_out_of_its_norm(monkeypatch, size, tmp_path):
    def clip():
        params = with_gradients(torch.full((size,), 0.5), torch.full((3,), size**0.5))
        with opdb.watch(scripts=tmp_path) as watched:
            _, line = nn.utils.clip_grad_norm_(iter(params), 1.0), here()
        assert params[1].grad.max() < size**0.5
        return watched, line

    assert found(clip()[0]) == []
    real = nn.utils.clip_grad._get_total_norm
    monkeypatch.setattr(nn.utils.clip_grad, "_get_total_norm", lambda tensors, *args: real(tensors[:1], *args))
    watched, line = clip()
    [finding] = watched.findings
    assert (finding.op, finding.where, finding.known) == ("train.clip_grad_norm", line, None)
    if size == 5:
        with pytest.raises(AssertionError):
            runpy.run_path(finding.script)
        monkeypatch.undo()
        runpy.run_path(finding.script)


def test_clipping_warns_and_raises_as_it_does_unwatched():
    def warnings_of_bad_calls():
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            nn.utils.clip_grad_norm_((each for each in ()), 1.0)
            with pytest.raises(TypeError, match="max_norm"):
                nn.utils.clip_grad_norm_([])
        return [(each.filename, each.lineno, str(each.message)) for each in seen]

    unwatched = warnings_of_bad_calls()
    with opdb.watch() as watched:
        assert warnings_of_bad_calls() == unwatched
    assert found(watched) == []


def test_unscaling_that_skips_a_gradient(monkeypatch):
    def unscale():
        scaler = torch.amp.GradScaler("cpu", 3.0)
        params = with_gradients(scaler.scale(torch.randn(4)), torch.randn(4).to_sparse(), torch.ones(2).double())
        with opdb.watch() as watched:
            scaler.unscale_(torch.optim.SGD(params))
        return watched

    assert found(unscale()) == []
    real = torch._amp_foreach_non_finite_check_and_unscale_
    monkeypatch.setattr(torch, real.__name__, lambda gradients, *args: real(gradients[:1], *args))
    assert [(each.op, each.known) for each in unscale().findings] == [("train.grad_scaler", None)]


def test_loading_that_loses_a_step(monkeypatch):
    params = with_gradients(torch.ones(2, dtype=torch.bfloat16))
    (optimizer := torch.optim.Adam(params)).step()

    def load():
        with opdb.watch() as watched:
            torch.optim.Adam(params).load_state_dict(copy.deepcopy(optimizer.state_dict()))
        return watched

    assert (found(load()), load().compared) == ([], 1)
    cast = staticmethod(lambda param, value, *args: value - int(not value.dim()))
    monkeypatch.setattr(torch.optim.Optimizer, "_process_value_according_to_param_policy", cast)
    assert [(each.op, each.known) for each in load().findings] == [("train.resumed", None)]


def test_a_long_bag_whose_rows_cancel_is_no_finding():
    torch.manual_seed(0)
    table = torch.randn(50, 64)
    indices = torch.randint(50, (300_000,))
    with opdb.watch() as watched:
        F.embedding_bag(
            packed(torch.cat([indices, indices + 50]), [0, 600_000]), torch.cat([table, -table]), mode="sum"
        )
    assert (found(watched), watched.compared) == ([], 2)


def test_nothing_is_read_while_a_cuda_graph_is_captured(monkeypatch):
    scaler = torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(with_gradients(scaler.scale(torch.ones(2))))
    monkeypatch.setattr(scaler, "get_scale", None)
    with opdb.watch() as watched, monkeypatch.context() as capturing:
        for name in ("is_initialized", "is_current_stream_capturing"):
            capturing.setattr(torch.cuda, name, lambda: True)
        scaler.unscale_(optimizer)
    assert (found(watched), watched.unchecked_by_reason) == ([], {("train.grad_scaler", "inside a CUDA graph"): 1})
