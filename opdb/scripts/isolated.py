"""Runs a task whose steps may crash or hang, in a forked child.

If a step ends the child, the task starts again in a new one. It then gets the saved results of the earlier steps, and a
`Death` as the result of that step.
"""

import os
import pickle
import tempfile
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import IO, Any, TypeVar

from opdb.runtime import torch_private
from opdb.runtime.channel import Board, Death, Failed, Interrupted

T = TypeVar("T")
_PROBE_SECONDS = 60.0


class TaskFailed(Exception):
    pass


@dataclass
class Steps:
    """Remembers each step's result, so that a task that is started again gets past the one that ended it."""

    results: dict[str, Any] = field(default_factory=dict)
    board: Board | None = None
    journal: IO[bytes] | None = None  # takes the results to the parent, whatever becomes of this process

    def run(self, key: str, step: Callable[[], T]) -> T | Death:
        if key not in self.results:
            if self.board is not None:
                self.board.post(key)
            self.results[key] = step()
            if self.board is not None and self.journal is not None:
                pickle.dump((key, self.results[key]), self.journal)
                self.journal.flush()
                self.board.post("")
        return self.results[key]


def can_fork(device: str) -> bool:
    """Whether a forked child can use the device.

    It can't once this process has touched CUDA, if only by `torch.cuda.is_available()`. Only a child can tell that.
    """
    if not hasattr(os, "fork") or device.startswith("mps"):
        return False
    if not device.startswith(("cuda", "xpu")):
        return True
    return run_isolated(lambda _: str(torch_private.is_in_bad_fork(device)), _PROBE_SECONDS) == "False"


def _attempt(task: Callable[[Steps], str], results: dict[str, Any], seconds: float) -> object:
    """Run the task in one child, and return its reply. The steps that it finished are added to `results`."""
    from opdb.runtime.child import Child  # POSIX only

    with tempfile.TemporaryFile() as journal:
        with closing(Child(lambda _, board: task(Steps(results, board, journal)))) as child:
            child.greeting(seconds)
            reply = child.ask(None, seconds)
        journal.seek(0)
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                results.update([pickle.load(journal)])
    return reply


def run_isolated(task: Callable[[Steps], str], seconds: float) -> str:
    """Run the task until a child finishes it, and return its result. Each step may take `seconds`.

    The task has to take the same steps each time that it is started.
    """
    results: dict[str, Any] = {}
    while isinstance(reply := _attempt(task, results, seconds), Death):
        if not reply.step:
            raise TaskFailed("its process ended outside the op")
        results[reply.step] = reply
    if isinstance(reply, Interrupted):
        raise KeyboardInterrupt
    if isinstance(reply, Failed):
        raise TaskFailed(reply.traceback)
    return str(reply)
