"""A watch names the line of a wrong call: PyTorch's known bugs, and planted ones."""

import contextlib
import importlib
import re
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from repros import outcome
from watched_programs import here, jagged, wrong_cpu_kernel, wrong_kernel

import opdb
from opdb import known
from opdb.runtime.devices import torch_release

aten = torch.ops.aten


def shows_here(bug):
    selectors = [each for each in bug.selectors if not each.devices or "cpu" in each.devices]
    return bug.backend is None and any(not each.versions or torch_release() in each.versions for each in selectors)


SILENT = [bug for bug in known.load().issues if bug.effect == "silent" and not bug.duplicate_of and shows_here(bug)]
# The bugs that a watch can't see, by the reason that docs/watching.md gives.
UNSEEN = {
    "it is below float32's precision": ("foreach-asgd-step-size-in-float32", "averaged-model-weight-in-float32"),
    "no watched call goes wrong": ("sparse-gradient-shares-the-batchs-indices",),
    "the graph has no foreach op": ("adam-divides-by-a-rate-of-zero",),
}
SILENT = [bug for bug in SILENT if not any(bug.id in ids for ids in UNSEEN.values())]
# The repros of DTensor's bugs fork, and are watched in test_ranks.py.
SILENT = [bug for bug in SILENT if any(each.checks != ("sharded",) for each in bug.selectors)]
COMPILED = [bug for bug in SILENT if any("torch.compile" in each.ops for each in bug.selectors)]
WITHOUT_A_SCRIPT = ("sparse-gradients-share-their-values",)  # copies of the gradients share no memory
# What the line of the wrong call holds, where that isn't the first line with a call.
MARKS = re.compile(
    r"_foreach_|mul_|2 \* |\.step\(|narrow\(|to_padded_tensor\("
    r"|\.(sum|amax|mean|numel|softmax|copy_|index_put)\(|functional\.|torch\.cat|native_|clip_grad_norm_|load_state_dict|unscale_"
)


@contextlib.contextmanager
def settings_restored():
    threads = torch.get_num_threads()
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        torch.set_num_threads(threads)
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("bug", [each for each in SILENT if "torch.compile" not in each.repro], ids=lambda bug: bug.id)
def test_the_line_of_a_silent_bug_is_named_and_its_script_fails(bug, tmp_path):
    with settings_restored():
        with pytest.raises((AssertionError, RuntimeError)), opdb.watch(scripts=tmp_path) as watched:
            exec(compile(bug.repro, "repro.py", "exec"), {})  # and checking has not cured it
        [finding] = watched.findings
        file, _, line = finding.where.partition(":")
        assert (finding.known, file, finding.title, finding.workaround) == (
            bug.id,
            "repro.py",
            bug.title,
            bug.workaround,
        )
        assert MARKS.search(bug.repro.splitlines()[int(line) - 1])
        assert (finding.script is None) == (bug.id in WITHOUT_A_SCRIPT)
        if finding.script is not None:
            assert "opdb" not in Path(finding.script).read_text()
            with pytest.raises(AssertionError):
                runpy.run_path(finding.script)


@pytest.mark.parametrize("bug", COMPILED, ids=lambda bug: bug.id)
def test_a_silent_bug_of_the_compiler_is_named(bug):
    """It runs apart, since Inductor imports setuptools, which an earlier test may have half unloaded."""
    program = f"""
import opdb, pytest
with pytest.raises(AssertionError), opdb.watch() as watched:
    exec(compile({bug.repro!r}, "repro.py", "exec"), globals())
named = [(each.op, each.known) for each in watched.findings]
assert named == [("torch.compile", {bug.id!r})], named
"""
    assert outcome(program) == []


def setitem(x):
    x[1] = 3.0


WEIGHT = torch.linspace(-1, 1, 16).view(4, 4)


@pytest.mark.parametrize(
    ("kernel", "op", "program"),
    [
        (aten.sin.default, "jagged.sin", lambda x: x.sin()),
        (aten.sin.default, "jagged.sin", lambda x: aten.sin.default(x)),
        (aten.mul.Tensor, "jagged.mul", lambda x: 2 * x),
        (aten.rsub.Scalar, "jagged.rsub", lambda x: 2 - x),
        (aten.add_.Tensor, "jagged.add", lambda x: x.__iadd__(1)),
        (aten.relu_.default, "jagged.relu", lambda x: F.relu(x, inplace=True)),
        (aten.linear.default, "jagged.linear", lambda x: F.linear(x, WEIGHT)),
        (aten.sum.dim_IntList, "jagged.sum", lambda x: x.sum(dim=1)),
        (aten.select.int, "jagged.getitem", lambda x: x[..., 1]),
        (aten._softmax.default, "jagged.softmin", lambda x: torch.nn.Softmin(-1)(x)),
        (aten.native_dropout.default, "jagged.native_dropout", lambda x: torch.native_dropout(x, 0.5, True)),
    ],
)
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_a_planted_bug_in_each_spelling(kernel, op, program, mode):
    with mode(), opdb.watch() as right:
        program(jagged())
    with mode(), wrong_kernel(kernel), opdb.watch() as watched:
        program(jagged())
    assert (right.findings, right.unchecked, right.compared) == ([], {}, 2)
    [finding] = watched.findings
    assert (finding.op, finding.kind, finding.known) == (op, "wrong-value", None)
    assert finding.where.endswith(f"test_findings.py:{program.__code__.co_firstlineno}")


