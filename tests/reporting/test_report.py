"""The JSON report."""

import json
import os
import re
import shlex
from pathlib import Path

import pytest
from report_samples import finding, report, result

from pytest_njt.reporting.report import (
    ReportError,
    case_record,
    check_writable,
    group_by_cause,
    read_report,
    rerun_command,
    result_from_record,
    write_report,
)

STORED = Path(__file__).parents[1] / "data" / "report-format-1.json"


def test_a_stored_format_1_report_opens_whole():
    stored = read_report(STORED)
    assert stored == json.loads(STORED.read_text())
    results = [result_from_record(record) for record in stored["cases"]]
    assert [each.outcome for each in results] == ["failed", "passed", "skipped", "xfailed"]
    for each, record in zip(results, stored["cases"], strict=True):
        assert case_record(each).items() >= record.items()


def test_results_survive_the_file(tmp_path):
    results = [
        result("a", finding(message="two\nlines \u2260 \ud800 \0", tags=["holes"]), stale=["x"], routes={"fast": 3}),
        result("b", skipped="torch lacks it", seconds=0.25),
    ]
    write_report(tmp_path / "new" / "r.json", report(*reversed(results)))
    assert [result_from_record(record) for record in read_report(tmp_path / "new" / "r.json")["cases"]] == results


def test_a_report_of_no_cases_is_valid(tmp_path):
    write_report(tmp_path / "r.json", report(partial=True))
    assert read_report(tmp_path / "r.json") == report(partial=True)


def test_a_write_that_fails_keeps_the_old_report(tmp_path, monkeypatch):
    write_report(tmp_path / "r.json", report(result()))

    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(ReportError, match="No space left"):
        write_report(tmp_path / "r.json", report())
    assert read_report(tmp_path / "r.json") == report(result())
    assert os.listdir(tmp_path) == ["r.json"]


def test_unwritable_paths_are_refused_and_checking_leaves_nothing(tmp_path):
    (tmp_path / "file").touch()
    check_writable(tmp_path / "new" / "r.json")
    with pytest.raises(ReportError, match="it is a folder"):
        check_writable(tmp_path)
    with pytest.raises(ReportError, match="file is not a folder"):
        check_writable(tmp_path / "file" / "r.json")
    assert os.listdir(tmp_path) == ["file"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-20], "not valid JSON"),
        (lambda text: "[]", "not a pytest-njt report"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "has format 2"),
        (lambda text: text.replace('"findings"', '"other"'), "cases[0].findings: Field required"),
        (lambda text: text.replace('"kind"', '"other"'), "cases[0].findings[0].kind: Field required"),
        (lambda text: text.replace('"shard": [1, 2]', '"shard": [3, 2]'), "shard: [3, 2] is not a shard"),
        (lambda text: text.replace('"outcome": "failed"', '"outcome": "red"'), "outcome: Input should be 'passed'"),
        (lambda text: text.replace("0.02", "NaN"), "cases[0].seconds: Input should be"),
        (lambda text: text.replace("0.02", "-1"), "seconds: Input should be greater than or equal to 0 (found -1)"),
        (lambda text: text.replace("0.02", "1e999"), "(found inf)"),
        (lambda text: text.replace("0.02", "9" * 400), "999...999"),
        (lambda text: text.replace('"passed": 9', '"passed": -9'), "samples.passed: Input should be greater"),
        (
            lambda text: text.replace('["holes"]', "[[]]"),
            "cases[3].findings[0].tags[0]: Input should be a valid string",
        ),
        (lambda text: text.replace('"known": null', '"known": null, "got": NaN'), "got: nan is not a finite number"),
        (lambda text: text.replace("neg::path", "neg::forward"), "cases[1]: has the same id as cases[0]"),
        (
            lambda text: text.replace('"0f1e2d3c"', "[" * 31 + "]" * 31),
            "selection.digest[0]: is nested more than 32 deep",
        ),
        (lambda text: text.replace('"passed": 9', '"passed": true'), "samples.passed: Input should be a valid integer"),
        (lambda text: text.replace('"known": null', '"known": null, "near": [["a", 1]]'), "near[0][1]: Input should"),
        (lambda text: "[" * 200_000, "is nested more than 32 deep"),
    ],
)
def test_a_damaged_report_is_refused(tmp_path, damage, message):
    (tmp_path / "r.json").write_text(damage(STORED.read_text()))
    with pytest.raises(ReportError, match=rf"r\.json.*{re.escape(message)}") as caught:
        read_report(tmp_path / "r.json")
    assert len(str(caught.value)) < len(str(tmp_path)) + 200


def test_a_report_may_leave_out_the_keys_that_hold_nothing(tmp_path):
    whole = report(result("a", finding()))
    write_report(tmp_path / "r.json", whole)
    bare = json.loads((tmp_path / "r.json").read_text())
    for key in ("level", "backend", "shard", "partial", "selection", "rerun_args", "titles"):
        del bare[key]
    for key in ("stale", "fixed", "routes", "skipped"):
        del bare["cases"][0][key]
    for key in ("check", "tags", "known"):
        del bare["cases"][0]["findings"][0][key]
    (tmp_path / "r.json").write_text(json.dumps(bare))
    assert read_report(tmp_path / "r.json") == whole


def test_the_keys_of_a_later_release_are_kept(tmp_path):
    later = json.loads(STORED.read_text())
    for record in (later, later["selection"], later["cases"][0], later["cases"][0]["findings"][0]):
        record["new"] = {"rows": [1, None]}
    (tmp_path / "r.json").write_text(json.dumps(later))
    assert read_report(tmp_path / "r.json") == later


