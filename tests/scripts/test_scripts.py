"""A finding's script needs only torch, fails for the finding's reason, and passes once the bug is gone."""

# ruff: noqa: E501

import ast
import base64
import importlib.util
import os
import re
import runpy
import signal
import sys
import textwrap
import traceback

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from kernels import own_registry, run  # noqa: F401

import opdb
from opdb.known.model import KnownIssues
from opdb.runtime.dtypes import DTYPES
from opdb.scripts import helpers, search
from opdb.scripts.literals import tensor_literal
from opdb.scripts.operands import Fidelity, OperandWriter

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="scripts are run in a fork")

MINE = opdb.Settings(backend="mine")
SMALL = "sample.call.elements < 500 and 'launch-boundary' not in sample.tags"
MODULE = """
import ctypes, time
import torch, opdb

BUG = True
UNRELATED = "not needed"


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return -x

    @staticmethod
    def backward(ctx, grad):
        return -grad * (1 + BUG)


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.exp()

    @staticmethod
    def backward(ctx, grad):
        [x] = ctx.saved_tensors
        return grad * (x.detach() if BUG else x).exp()


@opdb.implements({name!r}, backend="mine", accepts=lambda sample: {small}, {options})
def kernel({parameters}):
{body}


for UNRELATED_OP in opdb.list_ops(backend="mine"):
    print(UNRELATED_OP, UNRELATED)
"""
CUSTOM_OP = """
from typing import List
import torch
import opdb
from plain_kernels import wrong

@opdb.implements("foreach.neg", backend="mine", dtypes="float32", layouts="contiguous", tags="sizes=small")
@torch.library.custom_op("scripts_test::neg", mutates_args=())
def neg(tensors: List[torch.Tensor]) -> List[torch.Tensor]:
    return [wrong(tensor) for tensor in tensors]

@neg.register_fake
def _(tensors):
    return [torch.empty_like(tensor) for tensor in tensors]
"""


@pytest.fixture
def backend(tmp_path, monkeypatch):
    def load(name, body, parameters="tensors", options="", small=SMALL):
        path = tmp_path / "my_backend.py"
        body = textwrap.indent(textwrap.dedent(body).strip(), "    ")
        path.write_text(MODULE.format(name=name, body=body, parameters=parameters, options=options, small=small))
        spec = importlib.util.spec_from_file_location("my_backend", path)
        monkeypatch.setitem(sys.modules, "my_backend", importlib.util.module_from_spec(spec))
        spec.loader.exec_module(sys.modules["my_backend"])

    return load


def outcome(script, folder):
    """The last line of what the script raises, the name of the signal that ends it, or None."""
    nodes = list(ast.walk(ast.parse(script)))
    imported = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    imported += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    assert {name.partition(".")[0] for name in imported} <= {"torch", *sys.stdlib_module_names}
    assert "did not fail" not in script and "UNRELATED" not in script
    (folder / "script.py").write_text(script)
    if "use_deterministic_algorithms" in script or "custom_op" in script:
        importlib.import_module("torch._dynamo")  # once, and not in each fork
    (folder / "raised").unlink(missing_ok=True)
    if (pid := os.fork()) == 0:
        try:
            torch.set_num_threads(1)
            sys.stderr = open(os.devnull, "w")  # noqa: SIM115
            runpy.run_path(str(folder / "script.py"), run_name="__main__")
        except BaseException as error:
            (folder / "raised").write_text(traceback.format_exception_only(error)[0])
        finally:
            os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if status < 0:
        return signal.Signals(-status).name
    return (folder / "raised").read_text() if (folder / "raised").exists() else None


def assert_shows(script, folder, reason):
    assert re.search(reason, outcome(script, folder) or "it passed"), script
    assert outcome(script.replace("BUG = True", "BUG = False"), folder) is None, script


def script_of(check, kind):
    [result] = run(check, samples=["list", "list:tensors=fake"] if check == "meta" else ())
    finding = next(each for each in result.findings if (each.check, each.kind) == (check, kind))
    return opdb.scripts.script_for(result.case, finding, MINE)


