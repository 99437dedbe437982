"""What a watch found, as plain data, as a summary and as cases of a report."""

from __future__ import annotations

import shlex
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypedDict, cast

from pytest_njt.reporting.records import CaseRecord, FindingRecord, IssueRecord, Report, WatchTotals, finding_record
from pytest_njt.reporting.report import build_report, counted, is_failure

if TYPE_CHECKING:
    from opdb import Watched, WatchFinding

CHECK = "watch"
FOUND, OWN_FAULT, NOTHING_COMPARED = 1, 3, 5  # exit codes, the last two as in pytest
_SHARES = ("distinct_calls", "distinct_compared", "parameters", "parameters_compared")


class Found(TypedDict):
    case: list[str]  # op, device and dtype
    finding: FindingRecord
    title: str
    workaround: str


class WatchRecord(TypedDict):
    """What one process or test has found. It is plain data, which can pass to a supervisor or to xdist's controller."""

    command: str
    found: list[Found]
    compared: list[tuple[str, str, str, int]]  # op, device, dtype and how many
    totals: WatchTotals
    faults: dict[str, str]  # the errors of our own code, each with its traceback


def _found(each: WatchFinding, rank: int | None) -> Found:
    finding = finding_record(each.facts, each.case.check)
    finding.update({"message": each.message, "where": each.where, "count": each.count, "excused": each.excused})
    further = {"script": each.script, "called_from": each.called_from, "parameter": each.parameter}
    finding.update(cast(Any, {key: value for key, value in further.items() if value}))
    if rank is not None:
        finding["ranks"] = [rank]
    case = [each.op, each.case.device, each.case.dtype]
    return {"case": case, "finding": finding, "title": each.title, "workaround": each.workaround}


def watch_record(watched: Watched, command: Sequence[str], rank: int | None = None) -> WatchRecord:
    # Copies, since other threads may be adding to the tally.
    unchecked, compared = dict(watched.unchecked_by_reason).items(), dict(watched.compared_by_case).items()
    return {
        "command": shlex.join(command),
        "found": [_found(each, rank) for each in (*watched.findings, *watched.excused)],
        "compared": [(case.op, case.device, case.dtype, count) for case, count in compared],
        "totals": {
            "compared": watched.compared,
            "gradients": watched.gradients_compared,
            "in_part": watched.in_part,
            "repeats": watched.repeats,
            "unchecked": [{"op": op, "reason": reason, "calls": calls} for (op, reason), calls in unchecked],
            "distinct_calls": watched.distinct_calls,
            "distinct_compared": watched.distinct_compared,
            "parameters": watched.parameters,
            "parameters_compared": watched.parameters_compared,
        },
        "faults": dict(watched.faults),
    }


def summed(totals: Sequence[WatchTotals]) -> WatchTotals:
    unchecked = Counter[tuple[str, str]]()
    for row in (row for each in totals for row in each["unchecked"]):
        unchecked[row["op"], row["reason"]] += row["calls"]
    counts = ["compared", "gradients", "in_part", "repeats", *_SHARES]
    sums = {key: sum(cast(Any, each)[key] for each in totals) for key in counts if all(key in each for each in totals)}
    rows = [{"op": op, "reason": reason, "calls": calls} for (op, reason), calls in sorted(unchecked.items())]
    return cast(WatchTotals, sums | {"unchecked": rows})


def by_line(records: Iterable[WatchRecord]) -> dict[object, Found]:
    """Return the findings, with those joined that several processes or tests have made at one line."""
    joined: dict[object, Found] = {}
    for found in (each for record in records for each in record["found"]):
        own = found["finding"]
        key = own["where"], own.get("called_from"), found["case"][0], own["check"] == "backward", own["known"]
        if key not in joined:
            joined[key] = found | {"finding": own.copy()}
            continue
        first = joined[key]["finding"]
        first["count"] += own["count"]
        if "ranks" in own:
            first["ranks"] = sorted({*first.get("ranks", ()), *own["ranks"]})
    return joined


def exit_code(records: Sequence[WatchRecord]) -> int:
    """Return 0 only if calls were compared and agreed, and nothing went wrong in our own code."""
    if any(not each["finding"]["excused"] for record in records for each in record["found"]):
        return FOUND
    if any(record["faults"] for record in records):
        return OWN_FAULT
    return 0 if any(record["compared"] for record in records) else NOTHING_COMPARED


def whereabouts(finding: FindingRecord) -> list[str]:
    """Return what is known of a watched call besides its line, such as "rank 1" and "parameter head.weight"."""
    ranks, caller, parameter = finding.get("ranks", ()), finding.get("called_from"), finding.get("parameter")
    of_ranks = f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}" if ranks else None
    return list(filter(None, [caller and f"called from {caller}", of_ranks, parameter and f"parameter {parameter}"]))


def described(found: Found) -> str:
    finding = found["finding"]
    details = ", ".join([*whereabouts(finding), *[f"{finding['count']:,} times"] * (finding["count"] > 1)])
    lines = [finding["message"]]
    if finding["known"]:
        lines.append(f"{'excused by' if finding['excused'] else 'known bug'} {finding['known']}: {found['title']}")
    if found["workaround"] and not finding["excused"]:
        workaround = found["workaround"].removeprefix("import torch\n").strip()
        lines += ["workaround:", textwrap.indent(workaround, "  ")]
    if "script" in finding:
        lines.append(f"script: {finding['script']}")
    heading = f"{finding['where']}: {found['case'][0]}: {finding['kind']}" + f" ({details})" * bool(details)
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


def share_in_words(totals: WatchTotals) -> str:
    """Return how much of the program was checked, as in "checked 9 of 10 distinct calls (90%)"."""
    shares = (
        (totals.get("distinct_compared", 0), totals.get("distinct_calls", 0), "distinct call"),
        (totals.get("parameters_compared", 0), totals.get("parameters", 0), "parameter"),
    )
    words = [f"{some:,} of {counted(whole, what)} ({100 * some // whole}%)" for some, whole, what in shares if whole]
    return f"checked {' and '.join(words)}" if words else ""


def summary(records: Sequence[WatchRecord], check_all_option: str) -> Iterator[str]:
    """Yield the lines that end a run. The last has the verdict, and how much of the program it rests on."""
    totals, found = summed([record["totals"] for record in records]), by_line(records).values()
    yield from (described(each).splitlines()[0] for each in found)
    faults = {fault: traceback for record in records for fault, traceback in record["faults"].items()}
    if totals["compared"] or totals["unchecked"]:
        yield from totals_in_words(totals, check_all_option)
    elif not faults:
        yield "Nothing to check: there was no jagged call, no foreach call, and no optimizer step."
    for fault, traceback in faults.items():
        yield f"A fault in pytest-njt, at {fault}\n{traceback}".rstrip()
    excused = sum(each["finding"]["excused"] for each in found)
    wrong, is_compared = len(found) - excused, any(record["compared"] for record in records)
    verdict = counted(wrong, "finding") if wrong else "No finding" if is_compared else "Nothing was compared"
    words = [verdict, excused and f"{excused} excused", faults and f"{counted(len(faults), 'fault')} in pytest-njt"]
    yield "; ".join(map(str, filter(None, [*words, share_in_words(totals)])))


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
