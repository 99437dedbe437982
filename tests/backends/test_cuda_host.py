"""The backend cuda-host, on the installed headers and on copies with a bug."""

import shutil

import pytest
import torch

import opdb
from opdb.backends.cuda_host import build, headers
from opdb.checks import routes
from opdb.model.routing import KernelCall
from opdb.runtime.devices import torch_release

pytestmark = pytest.mark.skipif(shutil.which("c++") is None, reason="it needs a C++ compiler")
needs_adagrad = pytest.mark.skipif(headers.find(headers.ADAGRAD) is None, reason="this torch has no such header")

HOST = "--njt-backend=cuda-host"
ADAGRAD = (HOST, "njt::fused.adagrad::inplace[cpu-float32]")  # the quickest to build


@pytest.fixture
def copied(njt, monkeypatch):
    """The folder of a copy of the headers, which the backend reads and keeps its builds of apart."""
    folder = njt.path / "my headers" / headers.FOLDER
    folder.mkdir(parents=True)
    for name in (headers.LAUNCHER, headers.FUNCTORS, headers.ADAGRAD):
        if (path := headers.find(name)) is not None:
            shutil.copy(path, folder)
    monkeypatch.setenv(headers.VARIABLE, str(njt.path / "my headers"))
    monkeypatch.setenv(build.CACHE_VARIABLE, str(njt.path / "cache"))
    return folder


def plant(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_the_real_kernels_pass_in_float32(njt):
    run = njt.run(HOST, "--njt-op=foreach.mul,foreach.addcmul,fused.adam", "--njt-dtype=float32", "--njt-level=quick")
    assert run.ret == 0, run.output
    assert len(run.cases) == 8 and all(case["compared"] for case in run.cases.values())
    assert {finding["known"] for finding in run.findings} <= {"fused-amsgrad-drops-nan"}
    assert "CUDA was not tested" not in run.output


@pytest.mark.skipif(torch_release() != (2, 13), reason="2.13 has both sets of limits, and the bug")
def test_the_launch_overflows_in_complex128_just_beyond_each_limit(njt):
    names = [f"ScalarList:sizes={sizes}" for sizes in ("60-tensors", "61-tensors")]
    names += [f"ScalarList:sizes={count}-tensors:cuda=13" for count in (61, 420, 421)]
    run = njt.run(HOST, "njt::foreach.mul::forward[cpu-complex128]", f"--njt-sample={','.join(names)}")
    run.assert_outcomes(xfailed=1)
    assert {finding["sample"] for finding in run.findings} == {names[1], names[4]}
    assert {finding["known"] for finding in run.findings} == {"cuda-complex128-scalar-list-overflows-launch"}


@needs_adagrad
def test_bugs_in_a_copy_of_the_headers_are_caught_and_builds_follow_their_content(njt, copied):
    samples = "plain,plain:sizes=49-tensors,plain:sizes=49-tensors:cuda=13,plain:sizes=337-tensors:cuda=13"
    selection = (*ADAGRAD, f"--njt-sample={samples},plain:align=1")
    # A tensor's last chunk is lost when its launch is full.
    plant(copied / headers.LAUNCHER, "if (tensor_full || blocks_full) {", "if (tensor_full && --loc_block_info) {")
    run = njt.run(*selection, "-n2")
    assert run.output.count("cuda-host: building the adagrad kernels") == 2
    assert {each["sample"]: each["kind"] for each in run.findings} == {
        "plain:sizes=49-tensors": "wrong-value",
        "plain:sizes=337-tensors:cuda=13": "wrong-value",
    }

    (copied / headers.ADAGRAD).touch()
    again = njt.run(*selection, "--njt-scripts=scripts", subprocess=True)
    assert "building" not in again.output and len(again.findings) == 2
    scripts = [path.read_text() for path in (njt.path / "scripts").glob("*.py")]
    assert scripts and all("from opdb.backends.cuda_host.calls import fused" in text for text in scripts)
    assert not any("did not fail" in text for text in scripts)

    plant(copied / headers.FUNCTORS, "all_aligned = false;", "")
    changed = njt.run(*ADAGRAD, "--njt-sample=plain,plain:align=1", subprocess=True)
    [finding] = changed.findings
    assert finding["sample"] == "plain:align=1" and "misaligned address" in finding["message"]


def test_headers_that_do_not_compile_end_the_run_with_the_compilers_words(njt, copied):
    plant(copied / headers.LAUNCHER, "#pragma once", "#pragma once\n#include <no_such_header.h>")
    run = njt.run(HOST, "--njt-op=foreach.neg", subprocess=True)
    run.assert_outcomes(failed=1)
    assert "cuda-host can't use the headers in" in run.output and "no_such_header.h" in run.output


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [("CXX", "no-such-c++", "needs a C++20 compiler"), (headers.VARIABLE, ".", "has no ATen/native/cuda")],
)
def test_what_it_lacks_is_a_usage_error(njt, monkeypatch, variable, value, words):
    monkeypatch.setattr(opdb.engine.registry, "_added", {})
    monkeypatch.setenv(variable, value)
    run = njt.run(HOST)
    assert run.ret == pytest.ExitCode.USAGE_ERROR and words in run.output


def test_a_launcher_without_a_launch_is_a_usage_error(njt, copied, monkeypatch):
    monkeypatch.setattr(opdb.engine.registry, "_added", {})
    plant(copied / headers.LAUNCHER, "<<<", "")
    run = njt.run(HOST)
    assert run.ret == pytest.ExitCode.USAGE_ERROR and "it has no kernel<<<...>>>(...) launch" in run.output


def test_it_gets_the_samples_of_the_fast_route():
    """By the rule for real tensors, here on the CPU."""
    whole, on_host = opdb.get("foreach.add"), opdb.get("foreach.add", "cuda-host")
    families = {family.name: family for family in on_host.families}
    verdicts = set()
    for sample in whole.samples("int32"):
        if sample.tags.isdisjoint(("negative", "mixed-devices", "cpu-operand", "launch-boundary", "chunk-boundary")):
            built = sample.build()
            call = KernelCall(None, {str(index): each for index, each in enumerate(built.args)} | built.kwargs)
            is_fast = routes.obstacle(call, whole.routing) is None
            assert (families[sample.family].named(sample.name, "int32") is not None) == is_fast, sample.name
            verdicts.add(is_fast)
    assert verdicts == {True, False}


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
def test_the_default_level_has_both_sets_of_limits(dtype):
    samples = opdb.get("foreach.mul", "cuda-host").samples(dtype)
    seen = {(sample.picks["sizes"], sample.picks["cuda"]) for sample in samples}
    sizes = {"65-tensors": "12", "449-tensors": "13", "448-with-last-empty": "13", "block-limit": "12"}
    assert seen >= set((sizes if dtype is torch.float32 else {"61-tensors": "12", "421-tensors": "13"}).items())
