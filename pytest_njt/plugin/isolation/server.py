"""What a child of pytest does with a request: it runs a case, or asks something of a device."""

import gc
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch

from opdb.engine.runner import run_case
from opdb.model.findings import Finding
from opdb.model.results import Case, CaseResult
from opdb.runtime import devices
from opdb.runtime.channel import Board, Ready
from pytest_njt.imports import import_compiler
from pytest_njt.plugin.plan import Plan


class TryOut(NamedTuple):
    device: str
    device_index: int | None  # the one of its type that this process is to use, if not the first


class FreeMemory(NamedTuple):
    device: str


class RunCase(NamedTuple):
    case: Case
    fatal: dict[str, Finding]  # the steps to skip, each with the finding that its sample gets
    only_sample: str | None = None


def answer(plan: Plan, request: TryOut | FreeMemory | RunCase, board: Board) -> CaseResult | Ready | list[int]:
    if isinstance(request, TryOut):
        try_out(*request)
        return Ready()
    if isinstance(request, FreeMemory):
        return devices.free_memory(request.device)
    case, fatal, only_sample = request
    settings = plan.settings if only_sample is None else replace(plan.settings, samples=(only_sample,), tags=())
    if case.namespace == "jagged":
        _load_compiler()
    return run_case(case, settings, plan.known, on_step=board.post_and_log, fatal=fatal)


@cache
def _load_compiler() -> None:
    """Ahead of the first jagged tensor, whose sample would have to do it within its timeout."""
    gc.collect()  # what earlier cases left must not be frozen
    import_compiler()
    gc.freeze()


def try_out(device: str, index: int | None) -> None:
    """Raises in a fork of a process that had started the device's driver, or autograd's threads."""
    if index:
        devices.module_of(device).set_device(index)
    with torch.inference_mode(False), torch.enable_grad():
        torch.ones((), device="cpu", requires_grad=True).clone().backward()
    torch.ones(1, dtype=torch.float32, device="cpu").to(device).cpu()
