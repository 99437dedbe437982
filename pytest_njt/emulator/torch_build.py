"""Finds the installed torch and what the emulator has to know of it, without importing it."""

import importlib.util
import mmap
import os
import runpy
import struct
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from njt_toolchain import BuildError

_INSTALL = (
    "make an environment with a build that has PTX, and install pytest-njt in it:\n"
    '  CONDA_OVERRIDE_CUDA=12.9 micromamba create -n cuda -c conda-forge "pytorch=2.10.0=cuda129*" pip\n'
    "or test this torch's own foreach kernels with: pytest --njt-backend cuda-host"
)
_FATBIN_START = b"\x50\xed\x55\xba\x01\x00\x10\x00"  # the magic number, version 1, and a header of 16 bytes
_KIND_PTX = 1
_FATBINS_READ = 9  # a few of a build's hundreds may differ from the rest
_CUDA_RELEASES = (12, 13)


@dataclass(frozen=True)
class TorchBuild:
    """A CUDA build of torch whose kernels come with PTX."""

    libraries: Path  # torch's `lib` folder
    cuda: tuple[int, int]  # the release of CUDA that it was built with
    capability: int  # the GPU that its PTX is for, such as 120

    def _toolkits(self) -> list[Path]:
        """Where CUDA's own files may be: conda's places, those of NVIDIA's wheels, and a system-wide toolkit."""
        conda = [Path(sys.prefix), Path(sys.prefix, "targets", "x86_64-linux")]
        wheels = sorted((self.libraries.parents[1] / "nvidia").glob("*"))
        return [*conda, *wheels, Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))]

    def toolkit_file(self, pattern: str) -> Path | None:
        """The first file of CUDA's that matches a glob, such as `include/cuda.h`."""
        return next((path for folder in self._toolkits() for path in folder.glob(pattern)), None)


def _ptx_targets(library: mmap.mmap) -> Iterator[int]:
    """For each fatbin in a library, the newest capability that it has PTX for, or 0."""
    position = 0
    while (start := library.find(_FATBIN_START, position)) >= 0:
        position, targets = start + 16, [0]
        end = min(position + int.from_bytes(library[start + 8 : position], "little"), len(library))
        while position + 32 <= end:
            kind, header_bytes, payload_bytes, target = struct.unpack_from("<H2xIQ12xI", library, position)
            targets += [target] * (kind == _KIND_PTX)
            position = min(position + max(header_bytes + payload_bytes, 32), end)
        yield max(targets)


def _capability(path: Path) -> int:
    """The capability that most of a library's kernels have PTX for, or 0."""
    if not path.stat().st_size:
        return 0
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as library:
        targets = list(islice(_ptx_targets(library), _FATBINS_READ))
    return max(targets, key=targets.count, default=0)


def find_torch_build() -> TorchBuild:
    """The torch that this Python would import. Raises, with what to install, if the emulator can't run it."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise BuildError(f"emulate needs torch, and this Python has none; {_INSTALL}")
    folder = Path(spec.origin).parent
    version = runpy.run_path(str(folder / "version.py"))
    torch, kernels = f"torch {version['__version__']}", folder / "lib" / "libtorch_cuda.so"
    if not version.get("cuda") or not kernels.exists():
        raise BuildError(f"emulate needs a CUDA build of torch, and {torch} is not one; {_INSTALL}")
    major, minor = map(int, version["cuda"].split(".")[:2])
    if major not in _CUDA_RELEASES:
        raise BuildError(f"emulate stands in for CUDA 12 and 13, and {torch} has CUDA {major}; {_INSTALL}")
    if not (capability := _capability(kernels)):
        raise BuildError(f"emulate runs PTX, and {torch} has only machine code, as PyPI's releases do; {_INSTALL}")
    return TorchBuild(folder / "lib", (major, minor), capability)
