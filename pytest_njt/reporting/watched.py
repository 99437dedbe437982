"""What a watch found, as plain data, as a summary and as cases of a report."""

from __future__ import annotations

import shlex
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TypedDict

from pytest_njt.reporting.records import CaseRecord, FindingRecord, IssueRecord, Report, WatchTotals, finding_record
from pytest_njt.reporting.report import build_report, counted, is_failure

if TYPE_CHECKING:
    from opdb import Watched, WatchFinding

CHECK = "watch"


class Found(TypedDict):
    case: list[str]  # op, device and dtype
    finding: FindingRecord
    title: str
    workaround: str


class WatchRecord(TypedDict):
    """Of one program or test. It can pass from an xdist worker to the controller."""

    command: str
    found: list[Found]
    compared: list[tuple[str, str, str, int]]  # op, device, dtype and how many
    totals: WatchTotals


def _found(each: WatchFinding) -> Found:
    finding = finding_record(each.facts, each.case.check)
    finding.update({"message": each.message, "where": each.where, "count": each.count, "excused": each.excused})
    if each.script:
        finding["script"] = each.script
    case = [each.op, each.case.device, each.case.dtype]
    return {"case": case, "finding": finding, "title": each.title, "workaround": each.workaround}


def watch_record(watched: Watched, command: Sequence[str]) -> WatchRecord:
    unchecked = watched.unchecked_by_reason.items()
    return {
        "command": shlex.join(command),
        "found": [_found(each) for each in (*watched.findings, *watched.excused)],
        "compared": [(case.op, case.device, case.dtype, count) for case, count in watched.compared_by_case.items()],
        "totals": {
            "compared": watched.compared,
            "gradients": watched.gradients_compared,
            "in_part": watched.in_part,
            "repeats": watched.repeats,
            "unchecked": [{"op": op, "reason": reason, "calls": calls} for (op, reason), calls in unchecked],
        },
    }


def summed(totals: Sequence[WatchTotals]) -> WatchTotals:
    unchecked = Counter[tuple[str, str]]()
    for row in (row for each in totals for row in each["unchecked"]):
        unchecked[row["op"], row["reason"]] += row["calls"]
    return {
        "compared": sum(each["compared"] for each in totals),
        "gradients": sum(each["gradients"] for each in totals),
        "in_part": sum(each["in_part"] for each in totals),
        "repeats": sum(each["repeats"] for each in totals),
        "unchecked": [{"op": op, "reason": reason, "calls": n} for (op, reason), n in sorted(unchecked.items())],
    }


def described(found: Found) -> str:
    finding = found["finding"]
    times = f" ({finding['count']:,} times)" if finding["count"] > 1 else ""
    lines = [finding["message"]]
    if finding["known"]:
        lines.append(f"{'excused by' if finding['excused'] else 'known bug'} {finding['known']}: {found['title']}")
    if found["workaround"] and not finding["excused"]:
        workaround = found["workaround"].removeprefix("import torch\n").strip()
        lines += ["workaround:", textwrap.indent(workaround, "  ")]
    if "script" in finding:
        lines.append(f"script: {finding['script']}")
    heading = f"{finding['where']}: {found['case'][0]}: {finding['kind']}{times}"
    return heading + "\n" + textwrap.indent("\n".join(lines), "  ")


def totals_in_words(totals: WatchTotals, check_all_option: str) -> Iterator[str]:
    in_part = f", {totals['in_part']:,} of them in part" if totals["in_part"] else ""
    yield (
        f"Compared with an independent answer: {counted(totals['compared'], 'call')}{in_part},"
        f" and the gradients of {totals['gradients']:,}"
    )
    if totals["repeats"]:
        yield f"Not compared: {counted(totals['repeats'], 'repeat')} of those calls ({check_all_option} checks them)"
    if totals["unchecked"]:
        yield f"Unchecked: {counted(sum(row['calls'] for row in totals['unchecked']), 'call')}"
        yield from (f"  {row['op']}: {row['reason']} ({row['calls']:,})" for row in totals["unchecked"])


