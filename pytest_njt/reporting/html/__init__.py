"""The HTML report: one file that needs no network. The page draws itself from JSON, and only what is on show."""

import json
from collections.abc import Mapping
from importlib import resources
from string import Template

from pytest_njt.reporting import watched
from pytest_njt.reporting.location import where_wrong
from pytest_njt.reporting.records import CaseRecord, FindingRecord, Json, Report
from pytest_njt.reporting.report import FilePath, group_by_cause, is_failure, printable, rerun_command, write_file

# They become one script, in which each uses only those before it.
_SCRIPTS = ("dom.js", "model.js", "search.js", "matrix.js", "findings.js", "page.js")
_OF_A_CASE = ("op", "check", "device", "dtype", "outcome", "seconds", "compared", "skipped")
_ISSUE_LISTS = ("stale", "fixed", "unmet")
_SELECTORS = ("ids", "ops", "checks", "devices", "dtypes", "samples", "tags")
_COUNTS = ("samples", "routes", "left_out")


def _source(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text(encoding="utf-8")


def write_html(path: FilePath, report: Report) -> None:
    # With no "<" left in it, no text of a user's can end the script element.
    data = json.dumps(_printable(_page_data(report)), separators=(",", ":")).replace("<", "\\u003c")
    script = "\n".join(map(_source, _SCRIPTS))
    write_file(path, Template(_source("page.html")).substitute(style=_source("page.css"), script=script, data=data))


def _printable(value: object) -> object:
    if isinstance(value, dict):
        return {printable(key): _printable(each) for key, each in value.items()}
    if isinstance(value, list):
        return [each if type(each) is int else _printable(each) for each in value]
    return printable(value) if isinstance(value, str) else value


def _traceback(finding: FindingRecord) -> str:
    """As Python prints one, without the lines of source. Empty unless the finding is a new exception."""
    frames = finding.get("error", {}).get("traceback", [])
    return "\n".join(f'File "{file}", line {line}, in {function}' for file, line, function in frames)


def _near_entries(finding: FindingRecord, titles: Mapping[str, str]) -> str:
    """A line for each known issue that would explain the finding's error but for its message."""
    return "\n".join(
        f"{issue}{f' ({titles[issue]})' if issue in titles else ''}, which expects {expected}"
        for issue, expected in finding.get("near", ())
    )


def _selectors(report: Report) -> list[str]:
    """What the run was narrowed to, such as "ops jagged.sum, jagged.mean"."""
    given = {name: report["selection"].get(name) for name in _SELECTORS}
    return [f"{name} {', '.join(map(str, each))}" for name, each in given.items() if each and isinstance(each, list)]


def _page_data(report: Report) -> Json:
    strings: dict[str, int] = {}

    def shared(text: str) -> int:
        """Findings repeat their messages, tags and the words of their commands, so each is stored once."""
        return strings.setdefault(text, len(strings))

    def command(record: CaseRecord, finding: FindingRecord | None) -> list[int]:
        line = rerun_command(
            record, finding, seed=report["seed"], backend=report["backend"], extra_args=report["rerun_args"]
        )
        return [shared(word) for word in line.split(" ")]

    def case(record: CaseRecord) -> Json:
        fields: Json = dict(record)
        counts = {key: {name: n for name, n in fields.get(key, {}).items() if n} for key in _COUNTS}
        kept = {key: fields[key] for key in _OF_A_CASE + _ISSUE_LISTS if fields.get(key) not in (None, [])}
        return kept | {key: each for key, each in counts.items() if each} | {"command": command(record, None)}

    def row(record: CaseRecord, finding: FindingRecord) -> list[object]:
        """In the order that model.js reads."""
        message = "\n".join([finding["message"], *watched.whereabouts(finding)])
        texts = finding["sample"], finding["kind"], finding["check"], message, " ".join(finding["tags"])
        failing, times = int(is_failure(finding)), finding.get("count", 1)
        extras = finding.get("script", ""), _traceback(finding)
        hints = where_wrong([finding]), _near_entries(finding, report["titles"])
        return [numbers[record["id"]], failing, times, command(record, finding), *map(shared, texts + extras + hints)]

    numbers = {record["id"]: number for number, record in enumerate(report["cases"])}
    causes = [
        {
            "known": cause.known,
            "label": cause.label,
            "tags": cause.shared_tags,
            "place": where_wrong([each for _, each in cause.findings if "spans" in each]),
            "findings": [row(*pair) for pair in cause.findings],
        }
        for cause in group_by_cause(report["cases"])
    ]
    issues = report.get("issues", {})
    return {
        **{key: report[key] for key in ("torch", "level", "backend", "shard", "partial", "titles")},
        "seed": str(report["seed"]),  # JavaScript would round a long one
        "selected": None if report["shard"] else report["selection"].get("cases"),
        "selectors": _selectors(report),
        "issues": {key: {**each, "upstream": list(map(str, each.get("upstream", ())))} for key, each in issues.items()},
        "emulated": any(record.get("emulated_devices") for record in report["cases"]),
        "spellings": report.get("spellings", {}),
        "watch": report.get("watch"),
        "onlyWatch": watched.is_only_a_watch(report),
        "cases": list(map(case, report["cases"])),
        "causes": causes,
        "strings": list(strings),
    }
