"""`pytest-njt list`: prints a table of the ops, an op's samples, or the known issues."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from opdb import known
from opdb.engine import registry, selection
from opdb.known import values
from opdb.known.markdown import render_markdown
from opdb.known.model import Selector
from opdb.model.results import Settings
from opdb.runtime.dtypes import dtype_name
from opdb.runtime.errors import UsageError


def listing(arguments: argparse.Namespace) -> str:
    if arguments.markdown and arguments.what != "known":
        raise UsageError("--markdown goes with `list known`")
    for module in arguments.modules:
        import_module(module)
    settings = Settings(level=arguments.level, backend=arguments.backend)
    globs = [glob for each in arguments.ops for glob in each.split(",")]
    if arguments.what == "samples":
        return _samples(globs, arguments, settings)
    return _known(globs, arguments, settings) if arguments.what == "known" else _ops(globs, settings)


def import_module(name: str) -> None:
    sys.path.append(os.getcwd())  # an installed script, unlike `python -m`, doesn't look there
    try:
        importlib.import_module(name)
    except ImportError as error:
        raise UsageError(f"can't import {name!r}: {error}") from None


def _checks_by_op(globs: list[str], settings: Settings) -> dict[str, dict[str, None]]:
    checks: dict[str, dict[str, None]] = {}
    for case in selection.select_cases(settings, ops=globs):
        checks.setdefault(case.op, {})[case.check] = None
    return checks


def _ops(globs: list[str], settings: Settings) -> str:
    checks = _checks_by_op(globs, settings)
    ops = [op for op in registry.ops(settings.backend) if op.name in checks]
    return _table(
        ("op", "variants", "checks"), [(op.name, " ".join(op.variants), " ".join(checks[op.name])) for op in ops]
    )


def _samples(globs: list[str], arguments: argparse.Namespace, settings: Settings) -> str:
    cases = selection.select_cases(
        settings,
        ops=globs,
        checks=[arguments.check],
        devices=[arguments.device or "cpu"],
        dtypes=[arguments.dtype or "float32"],
    )
    rows = [
        (case.op, sample.name, " ".join(sorted(sample.tags)))
        for case in cases
        for sample in selection.samples_of(case, settings)
    ]
    return _table(("op", "sample", "tags"), rows)


def _known(globs: list[str], arguments: argparse.Namespace, settings: Settings) -> str:
    issues = known.load(arguments.known).issues
    ops = _checks_by_op(globs, settings) if globs else None
    dtype = arguments.dtype and dtype_name(arguments.dtype)
    device = arguments.device and values.device(arguments.device.partition(":")[0])

    def applies(selector: Selector) -> bool:
        is_in_dtype = not dtype or not selector.dtypes or dtype in selector.dtypes
        is_on_device = not device or not selector.devices or device in selector.devices
        return is_in_dtype and is_on_device and (ops is None or any(map(selector.selects_op, ops)))

    issues = tuple(issue for issue in issues if any(map(applies, issue.selectors)))
    if arguments.markdown:
        return render_markdown(issues).removesuffix("\n")
    return _table(("id", "type", "title"), [(issue.id, issue.type, described(issue)) for issue in issues])


def described(issue: known.KnownIssue) -> str:
    remark = f"the same bug as {issue.duplicate_of}" if issue.duplicate_of else issue.effect
    return " ".join(issue.title.split()) + (f" ({remark})" if remark else "")


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows))
