"""SIGTERM, which is how CI ends a job, stops a run as Ctrl-C does."""

import math
import os
import signal
import threading
import time
from types import FrameType

import pytest

_ECHO_SECONDS = 1.0  # `timeout` signals a process and then its group, and the second must not cut the cleanup short


class _Interrupter:
    def __init__(self) -> None:
        self._last = -math.inf

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if (now := time.monotonic()) - self._last > _ECHO_SECONDS:
            self._last = now
            raise KeyboardInterrupt("SIGTERM")


def interrupt_on_sigterm(config: pytest.Config) -> None:
    """Unless someone else has a use for the signal."""
    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _Interrupter())
        config.add_cleanup(_restore)


def _restore() -> None:
    if isinstance(signal.getsignal(signal.SIGTERM), _Interrupter):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore)  # a test's own processes still end at `terminate()`
