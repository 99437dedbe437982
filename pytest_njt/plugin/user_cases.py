"""Gives the tests that use `opdb.cases` their parameters, ids and known-issue markers. Idle until opdb is imported."""

import sys
from typing import Any

import pytest

from pytest_njt.plugin import options

_ARGUMENT = "case"
_FATAL = {"crash", "timeout"}
_NOT_EXCUSED = (
    "PyTorch has known issues on this sample. They excuse a test only with opdb.cases(...).xfail_pytorch_bugs():"
)


def _is_case(value: object) -> bool:
    module = sys.modules.get("opdb.parametrize")
    return module is not None and isinstance(value, module.SampleCase)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    module = sys.modules.get("opdb.parametrize")
    cases = None if module is None else getattr(metafunc.function, module.ATTRIBUTE, None)
    if cases is not None:
        if _ARGUMENT not in metafunc.fixturenames:
            name = metafunc.function.__name__
            pytest.fail(f"{name} is decorated with opdb.cases, so it needs an argument named {_ARGUMENT!r}", False)
        metafunc.parametrize(_ARGUMENT, cases)


def pytest_make_parametrize_id(val: Any) -> str | None:
    return val.id if _is_case(val) else None


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if "opdb.parametrize" not in sys.modules:
        return
    from opdb import known
    from opdb.runtime.errors import UsageError

    parameters = ((item, getattr(getattr(item, "callspec", None), "params", {})) for item in items)
    found = [(item, value) for item, values in parameters for value in values.values() if _is_case(value)]
    if not found:
        return
    try:
        issues = known.load(options.known_files(config))
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None
    for item, case in found:
        rules = case.known_issues(issues)
        if excusing := [rule for rule in rules if case.xfails_pytorch_bugs or not rule.issue.shipped]:
            fatal = [rule for rule in excusing if not _FATAL.isdisjoint(rule.selector.kinds)]
            issue = (fatal or excusing)[0].issue
            # Not strict: an entry selects samples that may fail, and the test may not ask what makes them.
            item.add_marker(pytest.mark.xfail(reason=f"{issue.id}: {issue.title}", run=not fatal, strict=False))
        elif rules:  # pytest shows a section only if the test fails
            lines = dict.fromkeys(f"{rule.issue.id}: {rule.issue.title}" for rule in rules)
            item.add_report_section("setup", "njt", "\n".join([_NOT_EXCUSED, *lines]))
