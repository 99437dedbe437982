"""One case as a pytest item: its result becomes a pass, a skip, an xfail or a failure."""

import dataclasses
import math
import sys
import threading
import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import pytest

from opdb.engine.runner import prepare, run_case
from opdb.model.results import Case
from opdb.runtime.errors import UsageError
from pytest_njt.plugin import terminal
from pytest_njt.plugin.isolation.supervisor import Outcome, Supervisor, broken_result
from pytest_njt.plugin.plan import Plan
from pytest_njt.reporting.report import case_record

_ONE_AT_A_TIME = threading.Lock()  # builds run side by side


class CaseItem(pytest.Item):
    def __init__(self, *, case: Case, plan: Plan, supervisor: Supervisor, **keywords: Any) -> None:
        super().__init__(name=case.id.rpartition("::")[2], nodeid=case.id, **keywords)
        self.case = case
        self._plan = plan
        self._supervisor = supervisor
        self.time_limit = math.inf  # in seconds for the whole case, where pytest-timeout sets one
        # A case has no fixtures, but many hooks take every item for a test function and read these.
        self.fixturenames: list[str] = []
        self.funcargs: dict[str, object] = {}
        self._attachments: dict[str, Any] = {}
        self._failure: BaseException | None = None
        self.extra_keyword_matches.add(case.id)

    @property
    def ihook(self) -> Any:
        # A case is in no folder. Unless the user's tests run too, every conftest.py was loaded for its sake.
        return super().ihook if self._plan.options.paths else self.config.hook

    def _run(self) -> Outcome:
        capture: Any = self.config.pluginmanager.get_plugin("capturemanager")

        def tell(line: str) -> None:
            """On the real stderr, which is all that an xdist worker has of the terminal."""
            with _ONE_AT_A_TIME, capture.global_and_fixture_disabled() if capture else nullcontext():
                print(line, file=sys.stderr, flush=True)

        try:
            prepare(self.case, self._plan.settings, tell)
        except UsageError as error:
            self.session.shouldfail = str(error).partition("\n")[0]  # the other cases would only repeat it
            return Outcome(broken_result(self.case, "nothing-compared", str(error)))
        return self._supervisor.run(self.case, self.time_limit)

    def runtest(self) -> None:
        if self._failure is not None:  # a plugin is trying again, but a race that showed once is a finding
            raise self._failure
        outcome = self._run()
        result = outcome.result
        record = case_record(result)
        self._attachments = {"njt_record": record}
        if result.skipped is not None:
            pytest.skip(result.skipped)
        if result.outcome == "failed":
            if self.config.getoption("usepdb", False):
                self._fail_in_this_process(outcome)
            pytest.fail(terminal.failure(record, self._plan, self.config.getoption("verbose", 0)), pytrace=False)
        if result.outcome == "xfailed":
            pytest.xfail(terminal.xfail_reason(record, self._plan))

    def complete_report(self, report: pytest.TestReport, call: pytest.CallInfo[None]) -> None:
        """Puts the case's record on pytest's report of the call, and keeps a failure for any further attempt."""
        report.__dict__.update(self._attachments)  # xdist carries a report's attributes to the controller
        if report.failed and call.excinfo is not None:
            self._failure = call.excinfo.value
        else:
            self._attachments = {}

    def _fail_in_this_process(self, outcome: Outcome) -> None:
        """Raises from the frames that hold the tensors, for the debugger. What ended the child is not run here."""
        fatal = {(finding.kind, finding.message) for finding in outcome.fatal.values()}
        settings = dataclasses.replace(self._plan.settings, debug=True)
        for finding in outcome.result.new_findings:
            if finding.kind in ("crash", "timeout") or (finding.kind, finding.message) in fatal:
                continue
            case = dataclasses.replace(self.case, check=finding.check or self.case.check)
            if finding.sample:
                settings = dataclasses.replace(settings, samples=(finding.sample,))
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                run_case(case, settings, self._plan.known, fatal=outcome.fatal)
            return

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, pytest.xfail.Exception):  # thousands of tracebacks that nobody reads
            return str(excinfo.value)
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        # Not the end of the id: pytest -v would then print the op's dot as "::".
        return self.path / "njt", 0, f"{self.case.op} {self.name}"
