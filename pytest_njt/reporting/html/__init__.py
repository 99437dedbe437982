"""The HTML report: one file that needs no network. The page draws itself from JSON, and only what is on show."""

import json
from importlib import resources
from string import Template

from pytest_njt.reporting.records import CaseRecord, FindingRecord, Json, Report
from pytest_njt.reporting.report import FilePath, group_by_cause, rerun_command, write_file


def write_html(path: FilePath, report: Report) -> None:
    page, style, script = (
        resources.files(__name__).joinpath(f"page.{suffix}").read_text(encoding="utf-8")
        for suffix in ("html", "css", "js")
    )
    # With no "<" left in it, no text of a user's can end the script element.
    data = json.dumps(_page_data(report), separators=(",", ":")).replace("<", "\\u003c")
    write_file(path, Template(page).substitute(style=style, script=script, data=data))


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

    numbers = {record["id"]: number for number, record in enumerate(report["cases"])}
    cases = [
        {key: value for key, value in record.items() if value and key not in ("id", "findings")}
        | {"command": command(record, None)}
        for record in report["cases"]
    ]
    causes = [
        {
            "known": cause.known,
            "label": cause.label,
            "tags": cause.shared_tags,
            "findings": [
                [
                    numbers[record["id"]],
                    *map(shared, (finding["sample"], finding["kind"], finding["message"], " ".join(finding["tags"]))),
                    command(record, finding),
                ]
                for record, finding in cause.findings
            ],
        }
        for cause in group_by_cause(report["cases"])
    ]
    run = {key: report[key] for key in ("format", "torch", "seed", "level", "backend", "shard", "partial", "titles")}
    return run | {"cases": cases, "causes": causes, "strings": list(strings)}
