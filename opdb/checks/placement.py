"""Conditions that only an accelerator has: another stream, and other devices."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from opdb.checks.trial import Trial
from opdb.model.types import Result
from opdb.model.verdicts import NoReference
from opdb.runtime import devices, emulation, torch_private
from opdb.tensors.builder import Operands


def _behind_other_work(device: str, call: Callable[[], Result], operands: Operands) -> Result:
    """Make the call on a busy side stream, behind the copies that fill its operands.

    A kernel that is launched on any other stream doesn't wait for those copies, and reads zeros.
    """
    module = devices.module_of(device)
    buffers = [memory.buffer.data for memory in operands.memory if not memory.buffer.is_cpu]
    contents = [buffer.clone() for buffer in buffers]
    for buffer in buffers:
        buffer.zero_()
    devices.synchronize(device)
    try:
        with module.stream(module.Stream(device)):
            torch_private.keep_stream_busy(module)
            for buffer, content in zip(buffers, contents, strict=True):
                buffer.copy_(content)
            return call()
    finally:
        devices.synchronize(device)


def on_a_side_stream(trial: Trial) -> Trial | NoReference:
    """Return a trial that calls the op on a side stream, or why the device has none."""
    if trial.device == "cpu" or not hasattr(devices.module_of(trial.device), "Stream"):
        return NoReference(f"{trial.device} has no streams", by_design=True)
    if emulation.is_emulated(trial.device):
        return NoReference(emulation.NO_STREAMS, by_design=True, is_unemulated=True)
    return replace(trial, around=partial(_behind_other_work, trial.device))


def _no_second_device(trial: Trial) -> NoReference:
    return NoReference(f"there is no second {devices.type_of(trial.device)} device", by_design=True)


def on_a_second_device(trial: Trial) -> Trial | NoReference:
    """Return a trial whose operands are on a device that isn't the current one, or why there is none."""
    other = devices.neighbour(trial.device)
    return _no_second_device(trial) if other is None else replace(trial, device=other)


def across_two_devices(trial: Trial) -> Trial | NoReference:
    """Return a trial in which a list that mixes devices uses a second accelerator in place of the CPU."""
    other = devices.neighbour(trial.device)
    return _no_second_device(trial) if other is None else replace(trial, elsewhere=other)
