"""Compiles the emulator, and the small libraries that present it to torch under the names of NVIDIA's."""

import os
import platform
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from njt_toolchain import BuildError, Tell, Toolchain, digest, is_intact, publish
from pytest_njt.emulator.stubs import stubs_source
from pytest_njt.emulator.torch_build import TorchBuild

TOOLCHAIN = Toolchain("emulate")
EMULATOR = "libnjt_emulator.so"
# In the order in which they are preloaded. Their files aren't named as NVIDIA's are, so that no search finds those.
STAND_INS = ("libnjt_cuda.so", "libnjt_nvml.so", "libnjt_nvrtc.so")

_SOURCE = Path(__file__).parent / "source"
_NVRTC = _SOURCE / "nvrtc" / "nvrtc.cpp"
_FLAGS = (
    *("-std=c++20", "-O3", "-march=x86-64-v3", "-fPIC", "-fvisibility=hidden", "-fvisibility-inlines-hidden"),
    *("-fno-strict-aliasing", "-fwrapv"),
    # An instruction rounds just where PTX says. Nothing reads errno or the exception flags, so loops can vectorize.
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
)
_FAILURE = "emulate could not compile the emulator, which needs g++ 12 or later"
# Triton calls this in place of NVIDIA's assembler. It ends with `FILE -o OUTPUT`, and passes the PTX on as it is.
_PTXAS = """#!/bin/sh
[ "$1" = --version ] && exec echo "pytest-njt's stand-in for ptxas, release {major}.{minor}"
shift $(($# - 3))
exec cp "$1" "$3"
"""


def check_machine() -> None:
    """Raises unless the emulator can be built and run here."""
    is_fit = sys.platform == "linux" and platform.machine() == "x86_64"
    if not is_fit or not {"avx2", "fma", "f16c", "bmi2"} <= set(Path("/proc/cpuinfo").read_text().split()):
        raise BuildError("emulate needs Linux on an x86-64 processor with AVX2")
    TOOLCHAIN.compiler()


def _compiled(source: Path, target: Path) -> None:
    made = target.with_suffix(".part")
    TOOLCHAIN.run([*_FLAGS, f"-I{_SOURCE}", "-c", str(source), "-o", str(made)], target.with_suffix(".log"), _FAILURE)
    publish(made, target)


def _linked(path: Path, soname: str, inputs: list[str]) -> None:
    made = path.with_suffix(".part")
    arguments = [*_FLAGS, "-shared", f"-Wl,-soname,{soname}", "-Wl,--no-as-needed", *inputs, "-ldl", "-o", str(made)]
    TOOLCHAIN.run(arguments, path.with_suffix(".log"), _FAILURE)
    publish(made, path)


def emulator_library(tell: Tell = lambda line: None) -> Path:
    """The emulator itself, which is the same for every build of torch. Only what has changed is compiled."""
    check_machine()
    headers = [path.read_bytes() for path in sorted(_SOURCE.rglob("*.h"))]
    sources = [path for path in sorted(_SOURCE.rglob("*.cpp")) if path != _NVRTC]
    with TOOLCHAIN.folder("emulator", _FLAGS) as folder:
        objects = {path: folder / f"{path.stem}-{digest([*headers, path.read_bytes()])}.o" for path in sources}
        library = folder / digest(path.name.encode() for path in objects.values()) / EMULATOR
        if not is_intact(library):
            with TOOLCHAIN.announcing("the emulator", tell), ThreadPoolExecutor(os.cpu_count()) as pool:
                missing = {source: target for source, target in objects.items() if not is_intact(target)}
                list(pool.map(_compiled, missing, missing.values()))
                library.parent.mkdir(exist_ok=True)
                _linked(library, EMULATOR, list(map(str, objects.values())))
    return library


def stand_ins_folder(torch: TorchBuild, emulator: Path) -> Path:
    """A folder with `STAND_INS` and `ptxas` for one build of torch."""
    importers = sorted(torch.libraries.glob("lib*.so"))
    stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in importers]
    scripts = [path.read_bytes() for path in (_NVRTC, Path(__file__), Path(__file__).with_name("stubs.py"))]
    with TOOLCHAIN.folder("torch", [stamps, scripts, emulator]) as folder, tempfile.TemporaryDirectory() as work:
        cuda, nvml, nvrtc = (folder / name for name in STAND_INS)
        if not all(map(is_intact, (cuda, nvml, nvrtc))):
            major, minor = torch.cuda
            (folder / "ptxas").write_text(_PTXAS.format(major=major, minor=minor))
            (folder / "ptxas").chmod(0o755)
            (folder / "libcuda.so.1").unlink(missing_ok=True)
            (folder / "libcuda.so.1").symlink_to(cuda.name)  # Triton links against it
            (stubs := Path(work, "stubs.cpp")).write_text(stubs_source(importers, emulator))
            # A function that is looked up in one of these is found in the emulator, which each depends on.
            _linked(cuda, "libcuda.so.1", [str(stubs), "-fvisibility=default", str(emulator)])
            _linked(nvml, "libnvidia-ml.so.1", [str(emulator)])
            _linked(nvrtc, f"libnvrtc.so.{major}", [str(_NVRTC), str(emulator)])
    return folder
