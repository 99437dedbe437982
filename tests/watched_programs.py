"""For the tests of watching: operands, and bugs in PyTorch's own table of jagged kernels."""

import contextlib
import os
import sys
from unittest import mock

import torch
from torch.nested._internal import ops


def jagged(lengths=(3, 1, 4), width=4):
    generator = torch.Generator().manual_seed(0)
    return torch.nested.nested_tensor(
        [torch.randn(n, width, generator=generator) for n in lengths], layout=torch.jagged
    )


def here():
    frame = sys._getframe(1)
    return f"{frame.f_code.co_filename.removeprefix(os.getcwd() + os.sep)}:{frame.f_lineno}"


@contextlib.contextmanager
def wrong_kernel(operator, wrong=None, factor=1.01):
    """`wrong(real, *args)` takes the kernel's place. Without it, the result is a little too large."""
    real_lookup = ops.lookup_jagged

    def lookup(func, *args, **kwargs):
        real = real_lookup(func, *args, **kwargs)
        if func is not operator:
            return real
        if wrong is not None:
            return lambda *args, **kwargs: wrong(real, *args, **kwargs)

        def scaled(*args, **kwargs):
            result = real(*args, **kwargs)
            first = result[0] if isinstance(result, tuple) else result
            (first._values if first.is_nested else first).data.mul_(factor)
            return result

        return scaled

    with mock.patch.object(ops, "lookup_jagged", lookup):
        yield


@contextlib.contextmanager
def wrong_cpu_kernel(overload, kernel):
    library = torch.library.Library("aten", "IMPL")
    library.impl(overload, kernel, "CPU")
    try:
        yield
    finally:
        library._destroy()


def packed(values, offsets, lengths=None):
    return torch.nested.nested_tensor_from_jagged(values, torch.tensor(offsets), lengths and torch.tensor(lengths))


def found(watched):
    """The ops that have findings. Nothing may have gone wrong in the watch's own code."""
    assert not watched.faults, "\n".join(each[-900:] for each in watched.faults.values())
    return [each.op for each in watched.findings]
