"""A watch sees compiled graphs, checkpoints, threads, DTensors and users' own kernels, and blames only real causes."""

import runpy
import sys
import threading
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from watched_programs import found, here, jagged, packed, wrong_kernel

import opdb
from opdb.engine import registry
from opdb.runtime.devices import torch_release

aten = torch.ops.aten
pytestmark = pytest.mark.skipif(torch_release() < (2, 11), reason="the programs need kernels that came later")
only_2_13 = pytest.mark.skipif(torch_release() != (2, 13), reason="they meet the bugs of one release")


@pytest.fixture(autouse=True)
def fresh_start(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(registry, "_added", {})


def line_of(function, offset=0):
    return f"test_whole_program.py:{function.__code__.co_firstlineno + offset}"


def replacing(old, new):
    """A backend that makes a mistake."""

    def backend(graph, inputs):
        for node in graph.graph.nodes:
            node.target = new if node.target == old else node.target
        graph.recompile()
        return graph.forward

    return backend


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_sound_compiled_model_has_its_ops_its_graph_and_its_gradients_compared(backend):
    def train():
        torch.manual_seed(0)
        counted = torch._dynamo.utils.counters["stats"].copy()
        model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        compiled = torch.compile(model, backend=backend, fullgraph=True)
        for lengths in ((3, 1, 4), (2, 5, 2)):
            compiled(jagged(lengths)).values().square().sum().backward()
        return (
            [each.grad for each in model.parameters()],
            torch.rand(1),
            torch._dynamo.utils.counters["stats"] - counted,
        )

    alone = train()
    torch.compiler.reset()
    with opdb.watch() as watched:
        outcome = train()
    opdb.assert_close(outcome[:2], alone[:2], rtol=0, atol=0)
    assert (found(watched), watched.unchecked_by_reason, outcome[2]) == ([], {}, alone[2])
    seen = {(case.op, case.check) for case in watched.compared_by_case}
    assert seen >= {("torch.compile", "compile"), ("torch.compile", "backward"), ("jagged.linear", "backward")}


def gate(x):
    return x.softmax(2)


@only_2_13
def test_a_wrong_op_in_a_graph_is_named_at_its_own_line():
    rows = torch.randn(5, 3, 4, requires_grad=True)
    with opdb.watch() as watched:
        torch.compile(gate, backend="aot_eager")(packed(rows, [0, 2, 5])).values().backward(torch.randn(5, 3, 4))
    assert found(watched) == ["jagged.softmax"] and watched.findings[0].where.endswith(line_of(gate, 1))
    assert watched.findings[0].known == "softmax-backward-uses-wrong-dim"


def wave(x):
    y = x * 2
    return y.sin()


def test_a_result_that_the_compiler_gets_wrong():
    with opdb.watch() as watched:
        torch.compile(wave, backend=replacing("sin", "tanh"))(jagged())
    assert found(watched) == ["torch.compile"] and watched.findings[0].where.endswith(line_of(wave, 2))
    assert "differs from an eager run: output 0 component" in watched.findings[0].message


def test_a_gradient_that_the_compiler_gets_wrong():
    from torch._dynamo.backends.common import aot_autograd

    backend = aot_autograd(fw_compiler=replacing(0, 0), bw_compiler=replacing(aten.cos.default, aten.sin.default))
    with opdb.watch() as watched:
        torch.compile(wave, backend=backend)(jagged().requires_grad_()).values().sum().backward()
    assert found(watched) == ["torch.compile"] and watched.findings[0].case.check == "backward"


@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_compiled_step_of_large_parameters(is_wrong):
    model = nn.Linear(600, 500)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.125, momentum=0.5, foreach=True)
    step = torch.compile(optimizer.step, backend=replacing(torch._foreach_add_ if is_wrong else 0, torch._foreach_sub_))
    with opdb.watch() as watched:
        for _ in range(2):
            model(torch.randn(600)).sum().backward()
            step()
    assert (set(found(watched)), watched.unchecked_by_reason) == ({"torch.compile"} if is_wrong else set(), {})
    assert (watched.parameters_compared, watched.in_part > 0) == (2, True)
    assert not is_wrong or watched.findings[0].parameter in ("weight", "bias")


def test_an_op_at_which_the_graph_breaks():
    def pooled(x):
        return x.sin().softmax(1) * 2  # without a cached length, this softmax can't be traced

    x = packed(torch.randn(5, 3), [0, 2, 5])
    with wrong_kernel(aten._softmax.default), opdb.watch() as watched:
        torch.compile(pooled, backend="eager")(x)
    assert found(watched) == ["jagged.softmax"] and watched.findings[0].where.endswith(line_of(pooled, 1))


