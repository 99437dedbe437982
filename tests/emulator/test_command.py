"""`pytest-njt emulate` says at once what is missing. The builds of torch here are folders with only what it reads."""

import os
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from emulated_gpu import library

ROOT = Path(__file__).parents[2]
PTX, MACHINE_CODE = 1, 2


def fatbin(kind):
    entry = struct.pack("<H2xIQ12xI", kind, 64, 0, 120).ljust(64, b"\0")
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(entry)) + entry


@pytest.fixture
def emulate(tmp_path):
    library()  # skips where the emulator can't be built

    def emulate(*command, cuda="12.9", kernels=None, **variables):
        (tmp_path / "torch" / "lib").mkdir(parents=True)
        (tmp_path / "torch" / "__init__.py").write_text("raise SystemExit('torch was imported')")
        (tmp_path / "torch" / "version.py").write_text(f"__version__ = '2.99.0'\ncuda = {cuda!r}")
        if kernels is not None:
            (tmp_path / "torch" / "lib" / "libtorch_cuda.so").write_bytes(kernels)
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)]), **variables}
        words = [sys.executable, "-m", "pytest_njt", "emulate", *command]
        return subprocess.run(words, env=environment, capture_output=True, text=True)

    return emulate


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        ({"cuda": None}, "torch 2.99.0 is not one"),
        ({"kernels": fatbin(MACHINE_CODE) * 3}, "has only machine code"),
        ({"kernels": b""}, "has only machine code"),
        ({"kernels": fatbin(PTX)[:20]}, "has only machine code"),
        ({"kernels": fatbin(PTX), "cuda": "11.8"}, "has CUDA 11"),
    ],
)
def test_a_build_that_it_cannot_run_is_told_what_to_install(emulate, build, cause):
    done = emulate("true", **build)
    assert done.returncode == 2
    assert cause in done.stderr and "micromamba create" in done.stderr and "Traceback" not in done.stderr


def test_a_missing_compiler_is_named(emulate):
    done = emulate("true", kernels=fatbin(PTX), CXX="no-such-compiler")
    assert done.returncode == 2 and "'no-such-compiler' was not found: install g++" in done.stderr


def test_it_needs_a_command(emulate):
    done = emulate()
    assert done.returncode == 2 and "needs a command" in done.stderr