PACKED = {"parameters": "values, offsets", "options": "packed=True"}
BUGS = {
    "dtype": ("foreach.neg", "return [(-t).double() if BUG else -t for t in tensors]", {}, "forward", "wrong-metadata", "expected torch.float32, got torch.float64"),
    "length": ("foreach.neg", "return [-t for t in tensors[BUG:]]", {}, "forward", "wrong-metadata", "expected a sequence of 1"),
    "alias": ("foreach.clone", "return [t if BUG else t.clone() for t in tensors]", {}, "forward", "wrong-metadata", "shares memory"),
    "layout": ("foreach.neg", "return [-(t.as_strided(t.shape, t.contiguous().stride()) if BUG else t) for t in tensors]", {"options": "layouts=['contiguous', 'transposed']"}, "forward", "wrong-value", "AssertionError: expected"),
    "alignment": ("foreach.neg", "return [t.clone() if BUG and t.data_ptr() % 16 else -t for t in tensors]", {}, "forward", "wrong-value", "AssertionError: expected"),
    "nan": ("foreach.abs", "return [t.abs().nan_to_num(0, torch.inf) if BUG else t.abs() for t in tensors]", {}, "forward", "wrong-value", "expected nan, got 0.0"),
    "input": ("foreach.neg", "return [t.neg_().clone() if BUG else -t for t in tensors]", {}, "forward", "input-changed", "an input changed"),
    "past-the-end": ("foreach.neg", "for t in tensors: t.as_strided((t.numel() + BUG,), (1,)).neg_()", {"options": "variant='inplace', layouts='contiguous'"}, "inplace", "out-of-bounds", "wrote outside the tensor"),
    "out": ("foreach.neg", "for t, o in zip(tensors, out): o.copy_(-t + BUG * o)", {"parameters": "tensors, out", "options": "variant='out'"}, "inplace", "wrong-value", "AssertionError: expected"),
    "raises": ("foreach.neg", "return [-t + 0 * t.flatten()[0] if BUG else -t for t in tensors]", {}, "forward", "unexpected-error", "IndexError"),
    "accepts": ("foreach.mul", "return [a * b for a, b in zip(tensors, other, strict=not BUG)]", {"parameters": "tensors, other", "options": "families='List'"}, "errors", "missing-error", "was not refused"),
    "gradient": ("foreach.neg", "return [Doubled.apply(t) for t in tensors]", {}, "backward", "wrong-value", "AssertionError: expected"),
    "packed": ("jagged.neg", "return torch.cat([-values[:-1], values[-1:]]) if BUG else -values", PACKED, "forward", "wrong-value", "AssertionError: expected"),
    "offsets": ("jagged.neg", "offsets[-1] -= int(BUG and len(values) > 0); return -values", PACKED, "forward", "input-changed", "offsets and lengths changed"),
    "holes": ("jagged.neg", "[rows.neg_() for rows in ([x.values()] if BUG else x.unbind())]", {"parameters": "x", "options": "variant='inplace'"}, "inplace", "out-of-bounds", "wrote outside the tensor"),
    "jagged-gradient": ("jagged.neg", "return Doubled.apply(values)", PACKED, "backward", "wrong-value", "AssertionError: expected"),
    "second-order": ("foreach.exp", "return [Exp.apply(t) for t in tensors]", {"options": "second_order=True"}, "backward", "wrong-value", "AssertionError: expected"),
    "meta": ("foreach.neg", "return [(-t).double() if BUG and t.is_meta else -t for t in tensors]", {}, "meta", "wrong-metadata", "has dtype torch.float64; the real one: torch.float32"),
    "fake": ("foreach.neg", "return [(-t).double() if BUG and type(t) is not torch.Tensor else -t for t in tensors]", {}, "meta", "wrong-metadata", "has dtype torch.float64; the real one"),
    "compiled": ("foreach.neg", "return [t + 1 if BUG and torch.compiler.is_compiling() else -t for t in tensors]", {}, "compile", "wrong-value", "AssertionError: expected"),
}  # fmt: skip


