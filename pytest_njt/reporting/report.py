"""The JSON report. Reading, merging and comparing reports needs no torch, so this module imports none."""

from __future__ import annotations

import copy
import json
import math
import os
import re
import reprlib
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal, cast, get_args

from pytest_njt.reporting.atomic import write_atomically
from pytest_njt.reporting.records import (
    CaseRecord,
    FindingRecord,
    IssueRecord,
    Json,
    Outcome,
    Report,
    Selection,
    finding_from_record,
    finding_record,
)

if TYPE_CHECKING:
    from opdb.model.results import CaseResult

FORMAT = 1
OUTCOMES = get_args(Outcome)
MAX_BYTES = 500_000_000
MAX_DEPTH = 32
_TOO_DEEP = f"is nested more than {MAX_DEPTH} deep"
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")

FilePath = str | os.PathLike[str]
Place = tuple[int | str, ...]  # the keys and indices that lead to a value of a report


class ReportError(ValueError):
    """A report that can't be read, written or merged. The message names the cause."""


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def printable(text: str) -> str:
    """With Python's escapes for control characters and lone surrogates, which would be invisible or worse."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def is_failure(finding: FindingRecord) -> bool:
    """A known bug fails a watched program too, unless the user has excused it."""
    return finding["known"] is None or not finding.get("excused", True)


def case_record(result: CaseResult) -> CaseRecord:
    """One entry of a report's "cases"."""
    case = result.case
    record = {
        "id": case.id,
        "op": case.op,
        "check": case.check,
        "device": case.device,
        "dtype": case.dtype,
        "outcome": result.outcome,
        "seconds": round(result.seconds, 4),
        "samples": dict(result.samples),
        "compared": result.compared,
        "findings": [finding_record(finding, case.check) for finding in result.findings],
        "stale": list(result.stale),
        "fixed": list(result.fixed),
        "routes": dict(result.routes),
        "skipped": result.skipped,
    }
    optional = {name: getattr(result, name) for name in ("left_out", "emulated_devices", "unemulated")}
    return cast(CaseRecord, record | {name: value for name, value in optional.items() if value})


def result_from_record(record: CaseRecord) -> CaseResult:
    from opdb.model.results import Case, CaseResult

    return CaseResult(
        case=Case(record["op"], record["check"], record["device"], record["dtype"]),
        samples=dict(record["samples"]),
        compared=record.get("compared", 0),
        left_out=dict(record.get("left_out", {})),
        emulated_devices=record.get("emulated_devices", 0),
        unemulated=dict(record.get("unemulated", {})),
        findings=list(map(finding_from_record, record["findings"])),
        stale=list(record["stale"]),
        fixed=list(record["fixed"]),
        routes=dict(record["routes"]),
        skipped=record["skipped"],
        seconds=record["seconds"],
    )


def build_report(
    records: Iterable[CaseRecord],
    *,
    torch_version: str,
    seed: int,
    level: str,
    backend: str | None,
    shard: tuple[int, int] | None,
    selection: Mapping[str, object],
    partial: bool,
    titles: Mapping[str, str],
    rerun_args: Sequence[str] = (),
    issues: Mapping[str, IssueRecord] | None = None,
    spellings: Mapping[str, list[str]] | None = None,
    known_digest: str | None = None,
) -> Report:
    """A report, the same whatever order the cases ran in.

    `selection` has the run's selectors, and the number ("cases") and a "digest" of the case ids before sharding.
    `rerun_args` are what a command needs beyond seed and backend to repeat a finding, such as `--njt-known FILE`.
    Of `titles`, `issues` and `spellings`, it keeps what its cases name.
    """
    cases = sorted(records, key=lambda record: record["id"])
    cited = {finding["known"] for record in cases for finding in record["findings"]}
    cited.update(issue for record in cases for issue in (*record["stale"], *record["fixed"], *record.get("unmet", ())))
    cited.update(issue for record in cases for each in record["findings"] for issue, _ in each.get("near", ()))
    ops = {record["op"] for record in cases}
    report: Report = {
        "format": FORMAT,
        "torch": str(torch_version),
        "seed": seed,
        "level": level,
        "backend": backend,
        "shard": list(shard) if shard else None,
        "partial": partial,
        "selection": cast(Selection, selection),
        "rerun_args": list(rerun_args),
        "titles": {issue: title for issue, title in sorted(titles.items()) if issue in cited},
        "issues": {issue: record for issue, record in sorted((issues or {}).items()) if issue in cited},
        "spellings": {op: names for op, names in sorted((spellings or {}).items()) if op in ops},
        "cases": cases,
    }
    if known_digest is not None:
        report["known_digest"] = known_digest
    return report