def test_an_assignment_that_goes_to_another_component():
    with wrong_kernel(aten.select.int, lambda real, x, dim, index: real(x, dim, 0)), opdb.watch() as watched:
        setitem(jagged())
    assert [each.op for each in watched.findings] == ["jagged.setitem"]


def test_under_autocast_rounding_is_no_finding_and_a_bug_is():
    def program():
        with torch.autocast("cpu", torch.bfloat16), opdb.watch() as watched:
            weight = WEIGHT.clone().requires_grad_()
            y = F.linear(F.linear(jagged(), weight), weight)  # the second call gets the first one's cast
            y.values().float().square().sum().backward()
        return watched

    assert (program().findings, program().gradients_compared) == ([], 3)
    with wrong_kernel(aten.linear.default, factor=1.5):
        assert [each.op for each in program().findings] == ["jagged.linear"]


@pytest.mark.parametrize("scale", [1e-7, 1.0, 65536.0])
def test_a_wrong_gradient_is_filed_under_the_forward_line(scale, tmp_path):
    with wrong_kernel(aten.tanh_backward.default), opdb.watch(scripts=tmp_path) as watched:
        x = jagged(lengths=(90, 3)).requires_grad_()
        y, line = x.tanh(), here()
        (y.values().sum() * scale).backward()
    [finding] = watched.findings
    assert (finding.op, finding.where, finding.case.check) == ("jagged.tanh", line, "backward")
    runpy.run_path(finding.script)
    with wrong_kernel(aten.tanh_backward.default), pytest.raises(AssertionError):
        runpy.run_path(finding.script)


def test_a_wrong_gradient_of_dropout_and_of_attention_with_dropout():
    def program():
        with opdb.watch() as watched:
            x = F.dropout(jagged(width=8).requires_grad_().relu(), 0.3).unflatten(-1, (2, 4)).transpose(1, 2)
            F.scaled_dot_product_attention(x, x, x, dropout_p=0.4).values().square().sum().backward()
        assert not watched.unchecked
        return {each.op for each in watched.findings}

    assert program() == set()
    with wrong_kernel(aten.native_dropout_backward.default):
        assert program() == {"jagged.dropout"}
    with wrong_kernel(aten.transpose.int, lambda real, x, *dims: real(x * 1.01, *dims)):
        assert "jagged.scaled_dot_product_attention" in program()


def skips_the_last(tensors, scalar):
    for tensor in tensors[:-1]:
        tensor.mul_(scalar)


@pytest.mark.parametrize("call", [torch._foreach_mul_, aten._foreach_mul_.Scalar])
def test_a_foreach_call_however_it_was_imported(call):
    with wrong_cpu_kernel("_foreach_mul_.Scalar", skips_the_last), opdb.watch() as watched:
        call((torch.ones(3), torch.ones(2)), 2.0)
    assert [(each.op, each.message[:9]) for each in watched.findings] == [("foreach.mul", "target[1]")]


def test_a_call_that_changes_what_it_should_only_read():
    with wrong_kernel(aten.neg.default, lambda real, x: x.mul_(-1).clone()), opdb.watch() as watched:
        jagged().neg()
    assert [each.kind for each in watched.findings] == ["input-changed"]


@pytest.mark.parametrize("closure", [False, True])
def test_a_step_that_is_wrong_though_each_of_its_calls_is_right(monkeypatch, closure, tmp_path):
    module = importlib.import_module("torch.optim.adam")
    real = module._multi_tensor_adam
    param = torch.ones(5, requires_grad=True)
    optimizer = torch.optim.Adam([param], lr=0.1, foreach=True)

    def step():
        with opdb.watch(scripts=tmp_path) as watched:
            optimizer.step(lambda: param.square().sum().backward()) if closure else optimizer.step()
        return watched

    param.grad = torch.ones(5)
    assert not step().findings and opdb.Case("optim.adam", "forward") in step().compared_by_case
    monkeypatch.setattr(module, "_multi_tensor_adam", lambda *args, **kw: real(*args, **kw | {"beta2": 0.99}))
    [finding] = step().findings
    assert finding.op == "optim.adam"
    with pytest.raises(AssertionError):
        runpy.run_path(finding.script)
    monkeypatch.undo()
    runpy.run_path(finding.script)


def test_repeats_are_one_finding_and_are_checked_ever_more_rarely():
    x = jagged()
    with wrong_kernel(aten.sin.default), opdb.watch() as some, opdb.watch(check_all=True) as every:
        for _ in range(100):
            x.sin()
    assert [(each.count, each.where) for each in some.findings] == [(5, every.findings[0].where)]
    assert (some.compared, some.repeats, every.compared, every.repeats) == (5, 95, 100, 0)


def test_another_layout_on_the_same_line_is_checked_anew():
    holey = torch.nested.nested_tensor_from_jagged(torch.arange(6.0), torch.tensor([0, 3, 6]), torch.tensor([2, 1]))
    batches = [torch.nested.nested_tensor([torch.ones(2)], layout=torch.jagged)] * 9 + [holey]
    with opdb.watch() as watched:
        for batch in batches:
            batch.sum()
    assert [each.known for each in watched.findings] == ["full-reduction-counts-holes"]


def test_a_new_bug_where_a_known_one_is_does_not_get_its_name():
    holey = torch.nested.nested_tensor_from_jagged(torch.arange(6.0), torch.tensor([0, 3, 6]), torch.tensor([2, 1]))
    with wrong_kernel(aten.sum.default), opdb.watch() as watched:
        holey.sum()
    assert [(each.known, "expected 4.0" in each.message) for each in watched.findings] == [(None, True)]
