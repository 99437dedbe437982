"""Runs our own work where the program can't notice it.

Autocast, grad and inference mode, the program's modes and saved-tensor hooks, the profiler and autograd's numbering all
belong to a thread. So a new thread has none of them, and disturbs none.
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
    """Ignore warnings. After `catch_warnings`, Python would show those of the program a second time."""
    filters: Any = warnings.filters
    filters.insert(0, _IGNORE_ALL)
    try:
        yield
    finally:
        with suppress(ValueError):  # another thread has reset the filters
            filters.remove(_IGNORE_ALL)


def aside(action: Callable[[], T], used: Collection[str]) -> T:
    """Run `action` in a new thread, and wait for it. The program may be on any stream of the `used` devices."""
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
        # The device's own autograd thread may be the one that is waiting for us.
        alone = torch.autograd.set_multithreading_enabled(False)
        try:
            with alone, _without_warnings(), np.errstate(all="ignore"), torch.autograd.set_detect_anomaly(False):
                outcome.set_result(synchronized())
        except BaseException as error:  # the caller raises it
            outcome.set_exception(error)

    thread = AsideThread(target=run)
    # A large batch makes many tensors that die with the check. Collecting would only scan the program's heap again.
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
