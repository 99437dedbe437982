"""What is planned, expected and switched off for an accelerator. None of it needs one."""

import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import opdb
from opdb import Case, Settings, known
from opdb.engine import selection
from opdb.engine.selection import samples_of
from opdb.runtime import devices, emulation

ROOT = Path(__file__).parents[2]


@pytest.fixture
def cuda(monkeypatch):
    monkeypatch.setattr(devices, "available", lambda: ["cpu", "cuda"])


def test_attention_leads_with_half_precision_and_each_kernel_is_sampled(cuda):
    def dtypes(device):
        return {
            case.dtype for case in selection.select_cases(ops=["jagged.sdpa_kernel"], checks=["fuzz"], devices=[device])
        }

    assert (dtypes("cpu"), dtypes("cuda")) == ({"float32"}, {"float16", "float32"})
    on_cpu, on_cuda = (samples_of(Case("jagged.sdpa_kernel", "forward", each, "float16")) for each in ("cpu", "cuda"))
    assert len(on_cuda) > 2 * len(on_cpu)
    fit = {sample.family for sample in on_cuda if sample.tags.isdisjoint(("unfit-for-fused-kernels", "has-lengths"))}
    assert fit == {"math", "flash", "efficient", "cudnn"}


@pytest.mark.parametrize(
    ("op", "dtype", "level", "tags"),
    [
        (
            "foreach.mul",
            "complex128",
            "default",
            "sizes=420-tensors sizes=421-tensors sizes=504-tensors over-504-tensors",
        ),
        ("foreach.norm", "bfloat16", "default", "sizes=400-tensors sizes=401-tensors"),
        ("foreach.max", "float32", "default", "sizes=400-tensors sizes=401-tensors"),
        ("foreach.sigmoid", "float32", "full", "sizes=2240-blocks"),
        ("jagged.padded_dense_to_jagged", "float16", "default", "lengths=batch-6143 lengths=batch-6144"),
    ],
)
def test_cudas_limits_are_sampled(op, dtype, level, tags):
    samples = samples_of(Case(op, "forward", "cuda", dtype), Settings(level))
    assert set(tags.split()) <= set().union(*(sample.tags for sample in samples))


def test_the_samples_for_cudas_limits_are_what_they_say():
    [sample] = samples_of(Case("foreach.neg", "forward"), Settings(samples=("list:sizes=2240-blocks",)))
    assert sum(math.ceil(math.prod(shape) / 65_536) for shape in sample.call.args[0].shapes[:-1]) > 2240
    unpad = Case("jagged.padded_dense_to_jagged", "forward", "cpu", "float16")
    [sample] = samples_of(unpad, Settings(samples=("unpad:lengths=batch-6144",)))
    assert sample.call.args[0].shape == (6144, 3, 8)


def test_no_entry_is_strict_on_cuda_for_what_never_ran_there():
    def listed(op, check):
        return [rule.listed for rule in known.load().rules(Case(op, check, "cuda"), (2, 11))]

    assert any(listed("foreach.zero", "inplace")) and any(listed("jagged.sum", "forward"))
    for op, check in [("fused.adam", "inplace"), ("jagged.matmul", "backward"), ("jagged.sum", "compile")]:
        assert listed(op, check) and not any(listed(op, check))


def test_what_only_the_emulator_has_shown_is_strict_there_and_merely_applies_on_a_gpu(monkeypatch):
    def listed(device, release):
        rules = known.load().rules(Case("foreach.lerp", "inplace", device), release)
        return [rule.listed for rule in rules if rule.issue.id == "cuda-foreach-lerp-keeps-version"]

    monkeypatch.setattr(emulation, "_incident_log", lambda: None)
    assert [listed("cuda", release) for release in ((2, 10), (2, 11), (2, 16))] == [[False]] * 3
    monkeypatch.setattr(emulation, "_incident_log", lambda: bytes)
    assert (listed("cuda", (2, 10)), listed("cuda", (2, 13)), listed("cpu", (2, 10))) == ([True], [False], [])


