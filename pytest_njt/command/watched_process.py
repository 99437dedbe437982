"""One process under `pytest-njt watch`. It checks its own calls, and keeps a journal that the supervisor reads."""

import atexit
import json
import os
import sys
import threading
import uuid
from contextlib import ExitStack, suppress
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from types import TracebackType
from typing import Any

from pytest_njt.imports import importing
from pytest_njt.reporting import watched as reporting

with importing():
    import torch

    from opdb import Watched, known
    from opdb.watching import intercept
    from opdb.watching.ledger import Ledger
    from opdb.watching.watcher import Watcher

_never_closed = ExitStack()


def _rank() -> int | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    return int(os.environ["RANK"]) if os.environ.get("RANK", "").isdecimal() else None


class _Journal:
    """A file with all that the process has found so far. It is replaced after each check, so a crash loses nothing."""

    def __init__(self, folder: str, command: list[str]) -> None:
        self._path, self._command = Path(folder, f"{uuid.uuid4().hex}.json"), command
        self._lock, self._rank = threading.Lock(), _rank()

    def write(self, watched: Watched) -> None:
        with self._lock, suppress(FileNotFoundError):  # this process has outlived the supervisor
            self._rank = _rank() if _rank() is not None else self._rank  # the program may have left its group
            record = reporting.watch_record(watched, self._command, self._rank)
            draft = self._path.with_suffix(".draft")
            draft.write_text(json.dumps({"torch": str(torch.__version__), "record": record}))
            draft.replace(self._path)


def begin(settings: dict[str, Any]) -> None:
    """Watch this process until it ends. `settings` are the supervisor's."""
    load_known = cache(partial(known.load, settings["known"]))
    scripts = settings["scripts"] and Path(settings["scripts"])

    def ledger() -> Ledger:
        return Ledger(load_known, scripts, _Journal(settings["journals"], settings["command"]).write)

    watcher = Watcher(ledger(), check_all=settings["check_all"], folder=settings["folder"])
    with importing():
        _never_closed.enter_context(intercept.listening(watcher))
    os.register_at_fork(after_in_child=lambda: watcher.begin(ledger()))
    atexit.register(lambda: watcher.ledger.on_change(watcher.ledger.watched))  # saves the last count of repeats
    earlier_hook = sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        watcher.annotate(error)
        earlier_hook(kind, error, error.__traceback__)
        if watcher.ledger.watched.note and sys.version_info < (3, 11):
            print(watcher.ledger.watched.note, file=sys.stderr)

    sys.excepthook = excepthook
    _import_declarations(settings, watcher.ledger)


def _import_declarations(settings: dict[str, Any], ledger: Ledger) -> None:
    """Import the modules that `--import` names, and record their errors as faults.

    This runs inside the program's own `import torch`, which must not raise because of them.
    """
    sys.path.append(settings["folder"])
    try:
        for name in settings["modules"]:
            try:
                import_module(name)
            except Exception as error:
                ledger.watched.faults[f"--import {name}: {error!r}"] = ""
                ledger.on_change(ledger.watched)
    finally:
        sys.path.reverse()
        sys.path.remove(settings["folder"])
        sys.path.reverse()