@pytest.mark.parametrize("bug", BUGS)
def test_a_script_shows_its_finding(bug, backend, tmp_path):
    name, body, signature, check, kind, reason = BUGS[bug]
    backend(name, body, **signature)
    assert_shows(script_of(check, kind), tmp_path, reason)


def test_a_script_has_the_smallest_tensor_that_fails(backend, tmp_path):
    backend(
        "foreach.neg",
        """
        results = [torch.empty(t.shape) for t in tensors]
        for t, result in zip(tensors, results):
            count = min(t.numel(), 65536) if BUG else t.numel()
            result.view(-1)[:count] = -t.flatten()[:count]
        return results
        """,
        options="dtypes='float32'",
        small="sample.call.elements > 60000",
    )
    script = script_of("forward", "wrong-value")
    assert script.count("torch.tensor(") == 1 and "[:65537]" in script and len(script) < 1200
    assert_shows(script, tmp_path, "got nan")


def test_a_crash_is_shrunk_without_ending_this_process(backend, tmp_path):
    backend("foreach.neg", "return [ctypes.string_at(0) if BUG and t.numel() > 2 else -t for t in tensors]")
    finding = opdb.Finding("crash", "the process died of SIGSEGV", "forward", "list:sizes=2_9")
    script = opdb.scripts.script_for(opdb.Case("foreach.neg", "forward"), finding, MINE)
    assert re.search(r"x = \[torch.tensor\(\[[^,]+,[^,]+,[^,]+\]\)\]", script), script
    assert_shows(script, tmp_path, "SIGSEGV")


def test_a_hang_gets_a_script_with_a_watchdog(backend, tmp_path, monkeypatch):
    monkeypatch.setattr(search, "HANG_SECONDS", 0.5)
    backend("foreach.neg", "return [time.sleep(600) if BUG else -t for t in tensors]")
    finding = opdb.Finding("timeout", "no answer", "forward", "list:sizes=2")
    script = opdb.scripts.script_for(opdb.Case("foreach.neg", "forward"), finding, MINE)
    assert "dump_traceback_later" in script
    assert "reached" in outcome(script.replace("time.sleep(600)", "exit('reached')"), tmp_path)
    assert outcome(script.replace("BUG = True", "BUG = False"), tmp_path) is None


def test_a_finding_that_does_not_come_back_is_said_so(backend):
    backend("foreach.neg", "return [-t for t in tensors]")
    finding = opdb.Finding("unexpected-error", "raised RuntimeError: once", "forward", "list")
    assert "did not fail in that way" in opdb.scripts.script_for(opdb.Case("foreach.neg", "forward"), finding, MINE)


def test_a_pytorch_bug_gets_a_script_in_plain_torch(tmp_path):
    [result] = run("inplace", "jagged.sin", backend=None, samples="unary:layout=holes")
    script = opdb.scripts.script_for(result.case, result.findings[0], known=KnownIssues())
    assert "torch.Tensor.sin_(x)" in script
    assert "wrote outside the tensor" in outcome(script, tmp_path)


def test_a_script_tells_the_slow_route_from_the_fast_one(tmp_path):
    # The CPU has only the slow route, so it stands in for a device that should have taken the fast one.
    message = "took the slow route, but it meets every condition"
    finding = opdb.Finding("wrong-path", message, "path", "list", aspect="route", got="slow", expected="fast")
    script = opdb.scripts.script_for(opdb.Case("foreach.neg", "path"), finding)
    assert "took the slow route" in outcome(script, tmp_path)
    assert (
        outcome(script.replace("torch._foreach_neg(x)", "torch.cat([t.flatten() for t in x]).neg()"), tmp_path) is None
    )


def test_a_module_without_opdb_is_imported_and_a_custom_op_is_copied_whole(tmp_path, monkeypatch):
    (tmp_path / "plain_kernels.py").write_text("def wrong(tensor):\n    return tensor.abs()\n")
    (tmp_path / "wrapping.py").write_text(CUSTOM_OP)
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("plain_kernels", "wrapping"):
        monkeypatch.setitem(sys.modules, name, None)  # so that it is forgotten afterwards
        del sys.modules[name]
    importlib.import_module("wrapping")
    script = script_of("forward", "wrong-value")
    assert f"sys.path.insert(0, {str(tmp_path)!r})" in script and "from plain_kernels import wrong" in script
    assert "@torch.library.custom_op(" in script and "register_fake" in script
    script = script.replace("from plain_kernels import wrong", "wrong = torch.abs")
    assert "AssertionError: expected" in outcome(script, tmp_path)
    assert outcome(script.replace("torch.abs", "torch.neg"), tmp_path) is None