def is_all_skipped(records: Sequence[CaseRecord]) -> bool:
    """Whether there are cases, and each was skipped. Such a run has tested nothing, so it is no pass."""
    return bool(records) and all(record["outcome"] == "skipped" for record in records)


def check_writable(path: FilePath) -> None:
    """Refuses, before a long run, a path that couldn't be written after it. Missing folders will be made."""
    target = Path(path)
    try:
        if target.is_dir():
            raise ReportError(f"can't write {path}: it is a folder")
        if target.exists() and not os.access(target, os.W_OK):
            raise ReportError(f"can't write {path}: it is read-only")
        if target.exists() and not target.is_file():
            return
        folder = next(parent for parent in Path(os.path.realpath(target)).parents if parent.exists())
        if not folder.is_dir():
            raise ReportError(f"can't write {path}: {folder} is not a folder")
        probe = folder / f".njt-probe-{os.getpid()}"
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise ReportError(f"can't write {path}: {error.strerror}") from None


def write_file(path: FilePath, text: str) -> None:
    try:
        # A kernel's error message can hold lone surrogates, which UTF-8 has no bytes for.
        write_atomically(Path(path), text.encode("utf-8", errors="backslashreplace"))
    except OSError as error:
        raise ReportError(f"can't write {path}: {error.strerror}") from None


def write_report(path: FilePath, report: Report) -> None:
    """One case a line, so that `grep` and `diff` work on it."""
    head = json.dumps({key: value for key, value in report.items() if key != "cases"})
    cases = ",\n".join(json.dumps(record) for record in report["cases"])
    write_file(path, f'{head[:-1]}, "cases": [\n{cases}\n]}}\n')


def _read_bytes(path: FilePath) -> bytes:
    try:
        with open(path, "rb") as file:
            # A pipe has no size, so the read has a limit too.
            if os.fstat(file.fileno()).st_size <= MAX_BYTES and len(data := file.read(MAX_BYTES + 1)) <= MAX_BYTES:
                return data
    except OSError as error:
        raise ReportError(f"can't read {path}: {error.strerror}") from None
    raise ReportError(f"{path} is over {MAX_BYTES // 10**6} MB, which is too large for a report")


def _problems(report: Json) -> Iterator[tuple[Place, str]]:
    """Yield the place and the cause of what is wrong with `report`. Only the first is safe to ask for."""
    import pydantic  # here, so that a run which only writes a report works without it

    try:
        # pydantic takes a config for a list of TypedDicts, but not for a bare one.
        pydantic.TypeAdapter(list[Report], config={"strict": True}).validate_python([report])
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        found = "" if first["type"] == "missing" else f" (found {reprlib.repr(first['input']):.60})"
        yield first["loc"][1:], first["msg"] + found
    yield from _unwritable_values(report, ())
    if (shard := report["shard"]) and not 1 <= shard[0] <= shard[1]:
        yield ("shard",), f"{reprlib.repr(shard)} is not a shard"
    positions: dict[str, int] = {}
    for position, record in enumerate(report["cases"]):
        if (earlier := positions.setdefault(record["id"], position)) != position:
            yield ("cases", position), f"has the same id as cases[{earlier}]"


def _unwritable_values(value: object, place: Place) -> Iterator[tuple[Place, str]]:
    """Yield what couldn't be written back as JSON. The keys of a later release have no type, but are passed on."""
    if isinstance(value, float) and not math.isfinite(value):
        yield place, f"{value} is not a finite number"
    elif isinstance(value, dict | list) and len(place) >= MAX_DEPTH:
        yield place[:3], _TOO_DEEP
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _unwritable_values(item, (*place, key))


def _fill_in_defaults(report: Json) -> None:
    """Add the keys that a report of format 1 may leave out."""

    def filled(tables: object, **defaults: object) -> list[Json]:
        found = [each for each in tables if isinstance(each, dict)] if isinstance(tables, list) else []
        for table in found:
            table |= {key: copy.copy(value) for key, value in defaults.items() if key not in table}
        return found

    filled([report], level="default", backend=None, shard=None, partial=False, selection={}, rerun_args=[], titles={})
    for case in filled(report.get("cases"), stale=[], fixed=[], routes={}, skipped=None):
        filled(case.get("findings"), check=case.get("check"), tags=[], known=None)


