"""Whether this machine has what Inductor needs to build its kernels."""

import os
import shutil
import sys
from importlib.util import find_spec

from opdb.runtime.devices import type_of

_CPP_COMPILERS = {"darwin": "clang++", "win32": "cl"}  # what Inductor looks for; elsewhere it is g++


def why_inductor_cannot_run(device: str) -> str | None:
    """Return what Inductor lacks to compile a graph for the device, or None if it lacks nothing."""
    kind = type_of(device)
    if kind not in ("cpu", "cuda", "xpu"):
        return f"Inductor is not tried on {kind}"
    if kind != "cpu" and find_spec("triton") is None:
        return f"Inductor needs Triton on {kind}"
    if find_spec("setuptools") is None:  # before 2.11, installing torch doesn't always install it
        return "Inductor needs setuptools, which is not installed"
    # A graph for a GPU may have CPU tensors too.
    compiler = os.environ.get("CXX", _CPP_COMPILERS.get(sys.platform, "g++"))
    return None if shutil.which(compiler) else f"Inductor needs a C++ compiler, and {compiler!r} was not found"
