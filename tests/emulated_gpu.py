"""Runs small PTX programs on the emulator, through CUDA's driver interface and without torch."""

import ctypes
from functools import cache

import numpy as np
import pytest

from njt_toolchain import BuildError
from pytest_njt.emulator import build

HEAD = ".version 8.8\n.target sm_120\n.address_size 64\n"
# What every body starts with: %t is the thread's index in its block, %i in the grid, and %p0... are the pointers.
PROLOGUE = """
.reg .b64 %p<8>, %w<16>, %i;
.reg .b32 %r<32>, %t, %n;
.reg .b16 %h<8>;
.reg .pred %q<8>;
mov.u32 %t, %tid.x; mov.u32 %r0, %ctaid.x; mov.u32 %n, %ntid.x;
mad.lo.s32 %r0, %r0, %n, %t; cvt.u64.u32 %i, %r0;
"""


class DeviceError(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


@cache
def library():
    try:
        build.check_machine()
    except BuildError as error:
        pytest.skip(str(error))
    loaded = ctypes.CDLL(str(build.emulator_library()))
    loaded.cudaGetErrorString.restype = loaded.njt_take_incidents.restype = ctypes.c_char_p
    return loaded


def call(name, *arguments):
    """An error is raised, and forgotten, so that the next test finds a sound device."""
    if status := getattr(library(), name)(*arguments):
        message = library().cudaGetErrorString(status).decode(errors="replace")
        library().cudaDeviceReset()
        raise DeviceError(status, message)


def incidents():
    return [line.split("\t") for line in library().njt_take_incidents().decode(errors="replace").splitlines()]


def upload(array):
    pointer = ctypes.c_void_p()
    call("cudaMalloc", ctypes.byref(pointer), ctypes.c_size_t(array.nbytes))
    call("cudaMemcpy", pointer, ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes), 1)
    return pointer


def download(pointer, like):
    array = np.empty_like(like)
    call("cudaMemcpy", ctypes.c_void_p(array.ctypes.data), pointer, ctypes.c_size_t(array.nbytes), 2)
    return array


def kernel_in(module, name="kernel"):
    kernel = ctypes.c_void_p()
    call("cuModuleGetFunction", ctypes.byref(kernel), module, name.encode())
    return kernel


@cache
def load(ptx, name="kernel"):
    module = ctypes.c_void_p()
    call("cuModuleLoadData", ctypes.byref(module), ptx if isinstance(ptx, bytes) else ptx.encode())
    return kernel_in(module, name)


def launch(kernel, *arrays, threads=32, blocks=1, shared=0):
    """Returns the arrays as the kernel leaves them. Each has an allocation of its own."""
    arrays = [np.ascontiguousarray(each) for each in arrays]
    pointers = list(map(upload, arrays))
    arguments = (ctypes.c_void_p * 64)(*map(ctypes.addressof, (pointers * 64)[:64]))
    shape = (*threads, 1, 1)[:3] if isinstance(threads, tuple) else (threads, 1, 1)
    try:
        call("cuLaunchKernel", kernel, blocks, 1, 1, *shape, shared, None, arguments, None)
        return list(map(download, pointers, arrays))
    finally:
        for pointer in pointers:
            call("cudaFree", pointer)


def module_text(body, pointers, outside="", name="kernel"):
    parameters = ", ".join(f".param .u64 given{index}" for index in range(pointers))
    loads = "".join(f"ld.param.u64 %p{index}, [given{index}];\n" for index in range(pointers))
    return f"{HEAD}{outside}\n.visible .entry {name}({parameters})\n{{{PROLOGUE}{loads}{body}\nret;\n}}\n"


def run(body, *arrays, outside="", **how):
    return launch(load(module_text(body, len(arrays), outside)), *arrays, **how)


def per_thread(body, *, threads=32, blocks=1, **how):
    """What each thread leaves in %r1."""
    store = "\nmad.lo.s64 %w0, %i, 4, %p0; st.global.u32 [%w0], %r1;"
    result = np.full(np.prod(threads) * blocks, -1, np.int32)
    return run(body + store, result, threads=threads, blocks=blocks, **how)[0].tolist()


def each(instruction, result, *operands):
    """Runs `instruction`, on operands `a`, `b`, `c` and `e`, for each element. Returns `d`, in the dtype `result`.

    `each("add.s32 d, a, b;", np.int32, x, y)` is `x + y`.
    """
    arrays = [np.zeros(len(operands[0]), result), *operands]
    steps = []
    for index, (name, array) in enumerate(zip("dabce", arrays, strict=False)):
        bits = 8 * array.itemsize
        steps.append(f".reg .b{max(bits, 16)} {name}; mad.lo.s64 %w{index}, %i, {array.itemsize}, %p{index};")
        steps += [f"ld.global.b{bits} {name}, [%w{index}];"] * bool(index)
    body = "\n".join([*steps, instruction, f"st.global.b{8 * arrays[0].itemsize} [%w0], d;"])
    return run(body, *arrays, threads=len(arrays[0]))[0]