def test_a_closure_is_copied_with_its_values(tmp_path):
    factor = 1.5
    opdb.implements("foreach.neg", backend="mine")(lambda tensors: [-t * factor for t in tensors])
    script = script_of("forward", "wrong-value")
    assert "AssertionError" in outcome(script, tmp_path)
    assert outcome(script.replace("(1.5)", "(1)"), tmp_path) is None


REGISTRATIONS = {
    "loop": """
        for name, sign in (("foreach.neg", -1), ("foreach.clone", 1)):
            @opdb.implements(name, backend="mine", max_elements=500, fixed="sign")
            def kernel(tensors, sign=sign):
                return [t * sign + BUG for t in tensors]
    """,
    "decorated": """
        def contiguous(function):
            @functools.wraps(function)
            def wrapper(tensors):
                return function([t.contiguous() + BUG for t in tensors])
            return wrapper

        @opdb.implements("foreach.neg", backend="mine", max_elements=500)
        @torch.no_grad()
        @contiguous
        def kernel(tensors):
            return [-t for t in tensors]
    """,
    "varlen": """
        @opdb.implements("varlen.attention", backend="mine", max_elements=2000, tags=["layout=packed", "heads=2"], without="nonfinite")
        def kernel(q, k, v, cu_seqlens, max_seqlen, causal):
            v = v.as_strided(v.shape, v.contiguous().stride()) if BUG else v
            parts = [[rows.transpose(0, 1) for rows in x.split(cu_seqlens.diff().tolist())] for x in (q, k, v)]
            attend = functools.partial(torch.nn.functional.scaled_dot_product_attention, is_causal=causal)
            return torch.cat([attend(*each).transpose(0, 1) for each in zip(*parts)])
    """,
    "renamed": """
        @opdb.implements("varlen.attention", backend="mine", max_elements=4000, tags=["heads=2", "keys=same"], without="nonfinite", rename={"sm_scale": "softmax_scale"}, fixed={"error": 1})
        def kernel(q, k, v, error, cu_seqlens_q, page_table, seqused_k, sm_scale=None, return_lse=False):
            results, sums = [], []
            for rows, pages, length in zip(q.split(cu_seqlens_q.diff().tolist()), page_table, seqused_k.tolist()):
                keys, values = (each[pages].flatten(0, 1)[:length] for each in (k, v))
                scores = torch.einsum("qhd,khd->hqk", rows, keys) * (sm_scale or q.size(2) ** -0.5)
                results.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), values))
                sums.append(scores.logsumexp(-1) + BUG * error)
            return (torch.cat(results), torch.cat(sums, 1)) if return_lse else torch.cat(results)
    """,
    "longest": """
        @opdb.implements("jagged.sum", backend="mine", packed=True, tags="dim=ragged", max_elements=500)
        def kernel(values, offsets, max_seqlen, dim):
            return torch.stack([rows[: max_seqlen - BUG].sum(0) for rows in values.split(offsets.diff().tolist())])
    """,
    "declared": """
        def kernel(x, cu_seqlens, weight, factor):
            total = x.cumsum(0) if BUG else torch.cat([rows.cumsum(0) for rows in x.split(cu_seqlens.diff().tolist())])
            return total * weight * factor

        opdb.define(
            "mine.scan", kernel, lambda x, weight, factor: x.cumsum(0) * weight * factor, operands={"x": "* C", "weight": "C"},
            result="* C", options={"factor": [2]}, packed=True, max_elements=500,
        )
    """,
    "optimizer": """
        class Forgetful(torch.optim.SGD):
            def load_state_dict(self, saved):
                super().load_state_dict(saved | {"state": {}} if BUG else saved)

        opdb.define_optimizer("mine.sgd", functools.partial(Forgetful, lr=0.1), torch.optim.SGD, options={"momentum": [0.5]}, max_elements=500, without="late-steps")
    """,
    "optimizer that writes its gradients": """
        class Scratch(torch.optim.SGD):
            def step(self):
                super().step()
                for param in self.param_groups[0]["params"][:BUG]:
                    param.grad.zero_()

        opdb.define_optimizer("mine.sgd", Scratch, torch.optim.SGD, options={"lr": [torch.tensor(0.5)]}, tags=["sizes=matrices", "groups=1", "loop=plain", "steps=1"])
    """,
}  # fmt: skip


