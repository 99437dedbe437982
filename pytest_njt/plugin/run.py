"""Sets up a session that was asked for the op cases."""

import glob
import os
from pathlib import Path

import pytest

from pytest_njt.imports import importing_opdb
from pytest_njt.plugin.options import Options
from pytest_njt.plugin.workers import Workers


def activate(config: pytest.Config, options: Options) -> None:
    config.args = list(options.paths)
    if not options.paths:
        config.args_source = pytest.Config.ArgsSource.ARGS  # or the header would list the unused testpaths
        _load_project_conftests(config)
    config.pluginmanager.register(_Starter(options), "njt-starter")
    config.pluginmanager.register(Workers(options), "njt-workers")


def _load_project_conftests(config: pytest.Config) -> None:
    """Backends are registered in conftest.py, and pytest skips that of the testpaths once it sees any argument."""
    folders = [config.rootpath, config.invocation_params.dir]
    for pattern in config.getini("testpaths"):
        folders += map(Path, sorted(glob.glob(str(Path(glob.escape(str(config.rootpath)), pattern)), recursive=True)))
    # Files, because beside a folder's own pytest would load those of its test* folders.
    candidates = (each / "conftest.py" for folder in folders for each in (*reversed(folder.parents), folder))
    files = [str(file) for file in candidates if os.path.isfile(file)]
    if not files:
        return
    given, config.known_args_namespace.file_or_dir = config.known_args_namespace.file_or_dir, files
    try:
        config.pytest_load_initial_conftests(early_config=config)  # pytest's part of that hook; others' run only once
    except Exception as error:
        raise pytest.UsageError(f"could not load a conftest.py: {error}") from error
    finally:
        config.known_args_namespace.file_or_dir = given


class _Starter:
    """Plans the run once every plugin is configured, and registers the plugins that this process needs."""

    def __init__(self, options: Options) -> None:
        self._options = options

    # Under xdist the controller comes here too, while its workers start: so it is the one to report a usage error.
    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        config = session.config
        with importing_opdb():
            from pytest_njt.plugin.collection import Collection
            from pytest_njt.plugin.isolation.spawned import SpawnedChild
            from pytest_njt.plugin.plan import make_plan
            from pytest_njt.plugin.recorder import Recorder

            plan = make_plan(config, self._options)
        if (child := SpawnedChild.from_environment(plan)) is not None:
            config.pluginmanager.register(child, "njt-child")
            return
        collection = Collection(config, plan)
        config.pluginmanager.register(collection, "njt-collection")
        if not hasattr(config, "workerinput") and not config.getoption("collectonly"):
            config.pluginmanager.register(Recorder(config, plan, collection), "njt-recorder")
