"""Runs the watch's own work in a new thread, where the watched program can't notice it.

Autocast, grad and inference mode, torch function modes, saved-tensor hooks, the profiler and autograd's sequence
numbers all belong to a thread. So a new thread has none of the program's settings, and disturbs none.
"""

import gc
import threading
import warnings
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import numpy as np
import torch

from opdb.runtime import devices

T = TypeVar("T")

_IGNORE_ALL = ("ignore", None, Warning, None, 0)


class AsideThread(threading.Thread):
    """A thread of our own, whose calls are not the program's."""


@contextmanager
def _without_warnings() -> Iterator[None]:
    """Ignore warnings. `catch_warnings` would make Python forget which of the program's warnings it has shown."""
    filters: Any = warnings.filters
    filters.insert(0, _IGNORE_ALL)
    try:
        yield
    finally:
        with suppress(ValueError):  # another thread has reset the filters
            filters.remove(_IGNORE_ALL)


def aside(action: Callable[[], T], used: Collection[str]) -> T:
    """Run `action` in a new thread, wait for it, and return its result.

    The `used` devices are synchronized before and after, because the program may be working on any of their streams.
    """
    outcome: Future[T] = Future()

    def synchronized() -> T:
        for device in used:
            devices.synchronize(device)
        try:
            return action()
        finally:
            for device in used:
                devices.synchronize(device)

    def run() -> None:
        # Backward passes have to run in this thread, because the device's autograd thread may be the caller, which is
        # waiting for this one.
        alone = torch.autograd.set_multithreading_enabled(False)
        try:
            with alone, _without_warnings(), np.errstate(all="ignore"), torch.autograd.set_detect_anomaly(False):
                outcome.set_result(synchronized())
        except BaseException as error:  # the caller raises it
            outcome.set_exception(error)

    thread = AsideThread(target=run)
    # The garbage collector is paused. A check makes many short-lived tensors, which would only make it scan the
    # program's heap again and again.
    collects = gc.isenabled()
    gc.disable()
    try:
        thread.start()
        thread.join()
    finally:
        if collects:
            gc.enable()
    return outcome.result()


def random_state(used: Collection[str]) -> list[tuple[Any, torch.Tensor]]:
    """Return each random generator of the CPU and of the `used` devices, with its present state."""
    return [(each, each.get_state()) for device in {"cpu", *used} for each in devices.generators(device)]


@contextmanager
def same_random_numbers(used: Collection[str]) -> Iterator[None]:
    """Leave the generators of the CPU and of the `used` devices as they were."""
    states = random_state(used)
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)
