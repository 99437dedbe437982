"""What a watch found, as plain data, as a summary and as cases of a report."""

from __future__ import annotations

import shlex
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, TypedDict

from pytest_njt.reporting.records import CaseRecord, FindingRecord, Report, WatchTotals, finding_record
from pytest_njt.reporting.report import build_report, counted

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


def _totals(records: Sequence[WatchRecord]) -> WatchTotals:
    totals, unchecked = [record["totals"] for record in records], Counter[tuple[str, str]]()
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


def summary(records: Sequence[WatchRecord], check_all_option: str, *, in_full: bool = True) -> Iterator[str]:
    totals = _totals(records)
    by_line = {
        (each["finding"]["where"], each["case"][0], each["finding"]["known"]): each
        for r in records
        for each in r["found"]
    }
    yield from (described(each) if in_full else described(each).splitlines()[0] for each in by_line.values())
    if not totals["compared"] and not totals["unchecked"]:
        yield "Nothing to check: there was no jagged call, no foreach call, and no fused or foreach optimizer step."
        return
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
    excused = sum(each["finding"]["excused"] for each in by_line.values())
    wrong = len(by_line) - excused
    verdict = counted(wrong, "finding") if wrong else "No finding" if totals["compared"] else "Nothing was compared"
    yield verdict + f"; {excused} excused" * bool(excused)


def _cases(records: Sequence[WatchRecord]) -> list[CaseRecord]:
    """One for each op, device and dtype. Its samples are the calls and gradients that were compared."""
    compared: Counter[tuple[str, ...]] = Counter()
    findings: dict[tuple[str, ...], list[FindingRecord]] = {}
    commands: dict[tuple[str, ...], str] = {}
    for record in sorted(records, key=lambda record: record["command"]):
        for op, device, dtype, count in record["compared"]:
            compared[op, device, dtype] += count
            commands.setdefault((op, device, dtype), record["command"])
        for found in record["found"]:
            key = tuple(found["case"])
            commands[key] = commands[key] if key in findings else record["command"]
            findings.setdefault(key, []).append(found["finding"])
    cases: list[CaseRecord] = []
    for (op, device, dtype), command in commands.items():
        own, count = findings.get((op, device, dtype), []), compared[op, device, dtype]
        failed, known = (sum(each["count"] for each in own if each["excused"] == wanted) for wanted in (False, True))
        cases.append(
            {
                "id": f"njt::{op}::{CHECK}[{device}-{dtype}]",
                "op": op,
                "check": CHECK,
                "device": device,
                "dtype": dtype,
                "outcome": "failed" if failed else "xfailed" if known else "passed",
                "seconds": 0.0,
                "samples": {
                    "passed": max(count - failed - known, 0),
                    "known": known,
                    "unsupported": 0,
                    "failed": failed,
                },
                "compared": count,
                "findings": own,
                "stale": [],
                "fixed": [],
                "routes": {},
                "skipped": None,
                "command": command,
            }
        )
    return cases


def added_to(report: Report, records: Sequence[WatchRecord]) -> Report:
    known = {each["finding"]["known"]: each for record in records for each in record["found"]}
    titles = {issue: each["title"] for issue, each in known.items() if issue}
    issues = {issue: {"workaround": known[issue]["workaround"]} for issue in titles} | report.get("issues", {})
    cases = sorted([*report["cases"], *_cases(records)], key=lambda record: record["id"])
    return {**report, "titles": titles | report["titles"], "issues": issues, "watch": _totals(records), "cases": cases}  # type: ignore[typeddict-item]


def report_of(records: Sequence[WatchRecord], torch_version: str, *, partial: bool) -> Report:
    run = {"seed": 0, "level": "default", "backend": None, "shard": None, "selection": {}, "titles": {}}
    return added_to(build_report([], torch_version=torch_version, partial=partial, **run), records)  # type: ignore[arg-type]