def summary(records: Sequence[WatchRecord], check_all_option: str, *, in_full: bool = True) -> Iterator[str]:
    totals = summed([record["totals"] for record in records])
    by_line = {
        (each["finding"]["where"], each["case"][0], each["finding"]["known"]): each
        for r in records
        for each in r["found"]
    }
    yield from (described(each) if in_full else described(each).splitlines()[0] for each in by_line.values())
    if not totals["compared"] and not totals["unchecked"]:
        yield "Nothing to check: there was no jagged call, no foreach call, and no fused or foreach optimizer step."
        return
    yield from totals_in_words(totals, check_all_option)
    excused = sum(each["finding"]["excused"] for each in by_line.values())
    wrong = len(by_line) - excused
    verdict = counted(wrong, "finding") if wrong else "No finding" if totals["compared"] else "Nothing was compared"
    yield verdict + f"; {excused} excused" * bool(excused)


def _case(op: str, device: str, dtype: str, compared: int, findings: list[FindingRecord], command: str) -> CaseRecord:
    """Its samples are the calls and gradients that were compared."""
    failed = sum(each.get("count", 1) for each in findings if is_failure(each))
    known = sum(each.get("count", 1) for each in findings) - failed
    return {
        "id": f"njt::{op}::{CHECK}[{device}-{dtype}]",
        "op": op,
        "check": CHECK,
        "device": device,
        "dtype": dtype,
        "outcome": "failed" if failed else "xfailed" if known else "passed",
        "seconds": 0.0,
        "samples": {"passed": max(compared - failed - known, 0), "known": known, "unsupported": 0, "failed": failed},
        "compared": compared,
        "findings": findings,
        "stale": [],
        "fixed": [],
        "routes": {},
        "skipped": None,
        "command": command,
    }


def _parts(record: WatchRecord) -> Iterator[CaseRecord]:
    command = record["command"]
    yield from (_case(op, device, dtype, count, [], command) for op, device, dtype, count in record["compared"])
    for found in record["found"]:
        op, device, dtype = found["case"]
        yield _case(op, device, dtype, 0, [found["finding"] | {"command": command}], command)


def joined(parts: Iterable[CaseRecord]) -> list[CaseRecord]:
    """One case for each op, device and dtype, the same however the programs and tests were shared out."""
    groups: dict[tuple[str, str, str], list[CaseRecord]] = {}
    for part in parts:
        groups.setdefault((part["op"], part["device"], part["dtype"]), []).append(part)
    cases = []
    for key, group in groups.items():
        findings = sorted((each for part in group for each in part["findings"]), key=lambda f: f.get("command", ""))
        _, command = min((not part["findings"], part.get("command", "")) for part in group)
        cases.append(_case(*key, sum(part.get("compared", 0) for part in group), findings, command))
    return cases


def added_to(report: Report, records: Sequence[WatchRecord]) -> Report:
    from opdb import known
    from pytest_njt.reporting import context

    found = {issue: each for record in records for each in record["found"] if (issue := each["finding"]["known"])}
    found = dict(sorted(found.items()))
    issues: dict[str, IssueRecord] = {issue: {"workaround": each["workaround"]} for issue, each in found.items()}
    if shipped := [issue for issue, each in found.items() if not each["finding"]["excused"]]:
        issues |= context.issue_records(known.load(), shipped)
    cases = joined(part for record in records for part in _parts(record))
    ops = {case["op"] for case in cases}
    spellings = {op: names for op, names in context.spellings().items() if op in ops}
    return report | {
        "titles": {issue: each["title"] for issue, each in found.items()} | report["titles"],
        "issues": issues | report.get("issues", {}),
        "spellings": spellings | report.get("spellings", {}),
        "watch": summed([record["totals"] for record in records]),
        "cases": sorted([*report["cases"], *cases], key=lambda record: record["id"]),
    }


def report_of(records: Sequence[WatchRecord], torch_version: str, *, partial: bool) -> Report:
    run = {"seed": 0, "level": "default", "backend": None, "shard": None, "selection": {}, "titles": {}}
    return added_to(build_report([], torch_version=torch_version, partial=partial, **run), records)  # type: ignore[arg-type]


def is_only_a_watch(report: Report) -> bool:
    return "watch" in report and not report["selection"] and all(each["check"] == CHECK for each in report["cases"])
