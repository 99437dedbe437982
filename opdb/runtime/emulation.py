"""What the suite knows of the emulator that `pytest-njt emulate` preloads: that it is there, and what it noticed."""

import ctypes
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

from opdb.runtime.errors import EmulatorGap

EMULATOR = "cuda-emulator"  # its name in a `[measured]` table, beside the device types
NO_STREAMS = "the emulator runs each kernel at once, so it can't show a wrong stream"


class StrayRead(NamedTuple):
    """A kernel read outside its tensors, and went on."""

    kernel: str  # its name without namespaces or template arguments
    message: str


@cache
def _process() -> ctypes.CDLL:
    """The symbols of this process, which include those of a preloaded emulator."""
    return ctypes.CDLL(None)


@cache
def _incident_log() -> Callable[[], bytes] | None:
    take = getattr(_process(), "njt_take_incidents", None) if os.name == "posix" else None
    if take is not None:
        take.restype = ctypes.c_char_p
    return take


def is_emulated(device: str) -> bool:
    """Whether a device, such as "cuda:1", is the emulator and not a GPU."""
    return device.startswith("cuda") and _incident_log() is not None


def confine_reads(tensors: Sequence[tuple[int, int]]) -> None:
    """Tell the emulator where the tensors of one buffer lie, so that a kernel's read of the rest is a stray read.

    Each tensor is given by its address and its size in bytes, in ascending order. This lasts until the buffer is freed.
    """
    extents = (ctypes.c_uint64 * (2 * len(tensors)))(*(number for tensor in tensors for number in tensor))
    if _process().njt_confine_reads(extents, ctypes.c_size_t(len(tensors))):
        raise ValueError(f"these don't lie one after the other in one of the emulator's allocations: {tensors}")


def take_stray_reads(device: str) -> list[StrayRead]:
    """The stray reads since this was last called. Raises `EmulatorGap` if the emulator has met something it lacks."""
    take = _incident_log() if device.startswith("cuda") else None
    if take is None or not (lines := take()):
        return []
    incidents = [line.split("\t") for line in lines.decode(errors="replace").split("\n")[:-1]]
    if gaps := [message for kind, _, message in incidents if kind == "gap"]:
        raise EmulatorGap(gaps[0])
    return [StrayRead(kernel, message) for _, kernel, message in incidents]


@contextmanager
def raising_gaps(device: str) -> Iterator[None]:
    """Raises `EmulatorGap` if the block meets a gap, whether torch raised an error of its own for it or went on."""
    try:
        yield
    finally:
        take_stray_reads(device)
