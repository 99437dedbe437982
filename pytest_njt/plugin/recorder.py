"""Gathers every case's record, and at the end writes the reports and the summary. Under xdist, on the controller."""

import os
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import pytest
import torch

from opdb.model.results import CaseResult
from opdb.runtime.emulation import is_emulated
from opdb.runtime.errors import UsageError
from opdb.runtime.interrupts import uninterrupted
from pytest_njt.plugin import terminal
from pytest_njt.plugin.collection import Collection, take_census
from pytest_njt.plugin.isolation.supervisor import broken_result
from pytest_njt.plugin.plan import Plan, shown_path
from pytest_njt.reporting import context, watched
from pytest_njt.reporting.records import CaseRecord, Json, Report
from pytest_njt.reporting.report import (
    ReportError,
    build_report,
    case_record,
    check_writable,
    is_all_skipped,
    result_from_record,
    write_report,
)
from pytest_njt.reporting.unmet import UnmetBugs


class Recorder:
    def __init__(self, config: pytest.Config, plan: Plan, collection: Collection) -> None:
        self._config = config
        self._plan = plan
        self._collection = collection
        self._records: dict[str, CaseRecord] = {}
        self._notes: list[terminal.Line] = []
        options = plan.options
        self._unmet = UnmetBugs(plan.known, plan.settings.backend) if options.report or options.html else None
        scripts = options.scripts and options.scripts / "script.py"
        outputs = {"report": options.report, "html": options.html, "update-known": options.update_known}
        taken = {os.path.realpath(path): "known" for path in options.known if path != options.update_known}
        for name, path in (outputs | {"scripts": scripts}).items():
            if path is None:
                continue
            try:
                check_writable(path)
            except ReportError as error:
                raise pytest.UsageError(f"--njt-{name}: {error}") from None
            if (other := taken.setdefault(os.path.realpath(path), name)) != name and str(path) != os.devnull:
                raise pytest.UsageError(f"--njt-{name} would overwrite {path}, the file of --njt-{other}")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # Taken off the report, which pytest keeps until the end.
        record = report.__dict__.pop("njt_record", None)
        if record is not None:
            self._records[report.nodeid] = self._unmet.added_to(record) if self._unmet else record
        elif not report.passed and report.when != "teardown" and (case := self._plan.cases.get(report.nodeid)):
            # The case never ran: another plugin skipped it or failed it, or its xdist worker was killed.
            if report.skipped:
                reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
                result = CaseResult(case, skipped=reason.removeprefix("Skipped: "))
            else:
                kind = "unexpected-error" if report.when in ("setup", "call") else "crash"
                result = broken_result(case, kind, report.longreprtext)
            self._records[report.nodeid] = case_record(result)

    # First, because after Ctrl-C xdist takes its time over the workers.
    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if exitstatus == pytest.ExitCode.USAGE_ERROR:
            return  # an earlier run's reports stay
        census = self._collection.census
        if exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and census and census["cases"] > census["in_shard"] == 0:
            session.exitstatus = pytest.ExitCode.OK  # more shards than cases is no reason to fail a CI job
        report = self._report()
        if (watch := self._config.pluginmanager.get_plugin("njt-watch")) is not None:
            report = watched.added_to(report, watch.records)
        options = self._plan.options
        is_one_of_several = options.shard is not None and options.shard[1] > 1
        if exitstatus == pytest.ExitCode.OK and not is_one_of_several and is_all_skipped(list(self._records.values())):
            self._notes.append(("Every case was skipped, so no op was tested: exit code 5", "red"))
            session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED
        writers: list[tuple[Path | None, Callable[[Path, Report], Iterator[str]]]] = [
            (options.report, self._write_json),
            (options.html, self._write_html),
            (options.update_known, self._update_known),
            (options.scripts, self._write_scripts),
        ]
        for path, write in writers:
            try:
                if path is not None:
                    with nullcontext() if write == self._write_scripts else uninterrupted():  # scripts take minutes
                        self._notes += [(note, None) for note in write(path, report)]
            except KeyboardInterrupt:  # other plugins have yet to write their files and to end their processes
                self._notes.append((f"Interrupted while writing {path}", "yellow"))
                session.exitstatus = pytest.ExitCode.INTERRUPTED
            except (ReportError, UsageError, OSError) as error:  # the other files are still worth writing
                self._notes.append((f"ERROR: {error}", "red"))
                session.exitstatus = session.exitstatus or pytest.ExitCode.INTERNAL_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        lines: list[terminal.Line] = []
        if self._records:
            lines += terminal.summary(list(self._records.values()), self._plan, self._config.getoption("verbose", 0))
        lines += self._notes
        if lines:
            terminalreporter.section(f"njt summary: torch {torch.__version__}, seed {self._plan.settings.seed}")
        for text, colour in lines:
            terminalreporter.line(text, **({colour: True} if colour else {}))

    def _report(self) -> Report:
        options, settings = self._plan.options, self._plan.settings
        census = self._collection.census
        partial = census is None or len(self._records) < census["in_shard"]
        census = census or take_census(self._plan.cases, 0)
        selectors = ("ids", "ops", "checks", "devices", "dtypes", "samples")
        selection: Json = {name: sorted(getattr(options, name)) for name in selectors}
        selection |= {"tags": sorted(options.tags)} if options.tags else {}
        selection |= {"emulated": True} if is_emulated("cuda") else {}  # so no merge mixes it with a GPU's shards
        return build_report(
            self._records.values(),
            torch_version=torch.__version__,
            seed=settings.seed,
            level=settings.level,
            backend=settings.backend,
            shard=options.shard,
            selection=selection | {"fuzz": settings.fuzz, "cases": census["cases"], "digest": census["digest"]},
            partial=partial,
            titles=self._plan.titles,
            rerun_args=self._plan.rerun_args,
            issues=context.issue_records(self._plan.known, self._plan.titles),
            spellings=context.spellings(),
            known_digest=self._plan.known.digest,
        )

    def _write_json(self, path: Path, report: Report) -> Iterator[str]:
        write_report(path, report)
        yield f"{'Partial report' if report['partial'] else 'Report'}: {self._shown(path)}"

    def _write_html(self, path: Path, report: Report) -> Iterator[str]:
        from pytest_njt.reporting.html import write_html

        write_html(path, report)
        yield f"{'Partial HTML report' if report['partial'] else 'HTML report'}: {self._shown(path)}"

    def _update_known(self, path: Path, report: Report) -> Iterator[str]:
        from pytest_njt.reporting.drafts import update_known

        yield from update_known(path, _sample_results(report), self._plan.settings.backend, seed=report["seed"])

    def _write_scripts(self, path: Path, report: Report) -> Iterator[str]:
        from opdb.scripts import write_scripts

        failed = [result for result in _sample_results(report) if result.new_findings]
        count = sum(len(write_scripts(path, result, self._plan.settings, self._plan.known)) for result in failed)
        yield f"Scripts: {count} in {self._shown(path)}"

    def _shown(self, path: Path) -> str:
        return shown_path(path, self._config.invocation_params.dir)


def _sample_results(report: Report) -> list[CaseResult]:
    """Without the cases that broke as a whole: they have no sample to write an entry or a script for."""
    records = [
        record for record in report["cases"] if all(each["sample"] or each.get("aspect") for each in record["findings"])
    ]
    return [result_from_record(record) for record in records if record["check"] != watched.CHECK]
