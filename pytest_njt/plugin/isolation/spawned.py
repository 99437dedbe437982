"""A child that can't be forked is a second pytest with the same arguments, so the same plugins and conftest.py."""

import os
import subprocess
import sys
from functools import partial
from types import ModuleType

import pytest

from opdb.runtime.channel import Descriptors
from pytest_njt.plugin.isolation.server import answer
from pytest_njt.plugin.plan import Plan

_VARIABLE = "_PYTEST_NJT_CHILD"
# Keep the second pytest from starting workers, hiding its output or overwriting the log. Each only if its plugin is on.
_OVERRIDES = {"numprocesses": "--numprocesses=0", "capture": "--capture=no", "log_file": f"--log-file={os.devnull}"}


def spawn(config: pytest.Config, descriptors: Descriptors) -> subprocess.Popen[bytes]:
    given = config.invocation_params
    args = [str(arg) for arg in given.args]
    end = args.index("--") if "--" in args else len(args)
    args[end:end] = [override for option, override in _OVERRIDES.items() if hasattr(config.option, option)]
    for plugin in given.plugins or ():
        if isinstance(plugin, str | ModuleType):
            args[:0] = ["-p", plugin if isinstance(plugin, str) else plugin.__name__]
    return subprocess.Popen(
        [sys.executable, "-m", "pytest", *args],
        cwd=given.dir,
        env=os.environ | {_VARIABLE: ",".join(map(str, descriptors)), "PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=subprocess.DEVNULL,
        stdout=descriptors.stdout,
        stderr=descriptors.stderr,
        pass_fds=descriptors,
        start_new_session=True,
    )


class SpawnedChild:
    """The plugin that makes the second pytest serve cases where it would run tests."""

    def __init__(self, descriptors: Descriptors, plan: Plan) -> None:
        self._descriptors = descriptors
        self._plan = plan

    @classmethod
    def from_environment(cls, plan: Plan) -> "SpawnedChild | None":
        numbers = os.environ.pop(_VARIABLE, None)
        return None if numbers is None else cls(Descriptors(*map(int, numbers.split(","))), plan)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self) -> None:
        from opdb.runtime.serving import serve  # POSIX only

        serve(self._descriptors, partial(answer, self._plan))
