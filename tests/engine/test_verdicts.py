"""Green means that something was compared with an independent answer, and agreed."""

import importlib
import sys

import numpy as np
import pytest
import torch
from kernels import kinds, own_registry, run  # noqa: F401
from planted import FLOAT32, FORWARD, ONE_CASE

import opdb

SIN = {"like": "foreach.sin", "dtypes": "float32"}
sines = opdb.per_tensor(torch.sin)


def own(op, checks="forward", **selectors):
    return run(checks, op, backend=None, **selectors)


def refuse(*args, **kwargs):
    raise RuntimeError("the extension did not load")


def test_the_report_and_the_summary_count_what_was_compared(njt):
    done = njt.run(*FORWARD, "--njt-dtype=bool,float32")
    compared, refused = done.cases[FLOAT32], done.cases[FLOAT32.replace("float32", "bool")]
    assert compared["compared"] == compared["samples"]["passed"] > 20
    assert (refused["outcome"], refused["compared"]) == ("skipped", 0)
    assert refused["samples"]["passed"] == 5  # the others would repeat these refusals
    assert "both refuse" in refused["skipped"]
    assert "bool tensor" in refused["skipped"]
    assert f"Compared with an independent answer: {compared['compared']} samples in 1 case" in done.output
    assert done.ret == 0


def test_an_error_in_place_of_a_result_is_not_compared_and_has_its_traceback(njt):
    njt.plant("_foreach_neg", "return args[0].no_such_method()")
    done = njt.run(*ONE_CASE)
    error = done.findings[0]["error"]
    assert (done.cases[FLOAT32]["compared"], error["types"][0]) == (0, "AttributeError")
    assert error["traceback"][-1][2] == "planted_foreach_neg"
    assert "return args[0].no_such_method()" in done.output


def test_a_wrong_value_has_its_facts_as_fields(njt):
    njt.plant("_foreach_neg", "return [torch.full_like(t, torch.nan) for t in args[0]]")
    finding = njt.run(*ONE_CASE).findings[0]
    assert (finding["aspect"], finding["path"][0], finding["got"]) == ("values", "result", {"float": "nan"})
    assert repr(finding["expected"]) in finding["message"]


def test_checks_that_compare_no_results_still_pass():
    results = own("foreach.add", ["errors", "path"])
    assert [(each.outcome, each.compared) for each in results] == [("passed", 0)] * 2


@pytest.mark.parametrize("check", ["forward", "backward", "meta", "compile", "fuzz"])
def test_an_op_that_never_works_fails_in_its_lead_dtype(check):
    opdb.define("mine.op", refuse, refuse, like="foreach.sin")
    lead, other = own("mine.op", check, dtypes=["float32", "float64"])
    assert (lead.outcome, other.outcome) == ("failed", "skipped")
    [finding] = lead.findings
    assert finding.kind == "nothing-compared"
    assert "the extension did not load" in finding.message
    assert "the extension did not load" in other.skipped


def test_a_listed_dtype_has_to_work_and_empty_tensors_do_not_count():
    def sin(tensors):
        return refuse() if any(t.numel() and t.element_size() == 8 for t in tensors) else sines(tensors)

    opdb.define("mine.op", sin, sin, like="foreach.sin", dtypes=["float32", "int64"])
    assert {each.case.dtype: each.outcome for each in own("mine.op", dtypes=())} == {
        "float32": "passed",
        "int64": "failed",
    }


def test_a_dtype_that_a_backend_lists_has_to_be_compared():
    opdb.implements("foreach.neg", backend="mine", dtypes=["bool"])(lambda tensors: [~t for t in tensors])
    assert kinds(run(dtypes="bool")) == {"nothing-compared"}


def test_an_unsupported_entry_says_that_it_need_not_work(tmp_path):
    opdb.define("mine.op", refuse, refuse, **SIN)
    entry = '[[issue]]\nid = "x"\ntitle = "x"\nops = "mine.op"\ntype = "{}"'
    for kind, outcome in (("unsupported", "skipped"), ("bug", "failed")):
        (tmp_path / "known.toml").write_text(entry.format(kind))
        assert [each.outcome for each in own("mine.op", known=tmp_path / "known.toml")] == [outcome]


def test_picking_a_refused_sample_does_not_fail_an_op_that_works():
    [result] = own("foreach.sub", samples="Scalar:scalar=bool")
    assert (result.outcome, result.samples["passed"]) == ("skipped", 1)


