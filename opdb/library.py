"""The database without pytest: its ops and samples, their expected results, and the checks."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import torch

from opdb import known as known_issues
from opdb.checks import CHECKS
from opdb.checks.base import Check
from opdb.checks.trial import Trial
from opdb.engine import planning, registry
from opdb.engine.levels import LEVELS
from opdb.engine.runner import ask_sample, run_case
from opdb.engine.selection import select_cases
from opdb.model.findings import Finding
from opdb.model.op import Op
from opdb.model.results import DEFAULT_SEED, CaseResult, Settings
from opdb.model.sample import Sample
from opdb.model.verdicts import NoReference
from opdb.runtime import devices
from opdb.runtime.dtypes import dtype_name
from opdb.runtime.errors import UsageError, unknown_name
from opdb.tensors.builder import Operands, build
from opdb.tensors.reference_modes import ReferenceMode

Dtype = str | torch.dtype
Names = str | Iterable[str]
Files = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_OWN_AXES = {
    "condition": "conditions",
    "compiler": "compile",
    "tensors": "meta",
    "grad": "backward",
    "variant": "inplace",
}


def list_ops(pattern: str = "*", *, backend: str | None = None) -> list[Op]:
    """The ops whose names match a glob."""
    return [op for op in registry.ops(backend) if fnmatchcase(op.name, pattern)]


def _op(op: str | Op) -> Op:
    return op if isinstance(op, Op) else registry.get(op)


def eager_check(op: Op) -> str:
    return "forward" if op.call is not None else "inplace"


def _check(op: Op, name: str) -> Check:
    if name not in CHECKS:
        raise unknown_name("check", name, CHECKS)
    if name == "fuzz":
        raise UsageError("the fuzz check draws its own samples: use opdb.run, or opdb.strategies.samples")
    if not CHECKS[name].suits(op):
        raise UsageError(f"the {name} check doesn't apply to {op.name}")
    return CHECKS[name]


def list_samples(
    op: str | Op,
    dtype: Dtype | None = None,
    *,
    check: str | None = None,
    level: str = "default",
    seed: int = DEFAULT_SEED,
) -> list[Sample]:
    """The samples that a check runs: by default those of the eager call, in float32 if the op has it."""
    op = _op(op)
    if level not in LEVELS:
        raise unknown_name("level", level, LEVELS)
    name = dtype_name(dtype or op.lead_dtype)
    chosen = _check(op, check or eager_check(op))
    if name not in chosen.dtypes or (op.dtypes is not None and name not in op.dtypes):
        return []
    return [replace(each, op=op.name) for each in planning.planned(op, chosen, name, Settings(level, seed))]


def _samples(self: Op, dtype: Dtype | None = None, **choices: Any) -> list[Sample]:
    """See `opdb.list_samples`."""
    return list_samples(self, dtype, **choices)


def _build(self: Sample, device: str | torch.device = "cpu") -> Operands:
    """Fresh arguments for one call: `op(*built.args, **built.kwargs)`."""
    return build(self, device)


# Methods for users, which the model cannot have from below the engine.
Op.samples, Sample.build = _samples, _build


def _load_cuda_host() -> None:
    from opdb.backends import cuda_host  # few runs need it, or the libraries that it imports

    cuda_host.load()


registry.SHIPPED_BACKENDS["cuda-host"] = _load_cuda_host


def expected(op: str | Op, sample: Sample, device: str | torch.device = "cpu") -> Any:
    """The reference's result, with each jagged tensor as a list of components. Raises if the call is invalid.

    For an in-place sample it is what the written arguments hold afterwards.
    """
    trial, mode = Trial(_op(op), sample, str(device)), ReferenceMode(str(device))
    with devices.default_dtype(torch.float32):
        return trial.call_reference(trial.reference_operands(mode), mode)


def check(
    op: str | Op, sample: Sample, device: str | torch.device = "cpu", *, check: str | None = None
) -> list[Finding]:
    """What is wrong with the op on one sample, known or not. `check` is the one that the sample was listed for."""
    op = _op(op)
    implied = next((name for axis, name in _OWN_AXES.items() if axis in sample.check_picks), "forward")
    is_invalid = any(family.invalid for family in op.families if family.name == sample.family)
    verdict, judged = ask_sample(op, _check(op, check or ("errors" if is_invalid else implied)), sample, str(device))
    if isinstance(verdict, NoReference) and verdict.untracked and not judged:
        raise UsageError(verdict.why)
    return [finding for finding, _ in judged]


def names(given: object) -> list[str]:
    """One or several, as strings."""
    several = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    return [each.name if isinstance(each, Op) else str(each) for each in several]


def backend_of(ops: object, backend: str | None) -> str | None:
    """A backend's op stands for itself, and not for PyTorch's op of that name."""
    given = [ops] if isinstance(ops, Op) else ops if isinstance(ops, Sequence) else []
    return backend or next((op.backend for op in given if isinstance(op, Op)), None)


def run(
    ops: str | Op | Sequence[str | Op] = "*",
    checks: Names = (),
    *,
    backend: str | None = None,
    devices: str | torch.device | Iterable[str | torch.device] = (),
    dtypes: Dtype | Iterable[Dtype] = (),
    samples: Names = (),
    level: str = "default",
    seed: int = DEFAULT_SEED,
    fuzz: int | None = None,
    known: Files = (),
) -> list[CaseResult]:
    """Runs the cases that `pytest --njt-ops` would with these selectors, in this process: a crash ends it."""
    settings = Settings(level, seed, fuzz, backend_of(ops, backend), tuple(names(samples)))
    issues = known_issues.load(known)
    cases = select_cases(settings, ops=names(ops), checks=names(checks), devices=names(devices), dtypes=names(dtypes))
    return [run_case(case, settings, issues) for case in cases]