@pytest.mark.parametrize("name", REGISTRATIONS)
def test_each_way_to_register_a_kernel_gives_a_script(name, tmp_path, monkeypatch):
    header = "import functools\nimport torch\nimport opdb\n\nBUG = True\n"
    (tmp_path / "registering.py").write_text(header + textwrap.dedent(REGISTRATIONS[name]))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "registering", None)  # so that it is forgotten afterwards
    del sys.modules["registering"]
    importlib.import_module("registering")
    backend = None if opdb.list_ops("mine.*") else "mine"
    results = run(ops="*" if backend else "mine.*", backend=backend)
    assert results
    for result in results:
        script = opdb.scripts.script_for(result.case, result.new_findings[0], opdb.Settings(backend=backend))
        assert_shows(script, tmp_path, "AssertionError: expected")


def test_findings_that_differ_only_in_numbers_share_a_script(backend, tmp_path):
    backend("foreach.neg", "return [t.neg_() + 1 for t in tensors]", options="layouts='contiguous', dtypes='float32'")
    [result] = run()
    assert len(result.findings) > 10
    assert sorted(path.name for path in opdb.scripts.write_scripts(tmp_path / "new", result, MINE)) == [
        "mine_foreach_neg_forward_cpu_float32_input_changed.py",
        "mine_foreach_neg_forward_cpu_float32_wrong_value.py",
    ]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(list(DTYPES.values())), st.sampled_from([(), (0, 2), (5,), (3, 9), (30, 30)]), st.integers(0, 99)
)
def test_a_literal_gives_back_the_tensor(dtype, shape, seed):
    count = torch.Size(shape).numel()
    bits = torch.randint(256, (max(count, 1) * 16,), generator=torch.Generator().manual_seed(seed), dtype=torch.uint8)
    elements = bits > 127 if dtype == torch.bool else bits.view(dtype)
    tensor = (elements[:3].repeat(count) if seed % 2 else elements)[:count].view(shape)
    rebuilt = eval(tensor_literal(tensor), {"torch": torch, "base64": base64})
    torch.testing.assert_close(rebuilt, tensor, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["foreach.addcmul", "jagged.clamp", "jagged.cat", "jagged.add"])
@settings(max_examples=15, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(data=st.data(), fidelity=st.sampled_from(Fidelity), dtype=st.sampled_from(["int8", "bfloat16", "complex64"]))
def test_a_scripts_operands_are_the_samples(name, data, fidelity, dtype):
    sample = data.draw(opdb.strategies.samples(name, dtype))
    built = sample.build()
    writer = OperandWriter(sample=sample, built=sample.build(), device="cpu", fidelity=fidelity, written=()).write()
    names = {**vars(helpers), "base64": base64}
    exec("\n".join(writer.lines), names)
    written = [eval(source, names) for source in writer.arguments.values()]
    opdb.assert_close(written, [*built.args, *built.kwargs.values()], rtol=0, atol=0)


@pytest.mark.parametrize("aspect", ["colour", ""])
def test_no_script_is_written_for_an_aspect_that_it_could_not_assert(aspect):
    finding = opdb.Finding("wrong-metadata", "something new", "forward", "list", aspect=aspect)
    with pytest.raises(opdb.UsageError, match=f"can't show a finding of the aspect '{aspect}'"):
        opdb.scripts.script_for(opdb.Case("foreach.neg", "forward"), finding)
