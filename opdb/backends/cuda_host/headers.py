"""PyTorch's CUDA headers as they are installed, and the few changes that let a host compiler read them."""

import os
import re
from pathlib import Path

import torch

from opdb.runtime.errors import UsageError

VARIABLE = "OPDB_CUDA_HEADERS"
TORCH = Path(torch.__file__).parent
FOLDER = "ATen/native/cuda"
LAUNCHER, FUNCTORS = "MultiTensorApply.cuh", "ForeachFunctors.cuh"
ADAM, ADAGRAD = "fused_adam_utils.cuh", "fused_adagrad_utils.cuh"
# Only nvcc can read these. host.h has the little that is needed of them.
_LEFT_EMPTY = ("ATen/cuda/CUDAContext.h", "c10/cuda/CUDAGuard.h", f"{FOLDER}/Loops.cuh", f"{FOLDER}/MemoryAccess.cuh")
_LAUNCH = re.compile(r"(\w+)\s*<<<(.*?)>>>\s*\(", re.DOTALL)


def include_folders() -> list[Path]:
    """Return the folders to search for headers: the one in `OPDB_CUDA_HEADERS` if it is set, then the wheel's."""
    given = os.environ.get(VARIABLE, "").strip()
    if not given:
        return [TORCH / "include"]
    own = Path(given).expanduser().resolve()
    if not any((own / FOLDER).glob("*.cuh")):
        raise UsageError(f"{VARIABLE} names {own}, which has no {FOLDER}/*.cuh; in a PyTorch checkout, name aten/src")
    return [own, TORCH / "include"]


def find(name: str) -> Path | None:
    return next((path for folder in include_folders() if (path := folder / FOLDER / name).is_file()), None)


def defines(header: str, name: str) -> bool:
    path = find(header)
    return path is not None and f"struct {name}".encode() in path.read_bytes()


def stand_ins() -> dict[str, str]:
    """Return the text of each header that takes the place of PyTorch's, by its path."""
    launcher = find(LAUNCHER)
    if launcher is None or find(FUNCTORS) is None:
        raise UsageError(f"cuda-host needs {LAUNCHER} and {FUNCTORS}, and finds none in {TORCH / 'include' / FOLDER}")
    text, launches = _LAUNCH.subn(_as_loops, launcher.read_text(encoding="utf-8-sig", errors="replace"))
    if not launches:
        raise UsageError(f"cuda-host can't use {launcher}: it has no kernel<<<...>>>(...) launch")
    return dict.fromkeys(_LEFT_EMPTY, "") | {f"{FOLDER}/{LAUNCHER}": f'#line 1 "{launcher}"\n{text}'}


def _as_loops(launch: re.Match[str]) -> str:
    """Rewrite a `kernel<<<...>>>(` launch as a call of `host::launch`, without changing the line numbers.

    The kernel takes its table of tensors by reference, or each thread would copy it.
    """
    kernel = f"[](auto& table, auto&... rest) {{ {launch[1]}<decltype(table)>(table, rest...); }}"
    return f"host::launch(host::Grid{{{launch[2]}}}, {kernel}, "
