"""Each example runs as its README says, on a small selection."""

import importlib.util
import shutil
from pathlib import Path

import pytest
import torch
from kernels import own_registry  # noqa: F401
from torch.utils import backend_registration

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def needs(module):
    return pytest.mark.skipif(importlib.util.find_spec(module) is None, reason=f"{module} is not installed")


def copy(njt, name):
    shutil.copytree(EXAMPLES / name, njt.path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))


def plant(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@needs("triton")
def test_triton_kernel(njt):
    copy(njt, "triton_kernel")
    # Planted in float16 only, so that one run shows both the kernel as it is and the bug.
    tail = "(end - 1 if values.dtype.element_ty == tl.float16 and end - first > 2 * ROWS else end)"
    plant(njt.path / "ragged_sum.py", "    total = tl.zeros", f"    end = {tail}\n    total = tl.zeros")
    samples = "reduce,reduce:lengths=empty-inside,reduce:lengths=tile-32,reduce:lengths=rising:shape=tile-17"
    run = njt.run("--njt-check=forward", "--njt-dtype=float16,float32", f"--njt-sample={samples}", subprocess=True)
    assert {case["dtype"]: case["outcome"] for case in run.cases.values()} == {"float16": "failed", "float32": "passed"}
    assert [finding["sample"] for finding in run.findings] == ["reduce:lengths=tile-32"]


@needs("triton")
def test_varlen_attention(njt):
    copy(njt, "varlen_attention")
    # The bugs are in float16 only, so that one run shows both the kernel as it is and them.
    kernel, is_half = njt.path / "varlen_kernel.py", "(q.dtype.element_ty == tl.float16)"
    plant(kernel, "+ keys - queries)", f"+ (0 if {is_half} else keys - queries))")
    plant(kernel, "result * shrink[:, None]", f"(result if {is_half} else result * shrink[:, None])")
    wrong = ["varlen:keys=longer:causal=True", "varlen:lengths=around-64"]
    samples = ",".join([*wrong, "varlen:heads=grouped:layout=packed", "varlen:lengths=empty-inside:values=nan"])
    run = njt.run("--njt-check=forward", "--njt-dtype=float16,float32", f"--njt-sample={samples}", subprocess=True)
    assert {case["dtype"]: case["outcome"] for case in run.cases.values()} == {"float16": "failed", "float32": "passed"}
    assert sorted(finding["sample"] for finding in run.findings) == wrong


def test_packed_op(njt):
    copy(njt, "packed_op")
    selection = ("--njt-level=quick", "--njt-check=forward,backward", "--njt-device=cpu")
    run = njt.run(*selection)
    assert {case["outcome"] for case in run.cases.values()} == {"passed"}
    plant(njt.path / "causal_conv.py", "place[:, None] >= lag", "torch.arange(len(x))[:, None] >= lag")
    assert {finding["kind"] for finding in njt.run(*selection).findings} == {"wrong-value"}


@needs("optimi")
def test_optimizer(njt):
    copy(njt, "optimizer")
    short = ("--njt-device=cpu", "--njt-tag=steps=6|steps=12")
    run = njt.run(*short)
    assert run.ret == 0, run.output
    assert {finding["known"] for finding in run.findings} == {
        "optimi-foreach-needs-a-gradient-in-each-group",
        "optimi-foreach-adam-overwrites-grad",
    }
    forgetful = "type('Lion', (optimi.Lion,), {'load_state_dict': lambda *_: None}), lr=0.1, foreach=True"
    plant(njt.path / "conftest.py", "optimi.Lion, lr=0.1, foreach=True", forgetful)
    plant(njt.path / "conftest.py", "eps=1e-6, foreach=True", "eps=1e-6, decouple_lr=True, max_lr=0.1, foreach=True")
    run = njt.run(*short, "--njt-check=forward")
    assert [case["outcome"] for case in run.cases.values()] == ["failed", "failed"]
    assert "of optimi.lion share the tag event=reloaded" in run.output
    assert "of optimi.adamw share the tag weight_decay=0.1" in run.output


@needs("torchao")
def test_low_bit_optimizer(njt):
    copy(njt, "low_bit_optimizer")
    # Planted for one value of the option, so that one run shows both the optimizer as it is and the bug.
    undecayed = "lambda params, weight_decay, amsgrad: AdamW8bit(params, weight_decay=0.0, amsgrad=amsgrad)"
    plant(njt.path / "conftest.py", "    AdamW8bit,", f"    {undecayed},")
    expected = {
        "steps:weight_decay=0.1": None,
        "steps:gradients=tiny": "torchao-scale-has-a-floor",
        "steps:amsgrad=True": "torchao-amsgrad-raises",
    }
    samples = ",".join([*expected, "steps", "steps:steps=12:event=reloaded:gradients=huge"])
    run = njt.run("--njt-device=cpu", "--njt-check=forward", f"--njt-sample={samples}", subprocess=True)
    assert {finding["sample"]: finding["known"] for finding in run.findings} == expected


@needs("fbgemm_gpu")
@pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="its known issues were seen on torch 2.13")
def test_fbgemm_shows_its_known_faults_and_no_others(njt):
    copy(njt, "fbgemm_ops")
    samples = "pad*,unpad,invalid,softmax,binary:grad=all"
    run = njt.run(
        "--njt-level=quick",
        "--njt-check=forward,errors,compile",
        "-k",
        "not compile or add",
        f"--njt-sample={samples}",
        subprocess=True,
    )
    assert run.ret == 0, run.output
    assert {finding["known"] for finding in run.findings} == {
        "truncated-softmax-unwritten",
        "compiled-add-loses-gradient",
        "dense-to-jagged-crashes",
    }


