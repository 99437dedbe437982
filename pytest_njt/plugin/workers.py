"""Fits xdist to the op cases: how many workers `-n auto` starts, the device that each uses, and which cases it gets."""

from functools import partial
from typing import Any

import pytest

from pytest_njt.imports import importing_opdb
from pytest_njt.plugin.options import AUTOMATIC_WORKERS, Options

BYTES_PER_WORKER = 2 << 30  # a context with its libraries, and the default level's largest sample
_SLOTS = "njt_device_slots"
_PROBE_SECONDS = 120.0


def device_index(config: pytest.Config, count: int) -> int | None:
    """Which of so many devices this process uses where a case names none. None outside xdist."""
    given = getattr(config, "workerinput", None)
    if given is None:
        return None
    number, slots = int(given["workerid"].removeprefix("gw")), given.get(_SLOTS) or range(count)
    return slots[number % len(slots)] % count


def slots_for(free: list[int]) -> list[int]:
    """A device's index for each worker that fits, with the devices taking turns. There is always one."""
    room = [each // BYTES_PER_WORKER for each in free]
    slots = [index for turn in range(max(room)) for index, workers in enumerate(room) if turn < workers]
    return slots or [free.index(max(free))]


def _free_memory(config: pytest.Config, options: Options) -> list[int]:
    """Of each device that the cases can use. Asked in a child, since asking leaves a context on the device."""
    with importing_opdb():
        from opdb.runtime import devices
        from opdb.runtime.child import Child
        from pytest_njt.plugin.isolation.server import FreeMemory
        from pytest_njt.plugin.isolation.spawned import spawn

    present = devices.available()[1:]
    name = next((each for each in map(str.lower, options.devices or present) if devices.type_of(each) in present), None)
    if name is None:
        return []
    # A fork is quicker, but fails if a conftest.py has started the driver, which torch doesn't always know.
    may_fork = options.may_fork and not devices.has_started(name)
    for start in [None] * may_fork + [partial(spawn, config)]:
        try:
            child = Child(lambda request, board: devices.free_memory(name), start)
        except OSError:  # each case will say why no process can be started
            break
        try:
            child.greeting(_PROBE_SECONDS)
            reply = child.ask(FreeMemory(name), _PROBE_SECONDS)
        finally:
            child.close()
        if isinstance(reply, list):
            return reply
    return []  # a device that can't be used fails its own cases


class Workers:
    """On the controller."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._slots: list[int] = []

    # After every plugin has set up its device, and before xdist starts a worker.
    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        options, config = self._options, session.config
        if not config.stash.get(AUTOMATIC_WORKERS, False) or options.devices == ("cpu",) or options.isolation == "none":
            return
        if free := _free_memory(config, options):
            self._slots = slots_for(free)
            del config.option.tx[len(self._slots) :]

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[_SLOTS] = self._slots

    # After a user's own scheduler, and before xdist's, which is registered later.
    @pytest.hookimpl(optionalhook=True, trylast=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> object:
        """Under `--dist loadfile` each op counts as a file. To xdist, all cases would be in the one file `njt`."""
        if config.getoption("dist") != "loadfile":
            return None
        from xdist.scheduler import LoadFileScheduling

        class EachOpAsAFile(LoadFileScheduling):
            def _split_scope(self, nodeid: str) -> str:
                return nodeid.rpartition("::")[0] if nodeid.startswith("njt::") else super()._split_scope(nodeid)

        return EachOpAsAFile(config, log)
