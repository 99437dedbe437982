"""What a report has to hold, at every depth, so that nothing that reads one need doubt it."""

import json
import math
from collections.abc import Callable, Iterable
from typing import Any

OUTCOMES = ("passed", "xfailed", "failed", "skipped")
MAX_DEPTH = 32
MAX_SECONDS = 10**9
TOO_DEEP = f"is nested more than {MAX_DEPTH} deep"

Rule = Callable[[Any, int], None]  # takes a value, and how many lists and objects are around it


class Malformed(Exception):
    """It gathers its place on the way up, so that a sound report pays nothing for it."""

    def __init__(self, problem: str, *steps: str) -> None:
        self.problem, self.steps = problem, list(steps)

    def __str__(self) -> str:
        steps = self.steps[:3] if self.problem == TOO_DEEP else self.steps
        return f"{': '.join(steps)} {self.problem}"


def shown(value: object) -> str:
    """A value from a file, in a few characters however large it is."""
    if isinstance(value, dict):
        return "an object"
    if isinstance(value, list):
        is_small = len(value) < 5 and all(isinstance(each, int) for each in value)
        return f"[{', '.join(map(shown, value))}]" if is_small else "a list"
    text = json.dumps(value[:61] if isinstance(value, str) else value)
    return text if len(text) <= 60 else f"{text[:60]}..."


def _value(wanted: str, holds: Callable[[Any], bool]) -> Rule:
    def rule(value: Any, depth: int) -> None:
        if not holds(value):
            raise Malformed(f"is {shown(value)}, which is not {wanted}")

    return rule


def _each(items: Iterable[tuple[Any, Any]], rule_for: Callable[[Any], Rule], depth: int, noun: str = "") -> None:
    if depth >= MAX_DEPTH:
        raise Malformed(TOO_DEEP)
    for key, value in items:
        try:
            rule_for(key)(value, depth + 1)
        except Malformed as error:
            step = f"{noun} {key}" if noun else shown(key)
            if not (error.steps and key == f"{error.steps[0].partition(' ')[0]}s"):  # "case 3" needs no "cases"
                error.steps.insert(0, step)
            raise


def _anything(value: Any, depth: int) -> None:
    """A key that a later release may have added. It is only passed on, and has to stay JSON."""
    if isinstance(value, dict):
        _each(value.items(), lambda key: _anything, depth)
    elif isinstance(value, list):
        _each(enumerate(value, 1), lambda number: _anything, depth, "item")
    elif isinstance(value, float) and not math.isfinite(value):
        raise Malformed(f"is {shown(value)}, which is not a finite number")


_LIST = _value("a list", lambda value: isinstance(value, list))
_OBJECT = _value("an object", lambda value: isinstance(value, dict))


def _list_of(item: Rule, noun: str = "item") -> Rule:
    def rule(value: Any, depth: int) -> None:
        _LIST(value, depth)
        _each(enumerate(value, 1), lambda number: item, depth, noun)

    return rule


def _object(rules: dict[str, Rule], required: Iterable[str] = (), others: Rule = _anything) -> Rule:
    def rule(value: Any, depth: int) -> None:
        _OBJECT(value, depth)
        for key in required:
            if key not in value:
                raise Malformed("is missing", shown(key))
        _each(value.items(), lambda key: rules.get(key, others), depth)

    return rule


def _row(wanted: str, *types: type) -> Rule:
    return _value(wanted, lambda value: isinstance(value, list) and tuple(map(type, value)) == types)


def _is_shard(value: Any) -> bool:
    return isinstance(value, list) and [*map(type, value)] == [int, int] and 1 <= value[0] <= value[1]


def _is_frame(value: Any) -> bool:
    return isinstance(value, list) and [*map(type, value)] in ([str, int, str], [str, type(None), str])


