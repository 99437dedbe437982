"""Turns a user's selection of ops, checks, devices and dtypes into the list of cases to run."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from opdb.checks import CHECKS
from opdb.checks.base import Check
from opdb.engine import levels, planning, registry
from opdb.engine.levels import LEVELS
from opdb.model.op import Op
from opdb.model.results import Case, Settings
from opdb.model.sample import Sample
from opdb.model.tags import alternatives, has_tags
from opdb.runtime import devices as device_types
from opdb.runtime.dtypes import DTYPES, dtype_name
from opdb.runtime.errors import UsageError, unknown_name

_NEIGHBOURS = 16  # so many consecutive ops all run one check and dtype before they go on to the next
_USUAL_SAMPLES = 10  # the number of samples that `Schedule.seconds` is the cost of


def _ops(globs: Iterable[str], backend: str | None) -> list[Op]:
    everything = registry.ops(backend)
    globs = list(globs)
    for glob in globs:
        if not any(fnmatchcase(op.name, glob) for op in everything):
            what = "op" if backend is None else f"op of backend {backend!r}:"
            raise unknown_name(what, glob, (op.name for op in everything))
    return [op for op in everything if not globs or any(fnmatchcase(op.name, glob) for glob in globs)]


def _checks(names: Sequence[str]) -> list[Check]:
    for name in names:
        if name not in CHECKS:
            raise unknown_name("check", name, CHECKS)
    return [check for name, check in CHECKS.items() if not names or name in names]


def _devices(names: Sequence[str]) -> list[str]:
    names = list(dict.fromkeys(name.lower() for name in names))
    if names == ["cpu"]:
        return names
    present = device_types.available()
    for name in names:
        kind, colon, index = name.partition(":")
        if kind not in present:
            raise UsageError(f"device {name!r} is not present: {unknown_name('device', name, present)}")
        if colon and not (kind != "cpu" and index.isdecimal() and int(index) < device_types.count(kind)):
            raise UsageError(f"device {name!r} is not present; did you mean {kind!r}?")
    return names or present


def _with_lead_dtype_for(op: Op, device: str) -> Op:
    """Return `op` with the dtype that gets the most samples on `device`.

    PyTorch's attention uses float16 on a GPU, because flash takes no float32.
    """
    dtype = op.coverage.accelerator_dtype
    return op.having(lead_dtype=dtype) if dtype is not None and device != "cpu" and op.is_pytorchs else op


def _dtypes(op: Op, check: Check, asked: Sequence[str], level: str) -> list[str]:
    possible = [dtype for dtype in check.dtypes if op.dtypes is None or dtype in op.dtypes]
    return [dtype for dtype in possible if dtype in asked] if asked else levels.dtypes(op, check, level, possible)


def _runs(check: Check, op: Op, settings: Settings, *, asked_for: bool) -> bool:
    """Whether the op has cases of this check. One that the user `asked_for` runs even if the level leaves it out."""
    if check.draws and (settings.selects_samples or not levels.fuzz_examples(settings)):
        return False
    return check.suits(op) and (asked_for or levels.has_case(op, check, settings.level))


def select_cases(
    settings: Settings = Settings(),
    *,
    ops: Sequence[str] = (),
    checks: Sequence[str] = (),
    devices: Sequence[str] = (),
    dtypes: Sequence[str] = (),
) -> list[Case]:
    """Return the selected cases, in the order in which they run. An empty selector selects all that the level runs."""
    if settings.level not in LEVELS:
        raise unknown_name("level", settings.level, LEVELS)
    chosen_ops, chosen_checks = _ops(ops, settings.backend), _checks(checks)
    chosen_devices, chosen_dtypes = _devices(devices), [dtype_name(dtype) for dtype in dtypes]
    cases = [
        Case(op.name, check.name, device, dtype)
        for op in chosen_ops
        for check in chosen_checks
        if _runs(check, op, settings, asked_for=bool(checks))
        for device in chosen_devices
        if op.devices is None or device_types.type_of(device) in op.devices
        for dtype in _dtypes(_with_lead_dtype_for(op, device), check.on(device), chosen_dtypes, settings.level)
    ]
    if not cases:
        asked = {"op": ops, "check": checks, "device": devices, "dtype": dtypes}
        words = ", ".join(f"{what} {' or '.join(names)}" for what, names in asked.items() if names)
        raise UsageError(f"the selection matches no case: nothing has {words or 'a check to run'}")
    cases = _in_running_order(cases, chosen_ops)
    return with_samples(cases, settings) if settings.selects_samples else cases


def _in_running_order(cases: list[Case], ops: list[Op]) -> list[Case]:
    """Sort the cases so that neighbouring ops, which share samples, run a check while its operands are still cached."""
    group = {op.name: index // _NEIGHBOURS for index, op in enumerate(ops)}
    checks, dtypes = list(CHECKS), list(DTYPES)
    return sorted(cases, key=lambda c: (group[c.op], checks.index(c.check), c.device != "cpu", dtypes.index(c.dtype)))


def with_samples(cases: list[Case], settings: Settings) -> list[Case]:
    """Return the cases that have one of the samples that `settings` select. Raise for a selector that matches none."""
    found = {case: samples_of(case, replace(settings, tags=())) for case in cases}
    names = {sample.name for samples in found.values() for sample in samples}
    for pattern in settings.samples:
        if not any(name == pattern or fnmatchcase(name, pattern) for name in names):
            listed = samples_of(cases[0], Settings(settings.level, backend=settings.backend))
            raise unknown_name("sample", pattern, (sample.name for sample in listed))
    if settings.tags:
        tags = {tag for samples in found.values() for sample in samples for tag in sample.tags}
        for tag in (each for either in settings.tags for each in alternatives(either) if each not in tags):
            raise unknown_name("tag", tag, tags)
        found = {case: [each for each in own if has_tags(each.tags, settings.tags)] for case, own in found.items()}
        if not any(found.values()):
            raise UsageError(f"no sample has all of the tags {', '.join(settings.tags)}")
    return [case for case in cases if found[case]]


def op_and_check(case: Case, settings: Settings) -> tuple[Op, Check]:
    """Return the case's op and check, as they run on its device."""
    op = registry.get(case.op, settings.backend)
    return _with_lead_dtype_for(op, case.device), CHECKS[case.check].on(case.device)


def samples_of(case: Case, settings: Settings = Settings()) -> list[Sample]:
    """Return the samples that a case runs. A `fuzz` case has none in advance, since it draws them."""
    if CHECKS[case.check].draws:
        return []
    op, check = op_and_check(case, settings)
    return planning.planned(op, check, case.dtype, settings)


def estimated_seconds(case: Case, settings: Settings = Settings()) -> float:
    """Return a rough cost of the case. It depends only on the database, so that every machine splits shards alike."""
    op, check = op_and_check(case, settings)
    families = len(planning.families_for(op, check))
    if check.draws or check.invalid:
        units = 1.0
    elif check.traces:  # a few traces for each family, which are shorter without jagged tensors
        units = (0.5 if op.coverage.light else 1 + families) / (2 if op.routed else 1)
    elif check.name in levels.STEPS:
        units = 0.5 if op.shares_its_kernel else families * (1 if op.coverage.light or op.routed else 4)
    else:
        units = planning.rough_count(op, check, case.dtype, settings.level) / _USUAL_SAMPLES
    return op.coverage.costs.get(check.name, 1) * levels.schedule(check).seconds * units
