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
from opdb.tensors.reference_modes import ReferenceMode

Dtype = str | torch.dtype
Names = str | Iterable[str]
Files = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def list_ops(pattern: str = "*", *, backend: str | None = None) -> list[Op]:
    """Return the ops whose names match a pattern.

    Args:
        pattern: A glob over names. A name has a namespace and an op, as in "foreach.add" or "jagged.softmax".
        backend: List the ops that this backend has kernels for. The default lists PyTorch's ops and those that you
            have added with `define`, `define_optimizer` or `register`.

    Example:
        >>> opdb.list_ops("jagged.*softmax")
        [Op('jagged.softmax'), Op('jagged.log_softmax')]
    """
    return [op for op in registry.ops(backend) if fnmatchcase(op.name, pattern)]


def _op(op: str | Op) -> Op:
    return op if isinstance(op, Op) else registry.get(op)


def eager_check(op: Op) -> str:
    return "forward" if op.call is not None else "inplace"


def _check(op: Op, name: str) -> Check:
    if name not in CHECKS:
        raise unknown_name("check", name, CHECKS)
    if CHECKS[name].draws:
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
    """Return the samples that a check runs for an op. Some of them may be calls that have to raise.

    Args:
        op: An op, or its name.
        dtype: A `torch.dtype` or its name. The default is the op's main dtype, which is float32 for most ops. The
            list is empty if the op or the check doesn't run in this dtype.
        check: "forward", "inplace", "backward", "errors", "meta", "compile", "path", "conditions" or "sharded". The
            default is "forward", or "inplace" for an op that only works in place.
        level: "quick", "default" or "full". A higher level has more samples.
        seed: The seed of the values in the samples' tensors.

    Raises:
        UsageError: A name is unknown, or the check doesn't apply to the op.

    Example:
        >>> opdb.list_samples("jagged.sum", "float64", level="quick")[0]
        Sample('reduce', float64)
    """
    op = _op(op)
    if level not in LEVELS:
        raise unknown_name("level", level, LEVELS)
    name = dtype_name(dtype or op.coverage.lead_dtype)
    chosen = _check(op, check or eager_check(op))
    if name not in chosen.dtypes or (op.dtypes is not None and name not in op.dtypes):
        return []
    return [replace(each, op=op.name) for each in planning.planned(op, chosen, name, Settings(level, seed))]


def expected(op: str | Op, sample: Sample, device: str | torch.device = "cpu") -> Any:
    """Return what the op should give for a sample, as its slow reference computes it.

    Each jagged tensor in the result is a list of its components. For an in-place sample, the result is what the
    written arguments should hold afterwards. If the sample is an invalid call, the reference's error is raised.

    Args:
        op: An op, or its name.
        sample: One of that op's samples.
        device: The device of the result.

    Example:
        >>> sample = opdb.list_samples("foreach.neg", level="quick")[0]
        >>> [tensors] = sample.build().args
        >>> opdb.assert_close([-t for t in tensors], opdb.expected("foreach.neg", sample))
    """
    trial, mode = Trial(_op(op), sample, str(device)), ReferenceMode(str(device))
    with devices.default_dtype(torch.float32):
        return trial.call_reference(trial.reference_operands(mode), mode)


def check(
    op: str | Op, sample: Sample, device: str | torch.device = "cpu", *, check: str | None = None
) -> list[Finding]:
    """Run one check on one sample, and return a finding for each thing that is wrong.

    Known issues are not looked up, so a known bug is returned like any other. The op runs in this process, which a
    crash therefore ends.

    Args:
        op: An op, or the name of one. For a backend's kernel, pass `opdb.get(name, backend)`.
        sample: One of that op's samples.
        device: The device to run on.
        check: The name of the check that the sample was listed for. By default it is worked out from the sample.

    Example:
        >>> @opdb.implements("foreach.neg", backend="mine")
        ... def wrong_neg(tensors):
        ...     return [t.abs() for t in tensors]
        >>> op = opdb.get("foreach.neg", backend="mine")
        >>> opdb.check(op, op.samples(level="quick")[0])[0].kind
        'wrong-value'
    """
    op = _op(op)
    implied = next(
        (each.name for each in reversed(CHECKS.values()) if each.telling_axis in sample.check_picks), "forward"
    )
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
    """Run the cases that `pytest --njt-ops` would select, and return a result for each.

    A case is one op, check, device and dtype. A wrong result raises nothing, so look at each `outcome`. The ops run
    in this process, which a crash therefore ends. Each selector takes one value or several.

    Args:
        ops: Ops, their names, or globs over names.
        checks: Of "forward", "inplace", "backward", "errors", "meta", "compile", "path", "conditions", "sharded" and
            "fuzz". The default is those that the level runs for each op.
        backend: Test this backend's kernels in place of PyTorch's. An op from `get(name, backend)` implies it.
        devices: The devices to run on. The default is every device present.
        dtypes: The dtypes to run in. The default is those that the level picks for each op and check.
        samples: Names of samples, or globs over them. The default is all that the level has.
        level: "quick", "default" or "full". A higher level has more samples and dtypes.
        seed: The seed of the values in the samples' tensors.
        fuzz: How many examples Hypothesis draws in each "fuzz" case. The default depends on the level.
        known: Paths of your own known-issues files. They are read in addition to the shipped ones.

    Raises:
        UsageError: A name is unknown, or the selectors match no case.

    Example:
        >>> for result in opdb.run("foreach.neg", "forward", devices="cpu", dtypes="float32", level="quick"):
        ...     print(result.case.id, result.outcome)
        njt::foreach.neg::forward[cpu-float32] passed
    """
    settings = Settings(level, seed, fuzz, backend_of(ops, backend), tuple(names(samples)))
    issues = known_issues.load(known)
    cases = select_cases(settings, ops=names(ops), checks=names(checks), devices=names(devices), dtypes=names(dtypes))
    return [run_case(case, settings, issues) for case in cases]
