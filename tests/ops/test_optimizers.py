"""The fused kernels and the optimizers: a wrong or missing update is caught, even in bfloat16."""

import pytest
import torch

import opdb
from opdb import known
from opdb.engine.runner import run_case
from opdb.model.results import Case, Settings
from opdb.ops import fused_db, optim_db

KNOWN = known.load()


def new_findings(op, *samples, dtype="bfloat16"):
    check = "forward" if op.startswith("optim.") else "inplace"
    result = run_case(Case(op, check, dtype=dtype), Settings("quick", samples=samples), KNOWN)
    assert any(result.samples.values())
    return [finding.kind for finding in result.new_findings]


def test_every_optimizer_with_a_foreach_form_is_an_op():
    classes = [each for each in vars(torch.optim).values() if isinstance(each, type)]
    parameters = {each.__name__.lower(): each.__init__.__code__.co_varnames for each in classes}
    assert {op.name for op in optim_db} == {f"optim.{name}" for name in parameters if "foreach" in parameters[name]}
    with_fused = {op.name for op in optim_db if any(family.name == "fused" for family in op.families)}
    assert with_fused == {f"optim.{name}" for name in parameters if "fused" in parameters[name]}
    assert with_fused == {op.name.replace("fused.", "optim.") for op in fused_db}


# (op, sample, what the planted kernel takes the arguments to be)
IGNORED_BY_KERNELS = [
    ("adam", "plain", {"lr": 0.0}),
    ("adam", "plain", {"beta2": 0.9}),
    ("adam", "plain:weight_decay=0.4", {"weight_decay": 0.0}),
    ("adam", "plain:eps=0.5", {"eps": 1e-8}),
    ("adam", "amsgrad:grad_scale=3", {"grad_scale": None}),
    ("adamw", "plain:weight_decay=0.4", {"weight_decay": 0.0}),
    ("adamw", "plain:found_inf=1", {"found_inf": None}),
    ("adagrad", "plain:lr_decay=0.3", {"lr_decay": 0.0}),
    ("adagrad", "plain:maximize=True", {"maximize": False}),
    # Short tensors, which the real kernel gets right in half precision.
    ("sgd", "momentum:sizes=7_9:form=nesterov", {"nesterov": False}),
    ("sgd", "momentum:sizes=7_9:form=dampened", {"dampening": 0.0}),
    ("sgd", "momentum:sizes=7_9:first_step=True", {"is_first_step": False}),
]


@pytest.mark.parametrize(("name", "sample", "instead"), IGNORED_BY_KERNELS)
def test_a_kernel_that_gets_an_argument_wrong_is_caught(monkeypatch, name, sample, instead):
    assert new_findings(f"fused.{name}", sample) == []
    real = getattr(torch, f"_fused_{name}_")
    monkeypatch.setattr(torch, f"_fused_{name}_", lambda *args, **kwargs: real(*args, **kwargs | instead))
    assert new_findings(f"fused.{name}", sample) == ["wrong-value"]


@pytest.mark.parametrize("position", range(5))
def test_each_list_that_adam_writes_is_compared(monkeypatch, position):
    def writes_a_copy(*lists, real=torch._fused_adam_, **options):
        real(*([t.clone() for t in each] if i == position else each for i, each in enumerate(lists)), **options)

    monkeypatch.setattr(torch, "_fused_adam_", writes_a_copy)
    assert new_findings("fused.adam", "amsgrad:grad_scale=3") == ["wrong-value"]


def test_an_overflow_in_the_very_last_element_must_be_flagged(monkeypatch):
    def misses_the_last(grads, found_inf, inv_scale, real=torch._amp_foreach_non_finite_check_and_unscale_):
        *others, last = grads
        flat = last.view(-1)
        real([*others, flat[:-1]], found_inf, inv_scale)
        real([flat[-1:]], found_inf.clone(), inv_scale)

    assert new_findings("amp.unscale", "list", "lone") == []
    monkeypatch.setattr(torch, "_amp_foreach_non_finite_check_and_unscale_", misses_the_last)
    assert new_findings("amp.unscale", "list") == []
    assert new_findings("amp.unscale", "lone") == ["wrong-value"]


def _options():
    """Every optimizer's learning rate, and each option that a sample can leave at its simplest or not."""
    for op in optim_db:
        yield op.name, "foreach", "lr"
        family = op.families[0]
        for axis in family.axes[[each.name for each in family.axes].index("maximize") :]:
            # The CPU has no capturable form.
            if axis.name != "capturable":
                yield op.name, axis.name, axis.options[-1].label


@pytest.mark.parametrize(("name", "axis", "label"), list(_options()))
def test_an_optimizer_that_ignores_an_option_is_caught(monkeypatch, name, axis, label):
    family = opdb.get(name).families[0]
    needed = {"decoupled_weight_decay": {"weight_decay": "0.25"}, "amsgrad": {"betas": "no-momentum"}}.get(axis, {})
    needed |= {"sizes": "block"} | {"alpha": {"lambd": "0.5"}}.get(axis, {}) if name == "optim.asgd" else {}
    sample, simplest = (family.with_labels(needed | picks, "bfloat16") for picks in ({axis: label}, {}))
    wrong = simplest.call.kwargs | ({"lr": simplest.call.kwargs["lr"] / 2} if label == "lr" else {})
    assert new_findings(name, sample.name) == []

    real = getattr(torch.optim, sample.call.args[0])

    def planted(params, **options):
        return real(params, **(wrong if options["foreach"] else options))

    wrong.pop("capturable", None)
    monkeypatch.setattr(torch.optim, sample.call.args[0], planted)
    assert set(new_findings(name, sample.name)) & {"wrong-value", "wrong-metadata"}


@pytest.mark.parametrize(
    ("op", "sample", "function"),
    [
        ("optim.asgd", "foreach:steps=1", "_foreach_addcmul_"),
        ("optim.asgd", "foreach:steps=8:alpha=2.0", "_foreach_addcmul_"),
        ("train.averaged_model", "snapshots", "_foreach_lerp_"),
        ("train.averaged_model", "snapshots:decay=None", "_foreach_lerp_"),
    ],
)
def test_float64_is_held_to_its_own_precision_even_beside_a_known_loss_of_it(monkeypatch, op, sample, function):
    def findings():
        return run_case(Case(op, "forward", dtype="float64"), Settings(samples=(sample,)), KNOWN).new_findings

    def slightly_off(targets, *args, real=getattr(torch, function), **kwargs):  # noqa: B008
        real(targets, *args, **kwargs)
        torch._foreach_mul_(targets, 1 + 1e-11)

    assert findings() == []
    monkeypatch.setattr(torch, function, slightly_off)
    assert [each.kind for each in findings()] == ["wrong-value"]
