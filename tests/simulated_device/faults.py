"""Kernels with one mistake each, of the kinds that multi-tensor kernels have."""

import os

import torch

from . import device
from .foreach import Kernel
from .launch import CHUNK


class LastChunk(Kernel):
    """Rounds the number of chunks down."""

    def chunks(self, size):
        return max(size // CHUNK, 1)


class LaunchBoundary(Kernel):
    """Loses the tensor in the last slot of a full launch."""

    def launch(self):
        self.blocks = [block for block in self.blocks if block[0] < self.room - 1]
        super().launch()


class UnalignedStart(Kernel):
    """Looks only at the first list before it loads vectors."""

    def is_aligned(self, pointers):
        return super().is_aligned(pointers[:1])


class EmptyAtBoundary(Kernel):
    """Where an empty tensor would take the last slot, starts the next launch without running this one."""

    def skip_empty(self):
        if len(self.slots) == self.room - 1:
            self.slots, self.blocks = [], []


class UnequalStrides(Kernel):
    """Takes the fast route on equal shapes."""

    def match(self, first, other):
        return first.shape == other.shape


class SilentFallback(Kernel):
    """Takes the slow route for dense tensors that aren't contiguous. Every result is still right."""

    def can_walk(self, lists):
        return super().can_walk(lists) and all(tensor.is_contiguous() for tensor in lists[0])


class _Fatal(Kernel):
    """Fails on a list that has a tensor of 513 elements, and prints which process each call was in."""

    def apply(self, lists, work, **options):
        is_hit = any(tensor.numel() == 513 for tensor in lists[0])
        print(f"{self.name} {'fails' if is_hit else 'runs'} in process {os.getpid()}")
        super().apply(lists, work, **options)
        if is_hit:
            self.fail()


class DeviceAssert(_Fatal):
    def fail(self):
        """As on a GPU, the call itself returns: the next one is the first to raise."""
        device.runtime.error = "simulated error: device-side assert triggered"


class OutOfMemory(_Fatal):
    def fail(self):
        raise torch.OutOfMemoryError("simulated device out of memory")


FAULTS = {
    "last-chunk": LastChunk,
    "launch-boundary": LaunchBoundary,
    "unaligned-start": UnalignedStart,
    "empty-at-boundary": EmptyAtBoundary,
    "unequal-strides": UnequalStrides,
    "silent-fallback": SilentFallback,
    "device-assert": DeviceAssert,
    "out-of-memory": OutOfMemory,
}
