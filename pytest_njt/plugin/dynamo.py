"""Strict Dynamo for users' own tests. torch is imported only when a test needs it.

The op cases are not `pytest.Function` items, and get their settings from the engine, so these hooks pass them by.
"""

import functools
import inspect
import os
import re
import shlex
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import Any

import pytest

from pytest_njt.plugin import options

ENVIRONMENT_VARIABLE = "PYTORCH_TEST_WITH_DYNAMO"
_MARKERS = (
    "dynamo_strict(fullgraph=False): reset Dynamo around the test and raise its errors; under --njt-dynamo,"
    " fullgraph=True also refuses graph breaks",
    "xfail_if_dynamo(reason): under --njt-dynamo the test must fail",
    "skip_if_dynamo(reason): under --njt-dynamo the test is skipped",
)


def pytest_addoption(parser: pytest.Parser) -> None:
    text = f"run the bodies of your own tests under Dynamo, as {ENVIRONMENT_VARIABLE}=1 does"
    parser.getgroup("njt").addoption("--njt-dynamo", action="store_true", help=text)
    parser.addini("njt_dynamo", text, type="bool", default=False)


def pytest_configure(config: pytest.Config) -> None:
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)


def _mode_is_on(config: pytest.Config) -> bool:
    return config.getoption("njt_dynamo") or config.getini("njt_dynamo") or os.environ.get(ENVIRONMENT_VARIABLE) == "1"


@pytest.hookimpl(tryfirst=True)  # before -m, which can then select by the added markers
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if not _mode_is_on(config):
        return
    tests = [item for item in items if isinstance(item, pytest.Function)]
    _mark_from_known_files(config, tests)
    for test in tests:
        if marker := test.get_closest_marker("skip_if_dynamo"):
            test.add_marker(pytest.mark.skip(reason=_reason(marker)))
        if marker := test.get_closest_marker("xfail_if_dynamo"):
            test.add_marker(pytest.mark.xfail(reason=_reason(marker), strict=True))


def _reason(marker: pytest.Mark) -> str:
    reason = marker.kwargs.get("reason", marker.args[0] if marker.args else "no reason given")
    return f"under Dynamo: {reason}"


def _mark_from_known_files(config: pytest.Config, tests: list[pytest.Function]) -> None:
    if not (files := options.known_files(config)):
        return
    from opdb.known import load
    from opdb.runtime.errors import UsageError

    try:
        entries = load(files).dynamo
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None
    for entry in entries:
        pattern = re.compile("|".join(map(_id_pattern, entry.tests)))
        for test in tests:
            if pattern.fullmatch(test.nodeid):
                test.add_marker(getattr(pytest.mark, f"{entry.action}_if_dynamo")(entry.reason))


def _id_pattern(glob: str) -> str:
    """Brackets are part of test ids, so only * and ? are special. An id takes in all that is under it."""
    path, separator, rest = glob.partition("::")
    glob = path.replace("\\", "/").removeprefix("./").removesuffix("/") + separator + rest
    return re.escape(glob).replace(r"\*", ".*").replace(r"\?", ".") + r"(?:(?:::|\[|/).*)?"


def _is_compiled(test: pytest.Function) -> bool:
    if os.environ.get(ENVIRONMENT_VARIABLE) == "1" and test.cls is not None:
        # PyTorch's own test classes read the variable too, and compile themselves.
        return not any(base.__module__.startswith("torch.testing.") for base in inspect.getmro(test.cls))
    return _mode_is_on(test.config)


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    strict = item.get_closest_marker("dynamo_strict")
    if not isinstance(item, pytest.Function) or not (strict or _is_compiled(item)):
        return (yield)
    if strict and (strict.args or strict.kwargs.keys() - {"fullgraph"}):
        pytest.fail("dynamo_strict takes only the keyword fullgraph", pytrace=False)
    from opdb.runtime.strict_dynamo import strict_dynamo

    with strict_dynamo(suppress_errors=not strict):
        if not _is_compiled(item):
            return (yield)
        with _compiled_body(item, fullgraph=bool(strict and strict.kwargs.get("fullgraph"))):
            return (yield)


@contextmanager
def _compiled_body(test: pytest.Function, *, fullgraph: bool) -> Iterator[None]:
    # For a Hypothesis test the body is the inner one; the outer is Hypothesis's engine.
    owner, name = (test.obj.hypothesis, "inner_test") if hasattr(test.obj, "hypothesis") else (test, "obj")
    body = getattr(owner, name)
    if inspect.iscoroutinefunction(body):
        pytest.skip("under Dynamo: async test bodies can't be compiled")
    setattr(owner, name, _compile(body, fullgraph))
    try:
        yield
    finally:
        setattr(owner, name, body)


@functools.cache
def _spare_pytest() -> None:
    """Dynamo trips over the code that explains a failed assert, and its error would take the assert's place."""
    from opdb.runtime.torch_private import never_compile

    never_compile("_pytest")


def _compile(body: Callable[..., Any], fullgraph: bool) -> Callable[..., Any]:
    import torch

    _spare_pytest()
    compiled = torch.compile(body, backend="eager", fullgraph=fullgraph)

    @functools.wraps(body)  # keeps the marks that unittest's decorators left on it
    def run(*args: object, **kwargs: object) -> Any:
        __tracebackhide__ = True
        return compiled(*args, **kwargs)

    return run


@pytest.hookimpl(wrapper=True, tryfirst=True)  # outermost, to see a strict xfail that passed as the failure it is
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if not (report.failed and isinstance(item, pytest.Function)):
        return report
    if _mode_is_on(item.config) or item.get_closest_marker("dynamo_strict"):
        if hasattr(report.longrepr, "addsection"):
            report.longrepr.addsection("to reproduce", _command(item))  # type: ignore[union-attr]
        else:
            report.longrepr = f"{report.longrepr}\nto reproduce: {_command(item)}"
    return report


def _command(test: pytest.Function) -> str:
    config = test.config
    path = os.path.relpath(test.path, config.invocation_params.dir)
    words = ["pytest", f"{path}::{test.nodeid.partition('::')[2]}"]
    if os.environ.get(ENVIRONMENT_VARIABLE) == "1":
        words.insert(0, f"{ENVIRONMENT_VARIABLE}=1")
    if _mode_is_on(config):
        words.append("--njt-dynamo")
        words += [word for file in config.getoption("njt_known") or () for word in ("--njt-known", file)]
    words += [word for plugin in config.getoption("plugins") for word in ("-p", plugin)]
    return shlex.join(words)
