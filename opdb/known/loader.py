"""Joins the user's known-issues files and the shipped ones."""

import functools
import os
import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from opdb.known.model import DynamoMark, KnownIssue, KnownIssues, is_left_out
from opdb.known.parse import Entry, KnownFile, make_issue, parse
from opdb.known.text import read_text
from opdb.model.results import Case
from opdb.runtime.errors import UsageError, unknown_name

SHIPPED = Path(__file__).parent / "data"


class KnownIssueWarning(UserWarning):
    """An entry loads, but is unlikely to do what its author meant."""


def load(paths: Iterable[str | os.PathLike[str]] | str | os.PathLike[str] = ()) -> KnownIssues:
    """The entries of the given files, then the shipped ones that they don't replace."""
    given = [Path(path).expanduser() for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    issues: dict[str, KnownIssue] = {}
    dynamo: list[DynamoMark] = []
    for path in {os.path.realpath(path): path for path in given}.values():
        file = _read(path)
        dynamo += file.dynamo
        for entry in file.entries:
            if entry.id in issues:
                raise UsageError(f"{entry.place}: an earlier entry in {issues[entry.id].source} has the same id")
            issues[entry.id] = make_issue(entry, file.measured, file.measured_cases)
            for key in entry.empty_lists:
                advice = "leave the key out to select everything"
                warnings.warn(f"{entry.place}: {key} = [] selects nothing; {advice}", KnownIssueWarning, stacklevel=2)
    # Replacing an entry replaces its own `where` blocks, and leaves those of its duplicates in force.
    shipped = [
        replace(issue, duplicate_of=None) if issue.duplicate_of in issues else issue
        for issue in load_folder(SHIPPED)
        if issue.id not in issues
    ]
    mains = {issue.id for issue in (*issues.values(), *shipped) if issue.duplicate_of is None}
    for issue in issues.values():
        if issue.duplicate_of not in (None, *mains):
            problem = unknown_name("issue", issue.reported_id, mains)
            raise UsageError(f"{issue.source}: issue {issue.id!r}: duplicate_of: {problem}")
    return KnownIssues((*issues.values(), *shipped), tuple(dynamo))


@functools.cache
def load_folder(folder: Path) -> tuple[KnownIssue, ...]:
    """The shipped issues. Their files share one `[measured]` table, and may add blocks to each other's entries."""
    files = [_read(path) for path in sorted(folder.glob("*.toml"))]
    measured = {device: releases for file in files for device, releases in file.measured.items()}
    cases = [each for file in files for each in file.measured_cases]
    by_id: dict[str, list[Entry]] = {}
    for entry in (entry for file in files for entry in file.entries):
        by_id.setdefault(entry.id, []).append(entry)
    issues = []
    for entries in by_id.values():
        main, *additions = sorted(entries, key=lambda entry: "title" not in entry.fields)
        for addition in additions:
            if repeated := sorted(addition.fields.keys() - {"id", "where", *addition.selector_fields}):
                raise UsageError(f"{addition.place}: {main.path} defines it, so leave out {', '.join(repeated)} here")
        issues.append(replace(make_issue(main, measured, cases, additions), shipped=True))
    return tuple(issues)


def has_never_run(case: Case) -> bool:
    """Whether it is among what the shipped measurements of its device leave out."""
    return case.device != "cpu" and is_left_out(case, load_folder(SHIPPED)[0].measured_cases)


def _read(path: Path) -> KnownFile:
    return parse(read_text(path).text, path)
