"""The `compile` check catches what goes wrong only under a compiler, and blames nothing else on it."""

from dataclasses import replace

import networkx
import pytest
import torch

import opdb
from opdb import known
from opdb.engine import registry, runner, selection
from opdb.known.model import KnownIssues
from opdb.model.results import Case, Settings

SHORT = "sizes=2x3x4_37"
OTHER_LENGTHS = "lengths=5_15_7_1_11"


@pytest.fixture
def run(monkeypatch):
    """Runs the compile case of an op, with some of its fields replaced."""

    def run(name, *samples, level="default", issues=None, **fields):
        op = replace(registry.get(name), **fields)
        with monkeypatch.context() as patch:
            patch.setattr(registry, "get", lambda *_: op)
            settings = Settings(level=level, samples=samples)
            return runner.run_case(Case(name, "compile"), settings, issues or KnownIssues())

    return run


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that Dynamo hands to a compiler."""
    seen, real = [], torch.compile

    def counting(function, *, backend, **options):
        def compiler(graph, inputs):
            seen.append(graph)
            return torch._dynamo.lookup_backend(backend)(graph, inputs)

        return real(function, backend=compiler, **options)

    monkeypatch.setattr(torch, "compile", counting)
    return seen


def verdicts(result):
    return {(finding.check, finding.kind) for finding in result.findings}


def test_a_right_op_passes_many_samples_on_two_graphs(run, graphs):
    result = run("foreach.neg")
    assert result.outcome == "passed"
    assert result.samples["passed"] >= 30
    assert len(graphs) == 2  # with gradients and without


def test_a_graph_break_turns_the_case_red(njt):
    njt.plant("_foreach_neg", "torch._dynamo.graph_break()\nreturn real(*args, **kwargs)")
    done = njt.run("--njt-op=foreach.neg", "--njt-check=compile", "--njt-device=cpu", "--njt-level=quick")
    done.assert_outcomes(failed=1)
    assert {finding["kind"] for finding in done.findings} == {"unexpected-error"}
    assert "graph_break" in done.output
    njt.run(*done.rerun_commands[0]).assert_outcomes(failed=1)


def test_a_wrong_value_is_blamed_on_its_samples_alone(run):
    def neg_(tensors):
        torch._foreach_neg_(tensors)
        if torch.compiler.is_compiling() and not tensors[0].is_contiguous():
            tensors[0].add_(1)

    result = run("foreach.neg", f"list:{SHORT}:variant=inplace", "list:sizes=2x3:variant=inplace",
                 f"list:{SHORT}:layout=transposed:variant=inplace", inplace=neg_)  # fmt: skip
    assert verdicts(result) == {("compile", "wrong-value")}
    assert [finding.sample for finding in result.findings] == [f"list:{SHORT}:layout=transposed:variant=inplace"]
    assert result.samples["passed"] == 2


@pytest.mark.parametrize("sample", ["unary:grad=all", "unary:grad=all:operands=built"])
def test_a_wrong_gradient_is_caught(run, sample):
    def cos(x):
        result = torch.cos(x)
        return result + (x - x.detach()) if torch.compiler.is_compiling() else result

    assert run("jagged.cos", sample).outcome == "passed"
    result = run("jagged.cos", sample, call=cos)
    assert verdicts(result) == {("compile", "wrong-value")}
    assert result.findings[0].message.startswith("gradient")


def test_a_write_that_misses_the_base_of_a_view_is_caught(run):
    def neg_(tensors):
        is_view = torch.compiler.is_compiling() and tensors[0]._base is not None
        torch._foreach_neg_([tensor.clone() for tensor in tensors] if is_view else tensors)

    on_views = f"list:{SHORT}:variant=inplace:operands=built"
    result = run("foreach.neg", on_views, f"list:{SHORT}:variant=inplace", inplace=neg_)
    assert [(finding.sample, finding.kind) for finding in result.findings] == [(on_views, "wrong-value")]


@pytest.mark.parametrize("samples", [("unary",), ("unary", f"unary:{OTHER_LENGTHS}")])
def test_a_recompile_for_other_lengths_is_caught(run, samples):
    def cos(x):
        return torch.cos(x) if x.values().size(0) < 20 else torch.cos(x) * 1

    result = run("jagged.cos", *samples, call=cos)
    assert verdicts(result) == {("compile", "wrong-path")}
    assert result.findings[0].sample == samples[-1]


def test_an_eager_bug_is_reported_as_one_and_not_compiled(run, graphs):
    result = run("jagged.cos", "unary", call=torch.sin)
    assert verdicts(result) == {("forward", "wrong-value")}
    result = run("jagged.cos", "unary:grad=all", call=lambda x: torch.cos(x) + (x - x.detach()))
    assert verdicts(result) == {("backward", "wrong-value")}
    assert graphs == []


def test_a_bug_that_stays_away_makes_its_entry_stale(run, tmp_path):
    path = tmp_path / "known.toml"
    entry = 'id = "gone"\ntitle = "t"\nops = ["jagged.cos"]\nchecks = ["compile"]\nwithout = ["compiler=export"]\n'
    path.write_text(f"format = 1\n[[issue]]\n{entry}")
    assert run("jagged.cos", issues=known.load([path])).stale == ["gone"]


def test_each_overload_is_traced_at_the_default_level():
    case = Case("foreach.addcmul", "compile")
    traced = {(sample.call.overload, sample.picks["variant"]) for sample in selection.samples_of(case)}
    assert len(traced) == 9
    assert {overload for overload, _ in traced} == {"Scalar", "ScalarList", "Tensor"}


def test_the_full_level_gives_inductor_an_operand_computed_from_the_target():
    def picks(level):
        samples = selection.samples_of(Case("foreach.mul", "compile"), Settings(level=level))
        return {(sample.picks["compiler"], sample.picks["operands"]) for sample in samples}

    assert ("inductor", "from-target") in picks("full")
    assert {compiler for compiler, _ in picks("default")} == {"aot_eager"}


@pytest.mark.parametrize(("reads_too_late", "expected"), [(False, set()), (True, {("compile", "wrong-value")})])
def test_an_operand_read_after_the_target_was_written_is_caught(run, reads_too_late, expected):
    def mul_(targets, others):
        if torch.compiler.is_compiling():  # as a compiler that fuses the reversal into the loop
            sources = torch._foreach_mul(targets, others) if reads_too_late else targets
            others = [source.flip(-1) for source in sources]
        torch._foreach_mul_(targets, others)

    assert verdicts(run("foreach.mul", f"List:{SHORT}:variant=inplace:operands=from-target", inplace=mul_)) == expected


@pytest.mark.parametrize("name", ["jagged.sum", "foreach.add", "jagged.cos"])
def test_a_level_holds_the_one_below_and_names_rebuild_their_samples(name):
    case = Case(name, "compile")
    quick, default, full = (selection.samples_of(case, Settings(level=each)) for each in ("quick", "default", "full"))
    assert quick
    assert set(quick) <= set(default) < set(full)
    assert selection.samples_of(case, Settings(level="quick", samples=tuple(each.name for each in full))) == full


def test_light_ops_and_backends_are_compiled_only_where_that_pays(monkeypatch):
    def checks(level):
        return {case.check for case in selection.select_cases(Settings(level=level), ops=["jagged.cos"])}

    assert "compile" in checks("default") - checks("quick")
    monkeypatch.setattr(registry, "_added", {})
    opdb.implements("jagged.cos", backend="mine")(torch.cos)
    of_backend = {case.check for case in selection.select_cases(Settings(backend="mine"), ops=["jagged.cos"])}
    assert "forward" in of_backend and "compile" not in of_backend


def test_a_graph_that_cannot_be_partitioned_leaves_no_file_behind(run, monkeypatch, tmp_path):
    def unbounded(*args):
        raise networkx.NetworkXUnbounded("planted")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(networkx, "minimum_cut", unbounded)
    monkeypatch.setattr("torch._functorch.partitioners.minimum_cut", unbounded, raising=False)  # 2.16 has its own
    assert verdicts(run("jagged.cos", "unary:grad=all")) == {("compile", "unexpected-error")}
    assert list(tmp_path.iterdir()) == []
