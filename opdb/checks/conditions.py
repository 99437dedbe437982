"""The `conditions` check: the eager call gives the same result on another stream, and on other devices."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from opdb.checks.base import Check
from opdb.checks.call import check_call, is_writable
from opdb.checks.eager import eager_call
from opdb.checks.trial import Trial
from opdb.model.families import axis
from opdb.model.sample import Sample
from opdb.model.verdicts import NoReference, Verdict
from opdb.runtime import devices, torch_private
from opdb.tensors.builder import Operands

SIDE_STREAM, SECOND_DEVICE, TWO_DEVICES = PLACES = "side-stream", "second-device", "two-devices"


@contextmanager
def _behind_other_work(device: str, operands: Operands) -> Iterator[None]:
    """On a side stream, whose queue has yet to write the operands: a kernel on any other stream reads zeros."""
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
            yield
    finally:
        devices.synchronize(device)


def check_condition(trial: Trial) -> Verdict:
    condition, device = trial.sample.check_picks["condition"], trial.device
    if condition == SIDE_STREAM:
        if device == "cpu" or not hasattr(devices.module_of(device), "Stream"):
            return NoReference(f"{device} has no streams", by_design=True)
        return check_call(replace(trial, around=partial(_behind_other_work, device)), versions=False)
    if (other := devices.neighbour(device)) is None:
        return NoReference(f"there is no second {devices.type_of(device)} device", by_design=True)
    moved = replace(trial, device=other) if condition == SECOND_DEVICE else replace(trial, elsewhere=other)
    return check_call(moved, versions=False)


def _accepts(sample: Sample) -> bool:
    """What a list would have on the CPU goes to the second device."""
    return is_writable(sample) and (sample.check_picks["condition"] == TWO_DEVICES) == ("mixed-devices" in sample.tags)


CONDITIONS = Check(
    "conditions",
    check_condition,
    axes=lambda op: (axis("variant", *(each for each in op.variants if each != "out")), axis("condition", *PLACES)),
    accepts=_accepts,
    builds_on=eager_call,
)
