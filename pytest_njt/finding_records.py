"""A finding as it stands in the JSON report. Facts that it doesn't have are left out."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opdb.findings import Finding

_NUMBERS = {"int": int, "float": float, "complex": complex}
_FACTS = ("aspect", "argument", "path", "index", "attribute", "got", "expected", "allowed", "second_batch")


def _to_json(fact: Any) -> Any:
    if isinstance(fact, tuple):
        return list(map(_to_json, fact))
    # JSON has no NaN, infinity or complex number, and many of its readers and xdist have no long integers.
    if isinstance(fact, complex) or (isinstance(fact, int | float) and not abs(fact) < 2**31):
        return {next(name for name, kind in _NUMBERS.items() if isinstance(fact, kind)): str(fact)}
    return fact


def _from_json(fact: Any) -> Any:
    if isinstance(fact, dict):
        [(name, text)] = fact.items()
        return _NUMBERS[name](text)
    return tuple(map(_from_json, fact)) if isinstance(fact, list) else fact


def finding_record(finding: Finding, check: str) -> dict[str, Any]:
    record: dict[str, Any] = {
        "sample": finding.sample,
        "tags": sorted(finding.tags),
        "kind": finding.kind,
        "check": finding.check or check,
        "message": finding.message,
        "known": finding.known,
    }
    for name in _FACTS:
        if (fact := getattr(finding, name)) != getattr(type(finding), name):
            record[name] = _to_json(fact)
    if (error := finding.error) is not None:
        record["error"] = {"types": list(error.types), "text": error.text}
        if finding.known is None:  # those of known bugs would be most of the report
            record["error"]["traceback"] = _to_json(error.frames)
    return record


def finding_from_record(record: dict[str, Any]) -> Finding:
    from opdb.findings import Finding
    from opdb.raised import Raised

    facts = {name: _from_json(record[name]) for name in _FACTS if name in record}
    if error := record.get("error"):
        facts["error"] = Raised(tuple(error["types"]), error["text"], _from_json(error.get("traceback", [])))
    kind, message, check, sample = (record[key] for key in ("kind", "message", "check", "sample"))
    return Finding(kind, message, check, sample, tuple(record["tags"]), record["known"], **facts)
