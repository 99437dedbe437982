"""The plugin's entry point. Until the op cases are asked for it only declares options, and imports no torch."""

from collections.abc import Generator

import pytest

from pytest_njt.imports import importing_opdb
from pytest_njt.plugin import options

pytest_plugins = ["pytest_njt.plugin.dynamo", "pytest_njt.plugin.user_cases"]


def pytest_addoption(parser: pytest.Parser) -> None:
    options.declare(parser)


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> None:
    # Earlier than pytest_configure, because it may load conftest.py files that have plugins and options of their own.
    if not config.getoption("help", False) and options.ops_requested(config):
        from pytest_njt.plugin.run import activate

        activate(config, options.read(config))


def pytest_configure(config: pytest.Config) -> None:
    if options.ops_requested(config) or options.watch_requested(config):
        from pytest_njt.plugin.termination import interrupt_on_sigterm

        interrupt_on_sigterm(config)
    if options.watch_requested(config):
        with importing_opdb():
            from pytest_njt.plugin.watch_tests import WatchedTests

        config.pluginmanager.register(WatchedTests(config, options.read(config)), "njt-watch")


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> Generator[None, int, int]:
    config.stash[options.AUTOMATIC_WORKERS] = True
    return (yield)
