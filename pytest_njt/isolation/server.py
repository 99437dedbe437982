"""What a child of pytest does with a request: it runs a case, or tries out a device."""

import gc
from functools import cache
from typing import NamedTuple

import torch

from opdb.engine.runner import run_case
from opdb.model.findings import Finding
from opdb.model.results import Case, CaseResult
from opdb.runtime import devices
from opdb.runtime.channel import Board, Ready
from pytest_njt.imports import import_compiler
from pytest_njt.plan import Plan


class TryOut(NamedTuple):
    device: str
    device_index: int | None  # the one of its type that this process is to use, if not the first


Request = TryOut | tuple[Case, dict[str, Finding]]  # the latter is a case and its fatal steps


def answer(plan: Plan, request: Request, board: Board) -> CaseResult | Ready:
    if isinstance(request, TryOut):
        try_out(*request)
        return Ready()
    case, fatal = request
    if case.namespace == "jagged":
        _load_compiler()
    return run_case(case, plan.settings, plan.known, on_step=board.post_and_log, fatal=fatal)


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
