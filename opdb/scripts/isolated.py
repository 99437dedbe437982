"""Runs a task whose steps may crash or hang, in forked children."""

import faulthandler
import os
import signal
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple, NoReturn

import torch

from opdb.errors import DeviceLost


class Died(NamedTuple):
    """What a step gives if it ended its process."""

    kind: str  # crash, timeout, or unexpected-error where the device was lost
    message: str = ""


class TaskFailed(Exception):
    pass


@dataclass
class Steps:
    """Remembers each step's result, so that a task that is started again gets past the one that ended it."""

    results: dict[str, Any] = field(default_factory=dict)
    parent: Connection | None = None

    def run(self, key: str, step: Callable[[], Any]) -> Any:
        if key not in self.results:
            self._tell("start", key)
            self.results[key] = step()
            self._tell("end", self.results[key])
        return self.results[key]

    def _tell(self, *message: Any) -> None:
        if self.parent is not None:
            self.parent.send(message)


def can_fork(device: str) -> bool:
    module = getattr(torch, device.partition(":")[0], None)
    is_started = device.startswith(("cuda", "xpu")) and module is not None and module.is_initialized()
    return hasattr(os, "fork") and not is_started and not device.startswith("mps")


def _child(task: Callable[[Steps], Any], steps: Steps, parent: Connection) -> NoReturn:
    try:
        import resource  # POSIX only

        torch.set_num_threads(1)  # a fork has none of OpenMP's threads
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        quiet = os.open(os.devnull, os.O_RDWR)
        for descriptor in (0, 1, 2):
            os.dup2(quiet, descriptor)
        steps.parent = parent
        parent.send(("done", task(steps)))
    except DeviceLost as error:
        parent.send(("lost", str(error)))
    except Exception:
        parent.send(("failed", traceback.format_exc()))
    finally:
        os._exit(0)


def run_isolated(task: Callable[[Steps], Any], seconds: float) -> Any:
    """The task's result. It has to take the same steps each time that it is started. Each gets so many seconds."""
    steps = Steps()
    while True:
        ours, theirs = Pipe(duplex=False)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about threads, which the child doesn't use
            pid = os.fork()
        if pid == 0:
            _child(task, steps, theirs)
        theirs.close()
        key, death = None, Died("timeout")
        try:
            while ours.poll(None if key is None else seconds):
                word, value = ours.recv()
                if word == "done":
                    return value
                if word == "failed":
                    raise TaskFailed(value)
                if word == "lost":
                    death = Died("unexpected-error", value)
                    break
                if word == "end" and key is not None:
                    steps.results[key] = value
                key = value if word == "start" else None
        except EOFError:
            death = Died("crash")
        finally:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            ours.close()
        if key is None:
            raise TaskFailed("its process ended outside the op")
        steps.results[key] = death
