"""Draft entries for a run's new findings.

A draft names the very samples that failed and how they did, so it explains that run and hides nothing else. Widening it
to the bug's real cause takes a person.
Drafts are appended, which leaves every byte that the file had as it was.
"""

import glob
import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import SoftFileLock, Timeout

from opdb.known.matching import explaining_rule
from opdb.known.model import KnownIssues, Raises
from opdb.known.parse import FORMAT, make_issue, parse
from opdb.known.text import SavedText, decode, read_text
from opdb.known.values import releases
from opdb.model.findings import UNREPEATED, UNTESTED_KINDS, Finding
from opdb.model.op import Backend, Op
from opdb.model.results import DEFAULT_SEED, Case, CaseResult
from opdb.runtime.dtypes import DTYPES
from opdb.runtime.errors import UsageError
from pytest_njt.reporting.atomic import write_atomically

Sighting = tuple[Case, Finding]

_LOCK_SECONDS = 60
_PATTERN_PIECES = 80  # of an error's message; its end is more likely to hold a path or an address
_PIECE = re.compile(r"(?P<sizes>(?<=[(\[])[-\d, ]+(?=[)\]]))|(?P<number>-?\d+)|(?P<ascii>[ -~])|.")


class _Symptom(NamedTuple):
    """What the findings of one draft share. An entry with two aspects would excuse each on the other's samples."""

    op: str
    check: str  # the one that got the wrong answer, so never "fuzz"
    kind: str
    aspect: str  # with its argument, as in "gradient:1"; empty for a finding that has none, such as a crash


def update_known(
    path: str | os.PathLike[str], results: Iterable[CaseResult], backend: str | None, *, seed: int = DEFAULT_SEED
) -> list[str]:
    """Adds an entry to the file for each new op, check, kind and aspect of finding. Returns notes for the terminal."""
    path = Path(path).expanduser()
    results = sorted(results, key=lambda result: result.case.id)
    try:
        with _lock(path):
            ids = _append_drafts(path, results, backend, seed)
    except Timeout as error:
        advice = f"if no other run is drafting into it, delete {error.lock_file}"
        raise UsageError(f"{path}: still locked after {_LOCK_SECONDS} seconds; {advice}") from None
    except OSError as error:
        raise UsageError(f"{path}: can't write the known-issues file: {error.strerror}") from None
    notes = [f"{path}: drafted {each}" for each in ids] or [f"{path}: no new findings to draft"]
    return notes + _absence_notes(results)


def _lock(path: Path) -> AbstractContextManager[object]:
    """Held from reading the file to replacing it, or the later of two runs would write over the other's drafts."""
    if path.exists() and not path.is_file():  # /dev/null
        return nullcontext()
    target = Path(os.path.realpath(path))
    # A soft lock works between machines that share the folder, and leaves no file in the user's project.
    return SoftFileLock(target.with_name(f".{target.name}.lock"), timeout=_LOCK_SECONDS)


def _append_drafts(path: Path, results: list[CaseResult], backend: str | None, seed: int) -> list[str]:
    """Returns their ids."""
    saved = read_text(path) if path.exists() else SavedText()
    present = _issues(saved, path)
    groups: dict[_Symptom, list[Sighting]] = {}
    for result in results:
        for finding in _unexplained(result, present, backend):
            groups.setdefault(_symptom(result.case, finding), []).append((result.case, finding))
    taken = {issue.id for issue in present.issues}
    drafts = [_draft(symptom, sightings, backend, seed, taken) for symptom, sightings in sorted(groups.items())]
    if drafts or not path.exists():
        write_atomically(path, _with_drafts(saved, drafts, path))
    return [draft["id"] for draft in drafts]


def _issues(saved: SavedText, path: Path) -> KnownIssues:
    file = parse(saved.text, path)
    return KnownIssues(tuple(make_issue(entry, file.measured) for entry in file.entries))


def _unexplained(result: CaseResult, present: KnownIssues, backend: str | None) -> list[Finding]:
    """The run may not have read this file, so a finding that was new to it may have an entry already."""
    (release,) = releases(str(torch.__version__))
    op = Op(result.case.op, None, None, ())  # a user's entries go by names alone
    owner = op.owner if backend is None else Backend(backend, op)
    rules = present.rules(result.case, release, owner)
    return [
        finding
        for finding in result.new_findings
        if finding.kind not in UNTESTED_KINDS
        and explaining_rule(replace(finding, check=finding.check or result.case.check), rules) is None
    ]


def _symptom(case: Case, finding: Finding) -> _Symptom:
    argument = f":{finding.operand or finding.argument}" if finding.aspect and finding.argument is not None else ""
    return _Symptom(case.op, finding.check or case.check, finding.kind, finding.aspect + argument)


def _draft(
    symptom: _Symptom, sightings: list[Sighting], backend: str | None, seed: int, taken: set[str]
) -> dict[str, Any]:
    op, check, kind, aspect = symptom
    # Whether a sample fails at the default seed wasn't seen at another, and a timeout depends on the machine.
    repeatable = seed == DEFAULT_SEED and kind != "timeout" and aspect != UNREPEATED
    blocks = _blocks(check, sightings, repeatable=repeatable)
    # The digest keeps the id apart from those of earlier drafts, in this file and in others.
    name = f"{op}-{check}-{kind}-{hashlib.sha256(repr((backend, blocks, aspect)).encode()).hexdigest()[:6]}"
    while name in taken:
        name += "x"
    first_line = sightings[0][1].message.strip().partition("\n")[0][:160]
    return {
        "id": name,
        "title": "".join(c if c.isprintable() else " " for c in f"DRAFT {op} {check}: {first_line or kind}"),
        **({"backend": backend} if backend else {}),
        "ops": [glob.escape(op)],
        "checks": [check],
        "kinds": [kind],
        **({"aspects": [aspect]} if aspect else {}),
        "where": blocks,
        "shared tags": _shared_tags(finding for _, finding in sightings),
    }