def test_a_users_suspect_applies_but_is_never_strict(tmp_path):
    path = tmp_path / "known.toml"
    path.write_text('[[issue]]\nid = "x"\ntitle = "x"\nops = "foreach.neg"\nsuspected = true\n')
    rules = known.load([path]).rules(Case("foreach.neg", "forward"), (2, 13))
    assert [rule.selector.strict for rule in rules if rule.issue.id == "x"] == [False]


def test_what_never_ran_on_cuda_goes_first(njt, cuda):
    run = njt.run("--njt-device=cuda", "--njt-op=foreach.neg,fused.sgd", "--collect-only", "-q", report=False)
    ids = [line for line in run.result.outlines if line.startswith("njt::")]
    assert ids.index("njt::fused.sgd::inplace[cuda-float32]") < ids.index("njt::foreach.neg::forward[cuda-float32]")


def test_a_run_without_a_gpu_says_so(njt):
    run = njt.run("njt::foreach.neg::forward[cpu-int8]")
    lines = [line for line in run.result.outlines if "CUDA was not tested" in line and "cuda-host" in line]
    assert len(lines) == (not torch.cuda.device_count())


@pytest.mark.parametrize(
    ("name", "sample", "spoil"),
    [
        ("amp.unscale", "lone", lambda result, args: args[1].add_(2**-23)),
        ("optim.adam", "foreach", lambda result, args: result[0][-1].mul_(1 + 2**-22)),
    ],
)
def test_flags_and_step_counts_are_exact(name, sample, spoil):
    op = opdb.get(name)
    chosen = next(each for each in op.samples() if each.name == sample)

    def nearly(*args, **kwargs):
        result = op(*args, **kwargs)
        spoil(result, args)
        return result

    wrong = op.having(**{"call" if op.call else "inplace": nearly})
    assert [each.allowed for each in opdb.check(wrong, chosen) if each.kind == "wrong-value"] == [None]
    assert not [each for each in opdb.check(wrong.having(counts=None), chosen) if each.kind == "wrong-value"]


PRECISION = """
import os, torch
from opdb.runtime.devices import comparable
b = torch.backends
matmul = b.cuda.matmul
FLAGS = ["matmul.allow_tf32", "b.cudnn.allow_tf32", "matmul.allow_fp16_accumulation", "b.fp32_precision"]
FLAGS += [f"b.{each}.fp32_precision" for each in "cuda.matmul cudnn.conv cudnn.rnn mkldnn.matmul mkldnn.conv".split()]
FLAGS += ["torch.get_float32_matmul_precision()"]

def read(flag):
    try:
        return eval(flag)
    except RuntimeError:
        return "raises"

for setting in [
    "pass",
    "matmul.allow_tf32 = matmul.allow_fp16_accumulation = True",
    "b.cudnn.allow_tf32 = False",
    "torch.set_float32_matmul_precision('medium')",
    "b.fp32_precision = 'tf32'",
    "b.fp32_precision = 'ieee'",
    "matmul.fp32_precision = 'tf32'",
    "b.cudnn.fp32_precision = 'tf32'",
    "b.cudnn.conv.fp32_precision = 'ieee'",
    "b.mkldnn.matmul.fp32_precision = 'bf16'",
    "matmul.allow_tf32 = True; matmul.fp32_precision = 'ieee'",
]:
    if os.fork() == 0:
        exec(setting)
        before = list(map(read, FLAGS))
        with comparable("cpu"):
            within = list(map(read, FLAGS))
        assert set(within) <= {False, "highest", "ieee", "none"}, (setting, within)
        assert list(map(read, FLAGS)) == before, (setting, before, list(map(read, FLAGS)))
        os._exit(0)
    assert os.wait()[1] == 0
"""


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="this torch has one set of flags")
def test_both_sets_of_precision_flags_are_off_and_then_as_they_were():
    subprocess.run([sys.executable, "-c", PRECISION], cwd=ROOT, check=True)
