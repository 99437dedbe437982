"""Compiles the kernels when they are first needed, and caches them until the content of a header changes."""

import os
import shlex
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from njt_toolchain import CACHE_VARIABLE, BuildError, Tell, Toolchain, digest, is_intact, publish
from opdb.backends.cuda_host import headers
from opdb.runtime.errors import UsageError

_TOOLCHAIN = Toolchain("cuda-host")
_SOURCE = Path(__file__).parent / "source"
_OPTIONAL_FUNCTORS = {"PointwiseOpScalar0dTensorFunctor": headers.FUNCTORS, "FusedAdamMathFunctorMP": headers.ADAM}


@dataclass(frozen=True)
class Unit:
    """One shared library. Reading ATen's headers is half of its cost, so it holds many kernels."""

    name: str  # integers, floats, complex, adam or adagrad
    cuda: int  # the major release whose launch limits it has

    def __str__(self) -> str:
        return f"the {self.name} kernels with CUDA {self.cuda}'s limits"

    @property
    def source(self) -> Path:
        return _SOURCE / ("fused.cpp" if self.name.startswith("ada") else "foreach.cpp")


@contextmanager
def _as_usage_error() -> Iterator[None]:
    try:
        yield
    except BuildError as error:
        raise UsageError(str(error)) from None


@_as_usage_error()
def require_compiler() -> None:
    _TOOLCHAIN.compiler()


def _flags(unit: Unit) -> list[str]:
    macros = [f"UNIT_{unit.name}", f"CUDART_VERSION={unit.cuda}000", "AT_PER_OPERATOR_HEADERS"]
    macros.append(f"_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}")
    macros += [f"HAS_{name}" for name, header in _OPTIONAL_FUNCTORS.items() if headers.defines(header, name)]
    has_fma = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return [
        # nvcc fuses a multiplication with an addition, which decides whether a step overflows.
        *("-ffp-contract=fast", "-fexpensive-optimizations", *["-mfma"] * has_fma),
        *("-std=c++20", "-O1", "-w", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-fwrapv"),
        *("-fsanitize=bounds", "-fno-sanitize-recover=bounds", "-include", str(_SOURCE / "host.h")),
        *(f"-D{macro}" for macro in macros),
        *(f"-I{folder}" for folder in headers.include_folders()),
    ]


def _library_path(folder: Path, included: list[str]) -> Path:
    """Return a library's path in the cache, which is named after a hash of every file that went into it.

    The user's own headers are hashed too, since a new one would take the place of the wheel's.
    """
    own = [path for each in headers.include_folders()[:-1] for path in sorted((each / headers.FOLDER).glob("*.cuh"))]
    files = [path for path in (*map(Path, included), *own) if path.is_file()]
    return folder / f"{digest(path.read_bytes() for path in files)}.so"


def _compile(unit: Unit, folder: Path, stand_ins: dict[str, str]) -> Path:
    with tempfile.TemporaryDirectory(dir=folder) as name:
        work, log, lib = Path(name), folder / "failure.log", headers.TORCH / "lib"
        for path, text in stand_ins.items():
            (work / path).parent.mkdir(parents=True, exist_ok=True)
            (work / path).write_text(text, encoding="utf-8")
        made, listing, library = (str(work / each) for each in ("unit.o", "unit.d", "unit.so"))
        failure = f"cuda-host can't use the headers in {headers.include_folders()[0]}: the compiler failed on {unit}"
        compiled = ["-MMD", "-MF", listing, "-c", str(unit.source), "-o", made]
        _TOOLCHAIN.run([f"-I{work}", *_flags(unit), *compiled], log, failure)
        # A step of its own, so that the sanitizer's library isn't linked: request.h has the one handler that is needed.
        linked = [f"-L{lib}", f"-Wl,-rpath,{lib}", "-lc10", "-ltorch_cpu"]
        _TOOLCHAIN.run(["-shared", made, "-o", library, *linked], log, failure)
        words = shlex.split(Path(listing).read_text().replace("\\\n", " ").replace("'", "\\'"))[1:]
        included = [each for each in words if not Path(each).is_relative_to(work)]
        (folder / "included.txt").write_text("\n".join(included))
        return publish(Path(library), _library_path(folder, included))


@_as_usage_error()
def _cached_or_built(unit: Unit, tell: Tell) -> Path:
    stand_ins = headers.stand_ins()
    with _TOOLCHAIN.folder(f"{unit.name}-{unit.cuda}", [torch.__version__, _flags(unit), stand_ins]) as folder:
        listing = folder / "included.txt"
        if listing.exists() and is_intact(library := _library_path(folder, listing.read_text().splitlines())):
            return library
        with _TOOLCHAIN.announcing(unit, tell):
            return _compile(unit, folder, stand_ins)


# By the unit and the user's settings. A process takes the headers as they were when it first looked.
_libraries: dict[tuple[Unit, str | None, str | None], Path] = {}


def libraries(units: Iterable[Unit], tell: Tell = lambda line: None) -> list[Path]:
    """Return the path of each unit's library, and build in parallel those that aren't cached.

    Another process that needs the same library waits for it.
    """
    keys = [(unit, os.environ.get(headers.VARIABLE), os.environ.get(CACHE_VARIABLE)) for unit in units]
    if missing := [key for key in keys if key not in _libraries]:
        with ThreadPoolExecutor() as pool:
            _libraries.update(zip(missing, pool.map(lambda key: _cached_or_built(key[0], tell), missing), strict=True))
    return [_libraries[key] for key in keys]
