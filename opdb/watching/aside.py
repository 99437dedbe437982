"""Runs our own work where the program can't notice it.

Autocast, grad and inference mode, the program's modes and saved-tensor hooks, the profiler and autograd's numbering all
belong to a thread. So a new thread has none of them, and disturbs none.
"""

import warnings
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch

from opdb.runtime import devices

T = TypeVar("T")

_IGNORE_ALL = ("ignore", None, Warning, None, 0)


@contextmanager
def _without_warnings() -> Iterator[None]:
    """After `catch_warnings`, Python would show the program's own warnings once more."""
    filters: Any = warnings.filters
    filters.insert(0, _IGNORE_ALL)
    try:
        yield
    finally:
        filters.remove(_IGNORE_ALL)


def aside(action: Callable[[], T], used: Collection[str]) -> T:
    """`used` are the devices that it reads. The program may be on any of their streams."""

    def run() -> T:
        # The device's own autograd thread may be the one that is waiting for us.
        alone = torch.autograd.set_multithreading_enabled(False)
        with alone, _without_warnings(), np.errstate(all="ignore"), torch.autograd.set_detect_anomaly(False):
            for device in used:
                devices.synchronize(device)
            try:
                return action()
            finally:
                for device in used:
                    devices.synchronize(device)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


@contextmanager
def same_random_numbers(used: Collection[str]) -> Iterator[None]:
    """The generators are left as they were."""
    states = [(each, each.get_state()) for device in ("cpu", *used) for each in devices.generators(device)]
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)