def test_a_run_writes_its_reports_without_pydantic(njt):
    njt.conftest("import sys; assert 'pydantic' not in sys.modules; sys.modules['pydantic'] = None")
    selection = ("--njt-op=foreach.neg", "--njt-check=forward", "--njt-dtype=float32", "--njt-level=quick")
    run = njt.run(*selection, "--njt-html=r.html", subprocess=True)
    assert run.ret == 0 and len(run.cases) == 1


def test_a_report_at_the_limit_of_nesting_is_read(tmp_path):
    (tmp_path / "r.json").write_text(STORED.read_text().replace('"0f1e2d3c"', "[" * 30 + "]" * 30))
    assert len(read_report(tmp_path / "r.json")["cases"]) == 4


def test_a_huge_report_is_refused(tmp_path, monkeypatch):
    with (tmp_path / "r.json").open("wb") as file:
        file.truncate(500_000_001)  # sparse
    with pytest.raises(ReportError, match="over 500 MB"):
        read_report(tmp_path / "r.json")
    monkeypatch.setattr("pytest_njt.reporting.report.MAX_BYTES", 10**6)
    with pytest.raises(ReportError, match="over 1 MB"):
        read_report("/dev/zero")  # it has no size, and no end


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_that_windows_saved_again_is_read(tmp_path, encoding):
    (tmp_path / "r.json").write_bytes(STORED.read_text().replace("\n", "\r\n").encode(encoding))
    assert read_report(tmp_path / "r.json") == read_report(STORED)


def test_the_rerun_command_names_the_findings_check_and_is_quoted():
    record = case_record(result("jagged.sum", finding("dim=(1);$x"), check="backward"))
    command = rerun_command(record, record["findings"][0], seed=3, backend="mine", extra_args=["-p", "my plugin"])
    assert shlex.split(command) == [
        *["pytest", "--njt-ops", "--njt-op", "jagged.sum", "--njt-check", "forward", "--njt-device", "cpu"],
        *["--njt-dtype", "float32", "--njt-sample", "dim=(1);$x", "--njt-seed", "3", "--njt-backend", "mine"],
        *["-p", "my plugin"],
    ]


def test_a_known_bug_is_described_and_its_command_shows_it_failing(njt):
    run = njt.run("--njt-op=jagged.abs,jagged.sum", "--njt-check=forward", "--njt-dtype=float32", "--njt-tag=holes")
    issue = run.report["issues"]["full-reduction-counts-holes"]
    assert run.ret == 0 and run.report["issues"].keys() == run.report["titles"].keys()
    assert issue["effect"] == "silent" and "x.sum()" in issue["repro"] and "unbind" in issue["workaround"]
    assert "samples tagged reduces-across, and unused-rows" in issue["rules"][0]
    assert run.report["spellings"].keys() == {"jagged.abs", "jagged.sum"}
    assert {"absolute", "abs_"} <= set(run.report["spellings"]["jagged.abs"])

    record = run.cases["njt::jagged.sum::forward[cpu-float32]"]
    known = record["findings"][0]
    command = rerun_command(record, known, seed=0, backend=None, extra_args=run.report["rerun_args"])
    again = njt.run(*shlex.split(command)[1:])
    assert again.ret == 1 and known["message"] in again.output
    assert rerun_command(record, None, seed=0, backend=None, extra_args=["--runxfail"]).count("--runxfail") == 1
    assert rerun_command(record, None, seed=0, backend=None).endswith(" --runxfail")


def test_a_case_names_the_silent_bugs_that_apply_to_it_and_that_it_did_not_meet(njt):
    njt.write(
        "known.toml",
        """
        format = 1
        [[issue]]
        id = "wrong-alpha"
        title = "alpha is ignored"
        effect = "silent"
        ops = ["foreach.*"]
        dtypes = ["float32"]
        tags = ["alpha=absent"]
        kinds = ["wrong-value"]
        [[issue]]
        id = "of-a-refused-call"
        title = "the case is skipped, since neg takes no bool"
        effect = "silent"
        ops = ["foreach.neg"]
        dtypes = ["bool"]
        """,
    )
    selection = (
        "--njt-op=foreach.neg,foreach.add",
        "--njt-check=forward",
        "--njt-dtype=float32,bool",
        "--njt-level=quick",
    )
    run = njt.run(*selection, "--njt-device=cpu", "--njt-tag=empty-tensor", "--njt-known=known.toml")
    assert {(case["op"], case["dtype"]): case["unmet"] for case in run.cases.values() if "unmet" in case} == {
        ("foreach.add", "float32"): ["wrong-alpha"]  # no sample of foreach.neg has an alpha
    }
    assert run.report["issues"]["wrong-alpha"]["effect"] == "silent"


def test_findings_are_grouped_by_cause_with_new_ones_first():
    cases = report(
        result("a", finding(known="bug"), finding("s2", known="bug"), finding("s3", tags=["holes", "x"])),
        result("a", finding("s3", tags=["holes", "y"]), finding("s4", "crash"), check="backward"),
        result("b", finding(known="bug")),
    )["cases"]
    causes = group_by_cause(cases)
    assert [(cause.label, len(cause.findings)) for cause in causes] == [
        ("a forward: wrong-value", 2),
        ("a forward: crash", 1),
        ("bug", 3),
    ]
    assert causes[0].shared_tags == ["holes"]
    assert causes[2].distinct("op") == ["a", "b"]
