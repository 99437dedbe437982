"""Kernels with one mistake each, of the kinds that multi-tensor kernels have."""

import os
from pathlib import Path

import torch

from . import device
from .foreach import Kernel
from .launch import CHUNK

ILLEGAL_ACCESS = "simulated error: an illegal memory access was encountered"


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


class DefaultStream(Kernel):
    """Launches on the default stream, whichever is current."""

    def wait_for_stream(self):
        pass

    def elementwise(self, lists, *rest, **kwargs):
        queued, device.runtime.queued = device.runtime.queued, None
        try:
            return super().elementwise(lists, *rest, **kwargs)
        finally:
            device.runtime.queued = queued


class NoDeviceGuard(Kernel):
    """Launches on the current device, where another's pointers lead nowhere."""

    def apply(self, lists, work, **options):
        if any(tensor.device.index != device.runtime.current for tensor in lists[0]):
            device.runtime.error = ILLEGAL_ACCESS
        super().apply(lists, work, **options)


class AcrossDevices(Kernel):
    """Takes the fast route for a list on two devices."""

    def stays_on_one_device(self, lists):
        return True

    def apply(self, lists, work, **options):
        if not super().stays_on_one_device(lists):
            device.runtime.error = ILLEGAL_ACCESS
        super().apply(lists, work, **options)


class UncheckedLengths(Kernel):
    """Walks lists of different lengths, and off the end of one."""

    def __call__(self, *args, **kwargs):
        if len({len(arg) for arg in args if isinstance(arg, list)}) > 1:
            device.runtime.error = ILLEGAL_ACCESS
        return super().__call__(*args, **kwargs)


class VectorTail(Kernel):
    """Reads past the end of a tensor whose last vector is partial."""

    def apply(self, lists, work, **options):
        super().apply(lists, work, **options)
        if any(tensor.numel() % 4 for tensor in lists[0]):
            device.runtime.error = ILLEGAL_ACCESS


class _Fatal(Kernel):
    """Fails on a list that has a tensor of 513 elements, and prints which process and current device each call had."""

    def apply(self, lists, work, **options):
        print(f"{self.name} launches on device {device.runtime.current}")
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


class OutOfMemoryOnce(_Fatal):
    """As when another process held the memory for a while."""

    def fail(self):
        if not (mark := Path(f"{self.name}-ran-out")).exists():
            mark.touch()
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
    "out-of-memory-once": OutOfMemoryOnce,
    "default-stream": DefaultStream,
    "no-device-guard": NoDeviceGuard,
    "across-devices": AcrossDevices,
    "unchecked-lengths": UncheckedLengths,
    "vector-tail": VectorTail,
}
