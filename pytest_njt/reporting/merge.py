"""Joins the reports of a run's shards into the report that one run would have written."""

import json
import os
from collections import Counter
from collections.abc import Sequence

from pytest_njt.reporting import watched
from pytest_njt.reporting.records import CaseRecord, Json, Report
from pytest_njt.reporting.report import FilePath, ReportError, build_report, read_report

Shards = list[tuple[FilePath, Report]]

_CENSUS = ("cases", "digest")


def read_shards(paths: Sequence[FilePath]) -> Shards:
    return [(path, read_report(path)) for path in paths]


def check_whole(shards: Shards, remark: str) -> None:
    for path, report in shards:
        if report["partial"]:
            raise ReportError(f"{path} is partial: its run stopped early; run it again ({remark})")


def merge_shards(shards: Shards) -> Report:
    """Takes each shard of one run once, or any watched programs. A run that wasn't sharded is its own only shard.

    The result is partial if any of them is.
    """
    reports = [report for _, report in shards]
    partial = any(report["partial"] for report in reports)
    if all(map(watched.is_only_a_watch, reports)):
        _check_same_run(shards, partial)
        _check_each_file_once(shards)
    else:
        _check_sharded(shards)
        _check_same_run(shards, partial)
        _check_same_known_issues(shards)
        _check_each_shard_once(shards)
    first = min(reports, key=lambda report: (report["partial"], report["shard"] or []))
    records = [record for report in reports for record in report["cases"]]
    # The tests of several shards can call one op, so a watch's cases add up.
    of_watch = watched.joined(record for record in records if record["check"] == watched.CHECK)
    of_ops = [record for record in records if record["check"] != watched.CHECK]
    _check_each_case_once(of_ops, None if partial else first["selection"].get("cases"))
    # A watch knows less of an issue than an op case does, so the fuller record wins.
    issues = sorted((pair for report in reports for pair in report.get("issues", {}).items()), key=lambda p: len(p[1]))
    merged = build_report(
        of_ops + of_watch,
        torch_version=first["torch"],
        seed=first["seed"],
        level=first["level"],
        backend=first["backend"],
        shard=None,
        selection=first["selection"],
        partial=partial,
        titles={issue: title for report in reports for issue, title in report["titles"].items()},
        rerun_args=first["rerun_args"],
        issues=dict(issues),
        spellings={op: names for report in reports for op, names in report.get("spellings", {}).items()},
        known_digest=first.get("known_digest") if all("known_digest" in report for report in reports) else None,
    )
    if totals := [report["watch"] for report in reports if "watch" in report]:
        merged["watch"] = watched.summed(totals)
    return merged


def _check_sharded(shards: Shards) -> None:
    for path, report in shards:
        if report["shard"] is None and len(shards) > 1:
            raise ReportError(f"{path} is not a shard: its run had no --njt-shard, or it is already merged")


def _check_each_file_once(shards: Shards) -> None:
    for path, times in Counter(os.path.realpath(path) for path, _ in shards).items():
        if times > 1:
            raise ReportError(f"{path} is given {times} times")


def _identity(report: Report, partial: bool) -> Json:
    """What the shards of one run agree on. The digest comes last, as any other difference says more."""
    selection = sorted(report["selection"].items(), key=lambda item: item[0] in _CENSUS)
    if partial:  # a run can stop before it has counted its cases
        selection = [item for item in selection if item[0] not in _CENSUS]
    return {
        **{key: report[key] for key in ("torch", "seed", "level", "backend")},
        "number of shards": report["shard"] and report["shard"][1],
        **{f"selection ({key})": value for key, value in selection},
    }


def _check_same_run(shards: Shards, partial: bool) -> None:
    (first_path, first), *others = [(path, _identity(report, partial)) for path, report in shards]
    for path, identity in others:
        for key in first | identity:
            if identity.get(key) != first.get(key):
                raise ReportError(
                    f"mismatched shards: {key} is {json.dumps(first.get(key)):.200} in {first_path}, "
                    f"but {json.dumps(identity.get(key)):.200} in {path}"
                )


def _check_same_known_issues(shards: Shards) -> None:
    """A report of an earlier release doesn't say which it had, and goes with any."""
    paths = {report["known_digest"]: path for path, report in reversed(shards) if "known_digest" in report}
    if len(paths) > 1:
        one, other = [path for path, _ in shards if path in paths.values()][:2]
        raise ReportError(
            f"mismatched shards: {one} and {other} had different known issues; give every shard the same release of"
            " pytest-njt, known-issues files with the same entries, and --runxfail to all or none"
        )


def _check_each_shard_once(shards: Shards) -> None:
    seen: dict[int, FilePath] = {}
    for path, report in shards:
        index, total = report["shard"] or (1, 1)
        if index in seen:
            raise ReportError(f"shard {index}/{total} is doubled: both {seen[index]} and {path} hold it")
        seen[index] = path
    if len(seen) < total:
        missing = [f"{index}/{total}" for index in range(1, min(total, len(seen) + 10) + 1) if index not in seen]
        more = ", ..." if len(seen) + len(missing) < total else ""
        raise ReportError(f"missing shard {', '.join(missing)}{more}")


def _check_each_case_once(records: list[CaseRecord], selected: int | None) -> None:
    advice = "give every shard the same selection and the same durations"
    for case, times in Counter(record["id"] for record in records).items():
        if times > 1:
            raise ReportError(f"mismatched shards: {case} is in {times} of them; {advice}")
    if selected is not None and len(records) != selected:
        raise ReportError(f"mismatched shards: they hold {len(records)} of the {selected} selected cases; {advice}")