def _pattern(text: str) -> str:
    """Return a regular expression for the messages that begin as `text` does, with any numbers and sizes."""

    def generalized(piece: re.Match[str]) -> str:
        if piece.lastgroup == "ascii":
            return "\\" * (piece[0] in r".^$*+?|\()[]{}") + piece[0]
        # The file's encoding may lack any other character.
        return {"sizes": r"[-\d, ]+", "number": r"-?\d+", None: "."}[piece.lastgroup]

    pieces = list(map(generalized, _PIECE.finditer(text)))
    return "^" + "".join(pieces[:_PATTERN_PIECES]) + "$" * (len(pieces) <= _PATTERN_PIECES)


def _selecting(findings: list[Finding]) -> dict[str, list[str]]:
    """Return the keys that select the findings: either all are of a sample, or all are of a case as a whole."""
    if findings[0].sample:
        return {"samples": sorted({glob.escape(finding.sample) for finding in findings})}
    # A bias is measured over one family's samples. It has no sample of its own, but its aspect excuses no sample's.
    families = sorted({tag for finding in findings for tag in finding.tags if tag.startswith("family=")})
    return {"tags": ["|".join(families)]} if families else {}


def _blocks(check: str, sightings: list[Sighting], *, repeatable: bool) -> list[dict[str, Any]]:
    """One `where` block per device, error and set of samples, so that no combination of them is claimed unseen."""
    by_place: dict[tuple[str, str, str, bool], list[Sighting]] = {}
    for case, finding in sightings:
        raises = str(Raises(finding.error.type, _pattern(finding.error.text))) if finding.error else ""
        place = case.device.partition(":")[0], case.dtype, raises, bool(finding.sample)
        by_place.setdefault(place, []).append((case, finding))
    blocks: dict[str, dict[str, Any]] = {}
    for (device, dtype, raises, has_samples), here in by_place.items():
        block: dict[str, Any] = {"devices": [device], "dtypes": [], **_selecting([finding for _, finding in here])}
        if raises:
            block["raises"] = [raises]
        # A sample that only another check's case ran has no verdict in this check's own case to hold it to.
        if not (repeatable and has_samples and any(case.check == check for case, _ in here)):
            block["strict"] = False
        blocks.setdefault(repr(block), block)["dtypes"].append(dtype)
    return [block | {"dtypes": sorted(block["dtypes"], key=list(DTYPES).index)} for block in blocks.values()]


def _shared_tags(findings: Iterable[Finding]) -> list[str]:
    return sorted(set.intersection(*(set(finding.tags) for finding in findings)))


def _with_drafts(saved: SavedText, drafts: list[dict[str, Any]], path: Path) -> bytes:
    opening = "" if saved.text.endswith("\n") or not saved.text else "\n"
    if not any(line.strip() and not line.lstrip().startswith("#") for line in saved.text.splitlines()):
        opening += f"format = {FORMAT}\n"
    # TOML can't add [[issue]] to `issue = [...]` or to a single [issue], but the plural is read as well.
    for header in ("issue", "issues"):
        data = saved.with_appended(opening + "".join(_render(draft, header) for draft in drafts))
        try:
            _issues(decode(data, path), path)
            return data
        except UsageError as error:
            failure = error
    raise UsageError(f"{path} is unchanged, since it wouldn't load with the drafts added: {failure}")


def _render(draft: dict[str, Any], header: str) -> str:
    lines = ["", "# A draft. Once you know the cause, say it in the title and select by `tags` in place of `samples`."]
    if draft["shared tags"]:
        lines.append(f"# Every failing sample has the tags: {', '.join(draft['shared tags'])}")
    fields = {key: value for key, value in draft.items() if key not in ("where", "shared tags")}
    tables = [_table(header, fields), *(_table(f"{header}.where", block) for block in draft["where"])]
    return "\n".join(lines + tables)


def _table(header: str, fields: Mapping[str, Any]) -> str:
    import tomlkit  # only writing needs it

    table = tomlkit.document()
    for key, value in fields.items():
        table[key] = item = tomlkit.item(value)
        if isinstance(item, tomlkit.items.Array) and len(item.as_string()) > 100:
            item.multiline(True)
    return f"[[{header}]]\n{tomlkit.dumps(table)}"


def _absence_notes(results: list[CaseResult]) -> list[str]:
    cases: dict[tuple[str, str], list[str]] = {}
    for result in results:
        for state, issues in (("is stale", result.stale), ("looks fixed here", result.fixed)):
            for issue in issues:
                cases.setdefault((issue, state), []).append(result.case.id)
    return [
        f"{issue} {state}: none of its samples fail in {ids[0]}"
        + (f" and {len(ids) - 1} more" if len(ids) > 1 else "")
        + "; narrow or remove the entry"
        for (issue, state), ids in sorted(cases.items())
    ]
