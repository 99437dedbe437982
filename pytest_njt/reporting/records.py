"""The shape of the JSON report, and the conversion of a finding to and from its record.

`read_report` has pydantic validate a file against these types. This module imports neither pydantic nor torch, so a
run can write a report without the first, and `merge` can read one without the second.
"""

from typing import TYPE_CHECKING, Annotated, Any, Literal, cast

from typing_extensions import NotRequired, TypedDict  # pydantic refuses those of `typing` before Python 3.12

if TYPE_CHECKING:
    from opdb.model.findings import Finding


class _Rule:
    """Constraints on a type, named as in `pydantic.Field`, which would need pydantic to be imported."""

    def __init__(self, **constraints: object) -> None:
        self._constraints = constraints

    def __get_pydantic_core_schema__(self, source: object, handler: Any) -> Any:
        return handler(source) | self._constraints


_ROW = _Rule(strict=False)  # lets a list stand for a tuple, which JSON lacks
Json = dict[str, Any]
Count = Annotated[int, _Rule(ge=0, lt=2**53)]  # the HTML page's JavaScript can't hold more
Outcome = Literal["passed", "xfailed", "failed", "skipped"]
SpanRecord = Annotated[tuple[str, int, int, int, int], _ROW]  # the fields of a `Span`


class ErrorRecord(TypedDict, total=False):
    types: list[str]
    text: str
    traceback: list[Annotated[tuple[str, int | None, str], _ROW]]  # file, line and function


class FindingRecord(TypedDict):
    """One finding. It may also have any of `_FACTS`, of which only those that the plugin reads are listed here."""

    sample: str
    tags: list[str]
    kind: str
    check: str
    message: str
    known: Annotated[str, _Rule(min_length=1)] | None
    aspect: NotRequired[str]
    error: NotRequired[ErrorRecord]
    # Only a new finding has these.
    spans: NotRequired[list[SpanRecord]]
    near: NotRequired[list[Annotated[tuple[str, str], _ROW]]]  # an issue's id, and the error that it expects
    # Only the finding of a watched call has these.
    where: NotRequired[str]
    count: NotRequired[Count]
    excused: NotRequired[bool]
    script: NotRequired[str]
    called_from: NotRequired[str]  # the user's own line, if `where` is in a library
    parameter: NotRequired[str]
    ranks: NotRequired[list[int]]  # those that found it, in a distributed program
    command: NotRequired[str]  # the program or test that made the call


class CaseRecord(TypedDict):
    id: str
    op: str
    check: str
    device: str
    dtype: str
    outcome: Outcome
    seconds: Annotated[float, _Rule(ge=0, le=10**9)]
    samples: dict[str, Count]
    findings: list[FindingRecord]
    stale: list[str]
    fixed: list[str]
    routes: dict[str, Count]
    skipped: str | None
    compared: NotRequired[Count]  # the first release didn't count them
    left_out: NotRequired[dict[str, Count]]
    emulated_devices: NotRequired[Count]  # only if it ran on the emulator
    unemulated: NotRequired[dict[str, Count]]
    unmet: NotRequired[list[str]]  # known silent bugs that apply to the case, though none of its samples met them
    command: NotRequired[str]  # runs the watched program or test again


class UncheckedRecord(TypedDict):
    op: str
    reason: str
    calls: Count


class WatchTotals(TypedDict):
    compared: Count
    gradients: Count
    in_part: Count
    repeats: Count
    unchecked: list[UncheckedRecord]
    # A report of an earlier release lacks these.
    distinct_calls: NotRequired[Count]
    distinct_compared: NotRequired[Count]
    parameters: NotRequired[Count]
    parameters_compared: NotRequired[Count]


class IssueRecord(TypedDict, total=False):
    effect: str
    repro: str
    workaround: str
    upstream: list[int]
    rules: list[str]  # where it applies, in words


class Selection(TypedDict, total=False):
    """The run's selectors. Those that are only shown or compared aren't listed here."""

    cases: Count
    samples: list[str]
    tags: list[str]


class Report(TypedDict):
    format: int
    torch: str
    seed: int
    level: str
    backend: str | None
    shard: Annotated[list[int], _Rule(min_length=2, max_length=2)] | None
    partial: bool
    selection: Selection
    rerun_args: list[str]
    titles: dict[str, str]
    cases: Annotated[list[CaseRecord], _Rule(fail_fast=True)]
    issues: NotRequired[dict[str, IssueRecord]]  # those that `titles` names
    spellings: NotRequired[dict[str, list[str]]]  # torch's names for each op that has a case
    known_digest: NotRequired[str]  # a hash of the known issues that the run had
    watch: NotRequired[WatchTotals]


_NUMBERS = {"int": int, "float": float, "complex": complex}
_FACTS = ("aspect", "argument", "operand", "path", "index", "attribute", "got", "expected", "allowed", "second_batch")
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


def finding_record(finding: "Finding", check: str) -> FindingRecord:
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


def finding_from_record(record: FindingRecord) -> "Finding":
    from opdb.model.findings import Finding, Span
    from opdb.model.raised import Raised

    facts = {name: _from_json(fact) for name, fact in record.items() if name in _FACTS + _FACTS_IF_NEW}
    facts["spans"] = tuple(Span(*each) for each in record.get("spans", ()))
    if error := record.get("error"):
        facts["error"] = Raised(tuple(error["types"]), error["text"], _from_json(error.get("traceback", [])))
    kind, message, check, sample = record["kind"], record["message"], record["check"], record["sample"]
    return Finding(kind, message, check, sample, tuple(record["tags"]), record["known"], **facts)
