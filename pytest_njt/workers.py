"""Spreads xdist's workers over the accelerators, and keeps `-n auto` from starting more than their memory holds."""

from typing import Any

import pytest

from pytest_njt.imports import importing_opdb
from pytest_njt.options import AUTOMATIC_WORKERS, Options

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


def _free_memory(asked: tuple[str, ...]) -> list[int]:
    """Of each device that the cases can use. Asked in a child, since asking leaves a context on the device."""
    with importing_opdb():
        from opdb.runtime import devices
        from opdb.runtime.child import Child

    present = devices.available()[1:]
    name = next((each for each in map(str.lower, asked or present) if devices.type_of(each) in present), None)
    if name is None:
        return []
    child = Child(lambda request, board: devices.free_memory(name))
    try:
        child.greeting(_PROBE_SECONDS)
        reply = child.ask(name, _PROBE_SECONDS)
    finally:
        child.close()
    return reply if isinstance(reply, list) else []  # a device that can't be used fails its own cases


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
        if free := _free_memory(options.devices):
            self._slots = slots_for(free)
            del config.option.tx[len(self._slots) :]

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[_SLOTS] = self._slots
