"""`--njt-watch`: each of the user's tests runs under a watch, and fails if it made a wrong call."""

from collections.abc import Generator
from typing import Any

import pytest
import torch

import opdb
from opdb import known
from pytest_njt.plugin.item import CaseItem
from pytest_njt.plugin.options import Options, ops_requested
from pytest_njt.reporting import watched as reporting
from pytest_njt.reporting.html import write_html
from pytest_njt.reporting.report import ReportError, check_writable, write_report

_WATCH = pytest.StashKey[opdb.watch]()
_WATCHED = pytest.StashKey[opdb.Watched]()
_BLAMED = pytest.StashKey[int]()  # how many of its findings an earlier phase has failed for


class WatchedTests:
    def __init__(self, config: pytest.Config, options: Options) -> None:
        self.records: list[reporting.WatchRecord] = []
        self._config, self._options = config, options
        self._errors: list[str] = []
        try:
            self._known = known.load(options.known)
            for path in filter(None, (options.report, options.html, options.scripts and options.scripts / "script.py")):
                check_writable(path)
        except (opdb.UsageError, ReportError) as error:
            raise pytest.UsageError(str(error)) from None

    def _phase(self, item: pytest.Item) -> Generator[None, Any, Any]:
        """A test's fixtures make calls too."""
        __tracebackhide__ = True
        if isinstance(item, CaseItem):
            return (yield)
        check_all = self._config.getoption("njt_watch_all")
        if _WATCH not in item.stash:
            item.stash[_WATCH] = opdb.watch(check_all=check_all, known=self._known, scripts=self._options.scripts)
        with item.stash[_WATCH] as watched:
            item.stash[_WATCHED] = watched
            return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, Any, Any]:
        return (yield from self._phase(item))

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Any, Any]:
        return (yield from self._phase(item))

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, Any, Any]:
        return (yield from self._phase(item))

    # Innermost, so that an xfail marker sees the failure.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        if (watched := item.stash.get(_WATCHED, None)) is None or (call.when == "setup" and call.excinfo is None):
            return (yield)
        record = reporting.watch_record(watched, ["pytest", "--njt-watch", item.nodeid])
        new = record["found"][item.stash.get(_BLAMED, 0) : len(watched.findings)]
        item.stash[_BLAMED], text = len(watched.findings), "\n".join(map(reporting.described, new))
        is_own_failure = call.excinfo is not None and not call.excinfo.errisinstance(pytest.skip.Exception)
        if new and not is_own_failure:
            try:
                pytest.fail(text, pytrace=False)
            except pytest.fail.Exception:
                call.excinfo = pytest.ExceptionInfo.from_current()
        report = yield
        if new and is_own_failure:
            report.sections.append(("njt watch", text))
        if call.when == "teardown":
            report.njt_watch = record  # type: ignore[attr-defined]
            del item.stash[_WATCHED], item.stash[_WATCH], item.stash[_BLAMED]
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not hasattr(self._config, "workerinput") and (record := report.__dict__.pop("njt_watch", None)):
            self.records.append(record)

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if hasattr(self._config, "workerinput"):
            return
        code = reporting.exit_code([record | {"found": []} for record in self.records])  # a finding fails its test
        # With the watch switched on in the ini file, or beside op cases, a test needn't make a call to compare.
        is_the_purpose = not ops_requested(self._config) and not self._config.getini("njt_watch")
        if self.records and (code == reporting.OWN_FAULT or is_the_purpose):
            session.exitstatus = session.exitstatus or code
        if ops_requested(self._config):  # whose report takes these records too
            return
        is_partial = bool(session.shouldfail or session.shouldstop) or exitstatus == pytest.ExitCode.INTERRUPTED
        for path, write in ((self._options.report, write_report), (self._options.html, write_html)):
            try:
                if path is not None and exitstatus != pytest.ExitCode.USAGE_ERROR:
                    write(path, reporting.report_of(self.records, str(torch.__version__), partial=is_partial))
            except ReportError as error:
                self._errors.append(f"ERROR: {error}")
                session.exitstatus = session.exitstatus or pytest.ExitCode.INTERNAL_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.records or self._errors:
            terminalreporter.section(f"njt watch: torch {torch.__version__}")
            for line in (*reporting.summary(self.records, "--njt-watch-all"), *self._errors):
                terminalreporter.line(line)