@pytest.mark.parametrize("check", ["forward", "backward", "compile", "fuzz"])
@pytest.mark.parametrize(
    ("reference", "error"),
    [
        (lambda t: t.sin(dim=0), "TypeError"),
        (lambda t: t.sine(), "AttributeError"),
        (lambda t: importlib.import_module("no_such_library").sin(t), "ModuleNotFoundError"),
        (lambda t: {}[t.dtype], "KeyError"),
    ],
)
def test_a_broken_reference_is_no_refusal(reference, error, check):
    opdb.define("mine.op", sines, opdb.per_tensor(reference), **SIN)
    opdb.implements("mine.op", backend="mine")(lambda tensors: [torch.full_like(t, 7) for t in tensors])
    for backend in (None, "mine"):
        [result] = run(check, "mine.op", backend=backend)
        assert {(each.kind, each.error.type) for each in result.new_findings} == {("broken-reference", error)}


def test_a_reference_that_refuses_only_what_the_op_takes_does_not_let_a_backend_off():
    opdb.define("mine.op", sines, lambda tensors: refuse() if len(tensors) > 2 else sines(tensors), **SIN)
    opdb.implements("mine.op", backend="mine")(sines)
    assert kinds(run()) == {"broken-reference"}


@pytest.mark.parametrize("write", [torch.Tensor.sin_, lambda t: torch.tensor(np.sin(a := t.numpy(force=True), out=a))])
def test_a_reference_that_writes_to_its_arguments_spoils_no_later_sample(write):
    opdb.define("mine.op", sines, opdb.per_tensor(write), **SIN)
    samples = ["list", "list:sizes=block"]
    for op in ("mine.op", "mine.op", "foreach.sin"):
        assert [(each.outcome, each.compared) for each in own(op, samples=samples)] == [("passed", 2)]


def test_like_passes_on_aliasing_ties_and_what_is_observed():
    def last_argmax(x, dim):
        return torch.stack([len(c) - 1 - c.flip(0).argmax(0) for c in x.unbind()])

    argmax, transpose = opdb.get("jagged.argmax"), opdb.get("jagged.transpose")
    opdb.define("mine.argmax", last_argmax, argmax.reference, like=argmax)
    assert not kinds(own("mine.argmax", samples="reduce:values=ties"))
    opdb.define("mine.view", transpose.call, transpose.reference, like=transpose)
    opdb.define("mine.copy", lambda *args: transpose(*args).clone(), transpose.reference, like=transpose)
    assert not kinds(own("mine.view"))
    assert {each.aspect for each in own("mine.copy")[0].new_findings} == {"aliasing"}
    assert opdb.define("mine.maximum", torch.maximum, torch.maximum, like="jagged.maximum").judging.ties


@pytest.mark.parametrize("wrong", [0, 1])
def test_kernels_from_one_factory_are_all_run(wrong):
    def scaled_by(factor):
        return lambda tensors: [t * factor for t in tensors]

    def strided(is_wanted):
        return lambda sample: ("strided" in sample.tags) == is_wanted

    for number in (0, 1):
        opdb.implements("foreach.neg", backend="mine", accepts=strided(number))(scaled_by(1 if number == wrong else -1))
    [result] = run()
    assert {"strided" in each.tags for each in result.new_findings} == {bool(wrong)}


def test_a_module_that_is_imported_again_replaces_its_kernels(tmp_path, monkeypatch):
    source = "import opdb\n@opdb.implements('foreach.neg', backend='mine', accepts=lambda s: 1)\ndef neg(ts): return 5"
    (tmp_path / "twice_imported.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    importlib.reload(importlib.import_module("twice_imported"))
    del sys.modules["twice_imported"]
    assert opdb.get("foreach.neg", "mine")([]) == 5


@pytest.mark.parametrize("check", ["backward", "fuzz"])
@pytest.mark.parametrize("is_lost", [lambda ts: len(ts) > 2, lambda ts: len(ts) <= 2 or ts[0].dim() != 2])
def test_a_kernel_that_has_gradients_may_not_lose_them_for_some_calls(is_lost, check):
    opdb.implements("foreach.neg", backend="mine")(lambda ts: [-(t.detach() if is_lost(ts) else t) for t in ts])
    [result] = run(check, fuzz=40)
    assert {each.aspect for each in result.new_findings} == {"requires-grad"}


def test_nor_in_one_dtype():
    opdb.implements("foreach.neg", backend="mine")(lambda ts: [-(t.detach() if t.itemsize == 2 else t) for t in ts])
    assert "wrong-metadata" in kinds(run("backward", dtypes="bfloat16"))
