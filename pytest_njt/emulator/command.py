"""`pytest-njt emulate`: replaces this process with a command, whose environment preloads the emulator."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from njt_toolchain import BuildError
from pytest_njt.emulator import build
from pytest_njt.emulator.torch_build import find_torch_build


def _tell(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _put_first(variable: str, *entries: object) -> dict[str, str]:
    return {variable: os.pathsep.join(filter(None, [*map(str, entries), os.environ.get(variable)]))}


def emulated_environment(devices: int = 1, *, strict_reads: bool = False) -> dict[str, str]:
    """The environment in which a process, and every process that it starts, has `devices` emulated GPUs."""
    build.check_machine()
    torch = find_torch_build()
    emulator = build.emulator_library(_tell)
    folder = build.stand_ins_folder(torch, emulator)
    if {":", ";"} & set(str(folder)):
        raise BuildError(f"the system can't load libraries from {folder}: set OPDB_CACHE to a path with no : or ;")
    major, minor = torch.cuda
    header = torch.toolkit_file("include/cuda.h")
    # Torch and Triton cache the PTX as if it were machine code, so a real GPU must never see these caches.
    caches = {
        name: str(folder.with_name(name.lower()))
        for name in ("PYTORCH_KERNEL_CACHE_PATH", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
    }
    for cache in caches.values():
        os.makedirs(cache, exist_ok=True)
    return {
        **os.environ,
        **caches,
        **_put_first("PATH", Path(sys.executable).parent),  # so that `pytest` is the one beside this torch
        **_put_first("LD_LIBRARY_PATH", folder, emulator.parent),
        **_put_first("LD_PRELOAD", build.EMULATOR, *build.STAND_INS),  # by name, since a path here can't hold a space
        **(_put_first("C_INCLUDE_PATH", header.parent) if header else {}),  # for Triton's launcher
        # conda's torch looks for CUDA's headers there, and the environment may not have been activated.
        **({"CONDA_PREFIX": sys.prefix} if Path(sys.prefix, "conda-meta").is_dir() else {}),
        "PYTEST_NJT_EMULATED_DEVICES": str(devices),
        "PYTEST_NJT_EMULATED_CAPABILITY": str(torch.capability),
        "PYTEST_NJT_EMULATED_CUDA": str(1000 * major + 10 * minor),
        "PYTEST_NJT_STRAY_READS_FAULT": str(int(strict_reads)),
        "PYTEST_NJT_REAL_NVRTC": str(torch.toolkit_file(f"lib*/libnvrtc.so.{major}") or os.devnull),
        "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",  # each tensor has its own allocation, which accesses are held to
        "DISABLE_ADDMM_CUDA_LT": "1",  # products go to cuBLAS, which has a stand-in, and not to cuBLASLt
        "TRITON_LIBCUDA_PATH": str(folder),
        "TRITON_PTXAS_PATH": str(folder / "ptxas"),
        "TRITON_PTXAS_BLACKWELL_PATH": str(folder / "ptxas"),
    }


def run_emulated(command: Sequence[str], devices: int = 1, *, strict_reads: bool = False) -> NoReturn:
    """Becomes `command`, which so gets this process's signals and gives its exit status."""
    words = list(command[1:] if command and command[0] == "--" else command)
    if not words:
        raise BuildError("emulate needs a command to run, such as: pytest-njt emulate pytest --njt-ops")
    environment = emulated_environment(devices, strict_reads=strict_reads)
    try:
        os.execvpe(words[0], words, environment)
    except OSError as error:
        advice = f"; for a script, write: pytest-njt emulate python {words[0]}" if words[0].endswith(".py") else ""
        raise BuildError(f"emulate can't run {words[0]!r}: {error.strerror}{advice}") from None
