"""Joins the reports of a run's shards into the report that one run would have written."""

import json
from collections import Counter
from collections.abc import Sequence

from pytest_njt.reporting.records import CaseRecord, Json, Report
from pytest_njt.reporting.report import FilePath, ReportError, build_report, read_report

Shards = list[tuple[FilePath, Report]]


def merge_reports(paths: Sequence[FilePath]) -> Report:
    """Refuses anything but each shard of one run, whole and once. A run that wasn't sharded is its own only shard."""
    shards = [(path, read_report(path)) for path in paths]
    for path, report in shards:
        if report["partial"]:
            raise ReportError(f"{path} is partial: its run stopped early; run that shard again")
        if report["shard"] is None and len(shards) > 1:
            raise ReportError(f"{path} is not a shard: its run had no --njt-shard, or it is already merged")
    _check_same_run(shards)
    _check_each_shard_once(shards)
    first = min((report for _, report in shards), key=lambda report: report["shard"] or [])
    records = [record for _, report in shards for record in report["cases"]]
    _check_each_case_once(records, first["selection"].get("cases"))
    return build_report(
        records,
        torch_version=first["torch"],
        seed=first["seed"],
        level=first["level"],
        backend=first["backend"],
        shard=None,
        selection=first["selection"],
        partial=False,
        titles={issue: title for _, report in shards for issue, title in report["titles"].items()},
        rerun_args=first["rerun_args"],
    )


def _identity(report: Report) -> Json:
    """What the shards of one run agree on. The digest comes last, as any other difference says more."""
    selection = sorted(report["selection"].items(), key=lambda item: item[0] in ("cases", "digest"))
    return {
        **{key: report[key] for key in ("torch", "seed", "level", "backend")},
        "number of shards": report["shard"] and report["shard"][1],
        **{f"selection ({key})": value for key, value in selection},
    }


def _check_same_run(shards: Shards) -> None:
    (first_path, first), *others = [(path, _identity(report)) for path, report in shards]
    for path, identity in others:
        for key in first | identity:
            if identity.get(key) != first.get(key):
                raise ReportError(
                    f"mismatched shards: {key} is {json.dumps(first.get(key))} in {first_path}, "
                    f"but {json.dumps(identity.get(key))} in {path}"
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