def test_custom_op(njt):
    copy(njt, "custom_op")
    run = njt.run(".", "--njt-device=cpu")
    assert run.ret == 0, run.output
    passed = {case["check"] for case in run.cases.values() if case["outcome"] == "passed"}
    assert passed >= {"forward", "backward", "meta", "compile", "fuzz"}
    assert run.result.parseoutcomes()["passed"] > len(run.cases)


@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch can't define a device in Python",
)
def test_out_of_tree_device(njt):
    copy(njt, "out_of_tree_device")
    plant(njt.path / "toy_device.py", "alias(-host,", "alias(-host - int(host.dtype == torch.int64),")
    run = njt.run("--njt-op=foreach.neg", "--njt-check=forward", subprocess=True)
    outcomes = {(case["device"], case["dtype"]): case["outcome"] for case in run.cases.values()}
    assert outcomes == {("toy", "int64"): "failed", ("toy", "bfloat16"): "passed", ("toy", "float32"): "passed"}


def known_and_new(run):
    """The known issues that showed, and the samples with new findings."""
    known = {finding["known"] for finding in run.findings} - {None}
    return known, {finding["sample"] for finding in run.findings if not finding["known"]}


# In the next three the bug is planted in a part of the samples, so that one run shows both the library as it is and it.


@needs("liger_kernel")
def test_fused_loss(njt):
    copy(njt, "fused_loss")
    plant(njt.path / "conftest.py", "reduction=reduction", 'reduction="mean"')
    samples = "declared,declared:lengths=all-empty,declared:label_smoothing=0.1:weight=None,declared:reduction=sum"
    run = njt.run("--njt-check=backward", f"--njt-sample={samples}", subprocess=True)
    assert known_and_new(run) == ({"liger-cross-entropy-refuses-no-rows"}, {"declared:reduction=sum"})


@needs("liger_kernel")
def test_rotary_embedding(njt):
    copy(njt, "rotary_embedding")
    plant(njt.path / "conftest.py", "second * sin,", "second * (sin if x.shape[1] < 3 else sin[0]),")
    run = njt.run("--njt-check=backward", "--njt-sample=declared,declared:H=1,declared:T=3", subprocess=True)
    assert known_and_new(run) == ({"liger-rope-overwrites-the-output-gradient"}, {"declared:T=3"})


@needs("fla")
def test_conv_with_state(njt):
    copy(njt, "conv_with_state")
    plant(
        njt.path / "conftest.py",
        "    cache.copy_(",
        "    (cache := cache if cache.shape[1] > 2 else cache.clone()).copy_(",
    )
    samples = "declared,declared:W=3:activation=silu:residual=None:bias=None,declared:W=2"
    run = njt.run("--njt-check=forward", f"--njt-sample={samples}", subprocess=True)
    assert known_and_new(run) == (set(), {"declared:W=2"})
    assert "cache after the call" in run.output