def read_report(path: FilePath) -> Report:
    """Return the report at `path`, unknown keys included, or raise a `ReportError` that says what is wrong where."""
    data = _read_bytes(path)
    try:
        report = json.loads(data)  # from bytes, json detects a BOM and UTF-16
    except RecursionError:
        raise ReportError(f"{path} {_TOO_DEEP}") from None
    except ValueError as error:
        raise ReportError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(report, dict) or "format" not in report:
        raise ReportError(f'{path} is not a pytest-njt report: it has no "format"')
    if (found := report["format"]) != FORMAT:
        raise ReportError(f"{path} has format {reprlib.repr(found):.60}, and this pytest-njt reads format {FORMAT}")
    _fill_in_defaults(report)
    for place, cause in _problems(report):
        steps = "".join(f"[{step}]" if isinstance(step, int) else f".{step:.60}" for step in place)
        raise ReportError(printable(f"{path}: {steps[1:]}: {cause}"))
    return cast(Report, report)


def run_arguments(*, seed: int, backend: str | None, extra_args: Iterable[str] = ()) -> list[str]:
    """The arguments that all of a run's rerun commands end in."""
    return [
        *([f"--njt-seed={seed}"] if seed < 0 else ["--njt-seed", str(seed)] if seed else []),
        *(["--njt-backend", backend] if backend else []),
        *extra_args,
    ]


def rerun_command(
    record: CaseRecord, finding: FindingRecord | None, *, seed: int, backend: str | None, extra_args: Iterable[str] = ()
) -> str:
    """The shell command that runs a finding's sample alone, or the whole case if there is no finding."""
    if "command" in record:
        return finding.get("command", record["command"]) if finding else record["command"]
    check, sample = (finding["check"], finding["sample"]) if finding else ("", "")
    words = ["pytest", "--njt-ops", "--njt-op", record["op"], "--njt-check", check or record["check"]]
    words += ["--njt-device", record["device"], "--njt-dtype", record["dtype"]]
    if sample:
        words += ["--njt-sample", sample]
    words += run_arguments(seed=seed, backend=backend, extra_args=extra_args)
    is_known = finding["known"] is not None if finding else record["outcome"] == "xfailed"
    if is_known and "--runxfail" not in words:  # or it would show nothing
        words.append("--runxfail")
    if count := record.get("emulated_devices"):
        words[:0] = ["pytest-njt", "emulate", *["--devices", str(count)] * (count > 1)]
    return shlex.join(words)


@dataclass
class Cause:
    """The findings of one known issue, or new findings that look alike."""

    known: str | None  # the issue's id; None for new findings
    label: str  # the issue's id, or "op checks: kind"
    findings: list[tuple[CaseRecord, FindingRecord]] = field(default_factory=list)  # (case record, finding)

    def distinct(self, key: Literal["id", "op", "dtype"]) -> list[str]:
        """The values that its cases have for a key."""
        return list(dict.fromkeys(record[key] for record, _ in self.findings))

    @property
    def shared_tags(self) -> list[str]:
        """The tags that all of its samples have: the first hint at what sets it off."""
        return sorted(set.intersection(*(set(finding["tags"]) for _, finding in self.findings)))


def _symptom(finding: FindingRecord) -> tuple[object, ...]:
    """What stays the same when one fault shows in another dtype, or under another check."""
    error = finding.get("error", {})
    place = error.get("traceback", [])[-1:]
    return finding["kind"], finding.get("aspect") == "gradient", *error.get("types", [])[:1], *map(tuple, place)


def group_by_cause(records: Iterable[CaseRecord]) -> list[Cause]:
    """New causes, then known ones; within each, those with the most findings first."""
    causes: dict[object, Cause] = {}
    for record in sorted(records, key=lambda record: record["id"]):
        for finding in record["findings"]:
            known = finding["known"]
            key = known or (record["op"], finding.get("where"), *_symptom(finding))
            causes.setdefault(key, Cause(known, known or "")).findings.append((record, finding))
    for cause in (each for each in causes.values() if each.known is None):
        (record, first), checks = cause.findings[0], sorted({finding["check"] for _, finding in cause.findings})
        cause.label = f"{record['op']} {first.get('where') or ', '.join(checks)}: {first['kind']}"
    for cause in causes.values():  # the first is shown as the example, and a check's own case is the simplest
        cause.findings.sort(key=lambda pair: (pair[0]["check"] != pair[1]["check"], pair[1]["check"] != "forward"))
    return sorted(causes.values(), key=lambda cause: (cause.known is not None, -len(cause.findings), cause.label))
