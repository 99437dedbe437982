"""Unusual hyperparameters, long runs, checkpoints and sparse gradients: each op sees a bug of its own."""

import runpy

import pytest
import torch
from kernels import kinds, own_registry, run  # noqa: F401
from torch.optim import swa_utils

import opdb
from opdb.samples.resuming import resumed


def takes_zero_for_the_default_rate(real):
    return lambda optimizer, params, lr, **options: real(optimizer, params, lr or 1e-3, **options)


def squares_a_tensor_rate(real):
    def step(optimizer):
        real(optimizer)
        rate = optimizer.param_groups[0]["lr"]
        rate *= rate

    return step


def rounds_counts(real):
    def method(optimizer, *args):
        real(optimizer, *args)
        for state in optimizer.state.values():
            state["step"].copy_(state["step"].bfloat16())

    return method


def bakes_in_the_rate(real):
    def compiled(step, backend):
        rate = step.__self__.param_groups[0]["lr"]
        return lambda: (rate.zero_(), step())

    return compiled


def forgets_the_growth_tracker(real):
    return lambda scaler, saved: real(scaler, saved | {"_growth_tracker": 0})


def counts_in_16_bits(real):
    return lambda: lambda average, new, count: real()(average, new, count % 2**16)


def takes_zero_for_no_limit(real):
    return lambda params, limit, foreach: real(params, limit or torch.inf, foreach)


def does_nothing(real):
    return lambda *args, **kwargs: None


PLANTED = [
    ("step_at_limits", "sgd", torch.optim.SGD, "__init__", takes_zero_for_the_default_rate),
    ("step_with_tensors", "adadelta", torch.optim.Adadelta, "step", squares_a_tensor_rate),
    ("late_step", "adamax", torch.optim.Adamax, "step", rounds_counts),
    ("compiled_hyperparameters", "sgd", torch, "compile", bakes_in_the_rate),
    ("resumed", "radam:count=65537", torch.optim.RAdam, "load_state_dict", rounds_counts),
    ("grad_scaler", "steps:saved=file", torch.amp.GradScaler, "load_state_dict", forgets_the_growth_tracker),
    ("late_average", "*function=single*", swa_utils, "get_swa_avg_fn", counts_in_16_bits),
    (
        "clip_at_limits",
        "gradients:limit=zero:norm_type=by-value",
        torch.nn.utils,
        "clip_grad_value_",
        takes_zero_for_no_limit,
    ),
    ("sparse_unscale", "scaled", torch, "_amp_foreach_non_finite_check_and_unscale_", does_nothing),
    ("sparse_clip", "clip", torch, "_foreach_mul_", does_nothing),
    ("sparse_accumulate", "twice:source=tied:between=foreach-zero", torch, "_foreach_zero_", does_nothing),
    ("sparse_step", "adagrad", torch.Tensor, "coalesce", lambda real: lambda gradient: gradient),
    ("sparse_foreach", "gradients:source=summed:function=div_", torch, "_foreach_div_", does_nothing),
]


def results_of(op, samples):
    return run(ops=f"train.{op}", backend=None, level="default", samples=samples)


@pytest.mark.parametrize(("op", "samples", "owner", "name", "spoil"), PLANTED, ids=[each[0] for each in PLANTED])
def test_a_planted_bug_is_caught(monkeypatch, op, samples, owner, name, spoil):
    monkeypatch.setattr(owner, name, spoil(getattr(owner, name)))
    assert "wrong-value" in kinds(results_of(op, samples))


def test_every_optimizer_is_saved_and_loaded():
    classes = (each for each in vars(torch.optim).values() if isinstance(each, type))
    names = {each.__name__.lower() for each in classes if issubclass(each, torch.optim.Optimizer)}
    assert names - {family.name for family in resumed} == {"optimizer"}


@pytest.mark.parametrize(
    ("op", "sample"),
    [
        ("step_with_tensors", "adam:form=differentiable:tensor=lr-from-zero"),
        ("late_step", "adagrad:count=past-float32"),
        ("resumed", "lbfgs:saved=whole"),
        ("grad_scaler", "steps:change=scale-subnormal"),
        ("sparse_unscale", "scaled:source=summed"),
    ],
)
def test_a_finding_gets_a_script_that_fails(tmp_path, op, sample):
    [result] = results_of(op, sample)
    script = opdb.scripts.script_for(result.case, result.findings[0])
    assert "opdb" not in script and "import reference_impls" not in script
    (tmp_path / "script.py").write_text(script)
    with pytest.raises(AttributeError if op == "resumed" else AssertionError):
        runpy.run_path(str(tmp_path / "script.py"))


def test_the_watch_knows_radams_nan():
    param = torch.ones(2, dtype=torch.float16)
    param.grad = torch.tensor([0.0, 1.0], dtype=torch.float16)
    optimizer = torch.optim.RAdam([param], lr=0.25, foreach=True)
    with opdb.watch() as watched:
        optimizer.step()
    assert [(each.op, each.known) for each in watched.findings] == [
        ("optim.radam", "foreach-radam-divides-before-it-is-adaptive")
    ]