def test_a_graph_with_dropout_has_its_ops_checked_and_says_what_it_leaves():
    compiled = torch.compile(lambda x: F.dropout(x.sin(), 0.5), backend="eager")
    with wrong_kernel(aten.sin.default), opdb.watch() as watched:
        compiled(jagged())
    assert found(watched) == ["jagged.sin"] and watched.unchecked == {"torch.compile": 1}


def test_a_graph_from_before_the_watch_is_listed_as_unchecked():
    compiled = torch.compile(wave, backend="eager")
    compiled(jagged())
    with opdb.watch() as watched:
        compiled(jagged())
    assert list(watched.unchecked_by_reason) == [("torch.compile", "it may have been compiled before the watch began")]


def squashed(rows, offsets):
    return torch.nested.nested_tensor_from_jagged(rows, offsets).tanh().values()


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_wrong_gradient_inside_a_checkpoint(use_reentrant):
    def program():
        with opdb.watch() as watched:
            rows = torch.randn(5, 3, requires_grad=True)
            checkpoint(squashed, rows, torch.tensor([0, 2, 5]), use_reentrant=use_reentrant).sum().backward()
        return watched

    assert found(program()) == []
    with wrong_kernel(aten.tanh_backward.default):
        assert [each.where.endswith(line_of(squashed, 1)) for each in program().findings] == [True]


def test_a_call_in_another_thread():
    def work():
        jagged().sin()

    with wrong_kernel(aten.sin.default), opdb.watch() as watched:
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    assert found(watched) == ["jagged.sin"] and watched.findings[0].where.endswith(line_of(work, 1))


def test_a_step_in_another_thread_is_not_blamed_on_the_call_that_it_disturbs():
    layer = nn.Linear(4, 4)
    layer.weight.grad = torch.ones(4, 4)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1.0)
    begun, stepped = threading.Event(), threading.Event()

    def disturbed(real, *args, **kwargs):
        begun.set()
        stepped.wait()
        return real(*args, **kwargs)

    with wrong_kernel(aten.linear.default, disturbed), opdb.watch() as watched:
        thread = threading.Thread(target=lambda: (begun.wait(), optimizer.step(), stepped.set()))
        thread.start()
        layer(jagged())
        thread.join()
    assert found(watched) == [] and watched.unchecked == {"jagged.linear": 1}


@only_2_13
def test_a_nan_gradient_is_an_overflow_only_if_the_reference_overflows_too():
    def program(first_row, scale):
        layer = nn.Linear(1, 1, bias=False, dtype=torch.float16)
        with opdb.watch() as watched:
            y = layer(packed(torch.tensor([[first_row], [300.0], [300.0]]).half(), [1, 2, 3]))
            y.values()[1:].backward(torch.full((2, 1), scale).half())
        return found(watched), {reason for _, reason in watched.unchecked_by_reason}

    assert program(torch.nan, 1.0) == (["jagged.linear"], set())
    assert program(0.0, 1000.0) == ([], {"gradient: its gradient has overflowed"})


def note_of(program):
    with pytest.raises((RuntimeError, IndexError)), opdb.watch() as watched:
        program()
    assert not watched.faults
    return watched.note


@only_2_13
def test_only_an_error_that_a_known_issue_causes_gets_its_name():
    assert note_of(lambda: F.embedding(packed(torch.tensor([0, 1, 9]), [0, 1, 3]), torch.ones(4, 2))) is None
    assert note_of(lambda: F.linear(jagged(), torch.ones(3, 5))) is None
    assert "no-padding-with-holes" in note_of(lambda: packed(torch.ones(6), [0, 3, 6], [2, 1]).to_padded_tensor(0.0))
    assert "pytest-njt: this is" in note_of(lambda: jagged().requires_grad_().narrow(2, 0, 2).values().sum().backward())


def test_a_call_in_a_library_names_the_users_line_too(tmp_path, monkeypatch):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "some_library.py").write_text("def wave(x):\n    return x.sin()\n")
    library = runpy.run_path(str(tmp_path / "site-packages" / "some_library.py"))
    with wrong_kernel(aten.sin.default), opdb.watch() as watched:
        _, line = library["wave"](jagged()), here()
    assert [(each.where[-17:], each.called_from) for each in watched.findings] == [("some_library.py:2", line)]


