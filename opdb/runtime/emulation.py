"""What the suite knows of the emulator that `pytest-njt emulate` preloads: that it is there, and what it noticed."""

import ctypes
import os
from collections.abc import Callable, Iterator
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
def _incident_log() -> Callable[[], bytes] | None:
    take = getattr(ctypes.CDLL(None), "njt_take_incidents", None) if os.name == "posix" else None
    if take is not None:
        take.restype = ctypes.c_char_p
    return take


def is_emulated(device: str) -> bool:
    """Whether a device, such as "cuda:1", is the emulator and not a GPU."""
    return device.startswith("cuda") and _incident_log() is not None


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