# `type`, since to `isinstance` true is a number.
_TEXT = _value("text", lambda value: type(value) is str)
_TEXT_OR_NULL = _value("text or null", lambda value: value is None or type(value) is str)
_FLAG = _value("true or false", lambda value: type(value) is bool)
_INTEGER = _value("a whole number", lambda value: type(value) is int)
_COUNT = _value("a count", lambda value: type(value) is int and 0 <= value < 2**53)
_SECONDS = _value(
    f"a duration from 0 to {MAX_SECONDS:,} seconds",
    lambda value: type(value) in (int, float) and 0 <= value <= MAX_SECONDS,
)
_TEXTS = _list_of(_TEXT)
_COUNTS = _object({}, others=_COUNT)

_FRAME = _value("a file, a line and a function", _is_frame)
_SPAN = _row("a unit and four numbers", str, int, int, int, int)
_NEAR = _row("an issue's id and an error", str, str)
_FINDING = _object(
    {
        **dict.fromkeys(("sample", "kind", "check", "message", "aspect", "where", "script", "command"), _TEXT),
        "tags": _TEXTS,
        "known": _value("an issue's id or null", lambda value: value is None or (type(value) is str and value != "")),
        "error": _object({"types": _TEXTS, "text": _TEXT, "traceback": _list_of(_FRAME)}),
        "spans": _list_of(_SPAN),
        "near": _list_of(_NEAR),
        "count": _COUNT,
        "excused": _FLAG,
    },
    required=("sample", "kind", "message"),
)
_CASE = _object(
    {
        **dict.fromkeys(("id", "op", "check", "device", "dtype", "command"), _TEXT),
        **dict.fromkeys(("samples", "routes", "left_out", "unemulated"), _COUNTS),
        **dict.fromkeys(("stale", "fixed", "unmet"), _TEXTS),
        "outcome": _value(f"one of {', '.join(OUTCOMES)}", lambda value: value in OUTCOMES),
        "seconds": _SECONDS,
        **dict.fromkeys(("compared", "emulated_devices"), _COUNT),
        "findings": _list_of(_FINDING, "finding"),
        "skipped": _TEXT_OR_NULL,
    },
    required=("id", "op", "check", "device", "dtype", "outcome", "seconds", "samples", "findings"),
)
_ISSUE = _object(
    {**dict.fromkeys(("effect", "repro", "workaround"), _TEXT), "upstream": _list_of(_INTEGER), "rules": _TEXTS}
)
_UNCHECKED = _object({"op": _TEXT, "reason": _TEXT, "calls": _COUNT}, required=("op", "reason", "calls"))
_TOTALS = ("compared", "gradients", "in_part", "repeats")
_REPORT = _object(
    {
        "torch": _TEXT,
        "seed": _INTEGER,
        "level": _TEXT,
        "backend": _TEXT_OR_NULL,
        "shard": _value("a shard", lambda value: value is None or _is_shard(value)),
        "partial": _FLAG,
        "selection": _object({"cases": _COUNT, "samples": _TEXTS, "tags": _TEXTS}),
        "known_digest": _TEXT,
        "rerun_args": _TEXTS,
        "titles": _object({}, others=_TEXT),
        "issues": _object({}, others=_ISSUE),
        "spellings": _object({}, others=_TEXTS),
        "watch": _object(
            dict.fromkeys(_TOTALS, _COUNT) | {"unchecked": _list_of(_UNCHECKED)}, required=(*_TOTALS, "unchecked")
        ),
        "cases": _list_of(_CASE, "case"),
    },
    required=("torch", "seed", "cases"),
)


def complete(report: dict[str, Any]) -> None:
    """Raises `Malformed`, or fills in the keys that a report of format 1 may leave out."""
    _REPORT(report, 0)
    _fill(report, level="default", backend=None, shard=None, partial=False, selection={}, rerun_args=[], titles={})
    numbers: dict[str, int] = {}
    for number, record in enumerate(report["cases"], 1):
        if (first := numbers.setdefault(record["id"], number)) != number:
            raise Malformed(f"has the same id as case {first}", f"case {number}")
        _fill(record, stale=[], fixed=[], routes={}, skipped=None)
        for finding in record["findings"]:
            _fill(finding, check=record["check"], tags=[], known=None)


def _fill(table: dict[str, Any], **defaults: object) -> None:
    for key, value in defaults.items():
        table.setdefault(key, value)