@only_2_13
def test_each_finding_gets_a_script_of_its_own(tmp_path):
    with opdb.watch(scripts=tmp_path) as watched:
        for rows in (torch.tensor([[300.0, -300.0]]).half(), torch.tensor([[1.0, -1.0]])):
            x, gain = packed(rows.repeat(3, 1), [0, 1, 3]), None if rows.dtype == torch.half else torch.full((2,), 2.0)
            exec(compile("F.layer_norm(x, x.shape[1:], gain)", "encoding=x/model.py", "exec"), {"F": F} | locals())
    assert len({each.script for each in watched.findings}) == 2
    for finding in watched.findings:
        with pytest.raises(AssertionError):
            runpy.run_path(finding.script)


def test_a_result_without_data_is_unchecked_and_no_fault():
    with opdb.watch() as watched:
        jagged().to("meta")
    assert (found(watched), list(watched.unchecked)) == ([], ["jagged.to"])


class Momentum(torch.optim.Optimizer):
    """SGD with momentum, which may keep that in bfloat16, and may forget to decay it."""

    def __init__(self, params, lr=0.1, momentum=0.9, turbo=False, state_dtype=None, forgets=False):
        super().__init__(params, {"lr": lr, "momentum": momentum, "turbo": turbo})
        self.state_dtype, self.forgets = state_dtype, forgets

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for param in group["params"]:
                old = self.state[param].get("momentum_buffer", torch.zeros_like(param)).to(param.dtype)
                new = (old * (1 if self.forgets else group["momentum"]) + param.grad).to(self.state_dtype or old.dtype)
                self.state[param]["momentum_buffer"] = new
                param.sub_(new.to(param.dtype), alpha=group["lr"])


@pytest.mark.parametrize("state_dtype", [None, torch.bfloat16])
def test_a_users_optimizer_is_held_to_the_reference_that_was_declared(state_dtype):
    def program(**options):
        model = nn.Linear(600, 500)
        optimizer = Momentum(model.parameters(), lr=0.01, momentum=0.5, state_dtype=state_dtype, **options)
        with opdb.watch() as watched:
            for _ in range(3):
                model(torch.randn(600)).square().sum().backward()
                optimizer.step()
        return watched

    assert program().compared == 0
    opdb.define_optimizer("mine.momentum", Momentum, partial(torch.optim.SGD, lr=0.1, momentum=0.9, foreach=False))
    assert (found(watched := program()), watched.compared, watched.parameters_compared) == ([], 3, 2)
    assert found(watched := program(forgets=True)) == ["mine.momentum"] and watched.findings[0].parameter
    assert list(program(turbo=True).unchecked_by_reason) == [("mine.momentum", "its reference has no option turbo")]


KERNELS = """
import torch, opdb
def scan(x, cu_seqlens):
    return torch.cat([rows.cumsum(0) if len(rows) < 9 else rows for rows in x.split(cu_seqlens.diff().tolist())])
@torch.library.custom_op("watched::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3
def setup(ctx, inputs, output):
    ctx.x = inputs[0]
cube.register_autograd(lambda ctx, grad: 2 * grad * ctx.x**2, setup_context=setup)
def declare():
    opdb.define("mine.scan", scan, lambda x: x.cumsum(0), operands={"x": "* C"}, result="* C", packed=True)
    opdb.define("mine.cube", cube, lambda x: x * x * x, operands={"x": "N C"}, result="N C")
"""


def test_a_users_kernel_is_held_to_its_reference_however_it_was_imported(njt, monkeypatch, tmp_path):
    njt.write("watched_kernels.py", KERNELS)
    monkeypatch.syspath_prepend(njt.path)
    monkeypatch.setitem(sys.modules, "watched_model", program := type(sys)("watched_model"))
    exec("from watched_kernels import cube, declare, scan", vars(program))
    original = program.scan
    with opdb.watch(scripts=tmp_path) as watched:
        program.declare()
        program.scan(torch.randn(5, 2, requires_grad=True), torch.tensor([0, 2, 5])).sum().backward()
        assert (found(watched), watched.compared, watched.gradients_compared) == ([], 1, 1)
        program.scan(torch.randn(15, 2), cu_seqlens=torch.tensor([0, 2, 15]))
        program.cube(torch.randn(3, 2, requires_grad=True)).sum().backward()
    assert found(watched) == ["mine.scan", "mine.cube"] and program.scan is original
    with pytest.raises(AssertionError):
        runpy.run_path(watched.findings[0].script)
