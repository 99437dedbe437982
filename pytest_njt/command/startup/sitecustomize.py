"""Python imports this file as it starts, in every process under `pytest-njt watch`, whose PYTHONPATH has this folder.

It begins the watch once the process has imported torch. A process that never does pays nothing.
"""

import importlib.util
import json
import os
import sys
from typing import Any

_SETTINGS = json.loads(os.environ.get("PYTEST_NJT_WATCH", "null"))


def _begin() -> None:
    programs_path, sys.path = sys.path, _SETTINGS["import_path"]  # a file of the program's may have a library's name
    try:
        from pytest_njt.command.watched_process import begin
    finally:
        sys.path = programs_path
    begin(_SETTINGS)


class _AfterImport:
    """An import hook that calls `_begin` once torch has been imported.

    If the program imports opdb first, torch is imported in the middle of that. The hook then waits until opdb is done.
    """

    def __init__(self) -> None:
        self._asked: set[str] = set()
        self._under_way = 0

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name not in ("torch", "opdb") or name in self._asked:
            return None
        self._asked.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._asked.remove(name)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: self._execute(execute, module)
        return spec

    def _execute(self, execute: Any, module: object) -> None:
        self._under_way += 1
        try:
            execute(module)
        finally:
            self._under_way -= 1
        if not self._under_way and self in sys.meta_path:
            sys.meta_path.remove(self)
            _begin()


sys.path[:] = [each for each in sys.path if each != os.path.dirname(__file__)]
if _SETTINGS is not None and _SETTINGS["prefix"] == sys.prefix:  # another environment may have another torch, or none
    sys.meta_path.insert(0, _AfterImport())

# The environment may have a file of this name too, which this one has hidden.
_this = sys.modules.pop(__name__)
if importlib.util.find_spec(__name__) is None:
    sys.modules[__name__] = _this
else:
    importlib.import_module(__name__)
