"""Draft entries for a run's new findings.

A draft names the very samples that failed and how they did, so it explains that run and hides nothing else. Widening it
to the bug's real cause takes a person. Only a fuzz case, whose samples have no end, is excused on all of them.
Drafts are appended, which leaves every byte that the file had as it was.
"""

import glob
import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from opdb.known.matching import explaining_rule
from opdb.known.model import KnownIssues, Raises
from opdb.known.parse import FORMAT, make_issue, parse
from opdb.known.text import SavedText, decode, read_text
from opdb.known.values import releases
from opdb.model.findings import UNREPEATED, UNTESTED_KINDS, Finding
from opdb.model.results import DEFAULT_SEED, Case, CaseResult
from opdb.runtime.dtypes import DTYPES
from opdb.runtime.errors import UsageError
from pytest_njt.reporting.atomic import write_atomically

Sighting = tuple[Case, Finding]


def update_known(
    path: str | os.PathLike[str], results: Iterable[CaseResult], backend: str | None, *, seed: int = DEFAULT_SEED
) -> list[str]:
    """Adds an entry to the file for each new op, check and kind of finding. Returns notes for the terminal."""
    path = Path(path).expanduser()
    results = sorted(results, key=lambda result: result.case.id)
    saved = read_text(path) if path.exists() else SavedText()
    present = _issues(saved, path)
    groups = _group([(each.case, finding) for each in results for finding in _unexplained(each, present, backend)])
    taken = {issue.id for issue in present.issues}
    drafts = [_draft(*key, sightings, backend, seed, taken) for key, sightings in sorted(groups.items())]
    if drafts or not path.exists():
        try:
            write_atomically(path, _with_drafts(saved, drafts, path))
        except OSError as error:
            raise UsageError(f"{path}: can't write the known-issues file: {error.strerror}") from None
    notes = [f"{path}: drafted {draft['id']}" for draft in drafts] or [f"{path}: no new findings to draft"]
    return notes + _absence_notes(results)


def _issues(saved: SavedText, path: Path) -> KnownIssues:
    file = parse(saved.text, path)
    return KnownIssues(tuple(make_issue(entry, file.measured) for entry in file.entries))


def _unexplained(result: CaseResult, present: KnownIssues, backend: str | None) -> list[Finding]:
    """The run may not have read this file, so a finding that was new to it may have an entry already."""
    (release,) = releases(str(torch.__version__))
    rules = present.rules(result.case, release, backend)
    return [
        finding
        for finding in result.new_findings
        if finding.kind not in UNTESTED_KINDS
        and explaining_rule(replace(finding, check=finding.check or result.case.check), rules) is None
    ]


def _group(sightings: list[Sighting]) -> dict[tuple[str, str, str], list[Sighting]]:
    """By op, check and kind."""
    groups: dict[tuple[str, str, str], list[Sighting]] = {}
    fuzzed = {case for case, _ in sightings if case.check == "fuzz"}
    for case, finding in sightings:
        if case.check != "fuzz":
            groups.setdefault((case.op, finding.check or case.check, finding.kind), []).append((case, finding))
        # Excused one sample, the fuzzer goes on to the next with the same bug, and to the bug's other symptoms.
        if (fuzz_case := replace(case, check="fuzz")) in fuzzed and finding.sample:
            groups.setdefault((case.op, "fuzz", finding.kind), []).append((fuzz_case, finding))
    return groups


def _draft(
    op: str, check: str, kind: str, sightings: list[Sighting], backend: str | None, seed: int, taken: set[str]
) -> dict[str, Any]:
    # Whether a sample fails at the default seed wasn't seen at another, and a timeout depends on the machine.
    repeats = kind != "timeout" and all(finding.aspect != UNREPEATED for _, finding in sightings)
    blocks = _blocks(check, sightings, repeatable=seed == DEFAULT_SEED and repeats)
    pins = _pins([finding for _, finding in sightings])
    # The digest keeps the id apart from those of earlier drafts, in this file and in others.
    name = f"{op}-{check}-{kind}-{hashlib.sha256(repr((backend, blocks, pins)).encode()).hexdigest()[:6]}"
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
        **pins,
        "where": blocks,
        "shared tags": _shared_tags(finding for _, finding in sightings),
    }


def _pattern(text: str) -> str:
    """Its first words, with any numbers and sizes in place of these."""
    words = re.split(r"[(\[{]|[^ -~]", text[:80])[0].strip()
    return r"-?\d+".join(re.sub(r"([.^$*+?|\\)\]}])", r"\\\1", part) for part in re.split(r"-?\d+", words))


def _pins(findings: list[Finding]) -> dict[str, list[str]]:
    """How they show. A finding that doesn't say, such as a crash, can't be pinned further than by its kind."""
    if any(finding.aspect in ("", UNREPEATED) for finding in findings):
        return {}
    aspects = {each.aspect + ("" if each.argument is None else f":{each.argument}") for each in findings}
    raises = {str(Raises(each.error.type, _pattern(each.error.text))) for each in findings if each.error is not None}
    return {key: sorted(values) for key, values in (("aspects", aspects), ("raises", raises)) if values}


def _blocks(check: str, sightings: list[Sighting], *, repeatable: bool) -> list[dict[str, Any]]:
    """One `where` block per device and set of samples, so that no pair of dtype and sample is claimed unseen."""
    by_place: dict[tuple[str, str], list[Sighting]] = {}
    for case, finding in sightings:
        by_place.setdefault((case.device.partition(":")[0], case.dtype), []).append((case, finding))
    dtypes_by_block: dict[tuple[str, tuple[str, ...], bool], list[str]] = {}
    for (device, dtype), here in by_place.items():
        names = tuple(sorted({glob.escape(finding.sample if check != "fuzz" else "") or "*" for _, finding in here}))
        # A sample that only another check's case ran has no verdict in this check's own case to hold it to.
        strict = repeatable and any(case.check == check and finding.sample for case, finding in here)
        dtypes_by_block.setdefault((device, names, strict), []).append(dtype)
    return [
        {"devices": [device], "dtypes": sorted(dtypes, key=list(DTYPES).index), "samples": list(names)}
        | ({} if strict else {"strict": False})
        for (device, names, strict), dtypes in dtypes_by_block.items()
    ]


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
