"""The records of the JSON report, and a finding as one of them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypedDict, cast

if TYPE_CHECKING:
    from opdb.model.findings import Finding

Json = dict[str, Any]
SpanRecord = tuple[str, int, int, int, int]  # the fields of a `Span`, which can't be imported without torch


class ErrorRecord(TypedDict, total=False):
    types: list[str]
    text: str
    traceback: list[tuple[str, int, str]]  # file, line and function


class _Facts(TypedDict, total=False):
    """Those of `_FACTS` that the plugin reads. A finding's record leaves out the ones that it doesn't have."""

    aspect: str
    error: ErrorRecord
    # Of a new finding.
    spans: list[SpanRecord]
    near: list[tuple[str, str]]
    # Of a watched call.
    where: str
    count: int
    excused: bool
    script: str
    command: str  # of the program or test that made it


class FindingRecord(_Facts):
    sample: str
    tags: list[str]
    kind: str
    check: str
    message: str
    known: str | None


class _Counted(TypedDict, total=False):
    compared: int  # the first release didn't count them
    left_out: dict[str, int]
    emulated_devices: int  # only if it ran on the emulator
    unemulated: dict[str, int]
    unmet: list[str]  # known silent bugs that apply to the case, though none of its samples met them
    command: str  # of a watched program or test: what runs it again


class CaseRecord(_Counted):
    id: str
    op: str
    check: str
    device: str
    dtype: str
    outcome: str
    seconds: float
    samples: dict[str, int]
    findings: list[FindingRecord]
    stale: list[str]
    fixed: list[str]
    routes: dict[str, int]
    skipped: str | None


class UncheckedRecord(TypedDict):
    op: str
    reason: str
    calls: int


class WatchTotals(TypedDict):
    compared: int
    gradients: int
    in_part: int
    repeats: int
    unchecked: list[UncheckedRecord]


class IssueRecord(TypedDict, total=False):
    effect: str
    repro: str
    workaround: str
    upstream: list[int]
    rules: list[str]  # where it applies, in words


class _Optional(TypedDict, total=False):
    issues: dict[str, IssueRecord]  # those that `titles` names
    spellings: dict[str, list[str]]  # torch's names for each op that has a case
    known_digest: str  # of the known issues that the run had
    watch: WatchTotals


class Report(_Optional):
    format: int
    torch: str
    seed: int
    level: str
    backend: str | None
    shard: list[int] | None
    partial: bool
    selection: Json
    rerun_args: list[str]
    titles: dict[str, str]
    cases: list[CaseRecord]


_NUMBERS = {"int": int, "float": float, "complex": complex}
_FACTS = ("aspect", "argument", "path", "index", "attribute", "got", "expected", "allowed", "second_batch")
_FACTS_IF_NEW = ("spans", "near")  # they help to find a cause, which a known bug has already


def _to_json(fact: object) -> Any:
    if isinstance(fact, tuple):
        return list(map(_to_json, fact))
    # JSON has no NaN, infinity or complex number, and many of its readers and xdist have no long integers.
    if isinstance(fact, complex) or (isinstance(fact, int | float) and not abs(fact) < 2**31):
        return {next(name for name, kind in _NUMBERS.items() if isinstance(fact, kind)): str(fact)}
    return fact


def _from_json(fact: object) -> Any:
    if isinstance(fact, dict):
        [(name, text)] = fact.items()
        return _NUMBERS[name](text)
    return tuple(map(_from_json, fact)) if isinstance(fact, list) else fact


def finding_record(finding: Finding, check: str) -> FindingRecord:
    record: dict[str, Any] = {
        "sample": finding.sample,
        "tags": sorted(finding.tags),
        "kind": finding.kind,
        "check": finding.check or check,
        "message": finding.message,
        "known": finding.known,
    }
    for name in _FACTS if finding.known else _FACTS + _FACTS_IF_NEW:
        if (fact := getattr(finding, name)) != getattr(type(finding), name):
            record[name] = _to_json(fact)
    if (error := finding.error) is not None:
        record["error"] = {"types": list(error.types), "text": error.text}
        if finding.known is None:  # those of known bugs would be most of the report
            record["error"]["traceback"] = _to_json(error.frames)
    return cast(FindingRecord, record)


def finding_from_record(record: FindingRecord) -> Finding:
    from opdb.model.findings import Finding, Span
    from opdb.model.raised import Raised

    facts = {name: _from_json(fact) for name, fact in record.items() if name in _FACTS + _FACTS_IF_NEW}
    facts["spans"] = tuple(Span(*each) for each in record.get("spans", ()))
    if error := record.get("error"):
        facts["error"] = Raised(tuple(error["types"]), error["text"], _from_json(error.get("traceback", [])))
    kind, message, check, sample = record["kind"], record["message"], record["check"], record["sample"]
    return Finding(kind, message, check, sample, tuple(record["tags"]), record["known"], **facts)
