"""Writes a stub for each of CUDA's entry points that torch imports and the emulator has no stand-in for.

Without one the call would reach NVIDIA's own library, which would fail in words that name neither it nor the emulator.
"""

import re
import subprocess
from collections.abc import Iterable
from pathlib import Path

_RUNTIME_OR_DRIVER = re.compile(r"cuda[A-Z]|cu(?!File)[A-Z]")
_LIBRARIES = {
    "cublasLt": "cuBLASLt",
    "cublas": "this part of cuBLAS",
    "cudnn": "cuDNN, which `torch.backends.cudnn.enabled = False` avoids",
    "cufft": "cuFFT",
    "cusolver": "cuSOLVER",
    "cusparse": "cuSPARSE",
    "cudss": "cuDSS",
    "cuFile": "cuFile",
    "nccl": "NCCL",
}
_NEEDS_NO_DEVICE = re.compile(r"[vV]ersion$|GetProperty$|Get(Last)?(Error|Status)(String|Name)$")
_TRITON_IMPORTS = ("cuCtxGetLimit", "cuCtxSetLimit", "cuOccupancyMaxActiveClusters", "cuTensorMapEncodeTiled")


def _symbols(option: str, libraries: Iterable[Path]) -> set[str]:
    listing = subprocess.run(["nm", "--dynamic", option, *libraries], capture_output=True, text=True).stdout
    return set(re.findall(r" [A-Za-z] (\w+)", listing))


def _stub(name: str) -> str:
    library = next((words for prefix, words in _LIBRARIES.items() if name.startswith(prefix)), None)
    if library is not None:
        return f'int {name}() {{ return njt_lacks_library("{library} ({name})"); }}\n'
    return f'int {name}() {{ return njt_lacks_entry_point("{name}"); }}\n' if _RUNTIME_OR_DRIVER.match(name) else ""


def stubs_source(importers: Iterable[Path], emulator: Path) -> str:
    """C++ that defines what the libraries `importers` need and the library `emulator` doesn't define."""
    missing = {*_symbols("--undefined-only", importers), *_TRITON_IMPORTS} - _symbols("--defined-only", [emulator])
    # Looking up a driver function ends in "Version" too, but does need a driver.
    needed = (name for name in sorted(missing) if "EntryPoint" in name or not _NEEDS_NO_DEVICE.search(name))
    declarations = "int njt_lacks_library(const char*);\nint njt_lacks_entry_point(const char*);\n"
    return f'extern "C" {{\n{declarations}{"".join(map(_stub, needed))}}}\n'
