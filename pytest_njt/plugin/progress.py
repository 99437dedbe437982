"""A sign of life from a slow case, on a terminal: which sample it is at."""

import os
import shutil
import time
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import pytest

from opdb.engine.selection import samples_of
from opdb.model.results import Case, Settings

_QUIET_SECONDS = 2.0
_PERIOD = 0.5
# The text stands after pytest's own dots, without wrapping, and the cursor goes back to them.
_SHOW, _CLEAR = "\x1b7\x1b[?7l\x1b[K {}\x1b[?7h\x1b8", "\x1b[K"


class Progress:
    def __init__(self, config: pytest.Config, case: Case, settings: Settings) -> None:
        self._config, self._case, self._settings = config, case, settings
        self._started = time.monotonic()
        self._due = self._started + _QUIET_SECONDS
        self._is_shown = False

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_shown:
            self._write(_CLEAR)

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {sample.name: number for number, sample in enumerate(samples_of(self._case, self._settings), 1)}

    def show(self, step: str) -> None:
        if (now := time.monotonic()) < self._due:
            return
        self._due = now + _PERIOD if self._write("") else float("inf")
        if self._due < float("inf"):
            name = step.partition(" ")[2]
            place = f"sample {self._numbers[name]} of {len(self._numbers)}" if name in self._numbers else "working"
            text = f"{self._case.id.removeprefix('njt::')}: {place}, {now - self._started:.0f} s"
            self._is_shown = self._write(_SHOW.format(text[: shutil.get_terminal_size().columns]))

    def _write(self, text: str) -> bool:
        """To the real stderr, which is all that an xdist worker has of the terminal, if it is one."""
        capture: Any = self._config.pluginmanager.get_plugin("capturemanager")
        with capture.global_and_fixture_disabled() if capture else nullcontext():
            if is_terminal := os.isatty(2):
                os.write(2, text.encode())
        return is_terminal
