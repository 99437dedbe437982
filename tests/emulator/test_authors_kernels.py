"""Authors' kernels and inductor's, on the emulator and under the suite. Run them with `pytest-njt emulate pytest`."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from kernels import own_registry  # noqa: F401

from opdb.runtime.emulation import is_emulated

pytestmark = pytest.mark.skipif(not is_emulated("cuda"), reason="needs `pytest-njt emulate`, and a torch with PTX")

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
FORWARD = ["--njt-check=forward", "--njt-dtype=bfloat16"]


def copy(njt, name):
    shutil.copytree(EXAMPLES / name, njt.path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))


def assert_only_the_unmasked_kernel_fails(njt, kernel, samples, *for_the_wrong_one):
    right = njt.run(*FORWARD, f"--njt-sample={samples}")
    assert [case["outcome"] for case in right.cases.values()] == ["passed"], right.output
    wrong = njt.run(*FORWARD, f"--njt-sample={samples}", "--njt-backend=unmasked", *for_the_wrong_one)
    assert wrong.ret == 1 and f"{kernel} reads 2 bytes up to 2 past the end of a tensor" in wrong.output
    # The values of as many samples were compared, and none is wrong.
    assert [case["compared"] for case in wrong.cases.values()] == [case["compared"] for case in right.cases.values()]
    assert {(each["aspect"], each["argument"]) for each in wrong.findings} == {("stray-read", kernel)}


def test_the_triton_example(njt):
    copy(njt, "emulated_triton")
    # Rows of 6 in blocks of 8: the load ends 2 elements past the tensor, among its guard elements.
    assert_only_the_unmasked_kernel_fails(njt, "softmax_rows", "softmax:dim=last,softmax:lengths=rising:dim=last")


def test_the_cuda_example_and_the_script_for_its_bug(njt):
    copy(njt, "emulated_cuda")
    assert_only_the_unmasked_kernel_fails(njt, "sum_rows", "reduce,reduce:lengths=tile-8", "--njt-scripts=bugs")
    [script] = [path.read_text() for path in (njt.path / "bugs").iterdir()]
    assert "fails only under: pytest-njt emulate --strict-reads" in script  # it was run, and did read astray


# The launcher ignores CUDA's errors, as many do. It also uses the runtime's functions that torch's own kernels don't.
LAUNCHER = """
__constant__ int rows;
__device__ int launches;
__global__ void count() { launches += rows; }

extern "C" int launch(const __nv_bfloat16* values, const long long* offsets, __nv_bfloat16* out, int masks_load) {
    int counted = 7;
    __nv_bfloat16* staged;
    cudaMallocAsync(&staged, 6, 0);
    cudaLaunchConfig_t configuration{1, {32, 8}};
    auto kernel = masks_load ? sum_rows<__nv_bfloat16, true> : sum_rows<__nv_bfloat16, false>;
    cudaFuncSetCacheConfig(kernel, cudaFuncCachePreferShared);
    cudaLaunchKernelEx(&configuration, kernel, values, offsets, staged, 3);
    cudaMemcpyAsync(out, staged, 6, cudaMemcpyDeviceToDevice);
    cudaFreeAsync(staged, 0);
    cudaMemcpyToSymbolAsync(rows, &counted, 4);
    count<<<1, 1>>>();
    cudaMemcpyFromSymbol(&counted, launches, 4);
    return counted;
}
"""
BUILDS = """
import ctypes, os, subprocess
import pytest, torch
from torch.utils import cpp_extension
from opdb.runtime.emulation import take_stray_reads
from opdb.runtime.errors import EmulatorGap

def extension(name):
    return ctypes.CDLL(cpp_extension.load(name, [f"{name}.cu"], build_directory=".", is_python_module=False))

def sums(library, masks_load=True):
    values, offsets = torch.arange(60.0).view(20, 3).bfloat16().cuda(), torch.tensor([0, 11]).cuda()
    values, out = values[:11].clone(), values.new_zeros(3)
    counted = library.launch(*(ctypes.c_void_p(each.data_ptr()) for each in (values, offsets, out)), masks_load)
    return out.tolist(), counted

def assert_gap(library, advice):
    for _ in range(2):  # the second call must not go through in silence
        with pytest.raises(RuntimeError, match=advice):
            sums(library)
        with pytest.raises(EmulatorGap, match=advice):
            take_stray_reads("cuda")

library = extension("with_ptx")
assert sums(library) == ([165, 176, 187], 7) and take_stray_reads("cuda") == []
assert sums(library, masks_load=False) == ([165, 176, 187], 14)
assert [each.kernel for each in take_stray_reads("cuda")] == ["sum_rows"]

subprocess.run("nvcc -shared with_ptx.cuda.o -o static.so".split(), check=True)
os.environ["TORCH_CUDA_ARCH_LIST"] = "12.0"
assert_gap(extension("without_ptx"), "-gencode arch=compute_120,code=compute_120.*TORCH_CUDA_ARCH_LIST=12.0.PTX")
assert_gap(ctypes.CDLL("./static.so"), "static.so, which has CUDA's runtime linked in: add `-cudart shared`")
"""


def test_what_nvcc_builds_runs_or_is_told_which_flag_to_add(tmp_path):
    (tmp_path / "without_ptx.cu").write_text('__global__ void idle() {} extern "C" void launch() { idle<<<1, 1>>>(); }')
    (tmp_path / "with_ptx.cu").write_text((EXAMPLES / "emulated_cuda" / "sum_rows.cu").read_text() + LAUNCHER)
    done = subprocess.run([sys.executable, "-c", BUILDS], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


# Inductor's kernel for abs gets a wrong sign, and its kernel for sqrt loses the masks of its loads.
WRONG_INDUCTOR = """
import re
from torch._inductor.async_compile import AsyncCompile

def planted(self, name, source, *args, real=AsyncCompile.triton, **kwargs):
    if "sqrt" in source:
        source = re.sub(r"(tl.load\\(.*), xmask\\)", r"\\1)", source)
    return real(self, name, source.replace("tl_math.abs", "-tl_math.abs"), *args, **kwargs)

AsyncCompile.triton = planted
"""


def test_the_compile_check_finds_bugs_in_the_triton_kernels_that_inductor_writes(njt):
    njt.conftest(WRONG_INDUCTOR)
    selection = ["--njt-op=foreach.abs,foreach.sqrt", "--njt-device=cuda", "--njt-check=compile", "--njt-dtype=float32"]
    run = njt.run(*selection, "--njt-sample=list:compiler=inductor", subprocess=True)
    found = {case["op"]: [each["aspect"] for each in case["findings"]] for case in run.cases.values()}
    assert found == {"foreach.abs": ["values"], "foreach.sqrt": ["stray-read"]}, run.output
    assert re.search(r"triton_for_fused_0 reads \d+ bytes up to \d+ past the end of a tensor", run.output)
