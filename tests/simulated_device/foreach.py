"""The device's foreach kernels. Each decides on its route, and leaves the slow one to PyTorch's loop over tensors.

The rules share no code with opdb's, so that the path check has something to check.
"""

import math

import torch

from . import device
from .launch import Launcher

_BINARY = ("Scalar", "ScalarList", "List")
OPS = {
    "neg": ("default",),
    "exp": ("default",),
    "add": (*_BINARY, "Tensor"),
    "sub": _BINARY,
    "mul": (*_BINARY, "Tensor"),
    "div": (*_BINARY, "Tensor"),
    "addcmul": ("Scalar", "ScalarList", "Tensor"),
    "copy": ("default",),
    "norm": ("Scalar",),
}
_NO_INTEGERS = ("exp", "div", "addcmul")
_SCALAR_RANKS = {bool: 0, int: 1, float: 2, complex: 3}


def _rank(dtype):
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype != torch.bool)


def _fills_its_memory(tensor):
    outermost_first = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return device.to_host(tensor).permute(outermost_first).is_contiguous()


def _steps(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size != 1]


class Kernel(Launcher):
    """One call of one op."""

    def __init__(self, name, operator, *, in_place):
        self.name, self.operator, self.in_place = name, operator, in_place

    def __call__(self, *args, **kwargs):
        self.wait_for_stream()
        lists = [arg for arg in args if isinstance(arg, list) and arg and isinstance(arg[0], torch.Tensor)]
        # The slow route also words the refusal of lists that don't pair up.
        is_paired = len({len(arg) for arg in args if isinstance(arg, list)}) == 1
        fast = {"copy": self.copy, "norm": self.norm}.get(self.name, self.elementwise)
        if lists and is_paired and self.can_walk(lists):
            results = fast(lists, *args[len(lists) :], **kwargs)
            if results is not NotImplemented:
                if not self.in_place:
                    return results
                torch.autograd.graph.increment_version(lists[0])
                return None
        return self.operator.redispatch(device.CPU, *args, **kwargs)

    def wait_for_stream(self):
        device.runtime.synchronize()

    def stays_on_one_device(self, lists):
        return len({tensor.device for each in lists for tensor in each}) == 1

    def can_walk(self, lists):
        """Whether the n-th element in memory is the same element of every list's tensor."""
        if not all(device.is_on_device(tensor) and _fills_its_memory(tensor) for each in lists for tensor in each):
            return False
        if not self.stays_on_one_device(lists) or any(
            len({tensor.dtype for tensor in tensors}) > 1 for tensors in lists
        ):
            return False
        return all(self.match(row[0], other) for row in zip(*lists, strict=True) for other in row[1:])

    def match(self, first, other):
        return first.shape == other.shape and _steps(first) == _steps(other)

    def scalars(self, lists, given):
        """One per tensor, or None if the fast route can't take what was given."""
        count, dtype = len(lists[0]), lists[0][0].dtype
        if not isinstance(given, torch.Tensor):
            return given if isinstance(given, list) else [given] * count
        if self.name == "addcmul":
            return given.tolist() if given.is_cpu and given.shape == (count,) else None
        if given.dim() == 0 and given.is_cpu and self.name in ("mul", "div"):
            return [given.item()] * count
        is_alike = given.dim() == 0 and device.is_on_device(given) and given.dtype == dtype
        return [device.to_host(given)] * count if is_alike else None

    def elementwise(self, lists, *rest, **kwargs):
        dtype, count = lists[0][0].dtype, len(lists[0])
        if self.name == "addcmul" and not rest:
            rest = (1,)
        scalars = self.scalars(lists, rest[0]) if rest else [None] * count
        numbers = [*(scalars or ()), *kwargs.values()]
        if self.name in ("add", "sub") and self.operator._overloadname in ("List", "Tensor") and not kwargs:
            numbers.append(1)  # the default alpha
        if (
            scalars is None
            or any(tensors[0].dtype != dtype for tensors in lists)
            or (self.name in _NO_INTEGERS and _rank(dtype) < 2)
            or any(_SCALAR_RANKS.get(type(number), 0) > _rank(dtype) for number in numbers)
        ):
            return NotImplemented

        def compute(index, chunks):
            if self.name == "addcmul":
                return torch.addcmul(*chunks, value=scalars[index])
            return getattr(torch, self.name)(*chunks, *([scalars[index]] if rest else []), **kwargs)

        def work(index, chunks):
            chunks[0 if self.in_place else -1].copy_(compute(index, chunks[: len(lists)]))

        for index in range(count if rest and isinstance(rest[0], list) else 1):  # refuse before anything is written
            compute(index, [torch.empty(0, dtype=dtype)] * len(lists))
        results = [] if self.in_place else [[torch.empty_like(tensor) for tensor in lists[0]]]
        self.apply(lists + results, work, scalar_list=self.operator._overloadname == "ScalarList")
        return None if self.in_place else results[0]

    def copy(self, lists, non_blocking=False):
        self.apply(lists, lambda index, chunks: chunks[0].copy_(chunks[1]))

    def norm(self, lists, ord=2, dtype=None):
        [tensors] = lists
        if not tensors[0].is_floating_point() or ord not in (1, 2, math.inf):
            return NotImplemented
        if ord == math.inf and not all(tensor.numel() for tensor in tensors):
            raise RuntimeError("an empty tensor has no infinity norm")
        result_dtype = torch.linalg.vector_norm(torch.ones(1, dtype=tensors[0].dtype), dtype=dtype).dtype
        working = torch.promote_types(result_dtype, torch.float32)
        reduce = torch.amax if ord == math.inf else torch.sum
        partials = [[torch.zeros((), dtype=working)] for _ in tensors]

        def work(index, chunks):
            sizes = chunks[0].to(working).abs()
            partials[index].append(reduce(sizes * sizes if ord == 2 else sizes))

        self.apply(lists, work)
        totals = (reduce(torch.stack(parts)) for parts in partials)
        return [
            device.to_device((total.sqrt() if ord == 2 else total).to(result_dtype), tensors[0].device.index)
            for total in totals
        ]


def install(kernels):
    """`kernels` has a `Kernel` class for each of `OPS`."""
    for name, overloads in OPS.items():
        # PyTorch's functional copy is a loop over dense ops on every device, and a norm has no in-place form.
        for in_place in {"copy": [True], "norm": [False]}.get(name, [False, True]):
            packet = getattr(torch.ops.aten, f"_foreach_{name}{'_' * in_place}")
            for overload in overloads:
                operator = getattr(packet, overload)
                device.register(operator, _entry(kernels[name], name, operator, in_place))


def _entry(kernel, name, operator, in_place):
    return lambda *args, **kwargs: kernel(name, operator, in_place=in_place)(*args, **kwargs)
